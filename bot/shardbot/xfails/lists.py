"""Finds the `xfail(...)` and `skip(...)` lists in source. What a list gates is learned elsewhere, from the tests."""

import ast
import functools
import io
import re
import tokenize
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from shardbot.digests import digest
from shardbot.trees.changes import TESTS
from shardbot.trees.overlay import Tree
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.report.xfails import XfailEntry
from shardbot_validator.protocol.xfails import Mark, full_name

MAIN_FILE = f"{TESTS}test_dtensor_ops.py"
_ENTRY_CALL = re.compile(rb"""(?<![\w.@])(xfail|skip)\(\s*["']""")

Read = Callable[[str], bytes | None]


class Unreadable(Exception):
    """A file is not Python."""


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
    under_if: bool = False
    dispensable: ast.stmt | None = None
    """The statement that does nothing once this list is empty: `fails |= {...}`, or an `if` that holds only that."""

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
    encodings: Mapping[str, str]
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
            return any(found.entries for found in _lists_in(_parse(path, content).module, path))
        except Unreadable:
            return True

    tests = {path: content for path, content in tree.files.items() if path.startswith(TESTS) and content is not None}
    others = sorted(path for path, content in tests.items() if path != MAIN_FILE and has_lists(path, content))
    return [MAIN_FILE, *others] if MAIN_FILE in tests else others


def read_lists(read: Read, path: str) -> ListedFile:
    if (content := read(path)) is None:
        raise Unreadable("it does not exist")
    own = _parse(path, content)
    parsed, lists = {path: own}, list(_lists_in(own.module, path))
    imported = _imports(own.module, path)
    for other, names in imported.items():
        content = read(other) or b""
        # A BOM may stand before the first name. Parsing every imported module would take seconds.
        assigns = rf"^\ufeff?({'|'.join(names)})\b.*="
        if _ENTRY_CALL.search(content) and re.search(assigns, content.decode(errors="replace"), re.M):
            source = _parse(other, content)
            if found := list(_lists_in(source.module, other)):
                parsed[other] = source
                lists += found
    try:
        syntax = digest([ast.dump(source.module) for source in parsed.values()])
        harness = digest([ast.dump(node) for node in _harness(own.module.body, {found.node for found in lists})])
    except RecursionError as error:
        raise Unreadable("it is nested too deeply") from error
    sources = {name: source.text for name, source in parsed.items()}
    encodings = {name: source.encoding for name, source in parsed.items()}
    return ListedFile(path, sources, encodings, tuple(lists), frozenset(imported), syntax, harness)


@functools.lru_cache(maxsize=8)
def code_digest(content: bytes | None) -> str | None:
    """Identifies a file, comments and layout aside. One that is not Python is identified by its bytes."""
    try:
        return None if content is None else digest(ast.dump(_parse("", content).module))
    except (Unreadable, RecursionError):
        return digest(content)


@dataclass(frozen=True)
class _Parsed:
    text: str
    """With the file's own line endings, which a patch must keep."""
    encoding: str
    module: ast.Module


def _parse(path: str, content: bytes) -> _Parsed:
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        text = content.decode(encoding)
        return _Parsed(text, encoding, _without_docstrings(ast.parse(text, path)))
    except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError) as error:
        raise Unreadable(f"{type(error).__name__}: {error}") from error


def _without_docstrings(module: ast.Module) -> ast.Module:
    """They are comments too."""
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node, clean=False):
            del node.body[0]
    return module


def _imports(module: ast.Module, path: str) -> dict[str, list[str]]:
    imported: dict[str, list[str]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom) and node.module:
            folder = "" if node.module.startswith("torch.") else f"{PurePosixPath(path).parent}/"
            names = imported.setdefault(f"{folder}{node.module.replace('.', '/')}.py", [])
            names += [r"\w+" if alias.name == "*" else alias.name for alias in node.names]
    return imported


def _lists_in(module: ast.Module, path: str) -> Iterator[MarkList]:
    dispensable = _dispensable_statements(module)
    pending: list[tuple[ast.AST, str, bool]] = [(module, "", False)]
    while pending:
        node, name, under_if = pending.pop()
        if isinstance(node, ast.Set | ast.List | ast.Tuple) and (
            entries := tuple(filter(None, map(_entry, node.elts)))
        ):
            yield MarkList(name, path, entries, node, under_if, dispensable.get(node))
            continue
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            name = target.id if isinstance(target, ast.Name) else name
            match node.value:
                case ast.Call(func=ast.Name(id="set"), args=[]) if node.col_offset == 0:
                    yield MarkList(name, path, (), node.value)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            name = node.name
        under_if |= isinstance(node, ast.If | ast.IfExp)
        pending += [(child, name, under_if) for child in reversed(list(ast.iter_child_nodes(node)))]


def _dispensable_statements(module: ast.Module) -> dict[ast.expr, ast.stmt]:
    found: dict[ast.expr, ast.stmt] = {}
    for statement in module.body:
        match statement:
            case (
                ast.AugAssign(op=ast.BitOr(), value=added)
                | ast.If(body=[ast.AugAssign(op=ast.BitOr(), value=added)], orelse=[])
            ):
                found[added] = statement
    return found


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
