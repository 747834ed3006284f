"""Runs the chosen tests within a budget, and tells new flips from old and flaky ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardbot.runner.pool import each_done
from shardbot.xfails.choice import Choice
from shardbot.xfails.outcome import XfailOutcome
from shardbot.xfails.suite import Suite
from shardbot_validator.protocol.report.xfails import FlipKind, UnsettledTest, XfailFlip
from shardbot_validator.protocol.xfails import GeneratedTest, Result

# In units of one test's time limit: CPU time after which no more targeted tests start, and no more of the others.
TARGETED_BUDGET = 10
SAMPLING_BUDGET = 3


@dataclass(frozen=True)
class Trial:
    result: Result
    """On the head."""
    flip: XfailFlip | None = None
    unsettled: UnsettledTest | None = None


def _disagrees(test: GeneratedTest, result: Result) -> bool:
    return result.status == ("passed" if test.mark == "xfail" else "failed")


class Trials:
    def __init__(self, head: Suite, base: Suite | None) -> None:
        self._head, self._base = head, base
        self._spent = 0.0
        self.done: dict[str, Trial] = {}
        self._left_out: set[Choice] = set()

    def run(self, choices: Sequence[Choice]) -> None:
        """Each call has a budget of its own."""
        self._spent = 0
        choices = [choice for choice in choices if choice.test not in self.done]
        for choice, trial in each_done(self._try, choices, "Running xfail tests", self._head.host) if choices else ():
            if trial is None:
                self._left_out.add(choice)
            else:
                self.done[choice.test] = trial

    def add_to(self, outcome: XfailOutcome) -> None:
        """All but the flips, to which the caller adds their entries."""
        tests = self._head.listing().tests
        outcome.tests_run += len(self.done)
        outcome.unsettled += [trial.unsettled for trial in self.done.values() if trial.unsettled]
        left_out = [choice for choice in self._left_out if choice.test not in self.done]
        outcome.ops_not_run |= {tests[choice.test].op or choice.test for choice in left_out}
        outcome.targeted_not_run += len({choice.test for choice in left_out if choice.targeted})

    def _try(self, choice: Choice) -> Trial | None:
        if self._spent > self._head.options.op_seconds * (TARGETED_BUDGET if choice.targeted else SAMPLING_BUDGET):
            return None
        test = self._head.listing().tests[choice.test]
        result, unsettled = self._settle(self._head, choice.test, always_repeat=False)
        if unsettled or not _disagrees(test, result):
            return Trial(result, unsettled=unsettled)
        existing = regression = False
        before = self._base and self._base.listing().tests.get(choice.test)
        if self._base and before and before.mark != "skip":
            earlier, unsettled = self._settle(self._base, choice.test, always_repeat=True)
            if unsettled:
                return Trial(result, unsettled=unsettled)
            existing = (before.mark, earlier.status) == (test.mark, result.status)
            regression = (earlier.status, result.status) == ("passed", "failed")
        kind: FlipKind = "unexpected_success" if test.mark else "unbacked_failure" if result.guard else "failure"
        flip = XfailFlip(
            test=self._head.label(choice.test),
            kind=kind,
            change="existing" if existing else "new",
            op=test.op,
            why=choice.why,
            error=result.error,
            guard=result.guard,
            frame=result.frame,
            regression=regression,
        )
        return Trial(result, flip)

    def _settle(self, suite: Suite, name: str, *, always_repeat: bool) -> tuple[Result, UnsettledTest | None]:
        """Run the test, and again if a flip would rest on the result."""
        test = suite.listing().tests[name]
        runs = [suite.run(name)]
        if runs[0].status != "unfinished" and (always_repeat or _disagrees(test, runs[0])):
            runs.append(suite.run(name, attempt=1))
        self._spent += sum(run.seconds for run in runs)
        first, last = runs[0], runs[-1]
        where = "" if suite is self._head else " on the base"
        label = suite.label(name)
        if last.status == "unfinished":
            return last, UnsettledTest(test=label, op=test.op, state="unfinished", reason=f"{last.error}{where}")
        if last.status != first.status:
            reason = f"{first.status}, then {last.status}{where}"
            return first, UnsettledTest(test=label, op=test.op, state="flaky", reason=reason)
        return first, None
