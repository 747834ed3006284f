"""PRs for the scripted review, and the processes that run it."""

import uuid

from tests.standin.ghstack import Ghstack
from tests.standin.service import Process, Service

RULES = "torch/distributed/tensor/rules.py"
SCRIPTED = "tests.service.scripted"


def scripted_service(github, folder, *arguments, **settings):
    return Service(github, folder, *arguments, module=SCRIPTED, **{"mode": "blocking", "sandbox": "off"} | settings)


def scripted_worker(postgres, folder, *arguments, **settings):
    """It is given no key, no address of GitHub and no folder of the coordinator's."""
    own = {"database_url": postgres.url, "sandbox": "off", "cache": folder / "cache"}
    return Process(["worker", *arguments], folder, own | settings, module=SCRIPTED)


def commit(github, *script, parent="main"):
    return github.commit(parent, script_files(*script))


def open_pull(github, *script, **options):
    """The PR's number and its head."""
    head = commit(github, *script)
    return github.open_pull(head, **options), head


def push(github, number, *script):
    """A force push: the new head is no descendant of the old."""
    github.push(number, head := commit(github, *script))
    return head


class Pause:
    """As a line of a script, it holds the review until `end()`."""

    def __init__(self, folder):
        self._file = folder / f"pause-{uuid.uuid4().hex}"
        self.line = f"wait {self._file}"
        self.after_faults = f"linger {self._file}"

    def workers(self):
        """The process IDs of those that have reached it."""
        return {int(path.name.rpartition("-")[2]) for path in self._file.parent.glob(f"{self._file.name}.*")}

    def end(self):
        self._file.touch()

    def again(self):
        for file in self._file.parent.glob(f"{self._file.name}*"):
            file.unlink()


def script_files(*script):
    return {RULES: "\n".join([*script, f"# {uuid.uuid4()}"])}


def open_stack(github, lower_script, upper_files, *, direct=False, **lower_options):
    """Two PRs as ghstack makes them, the upper one announced first. Returns the lower's number and the upper's head."""
    stack = Ghstack(github, direct=direct)
    lower = stack.add(script_files(*lower_script) | {"torch/helper.py": "from below"}, **lower_options)
    upper = stack.add(upper_files)
    stack.submit(top_first=True)
    return lower, stack.head(upper)
