"""Which flagged cases are written up, and how each is put to real ranks, whoever starts them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from shardbot_validator.protocol.results import CaseResult, Witness
from shardbot_validator.protocol.rules import Rule

Said = TypeVar("Said")


def wrong_by_rule(results: Iterable[CaseResult]) -> dict[Rule, list[CaseResult]]:
    """The incorrect cases of each rule. The best example comes first, and so does the rule that has it."""
    rules = defaultdict(list)
    wrong = (result for result in results if result.status == "incorrect")
    for result in sorted(wrong, key=lambda result: (result.is_special, result.size, result.id)):
        rules[result.rule].append(result)
    return dict(rules)


def suspects_among(results: Iterable[CaseResult]) -> list[CaseResult]:
    """The best example of each incorrect rule that no other implies."""
    rules = wrong_by_rule(results)
    grave = {rule for rule, cases in rules.items() if not cases[0].is_special}
    return [cases[0] for rule, cases in rules.items() if not rule.is_implied_by(grave if rule in grave else rules)]


def try_each_form(
    faults: Sequence[Sequence[Witness]], ask: Callable[[list[Witness]], Sequence[Said]], *, until: Said
) -> list[list[tuple[Witness, Said]]]:
    """For each fault, what was said of its smallest form and then of the case as it was found.

    Shrinking may have led the simulation astray, or to an old fault.
    """
    tried: list[list[tuple[Witness, Said]]] = [[] for _ in faults]
    while due := [
        (own, forms[len(own)])
        for own, forms in zip(tried, faults, strict=True)
        if len(own) < len(forms) and not any(said == until for _, said in own)
    ]:
        for (own, form), said in zip(due, ask([form for _, form in due]), strict=True):
            own.append((form, said))
    return tried
