"""Programs that a user's machine may lack. CI installs them, so there a missing one is a failure."""

import os

import pytest


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def require_npm_package(path):
    require(path.exists(), "the packages that `npm install --prefix tests` installs")
