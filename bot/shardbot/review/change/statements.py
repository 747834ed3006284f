"""A Python file as its functions' statements, each with an identity that outlasts comments, reformatting and moves."""

import ast
import copy
import functools
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")


@dataclass(frozen=True)
class Statement:
    line: int
    last_line: int
    """Of its own text, without the blocks that it holds."""
    text: str
    place: tuple[str, ...]
    """The kinds of block that it is in, outermost first."""
    key: str
    """The same in any version of the file in which its function has this statement."""

    @cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text))


@dataclass(frozen=True)
class Function:
    name: str
    line: int
    signature: str
    decorators: str
    statements: list[Statement]
    """With those of the functions that are nested in it."""

    @cached_property
    def digest(self) -> int:
        parts = self.signature, self.decorators, [(statement.text, statement.place) for statement in self.statements]
        return zlib.crc32(repr(parts).encode())


@dataclass(frozen=True)
class Outside:
    """A statement of the module or of a class, which runs on import."""

    line: int
    last_line: int
    text: str
    binds: frozenset[str] = frozenset()
    is_import: bool = False


@dataclass(frozen=True)
class Source:
    functions: dict[str, Function] = field(default_factory=dict)
    outside: list[Outside] = field(default_factory=list)
    meaning: str = ""
    """Equal for two files that differ only in comments, docstrings and layout."""
    parses: bool = True

    @cached_property
    def by_line(self) -> dict[int, tuple[Function, Statement]]:
        return {s.line: (function, s) for function in self.functions.values() for s in reversed(function.statements)}


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _signature(function: ast.FunctionDef) -> str:
    arguments = function.args
    named = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    defaults = [default and ast.unparse(default) for default in (*arguments.defaults, *arguments.kw_defaults)]
    return repr(([argument and argument.arg for argument in named], defaults))


def _own_text(node: ast.AST) -> str:
    if isinstance(node, ast.FunctionDef):
        return f"def {node.name}{_signature(node)}{list(map(ast.unparse, node.decorator_list))}"
    if isinstance(node, ast.AnnAssign) and node.value:
        return f"{ast.unparse(node.target)} = {ast.unparse(node.value)}"
    bare = copy.copy(node)
    vars(bare).update({name: [] for name in _BLOCKS if isinstance(getattr(node, name, None), list)})
    caught = [handler.type and ast.unparse(handler.type) for handler in getattr(node, "handlers", ())]
    matched = [
        (ast.unparse(case.pattern), case.guard and ast.unparse(case.guard)) for case in getattr(node, "cases", ())
    ]
    return ast.unparse(bare) + (repr(caught + matched) if caught or matched else "")


def _within(node: ast.AST, place: tuple[str, ...]) -> Iterator[tuple[ast.stmt, tuple[str, ...]]]:
    for block in _BLOCKS:
        children = getattr(node, block, None)
        for child in children if isinstance(children, list) else ():
            if isinstance(child, ast.stmt) and not _is_text(child):
                yield child, (*place, block)
            yield from _within(child, (*place, block))


def _function(node: ast.FunctionDef, name: str) -> Function:
    statements, seen = [], Counter[str]()
    for statement, place in _within(node, ()):
        text, inner = _own_text(statement), next(_within(statement, ()), None)
        seen[text] += 1
        last_line = max(statement.lineno, inner[0].lineno - 1) if inner else statement.end_lineno or statement.lineno
        key = f"{name}:{zlib.crc32(text.encode()):x}:{seen[text]}"
        statements.append(Statement(statement.lineno, last_line, text, place, key))
    return Function(name, node.lineno, _signature(node), repr(list(map(ast.unparse, node.decorator_list))), statements)


def _collect(body: list[ast.stmt], prefix: str, source: Source) -> None:
    for node in body:
        if isinstance(node, ast.FunctionDef):
            name = prefix + node.name
            while name in source.functions:  # A property's setter, or an overload.
                name += "'"
            source.functions[name] = _function(node, name)
        elif isinstance(node, ast.ClassDef):
            text = f"{_own_text(node)} {prefix}"
            source.outside.append(Outside(node.lineno, node.lineno, text, frozenset([node.name])))
            _collect(node.body, f"{prefix}{node.name}.", source)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                text, bound = f"{getattr(node, 'module', '')} {alias.name}", frozenset([alias.asname or alias.name])
                source.outside.append(Outside(alias.lineno, alias.lineno, text, bound, is_import=True))
        elif not _is_text(node):
            names = (part for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
            binds = (
                frozenset(name.id for name in names)
                if isinstance(node, ast.Assign | ast.AnnAssign)
                else frozenset[str]()
            )
            source.outside.append(
                Outside(node.lineno, node.end_lineno or node.lineno, prefix + ast.unparse(node), binds)
            )


@functools.lru_cache(maxsize=256)
def read_source(content: bytes) -> Source:
    try:
        module = ast.parse(content)
        for node in ast.walk(module):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [child for child in body if not _is_text(child)]
        source = Source(meaning=ast.dump(module))
        _collect(module.body, "", source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Source(outside=[Outside(1, 1, repr(content))], meaning=repr(content), parses=False)
    return source
