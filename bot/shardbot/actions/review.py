"""The jobs that run torch: the review of a PR, and the audit of a nightly."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardbot import machine
from shardbot.actions.workflow import Plan, Workflow
from shardbot.builds.choose import choose_build
from shardbot.builds.environments import nightly_python
from shardbot.builds.index import list_wheels
from shardbot.builds.settings import NoBuildFits
from shardbot.errors import UsageError
from shardbot.github.connection import GitHubError
from shardbot.github.mirror import Mirror
from shardbot.options import Options
from shardbot.review import diff
from shardbot.review.on_build import diff_on_build
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.settings import Settings
from shardbot_validator.report import Report


def review_plan(workflow: Workflow, plan: Plan) -> Report:
    """What goes wrong is in the report, so that the PR is told why."""
    settings, client = workflow.settings, workflow.client
    options = plan.command.options(xfails_block=settings.xfails_block)
    try:
        with _this_machine(settings, options) as (options, host), tempfile.TemporaryDirectory() as folder:
            change = Mirror(Path(folder), client).read(plan.commits)
            origin = client.about().clone_url
            trunk = plan.commits.trunk
            build = choose_build(
                settings.build, change, merge_base=trunk, clone_url=origin, git_env=client.git_env(), cache=host.cache
            )
            return diff_on_build(build, settings.build, change, options, host)
    except (UsageError, NoBuildFits, GitHubError, OSError) as error:
        return plan.commits.not_validated(str(error))


def audit_nightly(settings: Settings, ops: tuple[str, ...]) -> Report:
    """The newest wheel on the index against the one before it, on `ops` or else on the whole registry."""
    versions = [str(wheel.version) for wheel in list_wheels(settings.build.index_url)[:2]]
    if len(versions) < 2:
        raise UsageError(f"an audit needs two wheels of torch for this Python, and the index has {len(versions)}")
    with (
        _this_machine(settings, Options(ops=ops, all_registered=not ops)) as (options, host),
        nightly_python(versions[0], settings.build, host) as newest,
        nightly_python(versions[1], settings.build, host) as previous,
    ):
        return diff.diff_builds(previous, newest, options, host)


@contextlib.contextmanager
def _this_machine(settings: Settings, options: Options) -> Iterator[tuple[Options, Host]]:
    with machine.claim_gpu(settings.device) as gpu:
        host = Host(launcher=machine.launcher(settings, gpu, hidden=()))
        yield replace(options, device="cpu" if gpu is None else "cuda"), host
    Cache(host.cache).trim()
