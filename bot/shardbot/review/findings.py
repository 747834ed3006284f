"""From an op's survey to its row and its findings. Nothing here runs a case."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from shardbot.runner.cache import digest
from shardbot_validator.names import family
from shardbot_validator.report.rules import Cell, Counts, Finding, Kind, Novelty, OpResult, SourceLine, Status
from shardbot_validator.results import SOME_RANKS, CaseResult, Registry, Survey, Witness

_WORST_FIRST: tuple[Status, ...] = ("incorrect", "missing", "correct", "communicates", "refuses")


@dataclass(frozen=True)
class Subject:
    """An op, and where its rule is."""

    op: str
    source: SourceLine | None
    cause: str
    """Shared by the ops that one edit would fix."""

    @classmethod
    def of(cls, op: str, registry: Registry) -> "Subject":
        rule = registry.rules.get(op)
        if rule is None or rule.function is None:
            return cls(op, None, family(op))
        function = registry.definitions[rule.function]
        is_shared_by_strangers = "<" in function.name  # A lambda, or made by a factory.
        cause = family(op) if is_shared_by_strangers else function.name
        return cls(op, SourceLine(function.path, function.line), cause)

    def finding(self, kind: Kind, rule: str, change: Novelty | None, detail: str = "") -> Finding:
        # The id leaves out the op and the rule, so that one bug is one entry.
        identity = digest(self.cause, kind, change, detail.partition(":")[0])[:6]
        return Finding(id=identity, op=self.op, kind=kind, rule=rule, change=change, detail=detail, source=self.source)

    def fault(self, rule: str, witness: Witness, change: Novelty | None, *, confirmed: bool) -> Finding:
        kind: Kind = "incorrect" if confirmed else "unconfirmed"
        return Finding(
            id=digest(self.cause, kind, change, witness.symptom, witness.needs)[:6],
            op=self.op,
            kind=kind,
            rule=rule,
            change=change,
            blocking=confirmed and change == "new" and witness.needs is None,
            detail=witness.detail,
            needs=witness.needs,
            source=self.source,
            example=witness.example,
            repro=witness.repro,
        )


def by_rule(results: Iterable[CaseResult]) -> dict[str, list[CaseResult]]:
    """The incorrect cases of each rule, the best example first, and the rule with the best example first."""
    rules = defaultdict(list)
    for result in sorted(results, key=lambda result: (result.needs is not None, result.size)):
        if result.status == "incorrect":
            rules[result.rule].append(result)
    return dict(rules)


def missing_rules(survey: Survey) -> set[str]:
    return {f"{inputs} -> {outputs}" for inputs, outputs in survey.missing.items()}


def hangs(survey: Survey) -> dict[str, str]:
    """The error of each rule that raises on some ranks only."""
    return {result.rule: result.problem for result in survey.results if result.problem.startswith(SOME_RANKS)}


def why_not_checked(survey: Survey) -> str | None:
    if any(result.compared for result in survey.results):
        return None
    errors = Counter(result.problem for result in survey.results if result.status == "refuses")
    if errors:
        return f"DTensor refuses every case: {errors.most_common(1)[0][0]}"
    return survey.no_cases or ("every case communicates" if survey.results else "no cases")


def counts(survey: Survey, incorrect: Collection[str]) -> Counts:
    """`incorrect` holds the rules that real ranks confirmed."""
    correct = sum(
        result.status == "correct" and bool(set("".join(result.inputs)) & set("SP")) for result in survey.results
    )
    return Counts(correct=correct, incorrect=len(incorrect), missing=len(survey.missing))


def _cells(survey: Survey, incorrect: Collection[str]) -> dict[tuple[str, ...], tuple[Status, str]]:
    seen: dict[tuple[str, ...], dict[Status, str]] = defaultdict(dict)
    for result in survey.results:
        if result.status != "incorrect" or result.rule in incorrect:
            seen[tuple(result.inputs)].setdefault(result.status, result.outputs)
            if outputs := survey.missing.get(", ".join(result.inputs)):
                seen[tuple(result.inputs)]["missing"] = outputs
    return {inputs: next((s, found[s]) for s in _WORST_FIRST if s in found) for inputs, found in sorted(seen.items())}


def confirmed_rules(findings: Iterable[Finding]) -> set[str]:
    return {finding.rule for finding in findings if finding.kind == "incorrect" and finding.change != "fixed"}


def row(
    subject: Subject, survey: Survey, findings: list[Finding], base: tuple[Survey, list[Finding]] | None = None
) -> OpResult:
    incorrect = confirmed_rules(findings)
    before = _cells(base[0], confirmed_rules(base[1])) if base else {}
    return OpResult(
        op=subject.op,
        **vars(counts(survey, incorrect)),
        not_checked=why_not_checked(survey),
        cases=len(survey.results),
        unconfirmed=sum(finding.kind == "unconfirmed" for finding in findings),
        base=counts(base[0], confirmed_rules(base[1])) if base else None,
        source=subject.source,
        grid=[
            Cell(inputs=list(inputs), outputs=outputs, status=status, base_status=before.get(inputs, (None,))[0])
            for inputs, (status, outputs) in _cells(survey, incorrect).items()
        ],
    )
