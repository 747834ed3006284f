"""From what a subject's cases showed to its findings and its row. Nothing here runs a case."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from shardbot.digests import digest
from shardbot.review.findings.grid import grid
from shardbot.review.planning.subjects import Origin
from shardbot.review.planning.target import Target
from shardbot.review.running.results import OnOneTree, SubjectResults
from shardbot_validator.protocol.report.findings import (
    Counts,
    Finding,
    Kind,
    Novelty,
    OpResult,
)
from shardbot_validator.protocol.results import Witness
from shardbot_validator.protocol.rules import Rule


def finding(
    subject: str, origin: Origin, kind: Kind, rule: Rule | str, change: Novelty | None, detail: str = ""
) -> Finding:
    identity = digest(origin.name, kind, change, detail.partition(":")[0])[:6]
    return Finding(
        id=identity, op=subject, kind=kind, rule=str(rule), change=change, detail=detail, source=origin.source
    )


def fault(subject: str, origin: Origin, witness: Witness, change: Novelty | None, *, confirmed: bool) -> Finding:
    kind: Kind = "incorrect" if confirmed else "unconfirmed"
    return replace(
        finding(subject, origin, kind, witness.rule, change, witness.detail),
        id=digest(origin.name, kind, change, witness.gist, witness.needs, witness.excuse)[:6],
        needs=witness.needs,
        excuse=witness.excuse,
        rarity=witness.rarity,
        example=witness.example,
        repro=witness.repro,
        test=witness.test,
    )


def _hangs(side: OnOneTree) -> dict[Rule, str]:
    return {result.rule: result.problem for result in side.results.values() if result.error == "hangs"}


def _commonest_error(side: OnOneTree) -> str | None:
    errors = Counter(result.problem for result in side.results.values() if result.status in ("refuses", "crashes"))
    return errors.most_common(1)[0][0] if errors else None


def _always_raises(side: OnOneTree, *, has_rule: bool) -> bool:
    """Replicated inputs too, which any rule can take."""
    results = side.results.values()
    is_tried = any(set(result.inputs) == {"R"} for result in results)
    return has_rule and is_tried and all(result.status == "refuses" for result in results)


def refusals(name: str, origin: Origin, own: SubjectResults, *, is_diff: bool, has_rule: bool) -> Iterator[Finding]:
    if not is_diff:
        yield from (finding(name, origin, "refuses", rule, None, error) for rule, error in _hangs(own.head).items())
        if _always_raises(own.head, has_rule=has_rule):
            first = min(own.head.results.values(), key=lambda result: (set(result.inputs) != {"R"}, result.size))
            yield finding(
                name, origin, "refuses", first.rule, None, f"it has a rule, and always raises: {first.problem}"
            )
        guards = {result.rule: result for result in own.head.results.values() if result.error == "guard"}
        yield from (
            finding(name, replace(origin, source=r.frame), "refuses", rule, None, r.problem)
            for rule, r in guards.items()
        )
        return
    worked = {result.id for result in own.base.results.values() if result.is_right}
    new = {r.rule: r for r in reversed(own.head.results.values()) if r.status == "refuses" and r.id in worked}
    for rule, result in sorted(new.items(), key=lambda item: str(item[0])):
        yield finding(
            name, replace(origin, source=result.frame or origin.source), "refuses", rule, "new", result.problem
        )
    at_base = _hangs(own.base)
    for rule, error in _hangs(own.head).items():
        if rule not in new:
            yield finding(name, origin, "refuses", rule, "existing" if rule in at_base else "new", error)


def missing_rules(name: str, origin: Origin, own: SubjectResults, *, is_diff: bool) -> Iterator[Finding]:
    before, after = own.base.missing, own.head.missing
    for rule, condition in sorted((before | after).items()):
        change: Novelty = "existing" if rule in before and rule in after else "new" if rule in after else "fixed"
        yield replace(finding(name, origin, "missing", rule, change if is_diff else None), condition=condition or None)


def _why_not_checked(side: OnOneTree, own: SubjectResults) -> str | None:
    if own.decided_alike or any(result.compared for result in side.results.values()):
        return None
    if own.why_incomplete:
        return own.why_incomplete
    if error := _commonest_error(side):
        return f"DTensor refuses every case: {error}"
    return own.why_empty or ("every case communicates" if side.results else "no cases")


def _why_incomplete(own: SubjectResults) -> str | None:
    """A call that crashes the base too is the base's doing."""
    crashed = [r for r in own.head.results.values() if r.status == "crashes"]
    new = [r for r in crashed if getattr(own.base.results.get(r.id), "status", None) != "crashes"]
    return own.why_incomplete or (f"{len(new)} of its cases crashed the process" if new else None)


def _counts(side: OnOneTree, incorrect: Collection[Rule]) -> Counts:
    """`incorrect` holds the rules that real ranks confirmed."""
    correct = [result for result in side.results.values() if result.status == "correct" and result.is_placed]
    wrong = (result for result in side.results.values() if result.status == "incorrect" and result.shows_a_rule)
    plainly_wrong = {result.rule for result in wrong if not result.is_special}.intersection(incorrect)
    rules = sorted(map(str, {result.rule for result in correct} - plainly_wrong))
    return Counts(correct=len(correct), incorrect=len(incorrect), missing=len(side.missing), correct_rules=rules)


def _rules(findings: Iterable[Finding], *changes: Novelty | None) -> set[Rule]:
    return {Rule.parse(found.rule) for found in findings if found.kind == "incorrect" and found.change in changes}


def _as_the_cases_say(side: OnOneTree, wrong: set[Rule]) -> set[Rule]:
    """A finding names where a view lies, and its case where the base lies that the write missed."""
    inputs = {rule.left_side for rule in wrong}
    writes = (own.rule for own in side.results.values() if own.status == "incorrect" and not own.shows_a_rule)
    return wrong | {rule for rule in writes if rule.left_side in inputs}


def without_the_wrong(own: SubjectResults, faults: Iterable[Finding]) -> SubjectResults:
    """A rule that is shown to be wrong is not recommended too, under whatever condition."""
    wrong = {found.rule for found in faults if found.kind == "incorrect" and found.change != "fixed"}
    head, base = (
        replace(side, missing={rule: when for rule, when in side.missing.items() if rule not in wrong})
        for side in (own.head, own.base)
    )
    return replace(own, head=head, base=base)


def row(target: Target, own: SubjectResults, findings: list[Finding], *, is_diff: bool, has_rule: bool) -> OpResult:
    at_head, at_base = _rules(findings, None, "new", "existing"), _rules(findings, "existing", "fixed")
    # Where it worked at base, or has a rule that always raises, refusing is a result.
    worked_at_base = any(result.compared for result in own.base.results.values())
    refusing_is_a_result = worked_at_base if is_diff else _always_raises(own.head, has_rule=has_rule)
    is_result = refusing_is_a_result and any(result.status == "refuses" for result in own.head.results.values())
    return OpResult(
        op=target.subject.name,
        **vars(_counts(own.head, at_head)),
        not_checked=None if is_result else _why_not_checked(own.head, own),
        lost=_why_incomplete(own),
        cases=len(own.head.results),
        decisions=own.settled,
        stood_in=target.subject.workload.has_a_stand_in and bool(own.head.results),
        unconfirmed=sum(found.kind == "unconfirmed" for found in findings),
        base=_counts(own.base, at_base) if is_diff else None,
        why=target.why,
        required_by=target.required_by,
        source=target.subject.origin.source,
        grid=grid(own, _as_the_cases_say(own.head, at_head), _as_the_cases_say(own.base, at_base)),
        input_names=own.input_names,
    )
