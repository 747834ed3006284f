"""The bot's short texts: all that it says without a report. `name` is what the bot is called in commands."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from shardbot.gate.commands import Help, Mistake
from shardbot.gate.decision import Notice
from shardbot.gate.requests import OverLimit, Refusal, Reply, UnknownId
from shardbot.gate.waivers import Waiver
from shardbot.render.wording.summary import short_name
from shardbot.render.wording.text import code, inline


class Message(NamedTuple):
    icon: str
    title: str
    text: str

    @property
    def markdown(self) -> str:
        return f"### {self.icon} {self.title}\n{self.text}\n"


def notice(kind: Notice, *, head: str, stacked: bool, name: str) -> Message:
    command = f"`@{name} validate`"
    match kind:
        case "validating":
            stack = " and the PRs below it, which land with it" if stacked else ""
            text = f"The result will appear here. Should a run have been lost, {command} on its PR starts it again."
            return Message("⏳", f"Validating {head[:7]}{stack}", text)
        case "unrelated":
            text = f"This PR changes nothing that DTensor uses, and none of its xfail lists. To run anyway: {command}."
            return Message("✅", "No DTensor changes", text)
        case "needs maintainer":
            text = f"Validating runs this PR's code. Anyone with write permission can allow that with {command}; "
            return Message(
                "⏸️", "Not validated: waiting for a maintainer", f"{text}later pushes then run by themselves."
            )
        case "draft":
            text = f"It will run when it is ready for review. To run it now: {command}."
            return Message("⏸️", "Not validated: this PR is a draft", text)
        case "not run":
            return Message("⚠️", "Not validated: this commit has not been run", f"To run it now: {command}.")
        case "no merge base":
            return Message("⚠️", "Not validated: no merge base", "This PR has no commit in common with its base.")
        case "abandoned":
            return Message("⚠️", "Not validated: stopped early", "The PR was closed, or has a newer commit.")


def held(numbers: Sequence[int], *, advisory: bool) -> Message:
    title = f"{'Would block' if advisory else 'Blocked'}: held by {_pulls(numbers)}, lower in this stack"
    return Message("❌", title, "This PR lands together with those below it, so it is held while one is blocked.")


def unread_stack(*, name: str) -> Message:
    text = (
        "This PR's `orig` branch is missing or names another PR, so the PRs that land with it are not known. "
        f"Run `ghstack` again, or comment `@{name} validate`."
    )
    return Message("⏳", "Waiting for the commits of this stack", text)


def unvalidated_below(numbers: Sequence[int]) -> Message:
    text = "This PR touches no DTensor file itself, but it lands together with those below it."
    return Message("⚠️", f"Not validated: {_pulls(numbers)}, lower in this stack", text)


def _pulls(numbers: Sequence[int]) -> str:
    return ", ".join(f"#{number}" for number in numbers[:5])


def reply(answer: Reply, *, name: str) -> str:
    match answer:
        case Help():
            return help_text(name)
        case Mistake(problem, word, suggestion):
            return f"{problem}{f' {code(word, 60)}' if word else ''}.{_hint(suggestion)} See `@{name} help`."
        case Refusal(why):
            return {
                "not approved": f"This PR cannot run until someone with write permission comments `@{name} validate`.",
                "not the author": "Only this PR's author and people with write permission can start a run.",
                "may not waive": "Only people with write permission can waive a finding.",
                "nothing to compare": "Nothing was run, because this PR is closed or has no merge base.",
                "found since": "What blocks under that ID was found after you wrote. Read the report, and ask again.",
            }[why]
        case UnknownId(given, known, suggestion):
            if not known:
                return "No finding blocks this PR, so there is nothing to waive."
            hint = _hint(suggestion) or f" These do: {', '.join(map(code, known[:20]))}."
            return f"No finding with the ID {code(given, 60)} blocks this PR.{hint}"
        case OverLimit(what, limit):
            if what == "runs":
                return f"You have {limit} runs under way already. Ask again when one has ended."
            return f"That is more than {limit} commands from you in an hour. This one, and more like it, are ignored."
        case Waiver():
            return _waived(answer)
    assert_never(answer)


def _hint(suggestion: str | None) -> str:
    return f" Did you mean {code(suggestion)}?" if suggestion else ""


def _waived(waiver: Waiver) -> str:
    ops = sorted({short_name(fault.op) for fault in waiver.covers})
    named = ", ".join(code(op, 80) for op in ops[:8]) + (f" and {len(ops) - 8:,} more" if ops[8:] else "")
    return (
        f"That finding is waived by {code(waiver.by)}: {inline(waiver.reason, 1000)}\n\n"
        f"The waiver covers that fault in {named} until it is fixed, and no other fault or op."
    )


def help_text(name: str) -> str:
    return f"""\
| Command | What it does |
|:--|:--|
| `@{name} validate` | Runs the ops that this PR affects again, as does the check's Re-run button. |
| `@{name} validate squeeze, aten.sum.*` | Compares these ops with the base. \
Options: `--dtype`, `--world-size`, `--max-samples`. |
| `@{name} waive ID reason` | Stops that fault from blocking, in the ops that are shown with it. |
| `@{name} help` | Shows this table. |

A command starts its own line. Running needs write permission, or being the author of a PR that is allowed to run. \
Waiving needs write permission.
"""
