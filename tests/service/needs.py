"""What these tests need beyond Python: GitHub's description and emulator from npm, and PostgreSQL."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.programs import require
from tests.standin.service import free_port


def require_npm_package(path):
    require(path.exists(), "run `npm install --prefix tests`")


class Postgres:
    """A server of its own, on loopback, that lasts as long as the context."""

    def __enter__(self):
        found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
        require(found, "PostgreSQL is not installed")
        self._pg_ctl = found
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        self._folder = tempfile.mkdtemp(prefix="shardbot-postgres-")
        if self._user:
            shutil.chown(self._folder, self._user)
        self._port = free_port()
        self.password = "database-password"
        self.url = f"postgresql://bot:{self.password}@127.0.0.1:{self._port}/postgres"
        self._control("init", "-o", "--username=bot --auth=trust --encoding=UTF8 --no-sync")
        self.start()
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -F"
        self._control("start", "--log", f"{self._folder}/log", "-o", options)

    def stop(self):
        self._control("stop", "--mode=fast")

    def run(self, program, *arguments, stdin=None):
        """The output of one of PostgreSQL's client programs."""
        command = [Path(self._pg_ctl).resolve().with_name(program), *arguments, self.url]
        return subprocess.run(command, input=stdin, check=True, capture_output=True, text=True).stdout

    def _control(self, *arguments):
        command = [self._pg_ctl, *arguments, "--silent", "--pgdata", f"{self._folder}/data"]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)
