"""The bot's short texts. `name` is what the bot is called in commands."""

from collections.abc import Sequence
from typing import NamedTuple

from shardbot.render.text import code, inline


class Status(NamedTuple):
    """Where a PR stands while it has no report to show."""

    icon: str
    title: str
    text: str

    @property
    def markdown(self) -> str:
        return f"### {self.icon} {self.title}\n{self.text}\n"


def validating(head: str) -> Status:
    return Status("⏳", f"Validating {head[:7]}", "The result will appear here.")


def unrelated(name: str) -> Status:
    return Status(
        "✅",
        "No DTensor changes",
        f"This PR touches neither DTensor nor its xfail lists, so nothing was run. To run anyway: `@{name} validate`.",
    )


def waiting_for_maintainer(name: str) -> Status:
    return Status(
        "⏸️",
        "Not validated: waiting for a maintainer",
        f"Validating runs this PR's code. Anyone with write permission can allow that with `@{name} validate`; "
        "later pushes then run by themselves.",
    )


def draft(name: str) -> Status:
    text = f"It will run when it is ready for review. To run it now: `@{name} validate`."
    return Status("⏸️", "Not validated: this PR is a draft", text)


def abandoned() -> Status:
    return Status("⚠️", "Not validated: stopped early", "The PR was closed, or has a newer commit.")


def no_merge_base() -> Status:
    return Status("⚠️", "Not validated: no merge base", "This PR has no commit in common with its base.")


def held(numbers: Sequence[int], *, advisory: bool) -> Status:
    title = f"{'Would block' if advisory else 'Blocked'}: held by {_pulls(numbers)}, lower in this stack"
    return Status("❌", title, "This PR lands together with those below it, so it is held while one is blocked.")


def waiting_for_stack(numbers: Sequence[int]) -> Status:
    return Status("⏳", f"Waiting for {_pulls(numbers)}, lower in this stack", "This PR lands together with those.")


def _pulls(numbers: Sequence[int]) -> str:
    return ", ".join(f"#{number}" for number in numbers[:5])


def help_text(name: str) -> str:
    return f"""\
| Command | What it does |
|:--|:--|
| `@{name} validate` | Runs the ops that this PR affects again, as does the check's Re-run button. |
| `@{name} validate squeeze, aten.sum.*` | Compares these ops with the base. \
Options: `--dtype`, `--world-size`, `--max-samples`. |
| `@{name} waive ID reason` | Stops a finding from blocking, for as long as that finding lasts. |
| `@{name} help` | Shows this table. |

A command starts its own line. Running needs write permission, or being the author of a PR that is allowed to run. \
Waiving needs write permission.
"""


def mistake(problem: str, word: str | None, suggestion: str | None, *, name: str) -> str:
    hint = f" Did you mean {code(suggestion)}?" if suggestion else ""
    return f"{problem}{f' {code(word, 60)}' if word else ''}.{hint} See `@{name} help`."


def may_not_run(*, is_author: bool, name: str) -> str:
    if is_author:
        return f"This PR cannot run until someone with write permission comments `@{name} validate`."
    return "Only this PR's author and people with write permission can start a run."


def may_not_waive() -> str:
    return "Only people with write permission can waive a finding."


def unknown_finding(finding: str, blocking: Sequence[str], suggestion: str | None) -> str:
    if not blocking:
        return "No finding blocks this PR, so there is nothing to waive."
    hint = f"Did you mean {code(suggestion)}?" if suggestion else f"These do: {', '.join(map(code, blocking[:20]))}."
    return f"No finding with the ID {code(finding, 60)} blocks this PR. {hint}"


def waived(finding: str, *, by: str, reason: str) -> str:
    return f"{code(finding)} is waived by {code(by)}, for as long as that finding lasts: {inline(reason)}"


def cannot_run() -> str:
    return "Nothing was run, because this PR is closed or has no commit in common with its base."


def run_stopped() -> str:
    return "That run was stopped, because the PR was closed or its commits changed. Ask again if you still need it."


def too_many_runs(limit: int) -> str:
    return f"You have {limit} runs under way already. Ask again when one has ended."


def too_many_commands(limit: int) -> str:
    return f"That is more than {limit} commands from you in an hour. This one, and more like it, are ignored."
