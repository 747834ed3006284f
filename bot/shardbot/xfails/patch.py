"""The smallest edit to the lists that makes an op's marks agree with its tests."""

import contextlib
import difflib
import io
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardbot.errors import UsageError
from shardbot.trees.git import Git, GitError
from shardbot.xfails.gates import Gates
from shardbot.xfails.lists import MarkList

MOST_LISTS_PER_OP = 5


@dataclass(frozen=True)
class Wanted:
    """The mark that one test should have."""

    family: str
    xfail: bool
    required: bool = True


def smallest_edit(
    op: str, wanted: Mapping[str, Wanted], gates: Gates, editable: Sequence[MarkList], test_file: str
) -> frozenset[MarkList] | None:
    """The lists that `op` must leave or join, or None if no edit gives every required mark."""
    holding = gates.holding(op)

    def unmet(toggled: frozenset[MarkList]) -> list[Wanted]:
        after = holding ^ toggled
        return [
            want
            for name, want in wanted.items()
            if want.xfail != (name in gates.marked_elsewhere or gates.is_marked(want.family, after))
        ]

    def cost(toggled: frozenset[MarkList]) -> tuple[int, ...]:
        joined = toggled - holding
        return (
            sum(found.path != test_file for found in toggled),  # Other test files read those lists too.
            len(toggled),
            len(unmet(toggled)),
            sum({entry.mark for entry in found.entries} == {"skip"} for found in joined),
            len(joined),
            sum(map(gates.breadth, joined)),
        )

    sizes = range(1, MOST_LISTS_PER_OP + 1)
    # An entry added under an `if` would hold only where its condition does.
    usable = [found for found in editable if found in holding or not found.under_if]
    edits = (frozenset(lists) for size in sizes for lists in itertools.combinations(usable, size))
    return min((edit for edit in edits if not any(want.required for want in unmet(edit))), key=cost, default=None)


def unified_diff(path: str, old: bytes, new: bytes) -> str | None:
    """A report holds text, so the context shrinks to keep clear of a BOM or of lines in another encoding.

    None if even the least context is not UTF-8.
    """
    before, after = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    old_name, new_name = f"a/{path}".encode(), f"b/{path}".encode()
    patches = []
    for context in (3, 2, 1):
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, old_name, new_name, n=context)
        ended = (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
        with contextlib.suppress(UnicodeDecodeError):
            patches.append(b"".join(ended).decode())
    return min(patches, key=lambda patch: not patch.isascii(), default=None)


def apply_patch(repo: Path, patch: str) -> None:
    """Apply `patch` to the working tree that holds `repo`: all of it, or none."""
    try:
        Git(repo).at_root().run("apply", stdin=patch.encode())
    except GitError as error:
        raise UsageError(f"the xfail patch does not apply to the working tree, which is unchanged: {error}") from None
