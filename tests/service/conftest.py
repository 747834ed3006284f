import os
import subprocess

import pytest

from tests.standin import StandIn, openapi


@pytest.fixture(scope="module")
def github(tmp_path_factory):
    """A stand-in with a tiny repository. Afterwards, all that was said to it is held to GitHub's description."""
    folder = tmp_path_factory.mktemp("origin")
    subprocess.run(["git", "init", "-q", "-b", "main", folder], check=True)
    with StandIn(folder) as github:
        github.set_branch("main", github.commit(None, {"torch/distributed/tensor/rules.py": "", "README.md": ""}))
        yield github
    if openapi.DESCRIPTION.exists() or os.environ.get("CI") == "true":
        assert {problem for exchange in github.exchanges for problem in openapi.violations(exchange)} == set()
