"""A review on the build that was chosen for a PR, with a note that tells readers which it was."""

from dataclasses import replace

from shardbot.builds.environments import built_python, nightly_python
from shardbot.builds.settings import BuildChoice, BuildSettings, NoBuildFits
from shardbot.options import Options
from shardbot.review import diff
from shardbot.runner.host import Host
from shardbot.trees.changes import Change
from shardbot_validator.protocol.report import Report, Run


def diff_on_build(choice: BuildChoice, settings: BuildSettings, change: Change, options: Options, host: Host) -> Report:
    """`diff_change` on the build that was chosen, with a note that names it."""
    if choice.source == "command":
        return _diff_of_two_builds(choice.clone_url, settings, change, options, host)

    def noted(report: Report) -> Report:
        return replace(report, notes=[describe(choice, report.run.torch), *report.notes])

    noting = replace(host, found=lambda partial: host.found(noted(partial)))
    if choice.source == "nightly":
        with nightly_python(choice.version, settings, host) as python:
            return noted(diff.diff_change(change, options, replace(noting, python=python)))
    return noted(diff.diff_change(change, options, noting))


def _diff_of_two_builds(
    clone_url: str, settings: BuildSettings, change: Change, options: Options, host: Host
) -> Report:
    """The base is built too: on the head's build it would share the PR's faults, and they would pass as old."""
    base, head = change.base_commit, change.head_commit
    assert head

    def noted(report: Report) -> Report:
        note = "This PR changes compiled code, so its base and its head were both built from source."
        return replace(report, run=replace(report.run, base=base, head=head), notes=[note, *report.notes])

    try:
        with built_python(clone_url, base, settings, host) as old, built_python(clone_url, head, settings, host) as new:
            return noted(diff.diff_builds(old, new, options, replace(host, found=lambda it: host.found(noted(it)))))
    except NoBuildFits as error:
        return Report(verdict="undecided", undecided_because=str(error), run=Run(command="diff", base=base, head=head))


def describe(choice: BuildChoice, ran_on: str) -> str:
    """The note. A worker's installed torch need not be the one that the coordinator measured."""
    if choice.source == "nightly":
        build = f"Ran on torch {choice.version} from the package index"
    else:
        build = f"Ran on the installed torch {ran_on}".strip()
    same = choice.source == "nightly" or ran_on.partition("+")[0] == choice.version.partition("+")[0]
    if choice.behind is None or not same:
        return f"{build}, at an unknown distance from the merge base."
    sides = [(choice.behind, "behind"), (choice.ahead, "ahead of")]
    apart = " and ".join(f"{count} commit{'s' * (count > 1)} {side}" for count, side in sides if count)
    return f"{build}, {apart or 'built at'} the merge base."
