import os
import subprocess

import pytest

from tests.adopt.rehearsal import manifest_routes
from tests.standin import StandIn


@pytest.fixture
def github(tmp_path, monkeypatch):
    """A stand-in, seen from an empty folder with no settings and no browser."""
    for name in [
        *(name for name in os.environ if name.startswith("SHARDBOT_")),
        "BROWSER",
        "DISPLAY",
        "WAYLAND_DISPLAY",
    ]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SHARDBOT_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q", "-b", "main", "origin"], check=True)
    with StandIn(tmp_path / "origin", routes=manifest_routes({})) as github:
        github.set_branch("main", github.commit(None, {"README.md": ""}))
        yield github
