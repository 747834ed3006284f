import subprocess

import pytest

from tests.builds.index import Index


class Origin:
    """A repository whose main has `commits`, oldest first."""

    def __init__(self, root):
        self.root, self.url = root, root.as_uri()
        root.mkdir()
        self.git("init", "-q", "-b", "main")
        self.git("config", "uploadpack.allowFilter", "true")
        self.commits = [self.commit({"number": str(number)}) for number in range(12)]

    def git(self, *arguments):
        command = ["git", "-C", self.root, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self, files):
        for name, text in files.items():
            (self.root / name).write_text(text)
        self.git("add", "-A")
        self.git("commit", "-q", "-m", "Change")
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path / "origin")


@pytest.fixture
def index(tmp_path):
    with Index(tmp_path / "wheels") as served:
        yield served
