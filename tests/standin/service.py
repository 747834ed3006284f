"""The real `shardbot serve` and `shardbot worker`, as processes that talk to the stand-in."""

import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.standin import eventually

ROOT = Path(__file__).parents[2]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment(settings):
    """Ours without its own settings, and with `settings` as variables."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SHARDBOT_")}
    wanted = {"cache": os.environ.get("SHARDBOT_CACHE", ""), "config": os.devnull} | settings
    return kept | {f"SHARDBOT_{name.upper().removeprefix('SHARDBOT_')}": str(value) for name, value in wanted.items()}


class Process:
    """A context manager. `module` is what to run in place of `shardbot`."""

    ready = '"worker ready"'

    def __init__(self, arguments, folder, settings, *, module="shardbot"):
        self.command = [sys.executable, "-m", module, *arguments]
        self.settings = settings
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log_file = self.folder / f"{arguments[0]}-{uuid.uuid4().hex[:6]}.log"
        self.log_file.touch()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        before = self.log().count(self.ready)
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(self.command, env=environment(self.settings), cwd=ROOT, stderr=log)
        try:
            self.until(lambda: self.log().count(self.ready) > before)
        except BaseException:
            self.kill()
            raise

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return self.log_file.read_text()

    def until(self, condition, *, timeout=120):
        """The first true value of `condition()`. If the process ends first, or time runs out, its log is shown."""
        try:
            value = eventually(lambda: self.process.poll() is not None or condition(), timeout=timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.log()[-5000:]}") from None
        if self.process.poll() is not None:
            raise RuntimeError(f"shardbot ended with status {self.process.returncode}:\n{self.log()[-5000:]}")
        return value


class Service(Process):
    """`shardbot serve`, set up as the App of `github`."""

    ready = '"listening"'

    def __init__(self, github, folder, *arguments, module="shardbot", **settings):
        port = free_port()
        self.github = github
        self.url = f"http://127.0.0.1:{port}"
        github.webhook_url = f"{self.url}/webhook"
        self._metrics_url = f"http://127.0.0.1:{(metrics_port := free_port())}/metrics"
        own = {"port": port, "metrics_port": metrics_port, "public_url": self.url, "state_dir": Path(folder, "state")}
        super().__init__(["serve", *arguments], folder, github.settings() | own | settings, module=module)

    def request(self, path, body=None, headers=None):
        """The status, the text and the headers of the answer."""
        try:
            response = _DIRECT.open(urllib.request.Request(self.url + path, body, headers or {}), timeout=60)
        except urllib.error.HTTPError as refused:
            response = refused
        with response:
            return response.status, response.read().decode(), response.headers

    def metric(self, name, **labels):
        with _DIRECT.open(self._metrics_url, timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def settle(self, timeout=120, **queue):
        """Wait until there is no job left, in any queue or in `queue=...`. A job queues the next before it ends."""
        self.until(lambda: self.metric("shardbot_jobs", **queue) == 0, timeout=timeout)

    def check(self, head):
        """The check on `head`, once all is done."""
        self.settle()
        return self.github.check_on(head)

    def reach(self, pause):
        """Wait until a review is held at `pause`, and all else is done."""
        self.until(pause.workers)
        self.settle(queue="looks")

    def report(self, number):
        """The text of the one report comment, once all is done."""
        self.settle()
        [comment] = self.github.bot_comments(number)
        return comment["body"]

    def replies(self, number, comment_id):
        return [reply["body"] for reply in self.github.bot_comments(number, f"<!-- shardbot reply {comment_id}-")]

    def ask(self, number, text, *, timeout=120, **who):
        """Comment on a PR, and return the bot's one reply."""
        comment_id = self.github.comment(number, text, **who)
        self.until(lambda: self.replies(number, comment_id), timeout=timeout)
        self.settle(queue="looks")
        [reply] = self.replies(number, comment_id)
        return reply.partition("\n")[2]
