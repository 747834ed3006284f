"""Finds writes that are lost because a view of a DTensor is really a copy.

DTensor redistributes a tensor to take a view that its placements do not allow, as in `table[1]` on sharded rows. Each
op is then right on its own, and a write to the view never reaches the table.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.cases.values import identical
from shardbot_validator.internals import dtensor, ops, running
from shardbot_validator.protocol.placement import label
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.tracing.lines import at, users_line


@dataclass(frozen=True)
class _Copy:
    base: weakref.ref[Any]
    """The storage that the view should share."""
    op: str
    rule: str
    source: SourceLine | None


@dataclass(frozen=True)
class LostWrite:
    op: str
    number: int
    """Its place among the rank's notes."""
    source: SourceLine | None
    rule: str
    detail: str


@functools.cache
def is_a_view(op: Any) -> bool:
    schema = running.schema_of(op)
    return bool(schema) and any(own.alias_info and not own.alias_info.is_write for own in schema.returns)


@functools.cache
def _written(op: Any) -> list[tuple[int, str]]:
    if not (schema := running.schema_of(op)) or torch.Tag.inplace_view in op.tags:
        return []
    return [(at, own.name) for at, own in enumerate(schema.arguments) if own.alias_info and own.alias_info.is_write]


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in ops.tree_leaves(tree) if torch.is_tensor(leaf)]


class Views:
    """A write counts as lost once its base is used again, or outlives the watch: a temporary's base is of no matter."""

    def __init__(self, report: Callable[[LostWrite], None]) -> None:
        self._report = report
        self._copies: weakref.WeakKeyDictionary[Any, _Copy] = weakref.WeakKeyDictionary()
        self._stale: weakref.WeakKeyDictionary[Any, LostWrite] = weakref.WeakKeyDictionary()

    def _remember_copies(self, op: Any, base: Any, result: Any) -> None:
        if not isinstance(base, DTensor) or (storage := running.storage_of(base)) is None:
            return
        for view in result if isinstance(result, list | tuple) else [result]:
            if isinstance(view, DTensor) and (own := running.storage_of(view)) is not None and own is not storage:
                rule = " -> ".join(label(dtensor.placements_of(tensor)) for tensor in (base, view))
                self._copies[own] = _Copy(weakref.ref(storage), str(op), rule, users_line())

    def _written_copies(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, _Copy]]:
        written = _tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in _written(op)])
        storages = ((tensor, running.storage_of(tensor)) for tensor in written)
        return [
            (running.held_by_this_rank(t), self._copies[s]) for t, s in storages if s is not None and s in self._copies
        ]

    def around(self, run: Callable[[], Any], op: Any, args: Any, kwargs: dict[str, Any], number: int) -> Any:
        """Returns what `run`, which makes the call, does."""
        for storage in map(running.storage_of, _tensors([args, kwargs]) if self._stale else ()):
            if storage is not None and storage in self._stale:
                self._report(self._stale.pop(storage))
        copies = self._written_copies(op, args, kwargs) if self._copies and _written(op) else []
        before = [local.clone() for local, _ in copies]
        result = run()
        for old, (local, copy) in zip(before, copies, strict=True):
            if (base := copy.base()) is not None and not identical(old, local):
                detail = (
                    f"a lost write: {copy.op}{at(copy.source)} gave a copy, not a view, so the write never reaches "
                    "its base. Write to the whole DTensor, or to its local tensor"
                )
                self._stale.setdefault(base, LostWrite(str(op), number, users_line(), copy.rule, detail))
        if is_a_view(op) and args and running.running_node_number() is None:
            self._remember_copies(op, args[0], result)
        return result

    def finish(self) -> None:
        for write in list(self._stale.values()):
            self._report(write)
