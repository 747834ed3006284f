import os
import re
import zipfile
from pathlib import Path

import pytest

from shardbot.builds.choose import choose_build
from shardbot.builds.index import built_from, list_wheels
from shardbot.builds.settings import BuildChoice, BuildSettings
from shardbot.options import Options
from shardbot.review.on_build import describe, diff_on_build
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.sandbox import Sandbox
from shardbot.trees.changes import Change, read_change
from shardbot_validator.protocol.checked_code import DTENSOR
from tests.adopt.rehearsal import RULES, WRONG_RULE
from tests.builds.index import Index
from tests.checkout import TORCH
from tests.programs import require_sandbox

AMIN = Options(ops=("aten.amin.default",), device="cpu", max_samples=4, xfails=False)
# In place of a compiler: a torch that is the installed one, but for the rule that `rule.cpp` holds.
BUILD = f"""
import os, zipfile
os.mkdir("dist")
with zipfile.ZipFile("dist/torch-9-py3-none-any.whl", "w") as wheel:
    wheel.writestr("torch/__init__.py", f'''
import sys
sys.path.insert(0, {str(TORCH.parent)!r})
del sys.modules["torch"]
import torch
from torch.distributed.tensor._ops import _math_ops
_math_ops.LINEAR_REDUCTION_OP_MAP[torch.ops.aten.amin.default] = {{open("aten/rule.cpp").read()!r}}
''')
"""


@pytest.mark.parametrize(
    ("choice", "note"),
    [
        ({"source": "nightly", "behind": 0}, "torch 2.13.0 from the package index, built at"),
        ({"source": "nightly", "behind": 0, "ahead": 1}, "torch 2.13.0 from the package index, 1 commit ahead of"),
        ({"behind": 9, "ahead": 2}, "the installed torch 2.13.0+cu130, 9 commits behind and 2 commits ahead of"),
        ({"version": "2.14.1", "behind": 9}, "the installed torch 2.13.0+cu130, at an unknown distance from"),
        ({}, "the installed torch 2.13.0+cu130, at an unknown distance from"),
    ],
)
def test_the_note_names_the_build_and_its_distance(choice, note):
    assert describe(BuildChoice(**{"version": "2.13.0"} | choice), "2.13.0+cu130") == f"Ran on {note} the merge base."


def diff_by_command(origin, command, host):
    (origin.root / "aten").mkdir()
    base = origin.commit({"build.py": BUILD, "aten/rule.cpp": "min"})
    head = origin.commit({"aten/rule.cpp": "max"})
    change = Change(base_commit=base, head_commit=head, base={}, head={}, changed=("aten/rule.cpp",))
    choice = BuildChoice(source="command", clone_url=origin.url)
    return diff_on_build(choice, BuildSettings(command=command), change, AMIN, host)


def test_a_build_that_fails_is_undecided_with_its_last_words(origin, tmp_path):
    report = diff_by_command(origin, "echo 'error: no compiler'; exit 1", Host(cache=tmp_path))
    assert report.verdict == "undecided"
    assert report.undecided_because == f"The build of {report.run.base[:7]} failed: error: no compiler"


@pytest.mark.slow
def test_a_fault_in_compiled_code_blocks_because_the_base_is_built_too(origin, tmp_path):
    require_sandbox()
    report = diff_by_command(origin, "$PYTHON build.py", Host(cache=tmp_path / "cache", launcher=Sandbox()))
    assert (report.verdict, report.uncovered_files) == ("fail", []), report.undecided_because
    assert report.run.head == origin.git("rev-parse", "HEAD")


@pytest.mark.slow
@pytest.mark.skipif("TORCH_WHEELS" not in os.environ, reason="set TORCH_WHEELS, as docs/builds.md shows")
@pytest.mark.parametrize("version", ["2.13.0", "2.14.1"])
def test_each_of_two_real_releases_gets_the_prs_that_start_from_it(origin, tmp_path, version):
    require_sandbox()
    folder, bases = Path(os.environ["TORCH_WHEELS"]), {}
    for wheel in sorted(folder.glob("torch-*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            origin.git("rm", "-rq", "--ignore-unmatch", "torch")
            archive.extractall(origin.root, [name for name in archive.namelist() if name.startswith(DTENSOR)])
            git_version = re.search("[0-9a-f]{40}", archive.read("torch/version.py").decode())[0]
        bases[wheel.name.split("-")[1].partition("+")[0]] = (git_version, origin.commit({}))
    base = bases[version][1]
    origin.git("checkout", "-q", base)
    head = origin.commit({RULES: (origin.root / RULES).read_text().replace(*WRONG_RULE)})
    change, host = read_change(origin.root, base, head), Host(cache=tmp_path / "cache", launcher=Sandbox())
    with Index(folder) as index:
        settings = BuildSettings(source="nightly", index_url=index.url)
        for wheel in list_wheels(index.url):
            # The wheel's own commit is PyTorch's. Ours with the same sources stands in for it from here on.
            git_version, ours = bases[wheel.version.base_version]
            assert built_from(wheel) == git_version
            Cache(host.cache).put(("built from", wheel.url), ours)
        assert index.bytes_served < 20 << 20
        choice = choose_build(settings, change, merge_base=base, clone_url=origin.url, git_env={}, cache=host.cache)
        report = diff_on_build(choice, settings, change, AMIN, host)
    assert (report.verdict, report.run.torch.partition("+")[0]) == ("fail", version), report.undecided_because
    assert report.notes == [f"Ran on torch {choice.version} from the package index, built at the merge base."]
