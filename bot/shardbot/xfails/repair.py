"""Turns the results of tests into a patch, and checks it on the tests that the patched file generates."""

from collections.abc import Callable, Collection, Iterator, Mapping

from shardbot.xfails.editing import Op, editable_lists, with_toggled
from shardbot.xfails.gates import Gates
from shardbot.xfails.lists import MarkList
from shardbot.xfails.outcome import XfailOutcome
from shardbot.xfails.patch import Wanted, smallest_edit, unified_diff
from shardbot.xfails.suite import Suite
from shardbot.xfails.trials import Trial
from shardbot_validator.protocol.report.xfails import XfailEdit
from shardbot_validator.protocol.xfails import GeneratedTest, Mark, Result, full_name


def wanted_marks(tests: Mapping[str, GeneratedTest], trials: Mapping[str, Trial]) -> dict[str, Wanted]:
    """A skipped or flaky test, or one that was already at odds with its mark, may have either."""
    wanted = {}
    for name, test in tests.items():
        if (trial := trials.get(name)) is None:
            continue
        if trial.result.status == "unfinished":  # Tests fail early, so one that is still going has no need of a mark.
            wanted[name] = Wanted(test.family, xfail=False, required=False)
        elif not (trial.unsettled or trial.result.status == "skipped" or (trial.flip and trial.flip.change != "new")):
            wanted[name] = Wanted(test.family, xfail=trial.result.status == "failed")
    return wanted


def _agree(marks: Mapping[str, Mark | None], wanted: Mapping[str, Wanted]) -> bool:
    required = {name: "xfail" if want.xfail else None for name, want in wanted.items() if want.required}
    return required.items() <= marks.items()


def explained(
    op: str,
    toggled: frozenset[MarkList],
    gates: Gates,
    tests: Mapping[str, GeneratedTest],
    trials: Mapping[str, Trial],
    label: Callable[[str], str],
) -> Iterator[XfailEdit]:
    """Each edit, with the tests whose marks would be wrong if the patch made all the others and not that one."""
    holding = gates.holding(op)
    after = holding ^ toggled
    for found in sorted(toggled, key=lambda found: (found not in holding, found.name)):
        results = {
            label(name): trials[name].result
            for name, test in sorted(tests.items())
            if name in trials and gates.is_marked(test.family, after) != gates.is_marked(test.family, after ^ {found})
        }
        failures = {name: result for name, result in results.items() if result.status == "failed"}
        first = next(iter(failures.values()), Result(status="passed"))
        yield XfailEdit(
            op=op,
            set=found.name,
            action="remove" if found in holding else "add",
            passing=[name for name, result in results.items() if result.status == "passed"],
            failing=list(failures),
            error=first.error,
            guard=first.guard,
            frame=first.frame,
        )


def repair(suite: Suite, gates: Gates, ops: Collection[str], trials: Mapping[str, Trial], into: XfailOutcome) -> None:
    """Patch the lists for `ops`, and say why for each that cannot be."""
    file, editable = suite.file, editable_lists(suite.file)
    tests = {op: suite.listing().tests_of([op]) for op in sorted(ops)}
    wanted = {op: wanted_marks(tests[op], trials) for op in tests}
    edits: dict[Op, frozenset[MarkList]] = {}
    for op, own in tests.items():
        if any(test.mark != "skip" and name not in trials for name, test in own.items()):
            into.warnings.append(f"No patch for {op}: some of its tests did not fit in the time allowed.")
        elif edit := smallest_edit(op, wanted[op], gates, editable, file.path):
            edits |= {(test.name, test.variant): edit for test in own.values()}
        elif any(name in gates.marked_elsewhere and not want.xfail for name, want in wanted[op].items()):
            into.warnings.append(f"No patch for {op}: its mark is not a plain list entry. Look at its OpInfo.")
        else:
            into.warnings.append(f"No patch for {op}: no edit to lists of one entry a line gives the marks it needs.")
    if not edits:
        return
    marks = suite.marks_with(with_toggled(file, edits), ops)
    for key in list(edits):
        op = full_name(*key)
        if not _agree(marks, wanted[op]):
            into.warnings.append(f"No patch for {op}: editing its entries did not have the expected effect.")
            del edits[key]
            continue
        into.warnings += [
            f"The patch also changes the mark of {suite.label(name)}, whose result is not known."
            for name, test in tests[op].items()
            if marks.get(name) != test.mark and name in trials and trials[name].unsettled
        ]
        into.warnings += [
            f"The patch edits {found.name} for {op}; other test files may share {found.path}, and were not run."
            for found in editable
            if found in edits[key] and found.path != file.path
        ]
    left_out = set()
    for path, text in with_toggled(file, edits).items():
        if text == file.sources[path]:
            continue
        patch = unified_diff(path, file.sources[path].encode(file.encodings[path]), text.encode(file.encodings[path]))
        if patch is None:
            into.warnings.append(f"No patch for {path}: the lines around the edits are not UTF-8.")
        elif into.patches.setdefault(path, patch) != patch:
            into.warnings.append(f"The patch leaves out the edits to {path} that {file.path} needs: they conflict.")
        if patch is None or into.patches[path] != patch:
            left_out.add(path)
    for key, toggled in edits.items():
        if not any(found.path in left_out for found in toggled):
            into.edits += explained(op := full_name(*key), toggled, gates, tests[op], trials, suite.label)
