"""Turns the op names that people type into overloads."""

import difflib
import fnmatch
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from shardbot.errors import UsageError
from shardbot_validator.protocol.names import family, packet
from shardbot_validator.protocol.subjects import OPERATIONS


@dataclass
class Selection:
    ops: dict[str, str] = field(default_factory=dict)
    """Each overload, with the name that asked for it."""
    opinfos: list[str] = field(default_factory=list)
    reach_nothing: list[str] = field(default_factory=list)
    """Known names whose samples make no aten call on tensors."""


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    opinfos: Collection[str]
    overloads: Collection[str]
    registered: Collection[str]
    named_by: Callable[[Collection[str]], dict[str, list[str]]]
    """The overloads that each OpInfo's samples reach."""
    with_variants: bool = True

    def _aten(self, name: str) -> list[str]:
        is_qualified = (
            name.startswith(("aten.", "prims.")) or name in self.registered or name in map(packet, self.registered)
        )
        full = name if is_qualified else f"aten.{name}"
        if full in self.overloads:
            return [full]
        overloads = [op for op in self.overloads if packet(op) == full]
        return [op for op in overloads if op in self.registered] or overloads

    def _look_up(self, name: str) -> tuple[list[str], list[str]]:
        """The OpInfos and the overloads that a name stands for."""
        operations = [own for own in OPERATIONS if own in (name, f"dtensor.{name}")]
        if operations or name.startswith("dtensor"):
            return [], operations or fnmatch.filter(OPERATIONS, name if name != "dtensor" else "*")
        if any(wildcard in name for wildcard in "*?["):
            patterns = (name, f"{name}.*", f"aten.{name}", f"aten.{name}.*")
            overloads = [op for op in self.registered if any(fnmatch.fnmatchcase(op, p) for p in patterns)]
            opinfos = [opinfo for opinfo in self.opinfos if fnmatch.fnmatchcase(opinfo, name)]
            return opinfos, overloads if self.with_variants or not opinfos else []
        if name in self.opinfos:
            return [name], []
        longer = [opinfo for opinfo in self.opinfos if opinfo.endswith(f".{name}") and not name.startswith("aten.")]
        if len(longer) == 1:
            return longer, []
        overloads = self._aten(name)
        if longer and not any(op in self.registered for op in overloads):
            raise UsageError(f"{name!r} is ambiguous: it could be {', '.join(longer)}")
        return [], overloads

    def _known(self, typed: str) -> tuple[list[str], list[str]]:
        name = typed.removeprefix("torch.ops.").replace("::", ".")
        for spelling in dict.fromkeys([typed, name, name.removeprefix("torch."), name.lower()]):
            if any(found := self._look_up(spelling)):
                return found
        short = {opinfo.rpartition(".")[2] for opinfo in self.opinfos}
        known = {*self.opinfos, *short, *self.registered, *map(packet, self.registered)}
        known |= {*OPERATIONS, *(own.removeprefix("dtensor.") for own in OPERATIONS)}
        near = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0.7)
        hint = f"; did you mean {' or '.join(near)}?" if near else ""
        namespaces = {"torch", "nn", "dtensor", *(own.partition(".")[0] for own in known if "." in own)}
        if "." in name and name.partition(".")[0] not in namespaces:
            hint += " If it is a library's op, pass --load with the file that defines it."
        raise UsageError(f"unknown op {typed!r}" + (hint if near or not hint else f".{hint}"))

    def select(self, typed: Iterable[str]) -> Selection:
        """Raises UsageError for a name that is unknown or ambiguous."""
        names = dict.fromkeys(name.strip() for names in typed for name in names.split(",") if name.strip())
        if not names:
            raise UsageError("no op was named")
        found = {name: self._known(name) for name in names}
        selection = Selection(opinfos=sorted({opinfo for opinfos, _ in found.values() for opinfo in opinfos}))
        reached = self.named_by(selection.opinfos)
        for name, (opinfos, overloads) in found.items():
            ops = [*overloads, *(op for opinfo in opinfos for op in reached[opinfo])]
            if self.with_variants:
                own = {family(f"aten.{opinfo.rpartition('.')[2]}") for opinfo in opinfos}
                ops += [op for op in self.registered if family(op) in own]
            if not ops:
                selection.reach_nothing.append(name)
            selection.ops = dict.fromkeys(ops, name) | selection.ops
        return selection
