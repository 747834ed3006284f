"""A git repository shaped like PyTorch's, holding the installed torch's DTensor sources."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

TORCH = Path(importlib.util.find_spec("torch").origin).parent


class Checkout:
    def __init__(self, root):
        self.root = Path(root)
        dtensor = "distributed/tensor"
        shutil.copytree(TORCH / dtensor, self.root / "torch" / dtensor, ignore=shutil.ignore_patterns("__pycache__"))
        self.git("init", "-q", "-b", "main")
        self.base = self.commit("Start from the installed torch")

    def git(self, *arguments):
        command = ["git", "-C", self.root, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def edit(self, path, old, new):
        text = (self.root / path).read_text()
        assert text.count(old) == 1, f"{old!r} occurs {text.count(old)} times in {path}"
        self.write(path, text.replace(old, new))

    def commit(self, message="Change"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")
