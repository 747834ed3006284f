"""What every view of a report shares: findings grouped by cause, the table's counts, and short phrases."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from shardbot.render.wording.rules import arrow, in_general
from shardbot.render.wording.text import plural
from shardbot_validator.protocol.report import Report, Run
from shardbot_validator.protocol.report.findings import Finding, Operand, OpResult, RuleChange, SourceLine
from shardbot_validator.protocol.rules import Rule, side_text

Section = Literal["incorrect", "excused", "refuses", "unconfirmed", "unfixed", "fixed", "missing", "existing"]
TITLES: dict[Section, str] = {
    "incorrect": "Incorrect",
    "excused": "Incorrect only in special cases",
    "refuses": "Raises an error",
    "unconfirmed": "Flagged in simulation, not confirmed on real ranks",
    "unfixed": "Still wrong, as at the base",
    "fixed": "Fixed",
    "missing": "Missing",
    "existing": "Already so at the base",
}
"""The most urgent first."""
COLUMNS = ("correct", "incorrect", "missing")
ON_SOME_RANKS = "raises on some ranks only"
"""How the error of a hang starts."""
_ELEMENTS_AT_A_GLANCE = 12


@dataclass(frozen=True)
class Cause:
    """The findings that share an id and a section, the one with the best example first."""

    findings: list[Finding]

    @property
    def first(self) -> Finding:
        return self.findings[0]

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(finding.op for finding in self.findings))

    @property
    def rules(self) -> list[str]:
        return in_general(finding.rule for finding in self.findings)

    @property
    def placements(self) -> list[str]:
        """Each finding as `stated` puts it."""
        applied = in_general(finding.rule for finding in self.findings if stated(finding)[0] == ": ")
        inputs = (Rule.between([text], "?") for joint, text in map(stated, self.findings) if joint != ": ")
        return applied + [
            text.replace(" → ?", " (redistributed)" if applied else "") for text in in_general(map(str, inputs))
        ]

    @property
    def noun(self) -> str:
        """For one of its findings."""
        if Rule.parse(self.first.rule).title:
            return "variant"
        return "rule" if stated(self.first)[0] == ": " else "placement"

    @property
    def source(self) -> SourceLine | None:
        return next((finding.source for finding in self.findings if finding.source), None)


def is_guard(finding: Finding) -> bool:
    return finding.op == "dtensor.compile" and finding.kind == "refuses" and finding.change == "new"


def is_hang(finding: Finding) -> bool:
    return finding.kind == "refuses" and finding.detail.startswith(ON_SOME_RANKS)


def moved_inputs(finding: Finding) -> bool:
    """Whether DTensor redistributed first, so that the finding's placements are no rule that anyone wrote."""
    return bool(finding.example and finding.example.decision and finding.example.decision.moves)


def is_pr(run: Run) -> bool:
    """Whether two commits were compared. For two builds the base is a version."""
    return run.command == "diff" and bool(run.base) and not re.match(r"\d+\.\d+", run.base or "")


def section_of(finding: Finding) -> Section:
    if finding.still_wrong:
        return "unfixed"
    if finding.change == "existing" or finding.change == "fixed":
        return finding.change
    is_excused = finding.kind == "incorrect" and (finding.needs or finding.excuse) and not finding.blocking
    return "excused" if is_excused else finding.kind


def shown_findings(report: Report) -> list[Finding]:
    """Without the refusals that a rule change tells too."""
    raising = {
        (change.op, Rule.parse(change.rule).left_side) for change in report.rule_changes if change.change == "raises"
    }
    return [
        finding
        for finding in report.findings
        if (finding.kind, finding.change) != ("refuses", "new")
        or is_guard(finding)
        or (finding.op, Rule.parse(finding.rule).left_side) not in raising
    ]


def losses_with_a_repro(report: Report) -> list[RuleChange]:
    return [change for change in shown_changes(report) if change.repro]


def shown_changes(report: Report) -> list[RuleChange]:
    """Without what a finding tells better: a guard, with its line, and a gained rule that other cases show wrong."""
    guarded = {(finding.op, Rule.parse(finding.rule).left_side) for finding in report.findings if is_guard(finding)}
    wrong = {(f.op, Rule.parse(f.rule).left_side) for f in report.findings if f.blocking and not moved_inputs(f)}

    def is_told(change: RuleChange) -> bool:
        if change.change == "gained":
            rule = Rule.parse(change.rule)
            return any((change.op, part.left_side) in wrong for part in (rule, *rule.on_each_mesh_dim))
        return change.change == "raises" and (change.op, Rule.parse(change.rule).left_side) in guarded

    return [change for change in report.rule_changes if change.blocking or not is_told(change)]


def causes_by_section(findings: Iterable[Finding], *, in_order: bool = False) -> dict[Section, list[Cause]]:
    """Every section, with the causes that users are likeliest to meet first, or else `in_order` as given."""
    grouped: dict[tuple[Section, str, str, object], list[Finding]] = defaultdict(list)
    for finding in findings if in_order else sorted(findings, key=_likeliest_first):
        # Ops that share a function may lack different rules, and those may hold under different conditions.
        own = (finding.op, finding.condition) if finding.kind == "missing" else None
        grouped[section_of(finding), finding.kind, finding.id, own].append(finding)
    sections: dict[Section, list[Cause]] = {section: [] for section in TITLES}
    for (section, *_), members in grouped.items():
        sections[section].append(Cause(members))
    return sections


def sections_of(report: Report) -> dict[Section, list[Cause]]:
    return causes_by_section(shown_findings(report), in_order=report.run.command in ("trace", "parity"))


