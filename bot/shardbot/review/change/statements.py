"""A Python file as its functions' statements, each with an identity that outlasts comments, reformatting and moves."""

import ast
import copy
import functools
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shardbot.review.change.meaning import stripped

_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_HAS_ORDERED_FIELDS = re.compile("dataclass|NamedTuple|Enum")


class Block(NamedTuple):
    owner: ast.AST
    kind: str


def _names(node: ast.AST, use: type[ast.expr_context]) -> frozenset[str]:
    """Variables, and attributes as `.name`."""
    parts = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute) and type(part.ctx) is use)
    return frozenset(part.id if isinstance(part, ast.Name) else f".{part.attr}" for part in parts)


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    """Without the blocks that it holds."""
    text: str
    blocks: tuple[Block, ...] = ()
    """Those that it is in, within its outermost function."""

    @property
    def line(self) -> int:
        return self.node.lineno

    @cached_property
    def block_kinds(self) -> tuple[str, ...]:
        return tuple(block.kind for block in self.blocks)

    @cached_property
    def nesting(self) -> tuple[str, ...]:
        """The names of the nested functions that it is in."""
        return tuple(block.owner.name for block in self.blocks[1:] if isinstance(block.owner, ast.FunctionDef))

    @cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text))

    @cached_property
    def reads(self) -> frozenset[str]:
        updated = _names(self.node.target, ast.Store) if isinstance(self.node, ast.AugAssign) else frozenset()
        return _names(self.node, ast.Load) | updated

    @cached_property
    def assigns(self) -> frozenset[str]:
        """Empty unless that is all it does: storing an item changes an object that anyone may hold."""
        if not isinstance(self.node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            return frozenset()
        targets = ast.Tuple(self.node.targets if isinstance(self.node, ast.Assign) else [self.node.target])
        stores_an_item = any(isinstance(part, ast.Subscript) for part in ast.walk(targets))
        return frozenset() if stores_an_item else _names(targets, ast.Store)


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    line: int
    signature: str
    decorators: tuple[str, ...]
    statements: list[Statement]
    """With those of the functions that are nested in it."""
    lines: range
    """All of its text, with what needs no case."""

    @property
    def class_name(self) -> str:
        return self.name.rpartition(".")[0].rpartition(".")[2]

    @cached_property
    def digest(self) -> int:
        parts = (
            self.signature,
            self.decorators,
            [(statement.text, statement.block_kinds) for statement in self.statements],
        )
        return zlib.crc32(repr(parts).encode())


@dataclass(frozen=True)
class Outside:
    """A statement of the module or of a class, which runs on import."""

    line: int
    last_line: int
    text: str
    binds: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    is_import: bool = False
    is_an_action: bool = False
    """A call, or a store into a table: it names nothing that others could be seen to read."""


@dataclass(frozen=True)
class Source:
    functions: dict[str, Function] = field(default_factory=dict)
    outside: list[Outside] = field(default_factory=list)

    @cached_property
    def by_line(self) -> dict[int, tuple[Function, Statement]]:
        return {s.line: (function, s) for function in self.functions.values() for s in reversed(function.statements)}

    def names(self, name: str) -> bool:
        """Whether a statement reads it, or a statement outside functions defines it."""
        in_functions = (statement for function in self.functions.values() for statement in function.statements)
        is_outside = any({name, f".{name}"} & (own.reads | own.binds) for own in self.outside)
        return is_outside or any(name in statement.words for statement in in_functions)

    def function_at(self, line: int) -> Function | None:
        return next((function for function in self.functions.values() if line in function.lines), None)


def _signature(function: ast.FunctionDef) -> str:
    arguments = function.args
    named = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    defaults = [default and ast.unparse(default) for default in (*arguments.defaults, *arguments.kw_defaults)]
    return repr(([argument and argument.arg for argument in named], defaults))


def _without_blocks(node: ast.stmt) -> ast.stmt:
    bare = copy.copy(node)
    vars(bare).update({name: [] for name in _BLOCKS if isinstance(getattr(node, name, None), list)})
    return bare


def _own_text(node: ast.stmt) -> str:
    if isinstance(node, ast.FunctionDef):
        return f"def {node.name}{_signature(node)}{list(map(ast.unparse, node.decorator_list))}"
    if isinstance(node, ast.ClassDef) and _HAS_ORDERED_FIELDS.search(header := ast.unparse(_without_blocks(node))):
        fields = (own for own in node.body if isinstance(own, ast.Assign | ast.AnnAssign))
        return f"{header} {[sorted(_names(own, ast.Store)) for own in fields]}"
    caught = [handler.type and ast.unparse(handler.type) for handler in getattr(node, "handlers", ())]
    matched = [
        (ast.unparse(case.pattern), case.guard and ast.unparse(case.guard)) for case in getattr(node, "cases", ())
    ]
    return ast.unparse(_without_blocks(node)) + (repr(caught + matched) if caught or matched else "")


def _children(node: ast.AST) -> Iterator[tuple[ast.AST, Block]]:
    for kind in _BLOCKS:
        children = getattr(node, kind, None)
        yield from ((child, Block(node, kind)) for child in (children if isinstance(children, list) else ()))


def _within(node: ast.AST, blocks: tuple[Block, ...]) -> Iterator[tuple[ast.stmt, tuple[Block, ...]]]:
    for child, block in _children(node):
        if isinstance(child, ast.stmt):
            yield child, (*blocks, block)
        yield from _within(child, (*blocks, block))


def _function(node: ast.FunctionDef, name: str) -> Function:
    statements = [Statement(_without_blocks(own), _own_text(own), blocks) for own, blocks in _within(node, ())]
    lines = range(
        min([node.lineno, *(own.lineno for own in node.decorator_list)]), (node.end_lineno or node.lineno) + 1
    )
    return Function(
        name, node.lineno, _signature(node), tuple(map(ast.unparse, node.decorator_list)), statements, lines
    )


def _collect(parent: ast.AST, prefix: str, source: Source) -> None:
    for node, _ in _children(parent):
        if isinstance(node, ast.FunctionDef):
            name = prefix + node.name
            while name in source.functions:  # A property's setter, or an overload.
                name += "'"
            source.functions[name] = _function(node, name)
            continue
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                text, bound = f"{getattr(node, 'module', '')} {alias.name}", frozenset([alias.asname or alias.name])
                source.outside.append(Outside(alias.lineno, alias.lineno, text, bound, is_import=True))
        elif isinstance(node, ast.stmt):
            own = Statement(_without_blocks(node), f"{prefix}{_own_text(node)}")
            binds = frozenset([node.name]) if isinstance(node, ast.ClassDef) else own.assigns
            is_an_action = isinstance(node, ast.Expr | ast.Assign) and not binds
            last_line = node.lineno if any(_children(node)) else node.end_lineno or node.lineno
            source.outside.append(
                Outside(node.lineno, last_line, own.text, binds, own.reads, is_an_action=is_an_action)
            )
        _collect(node, f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix, source)


@functools.lru_cache(maxsize=256)
def read_source(content: bytes) -> Source:
    try:
        _collect(stripped(ast.parse(content)), "", source := Source())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Source(outside=[Outside(1, 1, repr(content))])
    return source
