"""The xfail stage of `validate`: an op's entries, and whether each still holds."""

from collections.abc import Sequence
from dataclasses import replace

from shardbot.options import Options
from shardbot.runner.host import Host
from shardbot.trees.overlay import Tree
from shardbot.xfails.choice import Choice
from shardbot.xfails.controls import run_controls
from shardbot.xfails.gates import learn_gates
from shardbot.xfails.lists import Entry, read_lists
from shardbot.xfails.outcome import XfailOutcome
from shardbot.xfails.suite import Suite
from shardbot.xfails.trials import Trial, Trials
from shardbot_validator.protocol.report.xfails import CheckedEntry


def op_xfails(
    tree: Tree, opinfo_names: Sequence[str], ops: Sequence[str], options: Options, host: Host
) -> XfailOutcome:
    """The entries of these OpInfos, and of those named after one of the overloads `ops`."""
    packets = {op.split(".")[1] for op in ops if "." in op}

    def is_asked_for(entry: Entry) -> bool:
        as_packet = entry.name.removeprefix("nn.functional.").replace(".", "_")
        return entry.name in opinfo_names or entry.op in opinfo_names or as_packet in packets

    def check(path: str, outcome: XfailOutcome) -> None:
        file = read_lists(tree.read, path)
        asked = [(found, entry) for found in file.lists for entry in found.entries if is_asked_for(entry)]
        if not asked:
            return
        with Suite.open(tree, file, options, host, trusted=False) as suite:
            names = {entry.op for _, entry in asked}
            tests = suite.usable_listing().tests_of(names)
            families = {test.family for test in tests.values() if test.mark == "xfail"}
            controls = run_controls(suite, families)
            outcome.add_controls(controls.values())
            broken = {family for family, control in controls.items() if control.shows_its_class_broken}
            marked = [name for name, test in tests.items() if test.mark == "xfail" and test.family not in broken]
            trials = Trials(suite, None)
            trials.run([Choice(name, "it was asked for") for name in marked])
            trials.add_to(outcome)
            gates = learn_gates(suite, names)
        for found, entry in asked:
            alongside = gates.holding(entry.op) if entry.mark == "xfail" else ()
            gated = [
                n for n, test in tests.items() if test.op == entry.op and gates.marks(test.family, found, alongside)
            ]
            holds = _holds([trials.done.get(name) for name in gated if tests[name].mark == "xfail"])
            classes = list(dict.fromkeys(name.partition("::")[0] for name in gated))
            outcome.entries.append(CheckedEntry(**vars(found.describe(entry)), classes=classes, holds=holds))
        outcome.flips += [
            replace(trial.flip, change="existing", entries=gates.entries_marking(tests[name]))
            for name, trial in trials.done.items()
            if trial.flip
        ]

    return XfailOutcome.of_each_file(tree, check)


def _holds(trials: Sequence[Trial | None]) -> bool | None:
    if any(trial and trial.flip for trial in trials):
        return False
    failing = [bool(trial and not trial.unsettled and trial.result.status == "failed") for trial in trials]
    return True if failing and all(failing) else None
