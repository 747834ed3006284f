"""Which statements of a function can read the value that another assigns."""

import ast
import functools

from shardbot.review.change.statements import Function, Statement


def _is_within(statement: Statement, other: Statement) -> bool:
    """Whether it is in the other's block, or deeper in it."""
    return statement.blocks[: len(other.blocks)] == other.blocks


def _readers_of(name: str, writer: Statement, function: Function) -> list[Statement]:
    position = function.statements.index(writer)
    loops = {block.owner.lineno for block in writer.blocks if isinstance(block.owner, ast.For | ast.While)}
    found = [
        earlier
        for earlier in function.statements[: position + 1]
        if (loops and earlier.line >= min(loops)) or len(earlier.nesting) > len(writer.nesting)
    ]
    for later in function.statements[position + 1 :]:
        found.append(later)
        if name in later.assigns and _is_within(writer, later):
            break  # It is overwritten, whichever way the code goes.
    return [own for own in found if name in own.reads and own.nesting[: len(writer.nesting)] == writer.nesting]


@functools.lru_cache(maxsize=4096)
def local_readers(writer: Statement, function: Function) -> list[Statement]:
    """Empty unless it only assigns variables of its own function."""
    declarations = (own.node for own in function.statements if isinstance(own.node, ast.Global | ast.Nonlocal))
    shared = {name for declaration in declarations for name in declaration.names}
    if any(name.startswith(".") or name in shared for name in writer.assigns):
        return []
    return [own for name in sorted(writer.assigns) for own in _readers_of(name, writer, function) if own is not writer]
