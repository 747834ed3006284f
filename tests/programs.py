"""Programs that some tests need. A developer may lack one; CI may not."""

import os

import pytest

from shardbot.runner.sandbox import Sandbox


def require(available, reason):
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require_sandbox():
    problem = Sandbox().problem()
    require(problem is None, problem)
