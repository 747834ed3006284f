"""One rank's notes: its pieces of the inputs and outputs of each distinct DTensor call, in a file for each."""

import contextlib
import pickle
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.cases.programs import short_hash
from shardbot_validator.checks.rank import Held
from shardbot_validator.internals import dtensor, ops, running
from shardbot_validator.internals.library import is_in_torch
from shardbot_validator.library.samples import call_of
from shardbot_validator.protocol.report.findings import SourceLine

_MOST_BYTES = 4 << 30
_NODES_REMEMBERED = 200_000
_NOT_THE_USERS = (str(Path(__file__).parents[1]), "<frozen")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True)
class Piece:
    """What a rank holds of a tensor, or of a number."""

    held: Held
    ranks: tuple[int, ...] = ()
    """Of its mesh, in order. Empty for what is no DTensor."""
    mesh: tuple[int, ...] = ()
    norm_order: float | None = None


@dataclass(frozen=True, kw_only=True)
class Note:
    op: str
    number: int
    """How many distinct calls the rank had made before."""
    source: SourceLine | None
    skipped: str | None = None
    given: dict[str, Any] = field(default_factory=dict)
    """With an empty tensor in the place of each of `inputs`."""
    inputs: list[Piece] = field(default_factory=list)
    outputs: list[Piece] = field(default_factory=list)
    """What it returns, then the arguments that it writes to."""


def outputs_of(call: Any, result: Any, tensors: list[Any]) -> list[Any]:
    aliases = (call.parameters[name].alias_info for name, _ in call.named_tensors)
    written = [tensor for alias, tensor in zip(aliases, tensors, strict=True) if alias and alias.is_write]
    if written and all(returned.alias_info for returned in ops.returns(call.op)):
        return written
    return [*ops.tree_leaves(result), *written]


def _ranks_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.device_mesh.mesh.flatten().tolist())


def _piece(value: Any) -> Piece:
    if not isinstance(value, DTensor):
        return Piece(Held(dtensor.waited_for(value).detach().to("cpu", copy=True) if torch.is_tensor(value) else value))
    claims = (value.shape, value.dtype, *dtensor.spec_claims(value))
    placements, is_in_order = dtensor.placements_of(value), dtensor.has_default_shard_order(value)
    held = Held(running.copy_of_local(value), placements, claims, is_in_order)
    return Piece(held, _ranks_of(value), tuple(value.device_mesh.shape), running.norm_order(value))


def _key(value: Any, of_dtensor: Callable[[Any], Hashable]) -> Hashable:
    """What makes a call distinct. A step size, which changes with every step, does not."""
    if isinstance(value, torch.Tensor):
        return of_dtensor(value) if isinstance(value, DTensor) else (tuple(value.shape), value.dtype)
    if isinstance(value, list | tuple):
        return tuple([_key(item, of_dtensor) for item in value])
    if isinstance(value, float):
        return (value,) if abs(value) < 8 and (4 * value).is_integer() else value > 0
    return value if isinstance(value, int | str | torch.dtype | torch.memory_format) else type(value).__name__


def _on_any_rank(tensor: Any) -> Hashable:
    ranks = _ranks_of(tensor)
    mesh = tuple(tensor.device_mesh.shape), tuple(rank - min(ranks) for rank in ranks)
    return mesh, dtensor.placements_of(tensor), tuple(tensor.shape), tensor.stride(), tensor.dtype


