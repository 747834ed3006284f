"""The cases that were wrong at the last save. They run first at the next, since the author is working on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardbot.review.planning.target import Target
from shardbot.review.running.checking import Checker
from shardbot.review.running.results import SubjectResults
from shardbot_validator.protocol.results import CaseResult, Cases

_MOST_CASES = 12


@dataclass
class EarlierFailures:
    tell: Callable[[int, int], None] = lambda still_wrong, tried: None
    _cases: list[Cases] = field(default_factory=list)

    def note(self, by_subject: Mapping[str, SubjectResults]) -> None:
        """The smallest case of each wrong rule. Those that the base gets right come first."""
        smallest: dict[object, tuple[tuple[bool, bool, int], Cases]] = {}
        for name, own in by_subject.items():

            def order(result: CaseResult, own: SubjectResults = own) -> tuple[bool, bool, int]:
                is_old = getattr(own.base.results.get(result.id), "status", None) == "incorrect"
                return is_old, result.is_special, result.size

            for result in sorted((r for r in own.head.results.values() if r.status == "incorrect"), key=order):
                smallest.setdefault((name, result.rule), (order(result), own.wrong[result.id]))
        self._cases = [cases for _, cases in sorted(smallest.values(), key=lambda entry: entry[0])[:_MOST_CASES]]

    def run_again(self, checker: Checker, targets: list[Target]) -> bool:
        """Whether there were any."""
        by_name = {target.subject.name: target for target in targets}
        if not (work := [(by_name[cases.subject], cases) for cases in self._cases if cases.subject in by_name]):
            return False
        checker.run_these(work)
        results = [checker.by_subject[cases.subject].head.results.get(cases.cases[0]["id"]) for _, cases in work]
        self.tell(sum(not (result and result.is_right) for result in results), len(results))
        return True
