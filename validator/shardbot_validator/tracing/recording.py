"""One rank's notes for `trace`: its pieces of the inputs and outputs of DTensor calls, in a file for each call."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.cases.programs import short_hash
from shardbot_validator.internals import dtensor, ops, running
from shardbot_validator.library.samples import call_of
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.tracing.lines import frames, users_line
from shardbot_validator.tracing.pieces import Piece, piece_of, ranks_of, why_not_copied
from shardbot_validator.tracing.repeats import Allowance, Kind
from shardbot_validator.tracing.views import LostWrite, Views

_NODES_REMEMBERED = 200_000
_LAYERS = ("mm", "addmm", "bmm", "baddbmm", "mv", "matmul", "linear", "convolution", "embedding")


@dataclass(frozen=True, kw_only=True)
class Note:
    op: str
    number: int
    """How many calls the rank had noted before."""
    kind: str = ""
    repeat: int = 0
    """How many calls of its kind the rank had made before."""
    source: SourceLine | None
    skipped: str | None = None
    given: dict[str, Any] = field(default_factory=dict)
    """With an empty tensor in the place of each of `inputs`."""
    inputs: list[Piece] = field(default_factory=list)
    outputs: list[Piece] = field(default_factory=list)
    """What it returns, then the arguments that it writes to."""


@dataclass(frozen=True)
class Tally:
    """What a rank writes as the watch ends."""

    kinds: dict[str, Kind]
    has_layers_on: set[bool]
    """True if a layer of the model computed on DTensors, and False if one did on plain tensors."""


def outputs_of(call: Any, result: Any, tensors: list[Any]) -> list[Any]:
    aliases = (call.parameters[name].alias_info for name, _ in call.named_tensors)
    written = [tensor for alias, tensor in zip(aliases, tensors, strict=True) if alias and alias.is_write]
    if written and all(returned.alias_info for returned in ops.returns(call.op)):
        return written
    return [*ops.tree_leaves(result), *written]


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
    ranks = ranks_of(tensor)
    mesh = tuple(tensor.device_mesh.shape), tuple(rank - min(ranks) for rank in ranks)
    return mesh, dtensor.placements_of(tensor), tuple(tensor.shape), tensor.stride(), tensor.dtype


@functools.cache
def _is_a_layer(op: Any, is_on_dtensors: bool) -> bool:
    namespace, _, name = str(op).partition(".")
    return name.partition(".")[0] in _LAYERS if namespace == "aten" else is_on_dtensors


def _is_the_models(args: Any) -> bool:
    """An optimizer may multiply matrices too, and so may whatever makes the data."""
    if any(getattr(argument, "requires_grad", False) for argument in args):
        return True
    return any(frame.f_code.co_name == running.MODULES_ARE_CALLED_IN for frame in frames())


class Recorder:
    def __init__(self, folder: Path, max_elements: int) -> None:
        self._folder, self._max_elements = folder, max_elements
        self._kinds: dict[Hashable, Kind | None] = {}
        self._tally, self._allowance, self._views = Tally({}, set()), Allowance(), Views(self._write_lost)
        self._noted = self._bytes = 0
        self._forward_lines: dict[int | None, SourceLine | None] = {}

    def _users_line(self) -> SourceLine | None:
        """For a backward op, that of its forward op."""
        return users_line(self._forward_lines.get(running.running_node_number()))

    def _with(self, note: Note, op: Any, side: str, values: Callable[[], list[Any]]) -> Note:
        try:
            tensors = list(filter(torch.is_tensor, values()))
            skipped = note.skipped or why_not_copied(tensors, self._max_elements, self._bytes)
            if not skipped and running.is_fused_with_others(op):
                skipped = "loss_parallel or context_parallel gives it another meaning"
            if skipped:
                return replace(note, skipped=skipped, given={}, inputs=[])
            return replace(note, **{side: list(map(piece_of, values()))})  # type: ignore[arg-type]
        except Exception as error:  # Watching must not end the run.
            return replace(note, skipped=f"its {side} could not be copied: {error}"[:200], given={}, inputs=[])

    def _write(self, name: str, content: bytes) -> None:
        self._bytes += (draft := self._folder / "draft").write_bytes(content)
        draft.replace(self._folder / name)  # A rank may be killed at any time.

    def _write_note(self, note: Note) -> None:
        try:
            content = pickle.dumps(note)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            content = pickle.dumps(replace(note, skipped="an argument cannot be stored", given={}, outputs=[]))
        self._noted += 1
        self._tally.kinds[note.kind].noted += 1
        self._write(f"{note.kind}-{note.repeat:09}.note", content)

    def _write_lost(self, write: LostWrite) -> None:
        if not (self._folder / (name := f"{short_hash(write.op, repr(write.source))}.lost")).exists():
            self._write(name, pickle.dumps(write))

    def _kind_of(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Kind | None:
        """None for a call on a mesh that this rank is not in."""
        tensors = list(filter(torch.is_tensor, ops.tree_leaves([args, kwargs])))
        if any(isinstance(t, DTensor) and t.device_mesh.get_coordinate() is None for t in tensors):
            return None
        name = short_hash(str(op), repr(_key([args, list(kwargs.items())], _on_any_rank)))
        has_indices = not all(tensor.is_floating_point() for tensor in tensors)
        sizes = [tensor.numel() for tensor in tensors]
        kind = Kind(name, str(op), sum(sizes) if max(sizes) <= self._max_elements else 0, has_indices)
        return self._tally.kinds.setdefault(name, kind)

    def _note(self, kind: Kind, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        note = Note(op=kind.op, number=self._noted, kind=kind.name, repeat=kind.made - 1, source=self._users_line())
        if not isinstance(op, ops.OpOverload):
            self._write_note(replace(note, skipped="it takes a function"))
            return op(*args, **kwargs)
        call = call_of(op, args, kwargs)
        note = replace(note, given=call.with_tensors(torch.empty(0, device="cpu") for _ in call.tensors).given)
        note = self._with(note, op, "inputs", lambda: call.tensors)
        result = op(*args, **kwargs)
        self._write_note(self._with(note, op, "outputs", lambda: outputs_of(call, result, call.tensors)))
        return result

    def _on_dtensors(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Autograd has just made this op's node, if it has one.
        if (node := running.next_node_number() - 1) not in self._forward_lines:
            if len(self._forward_lines) > _NODES_REMEMBERED:
                self._forward_lines = dict(list(self._forward_lines.items())[_NODES_REMEMBERED // 2 :])
            self._forward_lines[node] = self._users_line()
        key = op, _key(args, running.spec_hash), _key(list(kwargs.items()), running.spec_hash) if kwargs else ()
        if key not in self._kinds:
            self._kinds[key] = self._kind_of(op, args, kwargs)
        if kind := self._kinds[key]:
            kind.made += 1
            if self._allowance.take(kind):
                return self._note(kind, op, args, kwargs)
        return op(*args, **kwargs)

    def _handle(self, op: Any, args: Any, kwargs: dict[str, Any], is_on_dtensors: bool) -> Any:
        def run() -> Any:
            return self._on_dtensors(op, args, kwargs) if is_on_dtensors else op(*args, **kwargs)

        seen = self._tally.has_layers_on
        if is_on_dtensors not in seen and _is_a_layer(op, is_on_dtensors) and _is_the_models(args):
            seen.add(is_on_dtensors)
        return self._views.around(run, op, args, kwargs, self._noted)

    @contextlib.contextmanager
    def watching(self, on_any_op: Callable[[], None] = lambda: None) -> Iterator[None]:
        """A compiled function hides its ops, so it runs eagerly."""

        def handle(op: Any, args: Any, kwargs: dict[str, Any], is_on_dtensors: bool) -> Any:
            on_any_op()
            return self._handle(op, args, kwargs, is_on_dtensors)

        self._folder.mkdir(parents=True, exist_ok=True)
        process = os.getpid()
        try:
            with torch.compiler.set_stance("force_eager"), running.Watching(handle):
                yield
        finally:
            if os.getpid() == process:  # The script may fork.
                self._views.finish()
                self._write("tally", pickle.dumps(self._tally))
