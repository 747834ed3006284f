"""The first half of `suggest`: which overloads are meant, what they have, and which rules hold for them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from shardbot.errors import UsageError
from shardbot.options import Options
from shardbot.review.engine import Engine
from shardbot.review.planning.budget import whole
from shardbot.review.planning.subjects import is_variant
from shardbot.review.planning.target import Target
from shardbot.review.running.trees import one_tree
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.suggest.strategy import Form, Refusal, Strategy, left_out
from shardbot.trees.changes import Change
from shardbot_validator.protocol.names import is_backward, packet
from shardbot_validator.protocol.results import Cases, Plan
from shardbot_validator.protocol.strategies import FoundRules, GeneralRule
from shardbot_validator.protocol.subjects import is_op
from shardbot_validator.protocol.tasks import FindRules


def _is_safe(rule: GeneralRule) -> bool:
    """What a collective's max and min make of a NaN depends on its backend, and only gloo's were tried."""
    return not (rule.needs_finite_values or re.search(r"P\((max|min)\)", rule.instances[0]))


class _Finder:
    def __init__(self, engine: Engine) -> None:
        self._validator, self._host, self._registry = engine.trees.head, engine.host, engine.trees.head.registry
        self._subjects, self._named, self._planner = engine.subjects, engine.named, engine.planner
        self._checker = engine.checker()

    def _meant(self) -> Iterator[str]:
        """A name for several overloads means the functional, forward ones."""
        if others := [*self._named.reach_nothing, *(name for op, name in self._named.ops.items() if not is_op(op))]:
            raise UsageError(f"{others[0]} is no op that a strategy could be registered for")
        for name in dict.fromkeys(self._named.ops.values()):
            ops = sorted(op for op, own in self._named.ops.items() if own == name)
            forward = [op for op in ops if not is_variant(op) and not is_backward(op) and not op.startswith("prims.")]
            yield from forward or [op for op in ops if not is_variant(op)] or ops

    def _variants(self, op: str) -> list[str]:
        overload = op.rpartition(".")[2]
        outs = (f"{packet(op)}.{name}" for name in ("out", f"{overload}_out", "grad_input"))
        known = set(self._registry.overloads) - self._subjects.registered - set(self._registry.composite)
        return [other for other in (f"{packet(op)}_.{overload}", *outs) if other in known]

    def _form(self, op: str) -> Form:
        if op in self._registry.library.ops:
            return "register_sharding"
        rule = self._registry.rules.get(op)
        return "more rows" if rule and rule.kind == "single_dim_strategy" else "strategy"

    def _rules(self, plan: Cases, lacking: list[str] | None) -> FoundRules:
        return self._validator.run(FindRules(plan, lacking, self._planner.scope))

    def _for(self, op: str, plan: Plan | TaskFailed) -> Strategy | Refusal:
        if isinstance(plan, TaskFailed) or not plan.cases.cases:
            why = plan if isinstance(plan, TaskFailed) else plan.why_empty
            return Refusal(op=op, why=f"it has no case to try a rule on: {why}", kind="undecided")
        present, form = self._checker.by_subject.get(op), self._form(op)
        if present and present.why_incomplete:
            return Refusal(
                op=op, why=f"its present rule could not be checked: {present.why_incomplete}", kind="undecided"
            )
        results = list(present.head.results.values()) if present else []
        found = self._rules(plan.cases, present.lacking_a_rule(present.head) if present else None)
        unsafe = [rule for rule in found.rules if not _is_safe(rule)]
        remarks = left_out(unsafe, "a NaN or an infinity can break them")
        if not found.calls:
            why = "only an op that computes a fixed number of new tensors from its arguments can be searched"
            return Refusal(op=op, why=why, kind="undecided")
        if not any(map(_is_safe, found.rules)):
            why = "it has a rule, and no other holds" if present else f"no rule holds on its {found.calls} calls"
            return Refusal(op=op, why=why, kind="lacks nothing" if present else "no rule", remarks=remarks)
        if present and form != "more rows":  # Rows cannot be added to such a rule, so all are stated anew.
            found = self._rules(plan.cases, None)
        return Strategy(
            op=op,
            form=form,
            arguments=found.arguments,
            rules=list(filter(_is_safe, found.rules)),
            variants=[] if form == "register_sharding" else self._variants(op),
            has_rule=bool(present),
            existing=self._subjects[op].origin.source,
            correct_before=sorted({str(result.rule) for result in results if result.status == "correct"}),
            remarks=remarks,
        )

    def find(self) -> list[Strategy | Refusal]:
        ops = list(dict.fromkeys(self._meant()))
        found: dict[str, Strategy | Refusal] = {
            op: Refusal(op=op, why="it is decomposed before DTensor sees it, so no rule of its own would be used")
            for op in ops
            if op in self._registry.composite
        }
        plans = self._planner.plan({op: self._subjects[op].cases_once_registered for op in ops if op not in found})
        self._checker.run(
            whole([Target(subject=self._subjects[op]) for op in plans if op in self._subjects.registered])
        )

        def search(op: str) -> Strategy | Refusal:
            try:
                return self._for(op, plans[op])
            except TaskFailed as failure:
                return Refusal(op=op, why=f"the search failed: {failure}", kind="undecided")

        found |= dict(each_done(search, list(plans), "Looking for rules", self._host))
        return [found[op] for op in ops]


def find_strategies(checkout: Change | None, options: Options, host: Host) -> list[Strategy | Refusal]:
    """DTensor has not seen these strategies yet. Raises UsageError, and TaskFailed if the tree does not import."""
    on_the_cpu = replace(options, device="cpu")
    with one_tree(checkout, on_the_cpu, host) as trees:
        return _Finder(Engine(trees, on_the_cpu, host)).find()
