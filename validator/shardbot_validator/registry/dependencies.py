"""Walks DTensor's live objects to find what each op's rule depends on, and digests each definition.

Digests leave out comments, docstrings, line numbers and the module that a function lives in. So two trees differ
here only where they can behave differently, whether the edit was to a rule, a helper, a table or a registration.
"""

import enum
import functools
import hashlib
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from shardbot_validator.internals.ops import OpOverload, OpOverloadPacket, decompositions
from shardbot_validator.protocol.checked_code import DECOMPOSITIONS, DTENSOR
from shardbot_validator.protocol.names import family
from shardbot_validator.protocol.results import Definition, RuleEntry
from shardbot_validator.server.marks import MARK, marked_code, repository_path

_WRAPPERS = ("/autogen.py", "/utils.py", "/single_dim_strategy.py")
_CLASS_NOISE = (
    "__doc__",
    "__module__",
    "__dict__",
    "__weakref__",
    "__firstlineno__",
    "_abc_impl",
    "__annotations__",
    "__static_attributes__",
)


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _is_ours(value: Any) -> bool:
    """DTensor's own, or a decomposition where those are marked."""
    folders = (DTENSOR, *(folder for folder in DECOMPOSITIONS if folder in marked_code()))
    if isinstance(value, FunctionType):
        return any(f"/{folder}" in value.__code__.co_filename for folder in folders)
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(module, str) and f"{module.replace('.', '/')}/".startswith(folders)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_mark(constant: object) -> bool:
    return isinstance(constant, str) and constant.startswith(MARK)


def _instructions(code: CodeType) -> list[object]:
    def constant(value: object) -> object:
        return (
            None
            if isinstance(value, CodeType) or _is_mark(value)
            else sorted(map(repr, value))
            if isinstance(value, frozenset)
            else value
        )

    return [
        (
            part.co_code,
            part.co_names,
            part.co_exceptiontable,
            part.co_varnames[: part.co_argcount + part.co_kwonlyargcount],
            list(map(constant, part.co_consts)),
        )
        for part in _nested(code)
    ]


def _op_entries(value: Any) -> dict[str, Any] | None:
    """A collection of ops, or a table keyed by ops, as entries by op name. None for anything else."""
    if not isinstance(value, dict | set | frozenset | list | tuple) or not value:
        return None
    if not all(isinstance(key, OpOverload | OpOverloadPacket) for key in value):
        return None
    return {str(op): value[op] if isinstance(value, dict) else True for op in value}


@dataclass(eq=False)
class _Node:
    name: str
    digest: str = ""
    code: CodeType | None = None
    uses: list["_Node"] = field(default_factory=list)
    ops: set[str] = field(default_factory=set)
    """Ops that its value names, such as the functional op behind an `out=` rule."""
    entries: dict[str, "_Node"] = field(default_factory=dict)
    """A table's entries count only for the ops that they are about."""
    is_class: bool = False


