"""The jobs that run torch: the review of a PR, and the audit of a nightly."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import tenacity

from shardbot import machine
from shardbot.actions.workflow import Plan, Workflow
from shardbot.builds.choose import choose_build
from shardbot.builds.environments import nightly_python
from shardbot.builds.index import list_wheels
from shardbot.builds.settings import NoBuildFits
from shardbot.errors import Cancelled, Outage, UsageError
from shardbot.gate.commands import Validate
from shardbot.gate.results import incomplete, keeping, timed_out
from shardbot.github.connection import GitHubError, Unavailable
from shardbot.github.mirror import Mirror
from shardbot.options import Options
from shardbot.review import diff
from shardbot.review.on_build import diff_on_build
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.settings import Settings
from shardbot_validator.protocol.report import Report

# This job may not write, so a block shows only once it has ended. It goes on for this long, to find what else blocks.
AFTER_A_BLOCK_SECONDS = 300.0
ASK_GITHUB_SECONDS = 120.0
_OUTAGE_SECONDS = 3600
_WATCH_SECONDS = 0.2


@dataclass
class Review:
    """One review of a plan. `save` gets what is confirmed as it comes, since the job may be ended at any time."""

    workflow: Workflow
    plan: Plan
    command: Validate
    save: Callable[[Report], None]
    _confirmed: Report | None = None
    _blocked_at: float | None = None
    _stopped_with: Report | None = None
    _cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self) -> Report:
        """What goes wrong is in the report, so that the PR is told why."""
        patiently = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((Outage, Unavailable)),
            wait=tenacity.wait_exponential(max=60),
            stop=tenacity.stop_after_delay(_OUTAGE_SECONDS),
            reraise=True,
        )
        try:
            report = patiently(self._compare)
        except Cancelled:
            assert self._stopped_with
            report = self._stopped_with
        except (UsageError, NoBuildFits, GitHubError, OSError) as error:
            report = self.plan.commits.not_validated(str(error))
        return keeping(self._confirmed, report)

    def _compare(self) -> Report:
        settings, client, commits = self.workflow.settings, self.workflow.client, self.plan.commits
        options = self.workflow.policy.options(self.command)
        with _this_machine(settings, options) as (options, host), tempfile.TemporaryDirectory() as folder:
            change = Mirror(Path(folder), client).read(commits)
            origin, env = client.about().clone_url, client.git_env()
            build = choose_build(
                settings.build, change, merge_base=commits.trunk, clone_url=origin, git_env=env, cache=host.cache
            )
            with self._watched():
                host = replace(host, cancelled=self._cancelled, found=self._found)
                return diff_on_build(build, settings.build, change, options, host)

    def _found(self, partial: Report) -> None:
        cut_short = incomplete(partial, "The review job ended before the review did")
        self._confirmed, self._blocked_at = keeping(self._confirmed, cut_short), self._blocked_at or time.monotonic()
        self.save(self._confirmed)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """The review stops itself. GitHub could do it, but a cancelled job stays on the commit and stops merges."""
        over, started = threading.Event(), time.monotonic()
        limit, commits = self.workflow.settings.run_timeout_seconds, self.plan.commits

        def watch() -> None:
            asked_at = started
            while not (over.wait(_WATCH_SECONDS) or self._stopped_with):
                now = time.monotonic()
                if now - started > limit:
                    self._stop(timed_out(commits, limit))
                elif self._blocked_at and not self.plan.has_waivers and now - self._blocked_at > AFTER_A_BLOCK_SECONDS:
                    self._stop(commits.not_validated("The review was stopped early, to show what blocks"))
                elif now - asked_at > ASK_GITHUB_SECONDS:
                    asked_at = now
                    if self._is_overtaken():
                        self._stop(commits.not_validated("The PR was closed, or has a newer commit"))

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _stop(self, report: Report) -> None:
        self._stopped_with = report
        self._cancelled.set()

    def _is_overtaken(self) -> bool:
        try:
            pull = self.workflow.open_pull(self.plan.name)
        except GitHubError:
            return False
        return pull is None or pull.head.sha != self.plan.commits.head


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