def _elements(finding: Finding) -> int:
    return sum(map(elements_of, finding.example.inputs)) if finding.example else 0


def elements_of(operand: Operand) -> int:
    return math.prod(operand.shape[:16])


def _likeliest_first(finding: Finding) -> tuple[object, ...]:
    kind = ("incorrect", "refuses", "unconfirmed", "missing").index(finding.kind)
    is_special, size = bool(finding.needs or finding.excuse), finding.example.size if finding.example else 0
    # A small example of the rule itself says more than a smaller one that DTensor first moves into that rule.
    is_direct = _elements(finding) <= _ELEMENTS_AT_A_GLANCE and not moved_inputs(finding)
    evidence = finding.repro is None, finding.example is None, not is_direct, size
    return not finding.blocking, kind, is_special, finding.rarity, evidence, len(finding.op), finding.op, finding.rule


def findings_in(causes: Iterable[Cause]) -> list[Finding]:
    return [finding for cause in causes for finding in cause.findings]


def stated(finding: Finding) -> tuple[str, str]:
    """What joins the op's name to its placements, and those. Only a rule that DTensor applied is put as one."""
    rule = Rule.parse(finding.rule)
    if rule.inputs and not rule.title and (moved_inputs(finding) or rule.outputs == (("?",),)):
        return " on ", side_text(rule.inputs)
    return ": ", arrow(finding.rule)


def count_rules(findings: Iterable[Finding]) -> int:
    return len({(finding.op, finding.rule) for finding in findings})


def size_of(causes: list[Cause]) -> str:
    """`13 rules, 2 causes`: a section lists causes, while the headline and the table count rules."""
    rules = count_rules(findings_in(causes))
    has_causes = rules != len(causes) and any(cause.first.kind != "missing" for cause in causes)
    return plural(rules, "rule") + (f", {plural(len(causes), 'cause')}" if has_causes else "")


def caveat(finding: Finding) -> str:
    """Why a fault does not block."""
    return "; ".join(filter(None, [finding.needs and f"it takes {finding.needs} to show", finding.excuse]))


def failing_ops(report: Report) -> set[str]:
    failing = {f.op for f in report.findings if f.blocking or (f.kind == "incorrect" and f.change is None)}
    return failing | {change.op for change in report.rule_changes if change.blocking}


def lists_rules(report: Report) -> bool:
    """False for a report of a release that counted only correct cases, and did not look for lost rules."""
    return report.effort.cases > 0 or not any(
        counts and counts.correct and not counts.correct_rules for op in report.ops for counts in (op, op.base)
    )


@dataclass(frozen=True)
class Count:
    now: int
    added: int = 0
    removed: int = 0

    @property
    def change(self) -> str:
        """Both ways, because one fix and one break leave the count level."""
        return " ".join(f"{sign}{count}" for sign, count in (("+", self.added), ("−", self.removed)) if count)

    def __str__(self) -> str:
        return f"{self.now} ({self.change})" if self.change else str(self.now)


@dataclass(frozen=True)
class Row:
    op: OpResult
    counts: dict[str, Count]
    """By column. Empty if the op was not checked."""

    @property
    def is_recounted(self) -> bool:
        return any(count.change for count in self.counts.values())


def rows_of(report: Report, *, cases: bool = False) -> list[Row]:
    """Every column counts rules, except that `correct` counts cases if asked to, or if the report has no more."""
    moved: dict[tuple[str, str, str | None], set[str]] = defaultdict(set)
    for finding in report.findings:
        moved[finding.op, finding.kind, finding.change].add(finding.rule)
    counts_rules = not cases and lists_rules(report)

    def count(op: OpResult, column: str) -> Count:
        if column == "correct" and counts_rules:
            now, before = set(op.correct_rules), set((op.base or op).correct_rules)
            return Count(len(now), len(now - before), len(before - now))
        total, added, removed = getattr(op, column), moved[op.op, column, "new"], moved[op.op, column, "fixed"]
        if added or removed:
            return Count(total, len(added), len(removed))
        growth = total - getattr(op.base or op, column)
        return Count(total, max(growth, 0), max(-growth, 0))

    return [Row(op, {c: count(op, c) for c in COLUMNS} if op.not_checked is None else {}) for op in report.ops]


def short_name(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default")


def place(source: SourceLine) -> str:
    return f"{source.path}:{source.line}"


def short_path(path: str) -> str:
    return re.sub("^torch/distributed/tensor/(_ops/)?", "", path)


def short_place(source: SourceLine) -> str:
    return short_path(place(source))


def revision(name: str) -> str:
    return name[:7] if re.fullmatch("[0-9a-f]{40,64}", name) else name


def duration(seconds: float) -> str:
    if not 0 <= seconds < 1e9:  # A report is untrusted, and JSON readers accept NaN.
        return "unknown time"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def run_facts(run: Run) -> list[str]:
    """How the run was made, for a footer."""
    profile = "" if run.profile == "default" else f"{run.profile} profile"
    facts = [run.torch and f"torch {run.torch}", run.device, profile, f"seed {run.seed}", duration(run.seconds)]
    return [fact for fact in facts if fact]


FILTERS: dict[str, Callable[..., Any]] = {
    "arrow": arrow,
    "caveat": caveat,
    "place": place,
    "plural": plural,
    "revision": revision,
    "run_facts": run_facts,
    "short": short_name,
    "short_place": short_place,
    "size": size_of,
    "stated": stated,
}
"""For the templates."""