class Graph:
    """What each definition uses, from two kinds of root: each op's entries in the dispatcher's tables, and the core.

    Names in a diff cannot say which ops a change affects, since rules are built by factories, loops and tables.
    """

    def __init__(
        self, singletons: list[Any], api: list[Any], produced: dict[str, str], derived: dict[Any, Any]
    ) -> None:
        """`derived` has the decomposition of each op whose rule DTensor derives from one."""
        self._singletons = singletons
        self._nodes: dict[object, _Node] = {}
        self._open: set[int] = set()
        self._indices: dict[_Node, int] = {}
        self.definitions: list[Definition] = []
        self._registries = [self._named("decompositions", derived)]
        roots = [self._named("the placements that ops produce", produced), *(self._named("", value) for value in api)]
        for owner in singletons:
            roots.append(self._named("", type(owner)))
            for name, value in vars(owner).items():
                node = self._named(name, value)
                (self._registries if node.entries or value == {} else roots).append(node)
        self._core = self._closure(roots, into_classes=True)
        self.core = [self._index(node) for node in self._core]
        self._core_tables = [node for node in self._core if node.entries]
        self.ops = {op for table in self._registries + self._core_tables for op in table.entries if op.count(".") == 2}

    def rule(self, op: str, kind: str | None) -> RuleEntry:
        entries = [table.entries[op] for table in self._registries if op in table.entries]
        functions = [node for node in self._inline_functions(entries) if node.code]
        # The dispatcher's tables come before the propagator's, and its handler bypasses any rule that the op has too.
        deciding = functions if kind == "handler" else reversed(functions)
        function = next((n for n in deciding if n.code and not n.code.co_filename.endswith(_WRAPPERS)), None)
        used = self._closure(entries, into_classes=False)
        related = {family(name) for node in used for name in node.ops} | {family(op)}
        for table in dict.fromkeys([*used, *self._core_tables]):
            about = [entry for name, entry in table.entries.items() if family(name) in related]
            used += self._closure(about, into_classes=False)
        # A function that a factory makes for many ops is a helper of each, not any one's own rule.
        own_functions = [node for node in functions if "<locals>" not in node.name]
        return RuleEntry(
            kind=kind,
            entries=_digest(sorted(entry.digest for entry in entries)),
            own_functions=list(map(self._index, own_functions)),
            function=self._index(function) if function else None,
            tables=[table.name for table in self._registries + self._core_tables if op in table.entries],
            uses=sorted({self._index(node) for node in used}),
        )

    @staticmethod
    def _inline_functions(entries: list[_Node]) -> list[_Node]:
        return [node for entry in entries for node in entry.uses]

    def _closure(self, roots: list[_Node], *, into_classes: bool) -> list[_Node]:
        seen = dict.fromkeys(roots)
        waiting = list(roots)
        while waiting:
            node = waiting.pop()
            if into_classes or not (node.is_class and node in self._core):
                fresh = [used for used in dict.fromkeys(node.uses) if used not in seen]
                seen |= dict.fromkeys(fresh)
                waiting += fresh
        return list(seen)

    def _index(self, node: _Node) -> int:
        if node not in self._indices:
            self._indices[node] = len(self.definitions)
            where: dict[str, Any] = {}
            if code := node.code:
                marks = [int(c.rpartition(":")[2]) for c in code.co_consts if _is_mark(c) and c != MARK]
                where = {
                    "path": repository_path(code.co_filename),
                    "line": code.co_firstlineno,
                    "entry": min(marks, default=0),
                }
            self.definitions.append(Definition(name=node.name, digest=node.digest, **where))
        return self._indices[node]

    def _named(self, name: str, value: Any) -> _Node:
        """The node of a global or an attribute. A class goes by its own name."""
        is_class = isinstance(value, type) and _is_ours(value)
        key = id(value) if is_class else (name, id(value))
        if key not in self._nodes:
            node = self._nodes[key] = _Node(value.__qualname__ if is_class else name, is_class=is_class)
            node.value = value  # type: ignore[attr-defined]  # Keeps the id in `key` from being reused.
            if is_class:
                # The singletons' constructors are left out, since the state that they build is compared.
                noise = (*_CLASS_NOISE, "__init__") if value in map(type, self._singletons) else _CLASS_NOISE
                members = {member: found for member, found in vars(value).items() if member not in noise}
                node.digest = _digest(self._describe([value.__bases__, members], node))
            elif value is not decompositions() and (entries := _op_entries(value)) is not None:
                node.entries = {op: self._entry(f"{name}[{op}]", op, entry) for op, entry in entries.items()}
            else:
                node.digest = _digest(self._describe(value, node))
        return self._nodes[key]

    def _entry(self, name: str, op: str, value: Any) -> _Node:
        node = _Node(name)
        node.digest = _digest(self._describe(value, node))
        return node

    def _function(self, function: FunctionType) -> _Node:
        """The node of a function's code. Its closure and defaults belong to whatever holds the function."""
        code = function.__code__
        if code not in self._nodes or self._nodes[code].code is not code:
            node = self._nodes[code] = _Node(code.co_qualname, code=code)
            names = dict.fromkeys(name for part in _nested(code) for name in part.co_names)
            scopes = [function.__globals__]
            modules = [sys.modules.get(name, function.__globals__.get(name)) for name in names]
            scopes += [vars(module) for module in modules if isinstance(module, ModuleType) and _is_ours(module)]
            found = [
                (name, scope[name]) for scope in scopes for name in names if name in scope and not name.startswith("__")
            ]
            node.uses = [self._named(name, value) for name, value in found if not isinstance(value, logging.Logger)]
            node.digest = _digest(_instructions(code))
        return self._nodes[code]

    def _describe(self, value: Any, holder: _Node) -> object:
        """A value as plain data, noting in `holder` the definitions that it refers to."""
        if isinstance(value, OpOverload | OpOverloadPacket):
            holder.ops.add(str(value))
            return str(value)
        if (
            value is None
            or isinstance(value, str | bytes | int | float | enum.Enum)
            or type(value).__module__ == "torch"
        ):
            return repr(value)
        if id(value) in self._open or any(value is whole for whole in (*self._singletons, decompositions())):
            return type(value).__name__
        self._open.add(id(value))
        try:
            return self._describe_compound(value, holder)
        finally:
            self._open.discard(id(value))

    def _describe_compound(self, value: Any, holder: _Node) -> object:
        def describe(item: Any) -> object:
            return self._describe(item, holder)

        match value:
            case dict():
                return sorted(repr([describe(key), describe(item)]) for key, item in value.items())
            case set() | frozenset():
                return sorted(repr(describe(item)) for item in value)
            case list() | tuple():
                return [describe(item) for item in value]
            case FunctionType() if _is_ours(value):
                open_values, self._open = self._open, set()
                holder.uses.append(self._function(value))
                self._open = open_values
                cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
                return [value.__qualname__, describe([cells, value.__defaults__, value.__kwdefaults__])]
            case type() if _is_ours(value):
                holder.uses.append(self._named("", value))
                return value.__qualname__
            case functools.partial():
                return describe([value.func, value.args, value.keywords])
            case MethodType() | staticmethod() | classmethod():
                return describe(value.__func__)
            case property():
                return describe([value.fget, value.fset])
            case functools.cached_property():
                return describe(value.func)
            case ModuleType() | type():
                return value.__name__
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            wrapper = value.__code__.co_qualname if isinstance(value, FunctionType) else type(value).__name__
            return [wrapper, describe(value.__wrapped__)]
        if _is_ours(type(value)):
            state = {name: item for name, item in getattr(value, "__dict__", {}).items() if name != "_fake_meshes"}
            fields = {
                name: getattr(value, name) for name in ("dim", "reduce_op", "split_factor") if hasattr(value, name)
            }
            return [describe(type(value)), describe(state | fields)]
        return getattr(value, "__qualname__", type(value).__qualname__)
