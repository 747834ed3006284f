"""Records which statements run, by marking them at import. A trace function would triple the cost."""

import ast
import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from shardbot_validator.server.finder import spec_from_later_finders

PACKAGE = "torch.distributed.tensor"
MARK = "\0"
_hits: set[str] = set()
_marked_code: list[str] = []
_marked: list[ModuleType] = []


def repository_path(file: str) -> str:
    return file[file.rindex("/torch/") + 1 :]


def _mark(node: ast.AST, path: str, in_function: bool) -> None:
    is_function = isinstance(node, ast.FunctionDef)
    in_function = is_function or (in_function and not isinstance(node, ast.ClassDef))
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        children = getattr(node, field, [])
        for child in children:
            _mark(child, path, in_function)
        if not (in_function and children and isinstance(children[0], ast.stmt)):
            continue
        marked: list[ast.stmt] = []
        if isinstance(node, ast.FunctionDef) and field == "body" and ast.get_docstring(node, clean=False) is not None:
            marked.append(children.pop(0))
            marked[0].value.value = MARK  # type: ignore[attr-defined]  # Rewording it must not look like a change.
        for child in children:
            at: dict[str, Any] = {
                "lineno": child.lineno,
                "col_offset": 0,
                "end_lineno": child.lineno,
                "end_col_offset": 0,
            }
            call = ast.Call(
                ast.Name("__hit__", ast.Load(), **at), [ast.Constant(f"{MARK}{path}:{child.lineno}", **at)], [], **at
            )
            marked += [ast.Expr(call, **at), child]
        setattr(node, field, marked)


@functools.cache
def compiled_with_marks(file: str, source: bytes) -> CodeType:
    module = ast.parse(source, file)
    _mark(module, repository_path(file), False)
    return compile(module, file, "exec", dont_inherit=True)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compiled_with_marks(self.path, self.get_data(self.path))

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__hit__"] = _hits.add
        _marked.append(module)
        super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        place = name.replace(".", "/")
        if not (f"{place}/".startswith(marked_code()) or f"{place}.py".startswith(marked_code())):
            return None
        spec = spec_from_later_finders(self, name, path)
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _Loader(name, spec.origin)
        return spec


def install(code: Sequence[str]) -> None:
    """Call before torch is imported. `code` holds prefixes of paths."""
    if not _marked_code:  # A server that was forked has them already.
        _marked_code.extend(code)
        sys.meta_path.insert(0, _Finder())


def marked_code() -> tuple[str, ...]:
    return tuple(_marked_code)


def mark_through(wrap: Callable[[Callable[[str], None]], Callable[[str], None]]) -> None:
    """Has each mark call `wrap`'s result, for a tracer that cannot follow the plain one."""

    def hit(mark: str) -> None:
        _hits.add(mark)

    wrapped = wrap(hit)
    for module in _marked:
        vars(module)["__hit__"] = wrapped


def take() -> set[str]:
    """The marks of the statements that have run since the last call."""
    taken = _hits.copy()
    _hits.clear()
    return taken


def mark_of(line: str) -> str:
    """`line` is `path:number`."""
    return MARK + line


def lines_of(marks: set[str]) -> list[str]:
    return sorted(mark.removeprefix(MARK) for mark in marks)
