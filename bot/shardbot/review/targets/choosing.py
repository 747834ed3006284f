"""All that is known about a change before a case runs: what it edits, what it affects, and so what to check."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from shardbot.options import Options
from shardbot.review.change.affected_ops import add_dependants, compare_registries, reached_ops, without_rewording
from shardbot.review.change.coverage import NO_EDITS, coverage_of
from shardbot.review.change.edits import Edit, Edits
from shardbot.review.planning.subjects import Origin, Subjects
from shardbot.review.planning.target import Target
from shardbot.review.running.trees import Trees
from shardbot.review.targets import ranking
from shardbot_validator.protocol.checked_code import BUILT_ON_OPS
from shardbot_validator.protocol.names import packet
from shardbot_validator.protocol.report.findings import OWN_RULE_CHANGES
from shardbot_validator.protocol.results import CaseResult
from shardbot_validator.protocol.subjects import OPERATIONS, is_op


def _together(first: Target, other: Target) -> Target:
    stronger = max(first, other, key=lambda target: target.weight)
    return replace(
        first,
        weight=stronger.weight,
        group=stronger.group,
        required_by=first.required_by or other.required_by,
        at_least_one_step=first.at_least_one_step or other.at_least_one_step,
        is_written_for_the_edit=first.is_written_for_the_edit or other.is_written_for_the_edit,
        needs_no_line=first.needs_no_line or other.needs_no_line,
        runs_values=first.runs_values or (other.runs_values and (other.at_least_one_step or not other.is_a_scout)),
        trusts_decisions=first.trusts_decisions and other.trusts_decisions,
        is_a_scout=first.is_a_scout and other.is_a_scout,
    )


def _for_any_code(subjects: set[str]) -> set[str]:
    return {name for name in subjects if name in OPERATIONS and not OPERATIONS[name].area}


class Chooser:
    def __init__(self, trees: Trees, subjects: Subjects, options: Options) -> None:
        self._samples, self._subjects, self._options = trees.samples[0], subjects, options
        self._base, self._head = registries = [tree.registry for tree in trees.each]
        self.edits = edits = Edits(trees.change) if trees.change else None
        if edits:
            registries = [without_rewording(own, edits, at_head=own is self._head) for own in registries]
        self.affected = compare_registries(*registries)
        self.coverage = coverage_of(edits, self.affected, *registries) if edits else NO_EDITS

    @cached_property
    def _decompositions(self) -> dict[str, set[str]]:
        """The ops that each decomposed op reaches at base."""
        ruled = {op for op, rule in self._base.rules.items() if rule.kind} - set(self._base.composite)
        traced = self._samples.decompositions(self._subjects.decomposed(self._samples))
        return {op: reached_ops(op, steps, ruled) for op, steps in traced.items()}

    @property
    def anywhere(self) -> str | None:
        """Why no line can tie the change to a subject."""
        return "every op is compared" if self.edits is None or self._options.all_registered else None

    def _everything(self) -> set[str]:
        return self._subjects.everything(self._samples)

    def _add_dependants(self) -> None:
        affected = self.affected
        add_dependants(affected, self._decompositions, self._head.views)
        for op in sorted(self._subjects.decomposed(self._samples) - self._decompositions.keys() - affected.ops.keys()):
            affected.ops[op], affected.through[op] = "its decomposition could not be traced", op
        known = set(self._head.overloads)
        affected.ops = {op: why for op, why in affected.ops.items() if op in known}

    def _in_shared_code(self, edits: list[Edit]) -> Iterator[Target]:
        """Every op is asked about a change to how DTensor decides. For any other, scouts find the subjects."""
        subjects, everything = self._subjects, self._everything()
        ops, operations = set(filter(is_op, everything)), _for_any_code(everything)
        deciding, others = [edit for edit in edits if edit.decides], [edit for edit in edits if not edit.decides]
        scout = partial(Target, why=f"it may execute the change to {edits[0].name}", is_a_scout=True)
        if deciding:
            why = f"{deciding[0].name} changed, which decides for any op"
            asked = partial(Target, why=why, runs_values=False, trusts_decisions=True, at_least_one_step=True)
            yield from ranking.every_op(asked, ops, subjects, self._head, self.edits)
        yield from ranking.every_operation(partial(scout, at_least_one_step=bool(others)), operations, subjects)
        if not all(edit.at.path.startswith(BUILT_ON_OPS) for edit in others):
            yield from ranking.every_op(scout, ops, subjects, self._head, self.edits)

    def _everywhere(self, why: str, *, each: bool) -> Iterator[Target]:
        """For a change that no line ties to any subject. With `each`, the budget leaves none out."""
        everything, template = self._everything(), partial(Target, why=why, needs_no_line=True, at_least_one_step=each)
        ops = set(filter(is_op, everything))
        yield from ranking.every_op(template, ops, self._subjects, self._head, self.edits)
        yield from ranking.every_operation(
            template, everything - ops if each else _for_any_code(everything), self._subjects
        )

    def targets(self) -> list[Target]:
        edits, subjects, coverage = self.edits, self._subjects, self.coverage
        if self.affected.ops:
            self._add_dependants()
        found = list(ranking.by_registry(self.affected, subjects, edits, only_decides=coverage.only_decides))
        found += [*ranking.by_area(coverage, subjects), *ranking.by_words(coverage, subjects)]
        untied = ranking.untied(coverage, self._base, self._head)
        found += self._in_shared_code(untied) if untied else ()
        if why := self.anywhere or (None if untied or self.affected.ops else self.affected.core):
            found += self._everywhere(why, each=bool(self.anywhere))
        merged: dict[str, Target] = {}
        for target in found:
            merged[target.subject.name] = _together(merged.get(target.subject.name, target), target)
        return list(merged.values())

    def origin_of(self, subject: str, result: CaseResult) -> Origin:
        """Of a new fault: the edit that its case ran, or the entry of a table that its op uses."""
        culprit, coverage = self.affected.through.get(subject, subject), self.coverage
        own = self._subjects[culprit].origin
        origin = replace(own, name=repr(self.affected.changed.get(culprit) or own.name))
        entry = self.edits.ops_named.get(packet(culprit)) if self.edits and is_op(culprit) else None
        has_a_handler = culprit in self._head.rules and self._head.rules[culprit].kind == "handler"
        if entry and culprit in self.affected.by_tables and not has_a_handler:
            return replace(origin, source=entry, is_one_edit=not self._has_a_new_rule(culprit))
        if executed := coverage.executed_by(result):
            edit = executed[0]
            if culprit not in self.affected.ops:
                return Origin(edit.function, edit.at, is_one_edit=True)
            if executed[1:] or self._has_a_new_rule(culprit):
                return Origin(origin.name, edit.at)
            # The function's other edits lie in branches that this case did not take.
            has_siblings = sum(other.function == edit.function for other in coverage.by_cases) > 1
            return Origin(
                origin.name + (repr([own.statement.text for own in edit.places]) if has_siblings else ""),
                edit.at,
                is_one_edit=True,
            )
        if len(coverage.on_import) == 1 and not has_a_handler:
            return replace(origin, source=next(iter(coverage.on_import)).at, is_one_edit=True)
        return origin

    def _has_a_new_rule(self, op: str) -> bool:
        return self.affected.ops.get(op) == OWN_RULE_CHANGES["added"]
