"""Takes an op of the calling process, and its backward's, through the engine: plan, check, shrink, confirm."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.stand_ins import standing_in
from shardbot_validator.checks import harness
from shardbot_validator.checks.apart import ForkFailed, in_a_fork, start_afresh
from shardbot_validator.checks.checking import check
from shardbot_validator.checks.witnesses import write_up
from shardbot_validator.internals import library, ops
from shardbot_validator.library.backward import first_raising
from shardbot_validator.library.confirming import confirmed_form
from shardbot_validator.library.examples import Recorder
from shardbot_validator.library.planning import plan
from shardbot_validator.library.samples import call_of
from shardbot_validator.protocol.confirming import suspects_among
from shardbot_validator.protocol.examples import Examples, RaisingBackward
from shardbot_validator.protocol.names import is_torchs
from shardbot_validator.protocol.results import CaseResult, Cases, Witness
from shardbot_validator.protocol.scope import Scope

_SECONDS = 900
_SUSPECTS_TRIED, _SHRINKING_TRIES = 3, 40


class Outcome(NamedTuple):
    op: str
    correct_rules: Sequence[str] = ()
    witness: Witness | None = None
    why_not_checked: str | None = None
    excused: Sequence[str] = ()
    """What was wrong through no fault of the rule."""


def _confirmed(cases: Cases, suspects: list[CaseResult]) -> Witness | None:
    for result in suspects[:_SUSPECTS_TRIED]:
        own = cases.only(case for case in cases.cases if case["id"] == result.id)
        [forms] = in_a_fork(functools.partial(write_up, [(own, _SHRINKING_TRIES)], False), _SECONDS)
        if witness := confirmed_form(forms, cases.subject, _SECONDS):
            return witness
    return None


def _gap(results: list[CaseResult], suspects: list[CaseResult]) -> str | None:
    """Why results with no confirmed fault are still no pass."""
    if wrong := next(iter(suspects), None):
        return f"{wrong.rule} gives {wrong.problem} on simulated ranks, and real ranks did not confirm it"
    if lost := next((r for r in results if r.status == "no result" or r.error == "hangs"), None):
        return f"with inputs {', '.join(lost.inputs)}: {lost.problem}"
    if not any(result.compared for result in results):
        return f"DTensor refuses every case: {Counter(result.problem for result in results).most_common(1)[0][0]}"
    return None


def _check_rule(name: str, examples: Examples, count: int, scope: Scope) -> Outcome:
    own = {
        table for (op, table), entry in library.rule_entries().items() if op == name and library.users_function(entry)
    }
    if own and (why := library.what_comes_before(name, own)):
        return Outcome(name, why_not_checked=f"DTensor never uses its rule: {why}")
    with standing_in(name):
        planned = plan(name, examples, count, scope)
    if planned.why_empty:
        return Outcome(name, why_not_checked=planned.why_empty)
    results = in_a_fork(lambda: check([planned.cases], scope, [], False), _SECONDS)[0].results
    rules = sorted({str(result.rule) for result in results if result.status == "correct"})
    suspects = suspects_among(result for result in results if not result.excuse)
    excused = [f"{own.rule} gives {own.problem}, but {own.excuse}" for own in suspects_among(results) if own.excuse]
    gap = _gap(results, suspects) or examples.why_incomplete
    return Outcome(name, rules, _confirmed(planned.cases, suspects), gap, excused)


def _record(example: Call) -> dict[str, Examples]:
    entries = library.rule_entries().items()
    own = {op for (op, _), entry in entries if not is_torchs(op) or library.users_function(entry)}
    recorder = Recorder(own, own)
    recorder.add(example)
    with standing_in(str(example.op)):
        return recorder.examples()


def _check(example: Call, count: int, seed: int) -> list[Outcome]:
    start_afresh()
    harness.load()
    torch.manual_seed(seed)
    name, outcomes = str(example.op), []
    try:
        examples = in_a_fork(lambda: _record(example), _SECONDS)  # With a GPU, autograd would start threads.
    except ForkFailed as failure:
        return [Outcome(name, why_not_checked=str(failure))]
    if name not in examples:
        return [Outcome(name, why_not_checked="one of its arguments cannot be written in a repro")]
    for op in dict.fromkeys([name, *examples[name].backward_ops]):
        outcomes.append(_check_rule(op, examples.get(op, Examples()), count, Scope(seed=seed)))
        if outcomes[-1].witness:
            return outcomes

    def try_backward() -> RaisingBackward | None:
        with standing_in(name):
            return first_raising(examples[name].differentiated)

    if examples[name].differentiated and (raising := in_a_fork(try_backward, _SECONDS)):
        outcomes.append(Outcome(name, why_not_checked=f"after {raising.rule}, {raising.detail}"))
    return outcomes


def check_one_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], count: int, seed: int) -> list[Outcome]:
    """The op's outcome, and then those of its backward, up to the first that is wrong.

    Raises TypeError or ValueError for what is no op or no example, and ForkFailed.
    """
    leaves = ops.tree_leaves([args, kwargs])
    if any(isinstance(leaf, DTensor) for leaf in leaves) or not any(map(torch.is_tensor, leaves)):
        raise TypeError("the example's arguments must hold plain tensors, and no DTensor")
    if count < 1:
        raise ValueError("cases must be at least 1")
    example = call_of(library.overload_for(op, args, kwargs), args, kwargs)
    if kwargs.keys() - example.parameters.keys() or len(args) > len(example.parameters):
        raise TypeError(f"the example does not fit {example.op}, which takes {', '.join(example.parameters)}")
    with torch.inference_mode(False):
        copies = [t.detach().to("cpu", copy=True).requires_grad_(t.requires_grad) for t in example.tensors]
        return in_a_fork(lambda: _check(example.with_tensors(copies), count, seed), _SECONDS)
