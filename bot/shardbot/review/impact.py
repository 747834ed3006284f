"""All that is known about a change before a case runs: what it edits, what it affects, and so what to check."""

from dataclasses import replace
from functools import cached_property

from shardbot.options import Options
from shardbot.review import aim
from shardbot.review.affected import add_dependants, compare_registries, reached_ops
from shardbot.review.edits import Edits
from shardbot.review.findings import Cause
from shardbot.review.index import index_of
from shardbot.review.names import Selection
from shardbot.review.pair import Pair
from shardbot.review.reach import NO_EDITS, Reach
from shardbot.review.schedule import Target, in_part
from shardbot.review.subjects import Subjects
from shardbot.runner.host import Host
from shardbot_validator.names import packet
from shardbot_validator.report.rules import SourceLine
from shardbot_validator.results import CaseResult
from shardbot_validator.subjects import is_op


class Impact:
    def __init__(self, pair: Pair, options: Options, host: Host) -> None:
        self._pair, self._options, self._host = pair, options, host
        registries = pair.base_registry, pair.head_registry
        self.subjects = Subjects(options, *registries)
        self.affected = compare_registries(*registries)
        self.edits = Edits(pair.change) if pair.change else None
        differ = bool(self.affected.ops or self.affected.core)
        self.reach = Reach.of(self.edits, *registries, tables_differ=differ) if self.edits else NO_EDITS
        self.named = self.subjects.named(options, pair.catalogs[-1]) if options.ops else Selection()

    @cached_property
    def decompositions(self) -> dict[str, set[str]]:
        """The ops that each decomposed op reaches at base. Empty where ops were named, which spares tracing all."""
        if self._options.ops:
            return {}
        catalog, rules = self._pair.catalogs[0], self._pair.base_registry.rules
        ruled = {op for op, rule in rules.items() if rule.kind} - set(self._pair.base_registry.composite)
        traced = catalog.decompositions(self.subjects.decomposed(catalog))
        return {op: reached_ops(op, steps, ruled) for op, steps in traced.items()}

    @cached_property
    def anywhere(self) -> str | None:
        """Why no line can tie the change to a subject."""
        if self.edits is None or self._options.all_registered:
            return "every op is compared"
        loaded = {*self._pair.base_registry.modules, *self._pair.head_registry.modules}
        outside = [
            path
            for path in self.edits.files_outside_dtensor
            if path in loaded and not path.startswith("torch/testing/")
        ]
        return f"{outside[0]} changed, which any op may use" if outside else None

    def _everything(self) -> set[str]:
        return self.subjects.everything(self._pair.catalogs[0])

    def _add_dependants(self) -> None:
        affected, catalog = self.affected, self._pair.catalogs[0]
        add_dependants(affected, self.decompositions, self._pair.head_registry.views)
        for op in sorted(self.subjects.decomposed(catalog) - self.decompositions.keys() - affected.ops.keys()):
            affected.ops[op], affected.through[op] = "its decomposition could not be traced", op
        known = set(self._pair.head_registry.overloads)
        affected.ops = {op: why for op, why in affected.ops.items() if op in known}

    def _chosen(self) -> list[Target]:
        pair, edits, subjects = self._pair, self.edits, self.subjects
        if self.affected.ops:
            self._add_dependants()
        found = list(aim.by_registry(self.affected, subjects, edits))
        if edits and (wanted := aim.needs_index(self.reach, pair.base_registry, pair.head_registry)):
            index = index_of(pair.head.tree.build, self._host)
            found += aim.by_index(wanted, edits, index, subjects, pair.head_registry, self._everything)
        if why := self.anywhere or (None if found else self.affected.core):
            words, each = edits.nearby_words if edits else set(), edits is None or self._options.all_registered
            found += aim.everywhere(why, self._everything(), subjects, pair.head_registry, words, each=each)
        found += aim.by_name(self.reach, edits, subjects) if edits else []
        strongest: dict[str, Target] = {}
        for target in found:
            first = strongest.setdefault(target.subject.name, target)
            first.at_least_one_step |= target.at_least_one_step
            first.needs_no_line |= target.needs_no_line
            if target.weight > first.weight:
                first.weight, first.group = target.weight, target.group
        return list(strongest.values())

    @cached_property
    def targets(self) -> list[Target]:
        if not self._options.ops:
            return in_part(self._chosen(), self._options.part)
        named = self.named.ops.items()
        asked = [Target(subject=self.subjects[op], why=f"asked for as {name}", required_by=name) for op, name in named]
        return in_part(asked, self._options.part)

    def cause_of(self, subject: str, result: CaseResult) -> Cause:
        """Of a new fault: the edit that its case ran, or the entry of a table that its op uses."""
        culprit = self.affected.through.get(subject, subject)
        own = self.subjects[culprit]
        cause = Cause(repr(self.affected.changed.get(culprit) or own.rule_name), own.source)
        ran = {self.reach.watched[line] for line in result.watched if line < self.reach.edited}
        entered = {
            self.reach.watched[line].rpartition(":")[0] for line in result.watched if line < len(self.reach.watched)
        }
        executed = [edit for edit in self.reach.by_cases if ran.intersection(edit.runs_at_head)]
        executed += [edit for edit in self.reach.by_cases if edit.runs_at_base and edit.at.path in entered]
        entry: SourceLine | None = self.edits.ops_named.get(packet(culprit)) if self.edits and is_op(culprit) else None
        if entry and culprit in self.affected.by_tables:
            return replace(cause, source=entry)
        if executed:
            return Cause(cause.name if culprit in self.affected.ops else executed[0].function, executed[0].at)
        return replace(cause, source=self.reach.on_import[0].at) if len(self.reach.on_import) == 1 else cause
