"""Both routes' real jobs, with a scheduler that a test controls in place of DBOS's and GitHub's."""

import contextlib
import json
import logging
import tempfile
import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import structlog
import tenacity

from shardbot.actions import review as actions_review
from shardbot.actions import update as actions_update
from shardbot.actions.plan import plan_run
from shardbot.actions.publish import publish_reports
from shardbot.actions.workflow import Workflow, report_file
from shardbot.builds.settings import BuildChoice
from shardbot.github import connection
from shardbot.github.client import Client
from shardbot.github.mirror import Mirror
from shardbot.render.github import comment
from shardbot.reports.as_json import dump_report
from shardbot.reports.verdict import decide
from shardbot.review import diff
from shardbot.runner.host import Host
from shardbot.service import publish, queues, worker
from shardbot.service.coordinator import Coordinator
from shardbot.service.database import open_database
from shardbot.service.fetch import fetch
from shardbot.service.listener import Listener
from shardbot.service.store import Store
from shardbot.service.tables import metadata
from shardbot.service.timers import sweep
from shardbot.service.update import update
from shardbot.settings import Settings
from shardbot.trees.changes import Change
from shardbot_validator.protocol.report import Report, Run
from shardbot_validator.protocol.report.findings import Finding, OpResult
from tests.actions.runner import start_workflow_run
from tests.gate.any_order.github import GitHubInMemory

OPS, HIDDEN_OP = ("amin", "prod"), "cumsum"
"""A full review checks the first two. The last is checked only when a command names it."""
SETTINGS = Settings(mode="blocking", repositories="example/pytorch", webhook_secret="secret", commands_per_hour=1000)
_MOST_JOBS = 2000


class Killed(BaseException):
    """The process is gone, so no handler of errors may see this."""


@dataclass(eq=False)
class Job:
    work: Callable[[], None]
    is_review: bool = False
    line: object = None
    """The jobs of one line run one at a time, in order."""
    is_running: bool = False


class Route:
    current = None

    def __init__(self, login, chance, folder):
        self.github, self.chance, self.folder = GitHubInMemory(login), chance, folder
        self.github.on_delivery, self.github.before_request = self.receive, self._before_request
        self.jobs, self.jobs_run, self.overlap = [], 0, 0.0
        self.requests_until_killed = None

    def step(self, *, reviews=True):
        """Run one job that is ready. False if there is none."""
        first = {job.line or job: job for job in reversed(self.jobs)}
        if not (ready := [job for job in first.values() if not job.is_running and (reviews or not job.is_review)]):
            return False
        Route.current, job = self, self.pick(ready)
        job.is_running, self.jobs_run = True, self.jobs_run + 1
        try:
            job.work()
            self.jobs.remove(job)
        except Killed:
            self.restart()
        job.is_running = False
        return True

    def pick(self, ready):
        return self.chance.choice(ready)

    def drain(self, *, reviews):
        start = self.jobs_run
        while self.step(reviews=reviews):
            assert self.jobs_run - start < _MOST_JOBS, "the jobs never end"

    def _before_request(self, verb):
        self.maybe_die()
        is_alone = sum(job.is_running for job in self.jobs) == 1
        if is_alone and self.chance.random() < self.overlap and self.may_overlap(verb):
            self.step()

    def maybe_die(self):
        if self.requests_until_killed is not None and any(job.is_running for job in self.jobs):
            self.requests_until_killed -= 1
            if self.requests_until_killed < 0:
                self.requests_until_killed = None
                raise Killed

    def restart(self):
        """The job stays, and is run again."""


class App(Route):
    _engine = None

    def __init__(self, chance, folder):
        super().__init__("shardbot[bot]", chance, folder)
        App._engine = engine = App._engine or open_database("sqlite://")
        with engine.begin() as database:
            for table in metadata.sorted_tables:
                database.execute(table.delete())
        self.store, self.loss, self._ids = Store(engine), 0.0, set()
        self.queues = queues.Queues.__new__(queues.Queues)
        self.queues._enqueue = self._enqueue
        self.restart()
        self.sweep()

    def restart(self):
        as_app = connection.TokenConnection(self.github.url, "token", login=self.github.login)
        shared = {"settings": SETTINGS, "store": self.store, "queues": self.queues}
        self.coordinator = Coordinator(connection=as_app, **shared)
        self.worker = worker.Worker(id="worker", device="cpu", host=Host(cache=self.folder), **shared)

    def receive(self, delivery):
        for _ in range(self.chance.choices([0, 1, 2], [self.loss, 1, self.loss])[0]):
            Listener(self.coordinator)._store(delivery.event, delivery.id, json.dumps(delivery.payload).encode())

    def _enqueue(self, kind, key, queue, partition, *arguments, delay=0):
        work = {
            "look": lambda fields: update(self.coordinator, queues._read_update(fields)),
            "fetch": lambda *arguments: fetch(self.coordinator, *arguments),
            "review": lambda *arguments: self.worker.review(*arguments),
        }[kind]
        if (kind, key) not in self._ids:
            self._ids.add((kind, key))
            self.jobs.append(Job(partial(work, *arguments), kind == "review", partition if kind == "look" else None))

    def may_overlap(self, verb):
        return not any(lock.locked() for lock in publish._CHECK_LOCKS)

    def sweep(self):
        Route.current = self
        sweep(self.coordinator, self.github.repository)

    def catch_up(self, *, reviews):
        self.drain(reviews=reviews)
        self.github.faults.clear()
        self.sweep()
        self.drain(reviews=reviews)


