"""The jobs that run torch: the review of a PR, and the audit of a nightly."""

import contextlib
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import tenacity

from shardbot import machine
from shardbot.actions.workflow import AssignedReview, Assignment, Workflow
from shardbot.builds.environments import installable, nightly_python
from shardbot.builds.index import list_wheels
from shardbot.builds.settings import NoBuildFits
from shardbot.errors import Outage, UsageError
from shardbot.gate.results import keeping
from shardbot.github.connection import GitHubError, Unavailable
from shardbot.github.mirror import Mirror
from shardbot.options import Options
from shardbot.review import diff
from shardbot.review.on_build import diff_on_build
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.settings import Settings
from shardbot.watcher import Watcher
from shardbot_validator.protocol.report import Report

# This job may not write, so a block shows only once it has ended. It goes on for this long, to find what else blocks.
AFTER_A_BLOCK_SECONDS = 300.0
ASK_GITHUB_SECONDS = 120.0
_OUTAGE_SECONDS = 3600


@dataclass
class Review:
    """One review of an assignment. It stops itself: a job that GitHub cancels stays on the commit, and stops merges."""

    workflow: Workflow
    assignment: Assignment
    assigned: AssignedReview
    save: Callable[[Report], None]
    _blocked_at: float = math.inf
    _asked_at: float = -math.inf

    def run(self) -> Report:
        """What goes wrong is in the report, so that the PR is told why."""
        if reason := self._reason_to_stop():  # It may have waited long for a runner.
            return self.assignment.commits.not_validated(reason)
        watcher = Watcher(
            commits=self.assignment.commits,
            seconds=self.workflow.settings.run_timeout_seconds,
            keep=self._keep,
            unfinished="The review job ended before the review did",
            reason_to_stop=self._reason_to_stop,
            stopped=self.save,
        )
        try:
            report = self._compare(watcher)
        except (UsageError, NoBuildFits, GitHubError, OSError) as error:
            report = self.assignment.commits.not_validated(str(error))
        return keeping(watcher.confirmed, report)

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((Outage, Unavailable)),
        wait=tenacity.wait_exponential(max=60),
        stop=tenacity.stop_after_delay(_OUTAGE_SECONDS),
        reraise=True,
    )
    def _compare(self, watcher: Watcher) -> Report:
        settings, client, commits = self.workflow.settings, self.workflow.client, self.assignment.commits
        options = self.workflow.policy.options(self.assigned.command)
        with _this_machine(settings, options) as (options, host), tempfile.TemporaryDirectory() as folder:
            change, build = Mirror(Path(folder), client).sources(commits, settings.build, cache=host.cache)

            def review(host: Host) -> Report:
                return diff_on_build(installable(build, settings.build, host), settings.build, change, options, host)

            return watcher.run(review, host)

    def _keep(self, confirmed: Report) -> None:
        self._blocked_at = min(self._blocked_at, time.monotonic())
        self.save(confirmed)

    def _reason_to_stop(self) -> str | None:
        now = time.monotonic()
        if now - self._blocked_at > AFTER_A_BLOCK_SECONDS and not self.assignment.has_waivers:
            return "The review was stopped early, to show what blocks"
        if now - self._asked_at > ASK_GITHUB_SECONDS:
            self._asked_at = now
            with contextlib.suppress(GitHubError):
                record = self.workflow.ledger.read(self.assignment.name)
                if record and all(result.id != self.assigned.id for result in record.state.results):
                    return "The PR was closed, or has a newer commit or a newer run"
        return None


def audit_nightly(settings: Settings, ops: tuple[str, ...]) -> Report:
    """The newest wheel on the index against the one before it, on `ops` or else on the whole registry."""
    versions = [str(wheel.version) for wheel in list_wheels(settings.build.index_url)[:2]]
    if len(versions) < 2:
        raise UsageError(f"an audit needs two wheels of torch for this Python, and the index has {len(versions)}")
    wanted = Options(ops=ops, all_registered=not ops, exhaustive=True, losses_block=settings.losses_block)
    with (
        _this_machine(settings, wanted) as (options, host),
        nightly_python(versions[0], settings.build, host) as newest,
        nightly_python(versions[1], settings.build, host) as previous,
    ):
        return diff.diff_builds(previous, newest, options, host)


@contextlib.contextmanager
def _this_machine(settings: Settings, options: Options) -> Iterator[tuple[Options, Host]]:
    with machine.claim_gpu(settings.device) as gpu:
        host = machine.host(settings, gpu, hidden=())
        yield replace(options, device="cpu" if gpu is None else "cuda"), host
    Cache(host.cache).trim()
