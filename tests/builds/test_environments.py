import socket
import subprocess
import threading
from pathlib import Path

import pytest

from shardbot.builds.environments import _is_lacking, built_python, installable, nightly_python
from shardbot.builds.kept import KeptEnvironments
from shardbot.builds.settings import BuildChoice, BuildSettings, NoBuildFits
from shardbot.errors import Cancelled
from shardbot.runner.host import Host
from shardbot.runner.sandbox import Sandbox
from tests.programs import require_sandbox

BUILD = """
import os, zipfile
os.mkdir("dist")
with zipfile.ZipFile("dist/torch-9-py3-none-any.whl", "w") as wheel:
    wheel.writestr("torch/__init__.py", f"__version__ = {open('number').read()!r}")
    wheel.writestr("startup.pth", "import os; print('ran at startup')")
    wheel.writestr("torch/../sitecustomize.py", "print('ran at startup')")
"""


def version_in(python):
    source = "import expecttest, torch; print(torch.__version__)"
    return subprocess.run([python, "-c", source], capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture
def sandboxed(tmp_path):
    require_sandbox()
    return Host(cache=tmp_path / "cache", launcher=Sandbox(hidden=[tmp_path / "cache"]))


def test_a_nightly_is_installed_once_and_has_what_torchs_test_helpers_need(index, tmp_path):
    index.publish("2.14.0.dev20260101+cpu", "a" * 40)
    index.publish("2.14.0.dev20260102+cpu", "b" * 40)
    for _ in range(2):
        settings, host = BuildSettings(index_url=index.url), Host(cache=tmp_path / "cache")
        with nightly_python("2.14.0.dev20260101+cpu", settings, host) as python:
            assert version_in(python) == "2.14.0.dev20260101+cpu"
        index.down = True


def test_a_failed_install_names_its_cause_keeps_the_password_and_leaves_nothing(index, tmp_path):
    index.publish("1.0", "a" * 40).write_text("not a zip file")
    settings = BuildSettings(index_url=index.url.replace("//", "//user:hunter2@"))
    with pytest.raises(OSError, match=r"pip could not install torch 1\.0: .*invalid") as raised:
        nightly_python("1.0", settings, Host(cache=tmp_path)).__enter__()
    assert "hunter2" not in str(raised.value)
    assert not [path for path in (tmp_path / "builds").iterdir() if path.is_dir()]


def test_a_nightly_whose_dependency_the_index_lacks_gives_way_to_the_next_but_an_outage_is_waited_out(index, tmp_path):
    needy = "Metadata-Version: 2.1\nName: torch\nVersion: 2.0\nRequires-Dist: triton==9\n"
    index.publish("2.0", "a" * 40, files={"torch-2.0.dist-info/METADATA": needy})
    settings, host = BuildSettings(index_url=index.url), Host(cache=tmp_path / "cache")
    older = BuildChoice(source="nightly", version="1.0")
    assert installable(BuildChoice(source="nightly", version="2.0", others=(older,)), settings, host) == older
    index.down = True
    assert not _is_lacking("ERROR: No matching distribution found for triton==9", settings)


def test_the_command_builds_the_commit_and_only_torch_is_taken_from_its_wheel(origin, sandboxed):
    commit = origin.commit({"build.py": BUILD, "number": "built"})
    origin.commit({"number": "later"})
    with built_python(origin.url, commit, BuildSettings(command="$PYTHON build.py"), sandboxed) as python:
        assert version_in(python) == "built"


def test_the_command_runs_in_the_sandbox(origin, sandboxed, tmp_path):
    (tmp_path / "secret").write_text("planted")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            f"cat {tmp_path}/secret": "No such file",
            "touch $PYTHON.planted": "Read-only",
            f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}": "Connection refused",
            f"mkdir dist; ln -s {tmp_path}/secret dist/torch-1.whl": "left 0 wheels",
            "mkdir dist; echo > dist/torch-1.whl": "damaged",
            "sleep 100": "ran for more than 3 s",
        }
        for command, said in attempts.items():
            settings = BuildSettings(command=command, command_seconds=3)
            with pytest.raises(NoBuildFits, match=said):
                built_python(origin.url, origin.commits[0], settings, sandboxed).__enter__()


def test_a_build_can_be_cancelled(origin, sandboxed):
    threading.Timer(1, sandboxed.cancelled.set).start()
    with pytest.raises(Cancelled):
        built_python(origin.url, origin.commits[0], BuildSettings(command="sleep 100"), sandboxed).__enter__()


def test_the_least_recently_used_environments_go_first_but_never_one_in_use(tmp_path):
    store = KeptEnvironments(tmp_path, limit_bytes=250_000)

    def make(path):
        (path / "torch").write_bytes(b"x" * 100_000)

    def use(*keys):
        for key in keys:
            with store.environment(key, make):
                threading.Event().wait(0.02)
        return {path.name for path in tmp_path.iterdir() if path.is_dir()}

    Path(tmp_path, "half-made").mkdir()
    assert use("a", "b", "a", "c") == {"a", "c"}
    with store.environment("a", make):
        assert use("d", "e") == {"a", "d", "e"}
    assert use("e") == {"d", "e"}
