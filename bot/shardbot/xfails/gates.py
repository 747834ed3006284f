"""Learns which lists mark which tests, by putting entries into the lists and reading the generated tests."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from shardbot.runner.server import TaskFailed
from shardbot.xfails.editing import Op, with_only
from shardbot.xfails.lists import MarkList
from shardbot.xfails.suite import Suite
from shardbot_validator.protocol.report.xfails import XfailEntry
from shardbot_validator.protocol.xfails import GeneratedTest, full_name

MOST_PROBES = 60


@dataclass(frozen=True)
class Gates:
    lists: tuple[MarkList, ...]
    marked_by: Collection[tuple[str, frozenset[MarkList]]]
    """The families that an xfail marks when it is in just one list, or just two. Pairs reveal subtraction."""
    marked_elsewhere: Collection[str] = ()
    """Tests that stay marked when the lists are empty, as by their OpInfo."""

    def holding(self, op: str) -> frozenset[MarkList]:
        return frozenset(found for found in self.lists if found.xfails_of(op))

    def marks(self, family: str, found: MarkList, alongside: Collection[MarkList] = ()) -> bool:
        """Whether an xfail in `found` marks the family's test, when the lists `alongside` have it too."""
        return all((family, frozenset((found, other))) in self.marked_by for other in (found, *alongside))

    def is_marked(self, family: str, holding: Collection[MarkList]) -> bool:
        """Whether the family's test of an op is marked, when just these lists have the op."""
        return any(self.marks(family, found, holding) for found in holding)

    def breadth(self, found: MarkList) -> int:
        return sum(lists == {found} for _, lists in self.marked_by)

    def entries_marking(self, test: GeneratedTest) -> list[XfailEntry]:
        return [
            found.describe(entry)
            for found in self.lists
            for entry in found.entries
            if (entry.op, entry.mark) == (test.op, "xfail") and self.marks(test.family, found, self.holding(test.op))
        ]


def learn_gates(suite: Suite, ops: Collection[str]) -> Gates:
    """The gates of the families that test `ops`. Raises TaskFailed if the file's form defeats the probes."""
    listing, lists = suite.listing(), suite.file.lists
    families = {test.family for test in listing.tests_of(ops).values()}
    tests_by_op: defaultdict[Op, dict[str, str]] = defaultdict(dict)
    for name, test in listing.tests.items():
        if test.family in families:
            tests_by_op[test.name, test.variant][test.family] = name
    candidates = [op for op, tests in tests_by_op.items() if len(tests) == len(families)][:MOST_PROBES]
    bare = suite.marks_with(with_only(suite.file, {}), {*ops, *(full_name(*op) for op in candidates)})
    probes = [op for op in candidates if not any(bare.get(name, "gone") for name in tests_by_op[op].values())]
    if families and not probes:
        raise TaskFailed("every op is marked by something other than a list of xfail(...) entries")
    groups = [frozenset(pair) for pair in itertools.combinations_with_replacement(lists, 2)]
    marked_by = set()
    while groups and probes:
        batch, groups = dict(zip(probes, groups, strict=False)), groups[len(probes) :]
        contents = {found: [op for op, group in batch.items() if found in group] for found in lists}
        marks = suite.marks_with(with_only(suite.file, contents), [full_name(*op) for op in batch])
        for op, group in batch.items():
            marked_by |= {(family, group) for family, name in tests_by_op[op].items() if marks.get(name) == "xfail"}
    return Gates(lists, marked_by, {name for name in listing.tests_of(ops) if bare.get(name)})
