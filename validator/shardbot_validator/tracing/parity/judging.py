"""From the runs' notes to a result: a row for each module and parameter, and what departs first."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from shardbot_validator.protocol.report.findings import OpResult
from shardbot_validator.protocol.traced import Traced, TracedFault
from shardbot_validator.tracing.lines import relative
from shardbot_validator.tracing.parity.comparing import MOSTLY_ROUNDING
from shardbot_validator.tracing.parity.locating import Locator, NotComparable
from shardbot_validator.tracing.parity.notes import Step, Store, stored_of
from shardbot_validator.tracing.parity.pairing import Paired, rename_as_on_one_rank
from shardbot_validator.tracing.parity.replicas import faults_among_ranks
from shardbot_validator.tracing.parity.steps import History, StepComparison

_MOST_FAULTS = 4
_IN_FLOAT32 = "Compare in float32."
_NOT_REPEATABLE = (
    "the two runs cannot be compared: on one rank too, the script's {} differ from run to run. Seed each generator "
    "that it makes, and do not let it resume from its own checkpoint."
)


@dataclass(frozen=True)
class Runs:
    """Each as its steps."""

    one: list[Step]
    ranks: list[list[Step]]
    nudged: list[list[Step]]

    @property
    def coarser_epsilon(self) -> float:
        """Of a type that only the several ranks compute in, as when mixed precision comes with FSDP. Else 0."""
        several = max((step.epsilon for steps in self.ranks for step in steps), default=0)
        return several if several > max((step.epsilon for step in self.one), default=0) else 0


def _paired(runs: Runs, store: Store) -> list[Paired]:
    for steps in runs.ranks:
        rename_as_on_one_rank(runs.one, steps)
    return [
        Paired(store, one, ranks, [steps[index] for steps in runs.nudged if steps[index:]], runs.coarser_epsilon)
        for index, (one, *ranks) in enumerate(zip(runs.one, *runs.ranks, strict=False))
    ]


def _beginning(step: Step) -> dict[str, object]:
    """What no nudge can have changed. Later data and draws may be samples from what the model computed."""
    return {
        "initial weights": [stored_of(kept) for kept in step.initial.values()],
        "data": next((stored_of(call.inputs[call.data[0]]) for call in step.calls if call.data), None),
        "random numbers": [draw.values for draw in step.draws if not draw.calls_before and not draw.within],
    }


def _not_repeatable(runs: Runs) -> str | None:
    """The nudged runs would then excuse any difference."""
    for first, again in ((runs.one[0], steps[0]) for steps in runs.nudged if runs.one and steps):
        for what, values in _beginning(first).items():
            if values != _beginning(again)[what]:
                return _NOT_REPEATABLE.format(what)
    return None


def _too_little(history: History, runs: Runs) -> str | None:
    if not any(step.calls or step.gradients for step in runs.one):
        return "nothing was compared: the script calls no nn.Module and no optimizer"
    updates = [sum(bool(step.updated) for step in steps) for steps in (runs.one, *runs.ranks)]
    if len(set(updates)) > 1:
        counts = f"{updates[0]} on one rank, and {min(updates[1:], key=lambda own: own == updates[0])} on several"
        return f"the two runs make a different number of steps: {counts}. Keep the global batch the same."
    if history.in_doubt:
        return (
            f"rounding hides too much: the output of {history.in_doubt[0]} differs, to no visible effect. {_IN_FLOAT32}"
        )
    # A few gradients are zero but for rounding, as that of attention's key bias is.
    unverified = sorted(history.trained - history.verified)
    left = [name for name in unverified if MOSTLY_ROUNDING not in history.rows[name].skipped]
    if 2 * (len(unverified) - len(left)) > len(history.trained):
        return f"rounding hides too much: it could change most gradients by a quarter. {_IN_FLOAT32}"
    # An output that agrees after an update vouches for the weights that could not be compared.
    if left and max(history.outputs_agreed_in, default=0) < 2:
        why = next(iter(history.rows[left[0]].skipped), "it was not seen")
        return f"the training of {left[0]} was not compared: {why}"
    if not (history.verified or history.outputs_agreed_in):
        reasons = dict.fromkeys(why for row in history.rows.values() for why in row.skipped)
        return f"no output of the model was compared: {'; '.join(reasons) or 'it returns no tensor'}"
    return None


def _result(history: History, faults: list[TracedFault], gap: str | None, notes: list[str]) -> Traced:
    wrong = {fault.op for fault in faults}
    rows = {name: history.rows[name] for name in [*history.rows, *sorted(wrong)]}
    not_compared: dict[str, dict[str, int]] = {}
    for name, row in rows.items():
        for why, count in row.skipped.items():
            not_compared.setdefault(why, {})[name] = count
    ops = [
        OpResult(
            op=name,
            correct=row.right,
            incorrect=int(name in wrong),
            cases=row.right + (name in wrong),
            not_checked=None if row.right or name in wrong else next(iter(row.skipped)),
        )
        for name, row in rows.items()
        if row.right or row.skipped or name in wrong
    ]
    return Traced(ops=ops, faults=faults, not_compared=not_compared, gap=gap, notes=notes)


def _departure(step: StepComparison, steps: list[Paired]) -> Traced:
    try:
        faults = list(itertools.islice(Locator(step, steps[: step.number]).faults(), _MOST_FAULTS))
    except NotComparable as why:
        faults = list(itertools.islice(faults_among_ranks(steps), 1))
        return _result(step.history, faults, str(why), [f"Besides, {why}"] if faults else [])
    note = (
        f"Step {step.number} was the last compared. In it, {len(step.departing)} of the modules' outputs, "
        f"{len(step.gradients)} of the gradients and {len(step.updates)} of the updates differ."
    )
    return _result(step.history, faults, None if faults else "the runs differ, at no place that can be named", [note])


def judge(runs: Runs, store: Store, start: Path) -> Traced:
    """Source lines are given relative to `start`."""
    if why := _not_repeatable(runs):
        return Traced(gap=why)
    history, steps = History(), _paired(runs, store)
    for number, paired in enumerate(steps, 1):
        if (step := StepComparison(paired, number, history)).departs:
            traced = _departure(step, steps)
            return replace(traced, faults=[replace(own, source=relative(own.source, start)) for own in traced.faults])
        step.excuse_the_rest()
    updates = sum(bool(paired.one.updated) for paired in steps)
    return _result(history, [], _too_little(history, runs), [f"Updates of the weights that were compared: {updates}."])
