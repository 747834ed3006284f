"""On a small package that is laid out like torch, and notes each process that imports it."""

import contextlib
import hashlib
import os
import sys

import pytest

from shardbot.runner.cache import Cache
from shardbot.runner.host import Host, launch_directly
from shardbot.runner.server import TaskFailed
from shardbot.runner.shared_import import SharedImport
from shardbot.trees.overlay import Build, lay_out
from shardbot_validator.protocol.tasks import DigestLoaded, ImportTree

RULE, EARLY = "torch/distributed/tensor/parallel.py", "torch/early.py"


@pytest.fixture
def build(tmp_path):
    files = dict.fromkeys([RULE, EARLY, "torch/distributed/__init__.py", RULE.replace("parallel", "__init__")], "")
    files[RULE.replace("parallel", "experimental")] = ""
    files["torch/__init__.py"] = f"from . import early\nopen({str(tmp_path / 'imports')!r}, 'a').write('x')\n"
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    return Build(sys.executable, (tmp_path / "torch",), ())


def loaded(build, host, *layers):
    """For each tree in turn, the digests of the two files that it loaded."""
    with contextlib.ExitStack() as stack:
        trees = [stack.enter_context(lay_out(build, files, deleted=gone)) for files, gone in layers]
        torch = SharedImport(trees[0], host, stack)
        for server in [stack.enter_context(torch.start(tree)) for tree in trees]:
            server.run(ImportTree(()))
            yield server.run(DigestLoaded([RULE, EARLY]))


@pytest.mark.parametrize(("path", "is_sandboxed", "imports"), [(RULE, False, 1), (EARLY, False, 2), (RULE, True, 2)])
def test_each_tree_gets_its_own_files_and_shares_the_import_where_it_may(build, tmp_path, path, is_sandboxed, imports):
    launcher = (lambda *args, **kwargs: launch_directly(*args, **kwargs)) if is_sandboxed else launch_directly
    texts = [b"min = 1", b"max = 1"]
    found = loaded(build, Host(launcher=launcher, cache=tmp_path / "cache"), *(({path: text}, ()) for text in texts))
    assert [own[path] for own in found] == [hashlib.sha256(text).hexdigest() for text in texts]
    assert (tmp_path / "imports").read_text() == "x" * imports


def test_a_module_that_the_head_deletes_is_not_taken_from_the_base(build, tmp_path):
    with pytest.raises(TaskFailed, match="No module named"):
        list(loaded(build, Host(cache=tmp_path / "cache"), ({RULE: b"x = 1"}, ()), ({}, [RULE])))


def test_a_build_without_bytecode_is_compiled_into_the_cache_and_a_trees_own_file_is_not(build, tmp_path):
    list(loaded(build, Host(cache=tmp_path / "cache"), ({RULE: b"x = 1"}, ())))
    compiled = {file.name.partition(".")[0] for file in (tmp_path / "cache").rglob("torch/**/*.pyc")}
    assert compiled == {"__init__", "early", "experimental"}
    assert not list(build.torch.rglob("*.pyc"))


def test_one_environment_has_one_key_whichever_name_starts_it():
    assert Build.of(f"{sys.prefix}/bin/python").key == Build.of(f"{sys.prefix}/bin/python3").key


def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("Read-only file system")

    Cache(tmp_path).put("key", [1])
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(os, "open", refuse)
    assert Cache(tmp_path).get("key") == [1]
