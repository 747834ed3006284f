"""Finds the `xfail(...)` and `skip(...)` lists in source. What a list gates is learned elsewhere, from the tests."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from shardbot.runner.cache import digest
from shardbot.trees.changes import TESTS
from shardbot.trees.overlay import Tree
from shardbot_validator.report.rules import SourceLine
from shardbot_validator.report.xfails import XfailEntry

MAIN_FILE = f"{TESTS}test_dtensor_ops.py"
_ENTRY_CALL = re.compile(rb"""(?<![\w.@])(xfail|skip)\(\s*["']""")

Mark = Literal["xfail", "skip"]
Read = Callable[[str], bytes | None]


class Unreadable(Exception):
    """A file is not Python."""


def full_name(name: str, variant: str) -> str:
    return f"{name}.{variant}" if variant else name


@dataclass(frozen=True)
class Entry:
    name: str
    variant: str
    mark: Mark
    conditional: bool
    """It has more arguments, such as a dtype, and so is never edited."""
    node: ast.expr

    @property
    def op(self) -> str:
        return full_name(self.name, self.variant)


@dataclass(frozen=True, eq=False)
class MarkList:
    name: str
    path: str
    entries: tuple[Entry, ...]
    node: ast.expr

    def xfails_of(self, op: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.op == op and entry.mark == "xfail" and not entry.conditional]

    def describe(self, entry: Entry) -> XfailEntry:
        return XfailEntry(op=entry.op, mark=entry.mark, set=self.name, source=SourceLine(self.path, entry.node.lineno))


@dataclass(frozen=True)
class ListedFile:
    """A test file, with the lists that it holds or imports."""

    path: str
    sources: Mapping[str, str]
    """Its own text, and that of each module that it takes a list from."""
    lists: tuple[MarkList, ...]
    imported: frozenset[str]
    """The paths that its `from` imports may name."""
    syntax: str
    """Identifies `sources`, comments and layout aside."""
    harness: str
    """Identifies the code that decides what an OpInfo test does, as opposed to how it is marked."""


def files_with_lists(tree: Tree) -> list[str]:
    def has_lists(path: str, content: bytes) -> bool:
        if not (PurePosixPath(path).name.startswith("test_") and _ENTRY_CALL.search(content)):
            return False
        try:
            return any(found.entries for found in _lists_in(_parse(path, content)[1], path))
        except Unreadable:
            return True

    tests = {path: content for path, content in tree.files.items() if path.startswith(TESTS) and content is not None}
    others = sorted(path for path, content in tests.items() if path != MAIN_FILE and has_lists(path, content))
    return [MAIN_FILE, *others] if MAIN_FILE in tests else others


def read_lists(read: Read, path: str) -> ListedFile:
    if (content := read(path)) is None:
        raise Unreadable("it does not exist")
    source, module = _parse(path, content)
    sources, modules, lists = {path: source}, [module], list(_lists_in(module, path))
    imported = _imports(module, path)
    for other, names in imported.items():
        content = read(other) or b""
        if _ENTRY_CALL.search(content) and any(re.search(rf"^{name}\b.*=".encode(), content, re.M) for name in names):
            source, parsed = _parse(other, content)
            if found := list(_lists_in(parsed, other)):
                sources[other] = source
                modules.append(parsed)
                lists += found
    try:
        syntax = digest([ast.dump(each) for each in modules])
        harness = digest([ast.dump(node) for node in _harness(module.body, {found.node for found in lists})])
    except RecursionError as error:
        raise Unreadable("it is nested too deeply") from error
    return ListedFile(path, sources, tuple(lists), frozenset(imported), syntax, harness)


def _parse(path: str, content: bytes) -> tuple[str, ast.Module]:
    try:
        source = content.decode()
        return source, ast.parse(source, path)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Unreadable(f"{type(error).__name__}: {error}") from error


def _imports(module: ast.Module, path: str) -> dict[str, list[str]]:
    imported: dict[str, list[str]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom) and node.module:
            folder = "" if node.module.startswith("torch.") else f"{PurePosixPath(path).parent}/"
            names = imported.setdefault(f"{folder}{node.module.replace('.', '/')}.py", [])
            names += [r"\w+" if alias.name == "*" else alias.name for alias in node.names]
    return imported


def _lists_in(module: ast.Module, path: str) -> Iterator[MarkList]:
    pending: list[tuple[ast.AST, str]] = [(module, "")]
    while pending:
        node, name = pending.pop()
        if isinstance(node, ast.Set | ast.List | ast.Tuple) and (
            entries := tuple(filter(None, map(_entry, node.elts)))
        ):
            yield MarkList(name, path, entries, node)
            continue
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            name = target.id if isinstance(target, ast.Name) else name
            match node.value:
                case ast.Call(func=ast.Name(id="set"), args=[]) if node.col_offset == 0:
                    yield MarkList(name, path, (), node.value)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            name = node.name
        pending += [(child, name) for child in reversed(list(ast.iter_child_nodes(node)))]


def _entry(node: ast.expr) -> Entry | None:
    match node:
        case ast.Call(func=ast.Name(id="xfail" | "skip" as mark), args=[ast.Constant(value=str(name)), *rest]):
            match rest + [keyword.value for keyword in node.keywords if keyword.arg == "variant_name"]:
                case []:
                    variant = ""
                case [ast.Constant(value=str(variant))]:
                    pass
                case _:
                    return None
            conditional = any(keyword.arg != "variant_name" for keyword in node.keywords)
            return Entry(name, variant, mark, conditional, node)
    return None


def _harness(statements: list[ast.stmt], lists: set[ast.expr]) -> Iterator[ast.AST]:
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield from (*node.bases, *_harness(node.body, lists))
        elif isinstance(node, ast.FunctionDef):
            if not node.name.startswith("test") or any(argument.arg == "op" for argument in node.args.args):
                yield from (node.args, *node.body)
        elif not isinstance(node, ast.Import | ast.ImportFrom) and lists.isdisjoint(ast.walk(node)):
            yield node
