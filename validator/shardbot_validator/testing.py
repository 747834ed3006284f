"""The public functions: check one op's rule from a test, and find the wrong op in a job that is already launched.

Both do their work in forks, so the caller's process is never patched. They need torch, and none of the bot.
"""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardbot_validator.checks.apart import ForkFailed
from shardbot_validator.library.one_op import check_one_op
from shardbot_validator.protocol.results import Witness
from shardbot_validator.protocol.traced import MAX_TRACED_ELEMENTS, Traced
from shardbot_validator.tracing.analysis import analyse
from shardbot_validator.tracing.recording import Recorder

__all__ = ["NotChecked", "ShardingError", "Trace", "check_sharding", "trace"]


class ShardingError(AssertionError):
    """DTensor gives a wrong result on real ranks."""

    def __init__(self, message: str, op: str = "", rule: str = "", repro: str | None = None) -> None:
        super().__init__(message)
        self.op, self.rule, self.repro = op, rule, repro


class NotChecked(RuntimeError):
    """Nothing could be compared, which is no pass."""


def _error(op: str, rule: str, detail: str, witness: Witness | None, where: str = "") -> ShardingError:
    lines = [f"{op}: {rule} gives {detail}{where}"]
    if witness:
        example = witness.example
        lines.append(f"  {example.call} on a mesh of {' x '.join(map(str, example.mesh))} ranks")
        for tensor in example.inputs:
            held = "" if tensor.placement in ("R", "plain") else f", held as {' | '.join(tensor.pieces)}"
            lines.append(f"    {tensor.name} = {tensor.value} as {tensor.placement}{held}")
        lines += [f"    expected {example.expected}", f"    got      {example.actual}", "", "Repro:", witness.repro]
    return ShardingError("\n".join(lines), op, rule, witness.repro if witness else None)


def check_sharding(
    op: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    cases: int = 240,
    seed: int = 0,
) -> list[str]:
    """Checks the sharding rule of `op` against the plain op, on `cases` variations of one example call.

    `op` is a `torch.ops` overload or packet, or a function made by `torch.library.custom_op`. `args` and `kwargs` hold
    plain tensors of any size. Returns the rules that were right with no communication, such as `S(0), R -> S(0)`.
    If a tensor requires grad, the rules of the backward's custom ops are checked too, and the backward must run on
    DTensors. Raises ShardingError with the smallest counterexample, and NotChecked if DTensor ran no case, or the
    backward raises. A wrong result that is not the rule's doing is a warning.
    """
    __tracebackhide__ = True
    try:
        outcomes = check_one_op(op, tuple(args), dict(kwargs or {}), cases, seed)
    except ForkFailed as failure:
        raise NotChecked(f"{op} was not checked: {failure}") from failure
    name = outcomes[0].op
    for own in outcomes:
        for excused in own.excused:
            warnings.warn(f"{own.op}: {excused}", stacklevel=2)
        if witness := own.witness:
            where = "" if own.op == name else f", in the backward of {name}"
            needs = f"; it takes {witness.needs} to show" if witness.needs else ""
            raise _error(own.op, witness.rule, witness.detail, witness, where + needs)
    for own in outcomes:
        if own.why_not_checked:
            raise NotChecked(f"{own.op} was not checked: {own.why_not_checked}")
    return list(outcomes[0].correct_rules)


@dataclass
class Trace:
    """What `trace` saw. It is filled in as the block ends."""

    compared: dict[str, int] = field(default_factory=dict)
    """The number of calls, by op."""
    not_compared: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each reason, the same."""


def _gather_notes(folder: Path) -> None:
    """Onto the first rank, a call at a time: the ranks may share no disk."""
    rank, size = dist.get_rank(), dist.get_world_size()
    own = {file.name: file for file in (folder / "own").iterdir()}
    names: list[list[str]] = [[]] * size
    dist.all_gather_object(names, list(own))
    for name in sorted(set().union(*names)):
        contents: list[Any] | None = [None] * size if rank == 0 else None
        dist.gather_object(own[name].read_bytes() if name in own else None, contents)
        for sender, content in enumerate(contents or ()):
            if content:
                (folder / "all" / str(sender)).mkdir(parents=True, exist_ok=True)
                (folder / "all" / str(sender) / name).write_bytes(content)


def _analysed_by_the_first_rank(folder: Path) -> Traced:
    _gather_notes(folder)
    shared = [Traced()]
    if dist.get_rank() == 0:
        try:
            shared = [analyse(folder / "all", Path.cwd())]
        except ForkFailed as failure:
            shared = [Traced(failure=str(failure))]
    dist.broadcast_object_list(shared)
    return shared[0]


@contextlib.contextmanager
def trace(*, max_elements: int = MAX_TRACED_ELEMENTS) -> Iterator[Trace]:
    """Compares the DTensor calls in the block, forward and backward, with the plain op.

    Every rank must enter it, and leave it before the process group is destroyed. Calls on a tensor of more than
    `max_elements` are skipped. As the block ends, every rank raises ShardingError for the first wrong op, or NotChecked
    if no call was compared.
    """
    seen = Trace()
    with tempfile.TemporaryDirectory(prefix="shardbot-trace-") as folder:
        with Recorder(Path(folder, "own"), max_elements).watching():
            yield seen
        if not dist.is_initialized():
            raise NotChecked("there is no process group at the end of the traced block")
        traced = _analysed_by_the_first_rank(Path(folder))
    seen.compared = {row.op: row.cases for row in traced.ops if row.cases}
    seen.not_compared = traced.not_compared
    for fault in traced.faults[:1]:
        where = f", at {fault.source.path}:{fault.source.line}" if fault.source else ""
        raise _error(fault.op, fault.rule, fault.detail, fault.witness, where)
    if why := traced.why_undecided:
        raise NotChecked(why)
