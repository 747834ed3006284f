"""Gives a repro the user's own op and rule, where those are in a script or a test that it cannot import."""

import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from shardbot_validator.cases.programs import names_in
from shardbot_validator.internals import library

_REGISTERS = re.compile(r"regist|propagator|custom_op|_funcs|\.define\(|\.impl\(")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _statements(body: list[ast.stmt], line: int) -> Iterator[ast.stmt]:
    """Those of the module, and of whatever encloses the function at `line`."""
    for statement in body:
        blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
        encloses = statement.lineno < line <= (statement.end_lineno or 0)
        is_flow = isinstance(statement, ast.If | ast.With | ast.Try)
        if is_flow or (encloses and isinstance(statement, _Function | ast.ClassDef)):
            yield from _statements([inner for block in blocks for inner in block], line)
        else:
            yield statement


def _defined_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Import() | ast.ImportFrom():
            return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        case ast.FunctionDef() | ast.ClassDef():
            return {statement.name}
        case ast.Assign() | ast.AnnAssign():
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            return {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return set()


def _read_by(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {name.id for name in names} - bound - {name.id for name in names if isinstance(name.ctx, ast.Store)}


def excerpt(source: str, line: int, op: str) -> str:
    """The function at `line`, the statements that register something for `op`, and all that these use."""
    statements, lines = list(_statements(ast.parse(source).body, line)), source.splitlines()

    def first_line(statement: ast.stmt) -> int:
        return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])

    def registering_part(statement: ast.stmt) -> str:
        parts = getattr(statement, "decorator_list", [statement])
        return text if _REGISTERS.search(text := " ".join(map(ast.unparse, parts))) else ""

    namespace, name, _ = op.split(".")
    mentions = re.compile(rf"\b{namespace}(\.|::){name}\b|[\"']{name}[(\"']")
    own = {s for s in statements if first_line(s) <= line <= (s.end_lineno or 0)}
    kept = own | {statement for statement in statements if mentions.search(registering_part(statement))}
    assignments = [s for s in statements if isinstance(s, ast.Assign) and isinstance(s.value, ast.Attribute)]
    while True:
        read = {"*", *(name for statement in kept for name in _read_by(statement))}
        made = {name for s in kept if isinstance(s, ast.FunctionDef) for name in _defined_by(s)} - {"_"}
        made |= {name for s in assignments if mentions.search(ast.unparse(s)) for name in _defined_by(s)}
        more = {s for s in statements if _defined_by(s) & read or names_in(registering_part(s)) & made} - kept
        if not more:
            break
        kept |= more
    texts = (textwrap.dedent("\n".join(lines[first_line(s) - 1 : s.end_lineno])) for s in statements if s in kept)
    spaced = (f"\n\n{text}\n\n" if "\n" in text else text for text in texts if not text.startswith("from __future__"))
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(spaced)).strip()


def _setup(op: str) -> str:
    entries = (entry for (own, _), entry in library.rule_entries().items() if own == op)
    if (found := next(filter(None, map(library.users_function, entries)), None)) is None:
        return ""
    module, file = found[0], Path(found[1].co_filename)
    is_test = file.name.startswith(("test_", "conftest")) or file.stem.endswith("_test")
    is_packaged = bool(getattr(sys.modules.get(module), "__package__", "")) or "site-packages" in file.parts
    is_made_by_a_function = "<locals>" in found[1].co_qualname  # Its statements would lack that one's arguments.
    if (is_packaged or is_made_by_a_function) and not is_test and module != "__main__":
        return f"import {module}  # Registers the rule."
    if not file.is_file():
        return "# Define the op and register its rule here."
    return f"# From {file.name}:\n{excerpt(file.read_text('utf-8-sig'), found[1].co_firstlineno, op)}"


def with_own_rule(repro: str, op: str) -> str:
    """The repro as it is, if the op's rule is torch's."""
    setup = _setup(op)
    lines = "\n".join(line for line in setup.split("\n") if not ("import " in line and f"\n{line}\n" in repro))
    return repro.replace("\nRANKS, DEVICE =", f"\n{lines}\n\n\nRANKS, DEVICE =", 1) if setup else repro
