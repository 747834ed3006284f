"""The first half of `suggest`: which overloads are meant, what they have, and which rules hold for them."""

import contextlib
import re
from collections.abc import Iterator

from shardbot.errors import UsageError
from shardbot.options import Options
from shardbot.review.catalog import Catalog, open_catalog
from shardbot.review.checking import Checker
from shardbot.review.library import OwnPlanner
from shardbot.review.plans import Planner
from shardbot.review.schedule import Target, whole
from shardbot.review.subjects import Subjects, is_variant, scope_of
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Slots, Validator, start_validator
from shardbot.suggest.strategy import Form, Refusal, Strategy, left_out
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build, lay_out
from shardbot_validator.names import is_backward, packet
from shardbot_validator.results import Cases, Plan
from shardbot_validator.strategies import FoundRules, GeneralRule
from shardbot_validator.subjects import is_op
from shardbot_validator.tasks import DescribeRegistry, FindRules


def _is_safe(rule: GeneralRule) -> bool:
    """What a collective's max and min make of a NaN depends on its backend, and only gloo's were tried."""
    return not (rule.needs_finite_values or re.search(r"P\((max|min)\)", rule.instances[0]))


class _Finder:
    def __init__(self, validator: Validator, catalog: Catalog, options: Options, host: Host) -> None:
        self._validator, self._host = validator, host
        self._registry = registry = validator.run(DescribeRegistry())
        self._subjects = Subjects(options, registry)
        self._named = self._subjects.named(options, catalog)
        own = OwnPlanner(validator, registry.library, scope_of(options), host)
        self._planner = Planner(catalogs=[catalog], scope=scope_of(options), host=host, own=own)
        self._checker = Checker(head=validator, planner=self._planner)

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
        shown, form = self._checker.shown.get(op), self._form(op)
        if shown and shown.lost:
            return Refusal(op=op, why=f"its present rule could not be checked: {shown.lost}", kind="undecided")
        results = list(shown.head.results.values()) if shown else []
        found = self._rules(plan.cases, [result.id for result in results if result.lacks_a_rule] if shown else None)
        unsafe = [rule for rule in found.rules if not _is_safe(rule)]
        remarks = left_out(unsafe, "a NaN or an infinity can break them")
        if not found.calls:
            why = "only an op that computes a fixed number of new tensors from its arguments can be searched"
            return Refusal(op=op, why=why, kind="undecided")
        if not any(map(_is_safe, found.rules)):
            why = "it has a rule, and no other holds" if shown else f"no rule holds on its {found.calls} calls"
            return Refusal(op=op, why=why, kind="lacks nothing" if shown else "no rule", remarks=remarks)
        if shown and form != "more rows":  # Rows cannot be added to such a rule, so all are stated anew.
            found = self._rules(plan.cases, None)
        return Strategy(
            op=op,
            form=form,
            arguments=found.arguments,
            rules=list(filter(_is_safe, found.rules)),
            variants=[] if form == "register_sharding" else self._variants(op),
            has_rule=bool(shown),
            existing=self._subjects[op].source,
            correct_before=sorted({result.rule for result in results if result.status == "correct"}),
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
    with contextlib.ExitStack() as stack:
        files, deleted = (checkout.head, checkout.base) if checkout else ({}, ())
        tree = stack.enter_context(lay_out(Build.of(host.python), files, deleted=deleted))
        validator = stack.enter_context(start_validator("the tree", tree, options, host, Slots(host.jobs)))
        return _Finder(validator, stack.enter_context(open_catalog(tree, options, host)), options, host).find()
