"""The xfail stage of a diff: choose tests, run them, compare with the base, and patch."""

import contextlib
import difflib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardbot.options import Options
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.trees.changes import OPINFO
from shardbot.trees.overlay import Tree
from shardbot.xfails.choice import Choice, Reach, choose
from shardbot.xfails.controls import Control, run_controls
from shardbot.xfails.gates import learn_gates
from shardbot.xfails.lists import ListedFile, Unreadable, code_digest, read_lists
from shardbot.xfails.outcome import XfailOutcome
from shardbot.xfails.repair import repair
from shardbot.xfails.suite import Suite
from shardbot.xfails.trials import Trials
from shardbot_validator.protocol.checked_code import ABOVE_DTENSOR, DTENSOR
from shardbot_validator.protocol.xfails import Index, Listing

_BROKEN_BASE = "{} does not import on the base, so every flip counts as new: {}"


def compare_xfails(
    base: Tree, head: Tree, affected: Mapping[str, str], options: Options, host: Host, *, any_op: str | None
) -> XfailOutcome:
    """`affected` says why each overload is affected, likeliest first, and `any_op` why any other may be."""
    changed = sorted(path for path in {*base.files, *head.files} if base.read(path) != head.read(path))

    def check(path: str, outcome: XfailOutcome) -> None:
        new, old = read_lists(head.read, path), None
        if base.read(path) is not None:
            try:
                old = read_lists(base.read, path)
            except Unreadable as error:
                outcome.warnings.append(_BROKEN_BASE.format(path, error))
        used = [
            other
            for other in changed
            if other.startswith("torch/") or other in new.imported
            if other not in new.sources and not other.startswith((DTENSOR, *ABOVE_DTENSOR))
            if code_digest(base.read(other)) != code_digest(head.read(other))
        ]
        if old and old.syntax == new.syntax and not (affected or any_op or used):
            return
        broad = [other for other in used if not other.startswith(OPINFO)]
        if old and old.harness != new.harness:
            broad.append(f"the code of {path}")
        with contextlib.ExitStack() as stack:
            on_head = stack.enter_context(Suite.open(head, new, options, host, trusted=False))
            on_base = stack.enter_context(Suite.open(base, old, options, host, trusted=True)) if old else None
            _compare(on_head, on_base, affected, any_op or (f"{broad[0]} changed" if broad else None), outcome)

    return XfailOutcome.of_each_file(head, check, must_finish=options.xfails_block)


def _compare(
    head: Suite, base: Suite | None, affected: Mapping[str, str], any_op: str | None, outcome: XfailOutcome
) -> None:
    listings = dict(each_done(Suite.listing, [head, base] if base else [head], "Loading xfail tests", head.host))
    listing = head.usable_listing()
    if base and (error := listings[base].import_error):
        outcome.warnings.append(_BROKEN_BASE.format(head.file.path, error))
        base = None
    outcome.warnings += [*listing.warnings, *_entries_naming_no_op(head.file, base.file if base else None, listing)]

    # The choice needs the controls only if an op is affected, and otherwise just the classes that run need one.
    reference = base or head
    controls = run_controls(reference, {test.family for test in listing.tests.values() if test.op}) if affected else {}
    choices = _choose(head, base, controls, affected, any_op)
    controls = controls or run_controls(reference, {listing.tests[choice.test].family for choice in choices})
    outcome.add_controls(controls.values())

    trials = Trials(head, base)
    trials.run(choices)
    ops = {trial.flip.op for trial in trials.done.values() if trial.flip and trial.flip.change == "new"}
    # One entry gates several classes, so the patch needs the result of each test that it could switch on or off.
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
        outcome.warnings.append(f"No patch: the lists of {head.file.path} could not be edited: {error}")
    outcome.flips += flips.values()


def _choose(
    head: Suite, base: Suite | None, controls: Mapping[str, Control], affected: Mapping[str, str], any_op: str | None
) -> list[Choice]:
    listing, reference = head.listing(), base or head
    index, changed_opinfos = Index(), set()
    if reference.index_key != head.index_key:
        earlier, index = reference.index(), head.index()
        changed_opinfos = {op for op in listing.opinfos if index.opinfos.get(op) != earlier.opinfos.get(op)}
    elif affected:
        index = reference.index()
    reach = Reach(index, set(listing.ops_with_strategy), controls)
    before = base.listing() if base else Listing()
    seed = head.options.seed
    return choose(listing, before, reach, affected, any_op=any_op, changed_opinfos=changed_opinfos, seed=seed)


def _entries_naming_no_op(new: ListedFile, old: ListedFile | None, listing: Listing) -> Iterator[str]:
    """A warning for each added entry that PyTorch would silently ignore."""
    known = {*listing.opinfos, *(test.op for test in listing.tests.values())}
    there_before = {(found.name, entry.op) for found in (old.lists if old else ()) for entry in found.entries}
    for found in new.lists:
        for entry in found.entries:
            if entry.op not in known and (found.name, entry.op) not in there_before:
                close = difflib.get_close_matches(entry.op, sorted(known), n=1)
                yield (
                    f"The new entry {entry.op} in {found.name} (line {entry.node.lineno}) names no op, "
                    f"so it has no effect.{f' Did you mean {close[0]}?' if close else ''}"
                )