class Actions(Route):
    def __init__(self, chance, folder):
        super().__init__("github-actions[bot]", chance, folder)
        self.github.refuses_conclusions = chance.random() < 0.2

    def receive(self, delivery):
        if run := start_workflow_run(self.github, delivery):
            attempts = iter(range(1, 100))
            self.jobs.append(Job(lambda: self._plan(run, next(attempts), delivery)))

    def _workflow(self, run, attempt):
        client = Client(connection.TokenConnection(self.github.url, "token"), self.github.repository)
        return Workflow(SETTINGS, client, run.id, attempt, "")

    def _plan(self, run, attempt, delivery):
        workflow = partial(self._workflow, run, attempt)
        if not (assignment := plan_run(workflow(), delivery.event, json.dumps(delivery.payload).encode())):
            run.conclusion = "success"
            return
        folder = Path(tempfile.mkdtemp(dir=self.folder))

        def review():
            for index, assigned in enumerate(assignment.reviews):
                save = partial(_save, report_file(folder, index))
                save(actions_review.Review(workflow(), assignment, assigned, save).run())
            self.jobs.append(Job(publish, line=assignment.name))

        def publish():
            publish_reports(workflow(), assignment, folder)
            run.conclusion = "success"

        self.jobs.append(Job(review, is_review=True))

    def may_overlap(self, verb):
        """A job waits a moment after it writes, so none begins and ends between another's last read and its write."""
        return verb == "GET"

    def catch_up(self, *, reviews):
        self.drain(reviews=reviews)
        self.github.faults.clear()


def _save(file, report):
    file.write_text(dump_report(report))


def _sources(mirror, commits, settings, *, cache):
    github = Route.current.github
    files = github.commits[commits.head].files
    head = {path: files[path].encode() for _, path in github.changes(commits.base, commits.head) if path in files}
    return Change(
        base_commit=commits.base, head_commit=commits.head, base={}, head=head, changed=tuple(head)
    ), BuildChoice()


def _review(change, options, host):
    """A file's line is `undecided`, or `wrong OP CAUSE`. Each commit shows a fault with other placements."""
    lines = [line.split() for text in change.head.values() for line in text.decode().splitlines()]
    run = Run(command="diff", base=change.base_commit, head=change.head_commit)
    if ["undecided"] in lines:
        return Report(verdict="undecided", undecided_because="the head does not import", run=run)
    ops, dim = options.ops or OPS, zlib.crc32(change.head_commit.encode()) % 9
    findings = [
        Finding(
            id=cause,
            op=f"aten.{op}.default",
            kind="incorrect",
            rule=f"S({dim}) -> P({cause})",
            change="new",
            blocking=True,
        )
        for op, cause in (words[1:] for words in lines if words[0] == "wrong")
        if op in ops
    ]
    report = decide(
        Report(verdict="pass", run=run, ops=[OpResult(op=f"aten.{op}.default") for op in ops], findings=findings)
    )
    if findings:
        host.found(report)
    Route.current.maybe_die()
    return report


def _remembering(render):
    """A report is worded again at each update, and that is a good part of a history's time."""
    texts = {}

    def remembered(*arguments, **options):
        if (key := repr((arguments, options))) not in texts:
            texts[key] = render(*arguments, **options)
        return texts[key]

    return remembered


@contextlib.contextmanager
def in_process():
    """GitHub is the current route's, the review is scripted, and nothing sleeps or logs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "Github", lambda **_: Route.current.github)
        patch.setattr(comment, "_render", _remembering(comment._render))
        patch.setattr(Mirror, "sources", _sources)
        patch.setattr(diff, "diff_change", _review)
        patch.setattr(actions_review, "_this_machine", lambda _, options: contextlib.nullcontext((options, Host())))
        patch.setattr(actions_update, "SETTLE_SECONDS", 0)
        patch.setattr(worker, "_STOP_SECONDS", 0)
        patch.setattr(tenacity.nap, "time", types.SimpleNamespace(sleep=lambda seconds: None))
        logging_before = structlog.get_config()
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
        try:
            yield
        finally:
            structlog.configure(**logging_before)
