"""The xfail stage of a diff: choose tests, run them, compare with the base, and patch."""

import contextlib
import difflib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardbot.options import Options
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.trees.changes import DTENSOR, OPINFO
from shardbot.trees.overlay import Tree
from shardbot.xfails.choice import Choice, Reach, choose, choose_scouts
from shardbot.xfails.gates import learn_gates
from shardbot.xfails.lists import ListedFile, Unreadable, read_lists
from shardbot.xfails.outcome import XfailOutcome
from shardbot.xfails.repair import repair
from shardbot.xfails.suite import Index, Listing, Outcome, Suite
from shardbot.xfails.trials import Trials


def compare_xfails(base: Tree, head: Tree, affected: Mapping[str, str], options: Options, host: Host) -> XfailOutcome:
    """`affected` says why each overload is affected, and under `*` why any may be."""
    changed = sorted(path for path in {*base.files, *head.files} if base.read(path) != head.read(path))

    def check(path: str, outcome: XfailOutcome) -> None:
        new, old = read_lists(head.read, path), None
        with contextlib.suppress(Unreadable):
            old = read_lists(base.read, path)
        used = [
            other
            for other in changed
            if other.startswith("torch/") or other in new.imported
            if other not in new.sources and not other.startswith(DTENSOR)
        ]
        if old and old.syntax == new.syntax and not affected and not used:
            return
        broad = [other for other in used if not other.startswith(OPINFO)]
        if old and old.harness != new.harness:
            broad.append(f"the code of {path}")
        reasons = {"*": f"{broad[0]} changed", **affected} if broad else affected
        with contextlib.ExitStack() as stack:
            on_head = stack.enter_context(Suite.open(head, new, options, host, trusted=False))
            on_base = stack.enter_context(Suite.open(base, old, options, host, trusted=True)) if old else None
            _compare(on_head, on_base, reasons, outcome)

    return XfailOutcome.of_each_file(head, check)


def _compare(head: Suite, base: Suite | None, affected: Mapping[str, str], outcome: XfailOutcome) -> None:
    faults = dict(each_done(_fault_in_loading, [head, base] if base else [head], "Loading xfail tests", head.host))
    if fault := faults[head]:
        raise fault
    if base and (fault := faults[base]):
        outcome.warnings.append(f"{head.file.path} does not load on the base, so every flip counts as new: {fault}")
        base = None
    listing = head.listing()
    outcome.warnings += _entries_naming_no_op(head.file, base.file if base else None, listing)

    trials = Trials(head, base)
    trials.run(_choose(head, base, affected))
    ops = {trial.flip.op for trial in trials.done.values() if trial.flip and trial.flip.change == "new"}
    # One entry gates several classes, so the patch needs the outcome of each test that it could switch on or off.
    siblings = listing.tests_of(ops).items()
    trials.run([Choice(name, "another test of its op flips") for name, test in siblings if test.mark != "skip"])
    trials.add_to(outcome)
    _add_flips_and_patch(head, trials, ops - {""}, outcome)


def _add_flips_and_patch(head: Suite, trials: Trials, ops: set[str], outcome: XfailOutcome) -> None:
    tests = head.listing().tests
    flips = {name: trial.flip for name, trial in trials.done.items() if trial.flip}
    outcome.warnings += [
        f"No patch for {flip.test}: it takes no OpInfo, so no list marks it."
        for flip in flips.values()
        if flip.change == "new" and not flip.op
    ]
    try:
        if ops:
            gates = learn_gates(head, ops)
            flips = {name: replace(f, entries=gates.entries_marking(tests[name])) for name, f in flips.items()}
            repair(head, gates, ops, trials.done, outcome)
    except TaskFailed as error:
        outcome.warnings.append(f"No patch: the lists of {head.file.path} have a form that cannot be edited: {error}")
    outcome.flips += flips.values()


def _fault_in_loading(suite: Suite) -> TaskFailed | None:
    try:
        return None if suite.listing().tests else TaskFailed("it defines no tests")
    except TaskFailed as error:
        return error


def _choose(head: Suite, base: Suite | None, affected: Mapping[str, str]) -> list[Choice]:
    listing, reference = head.listing(), base or head
    reach, changed_opinfos = Reach(Index(), ()), set()
    if affected or reference.index_key != head.index_key:
        index = earlier = reference.index()
        if reference.index_key != head.index_key:
            index = head.index()
            changed_opinfos = {op for op, calls in index.opinfos.items() if calls != earlier.opinfos.get(op)}
        reach = Reach(index, listing.ops_with_strategy, _scout(reference, index) if affected else {})
    before = base.listing() if base else Listing(tests={})
    return choose(listing, before, reach, affected, changed_opinfos=changed_opinfos, seed=head.options.seed)


def _scout(suite: Suite, index: Index) -> dict[str, tuple[str, Outcome]]:
    tests = suite.listing().tests
    outcomes = each_done(suite.run, choose_scouts(suite.listing(), index), "Tracing each test class", suite.host)
    return {tests[name].family: (tests[name].op, outcome) for name, outcome in outcomes}


def _entries_naming_no_op(new: ListedFile, old: ListedFile | None, listing: Listing) -> Iterator[str]:
    """A warning for each added entry that PyTorch would silently ignore."""
    known = listing.opinfos | {test.op for test in listing.tests.values()}
    there_before = {(found.name, entry.op) for found in (old.lists if old else ()) for entry in found.entries}
    for found in new.lists:
        for entry in found.entries:
            if entry.op not in known and (found.name, entry.op) not in there_before:
                close = difflib.get_close_matches(entry.op, sorted(known), n=1)
                yield (
                    f"The new entry {entry.op} in {found.name} (line {entry.node.lineno}) names no op, "
                    f"so it has no effect.{f' Did you mean {close[0]}?' if close else ''}"
                )