class Recorder:
    def __init__(self, folder: Path, max_elements: int) -> None:
        self._folder, self._max_elements = folder, max_elements
        self._seen: set[Hashable] = set()
        self._written: set[str] = set()
        self._bytes = 0
        self._forward_lines: dict[int, tuple[str, int] | None] = {}

    def _users_line(self) -> tuple[str, int] | None:
        """The innermost that is not in an installed package. For a backward op, that of its forward op."""
        frame: FrameType | None = sys._getframe(2)
        installed = None
        while frame and frame.f_code.co_name != running.BACKWARD_STARTS_IN:
            file = frame.f_code.co_filename
            if not (is_in_torch(file) or file.startswith(_NOT_THE_USERS)):
                if not file.startswith(_INSTALLED):
                    return file, frame.f_lineno
                installed = installed or (file, frame.f_lineno)
            frame = frame.f_back
        if (node := running.running_node_number()) in self._forward_lines:
            return self._forward_lines[node]
        while frame and is_in_torch(frame.f_code.co_filename):
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) if frame else installed

    def _why_skipped(self, op: Any, values: list[Any]) -> str | None:
        tensors = [value for value in values if torch.is_tensor(value)]
        held = [dtensor.local_tensor(t) if isinstance(t, DTensor) else dtensor.waited_for(t) for t in tensors]
        if any(tensor.numel() > self._max_elements for tensor in tensors):
            return f"a tensor has more than {self._max_elements:,} elements"
        if any(t.is_meta or t.layout != torch.strided or type(t.detach()) is not torch.Tensor for t in held):
            return "a tensor is not an ordinary dense one"
        if running.is_fused_with_others(op):
            return "loss_parallel or context_parallel gives it another meaning"
        return f"the rank's notes are over {_MOST_BYTES >> 30} GiB" if self._bytes > _MOST_BYTES else None

    def _with(self, note: Note, op: Any, side: str, values: Callable[[], list[Any]]) -> Note:
        try:
            if skipped := note.skipped or self._why_skipped(op, values()):
                return replace(note, skipped=skipped, given={}, inputs=[])
            return replace(note, **{side: list(map(_piece, values()))})  # type: ignore[arg-type]
        except Exception as error:  # Watching must not end the run.
            return replace(note, skipped=f"its {side} could not be copied: {error}"[:200], given={}, inputs=[])

    def _write(self, name: str, note: Note) -> None:
        try:
            content = pickle.dumps(note)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            content = pickle.dumps(replace(note, skipped="an argument cannot be stored", given={}, outputs=[]))
        self._written.add(name)
        self._bytes += (draft := self._folder / "draft").write_bytes(content)
        draft.replace(self._folder / f"{name}.note")  # A rank may be killed at any time.

    def _first_time(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        placed = [leaf for leaf in ops.tree_leaves([args, kwargs]) if isinstance(leaf, DTensor)]
        name = short_hash(str(op), repr(_key([args, list(kwargs.items())], _on_any_rank)))
        if name in self._written or any(tensor.device_mesh.get_coordinate() is None for tensor in placed):
            return op(*args, **kwargs)
        line = self._users_line()
        note = Note(op=str(op), number=len(self._written), source=line and SourceLine(*line))
        if not isinstance(op, ops.OpOverload):
            self._write(name, replace(note, skipped="it takes a function"))
            return op(*args, **kwargs)
        call = call_of(op, args, kwargs)
        note = replace(note, given=call.with_tensors(torch.empty(0, device="cpu") for _ in call.tensors).given)
        note = self._with(note, op, "inputs", lambda: call.tensors)
        result = op(*args, **kwargs)
        self._write(name, self._with(note, op, "outputs", lambda: outputs_of(call, result, call.tensors)))
        return result

    def _handle(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Autograd has just made this op's node, if it has one.
        if (node := running.next_node_number() - 1) not in self._forward_lines:
            if len(self._forward_lines) > _NODES_REMEMBERED:
                self._forward_lines = dict(list(self._forward_lines.items())[_NODES_REMEMBERED // 2 :])
            self._forward_lines[node] = self._users_line()
        key = op, _key(args, running.spec_hash), _key(list(kwargs.items()), running.spec_hash) if kwargs else ()
        if key in self._seen:
            return op(*args, **kwargs)
        self._seen.add(key)
        return self._first_time(op, args, kwargs)

    @contextlib.contextmanager
    def watching(self, on_any_op: Callable[[], None] = lambda: None) -> Iterator[None]:
        """A compiled function hides its ops, so it runs eagerly."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with torch.compiler.set_stance("force_eager"), running.Watching(self._handle, on_any_op):
            yield
