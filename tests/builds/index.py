"""A package index on loopback, small wheels of torch to put on it, and the commits that nightlies are cut from."""

import re
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name


def write_wheel(folder, version, git_version, *, tag="py3-none-any", files=None):
    """A real wheel of a torch that has only its version, or `files` too."""
    about = f"torch-{version}.dist-info"
    members = {
        "torch/__init__.py": "from torch.version import __version__\n",
        "torch/version.py": f"__version__ = '{version}'\ngit_version = '{git_version}'\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        f"{about}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **(files or {}),
    }
    members = {name: text for name, text in members.items() if text is not None}
    path = Path(folder, f"torch-{version}-{tag}.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in members.items():
            wheel.writestr(name, text)
        wheel.writestr(f"{about}/RECORD", "".join(f"{name},,\n" for name in [*members, f"{about}/RECORD"]))
    return path


def cut_nightly(git, commit):
    """The `git_version` of a nightly of `commit`, made as PyTorch makes it. `git(*arguments)` gives git's output."""
    nightly = git("commit-tree", f"{commit}^{{tree}}", "-m", f"2026-01-01 nightly release ({commit})")
    git("update-ref", f"refs/nightlies/{nightly}", nightly)
    return nightly


class Index:
    """A context manager that serves the wheels in `folder` at `url`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.ranges = True
        self.down = False
        self.bytes_served = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.index = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/simple"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def publish(self, version, git_version, *, runs=False, **options):
        """With `runs`, the environment made from the wheel falls through to the installed torch, and can validate."""
        hollow = {"files": {"torch/__init__.py": None}} if runs else {}
        return write_wheel(self.folder, version, git_version, **hollow | options)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server.index
        kind, _, name = unquote(self.path).strip("/").partition("/")
        wheels = {path.name: path for path in index.folder.glob("*.whl")}
        listed = [wheel for wheel in wheels if canonicalize_name(wheel.partition("-")[0]) == name]
        if index.down:
            self.send_error(503)
        elif kind == "simple" and listed:
            page = "".join(f'<a href="../../files/{quote(wheel)}">{wheel}</a>' for wheel in listed).encode()
            self._start(200, len(page), {"Content-Type": "text/html"})
            self.wfile.write(page)
        elif kind == "files" and name in wheels:
            self._send_file(wheels[name], index)
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def _send_file(self, path, index):
        size = path.stat().st_size
        asked = index.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        first, last = (int(asked[1]), min(int(asked[2]), size - 1)) if asked else (0, size - 1)
        length = last + 1 - first
        self._start(206 if asked else 200, length, {"Content-Range": f"bytes {first}-{last}/{size}"} if asked else {})
        if self.command == "GET":
            index.bytes_served += length
            with path.open("rb") as file:
                file.seek(first)
                self.wfile.write(file.read(length)) if asked else shutil.copyfileobj(file, self.wfile)

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass
