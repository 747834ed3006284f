"""Takes one op of the calling process through the engine: plan, check, shrink, and confirm on real ranks."""

import functools
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.stand_ins import standing_in
from shardbot_validator.checks import harness
from shardbot_validator.checks.apart import in_a_fork, start_afresh
from shardbot_validator.checks.checking import check
from shardbot_validator.checks.witnesses import write_up
from shardbot_validator.internals import library, ops
from shardbot_validator.library.confirming import confirmed_form
from shardbot_validator.library.planning import plan_op
from shardbot_validator.library.samples import call_of, samples_from
from shardbot_validator.protocol.results import CaseResult, Cases, Witness
from shardbot_validator.protocol.scope import Scope

_SECONDS = 900
_SUSPECTS_TRIED, _SHRINKING_TRIES = 3, 40


class Outcome(NamedTuple):
    op: str
    correct_rules: list[str]
    witness: Witness | None = None
    why_not_checked: str | None = None


def _confirmed(cases: Cases, wrong: list[CaseResult]) -> Witness | None:
    for result in sorted(wrong, key=lambda r: (r.is_special, r.size))[:_SUSPECTS_TRIED]:
        own = cases.only(case for case in cases.cases if case["id"] == result.id)
        [forms] = in_a_fork(functools.partial(write_up, [(own, _SHRINKING_TRIES)], False), _SECONDS)
        if witness := confirmed_form(forms, cases.subject, _SECONDS):
            return witness
    return None


def _gap(results: list[CaseResult]) -> str | None:
    """Why results with no confirmed fault are still no pass."""
    if wrong := next((result for result in results if result.status == "incorrect"), None):
        return f"{wrong.rule} gives {wrong.problem} on simulated ranks, and real ranks did not confirm it"
    if lost := next((r for r in results if r.status == "no result" or r.error == "hangs"), None):
        return f"with inputs {', '.join(lost.inputs)}: {lost.problem}"
    if not any(result.compared for result in results):
        return f"DTensor refuses every case: {Counter(result.problem for result in results).most_common(1)[0][0]}"
    return None


def _check(example: Call, count: int, seed: int) -> Outcome:
    start_afresh()
    harness.load()
    name, scope = str(example.op), Scope(seed=seed)
    own = {
        table for (op, table), entry in library.rule_entries().items() if op == name and library.users_function(entry)
    }
    if own and (why := library.what_comes_before(name, own)):
        return Outcome(name, [], why_not_checked=f"DTensor never uses its rule: {why}")
    with standing_in(name):
        plan = plan_op(example.op, [samples_from(example)], count, scope)
    if plan.why_empty:
        return Outcome(name, [], why_not_checked=plan.why_empty)
    results = in_a_fork(lambda: check([plan.cases], scope, [], False), _SECONDS)[0].results
    rules = sorted({str(result.rule) for result in results if result.status == "correct"})
    witness = _confirmed(plan.cases, [result for result in results if result.status == "incorrect"])
    return Outcome(name, rules, witness, _gap(results))


def check_one_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], count: int, seed: int) -> Outcome:
    """Raises TypeError or ValueError for what is no op or no example, and ForkFailed."""
    leaves = ops.tree_leaves([args, kwargs])
    if any(isinstance(leaf, DTensor) for leaf in leaves) or not any(map(torch.is_tensor, leaves)):
        raise TypeError("the example's arguments must hold plain tensors, and no DTensor")
    if count < 1:
        raise ValueError("cases must be at least 1")
    example = call_of(library.overload_for(op, args, kwargs), args, kwargs)
    if kwargs.keys() - example.parameters.keys() or len(args) > len(example.parameters):
        raise TypeError(f"the example does not fit {example.op}, which takes {', '.join(example.parameters)}")
    example = example.with_tensors(tensor.detach().to("cpu", copy=True) for tensor in example.tensors)
    return in_a_fork(lambda: _check(example, count, seed), _SECONDS)
