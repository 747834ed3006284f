"""From the ranks' notes to what a traced run shows: a row for each op, and its faults in the order of the run."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardbot_validator.checks import harness
from shardbot_validator.checks.apart import ForkFailed, in_a_fork, start_afresh
from shardbot_validator.checks.rank import Failure
from shardbot_validator.checks.witnesses import evidence
from shardbot_validator.library.confirming import confirmed_form
from shardbot_validator.protocol.report.findings import OpResult
from shardbot_validator.protocol.results import Witness
from shardbot_validator.protocol.traced import Traced, TracedFault
from shardbot_validator.tracing.joining import (
    Joined,
    ReplicasDiffer,
    joined,
    read_lost_writes,
    read_notes,
    read_tallies,
)
from shardbot_validator.tracing.lines import relative
from shardbot_validator.tracing.pieces import NotCompared
from shardbot_validator.tracing.recording import Note, Tally
from shardbot_validator.tracing.replaying import small_witnesses
from shardbot_validator.tracing.rounding import Deviation, deviation_of
from shardbot_validator.tracing.views import LostWrite

_SECONDS, _SECONDS_PER_FAULT = 3600, 300
_MOST_REPLAYED = 8
"""Of the calls that are certainly wrong, and as many of those in doubt."""
_MOST_EARLIER = 2
_LEFT_OUT = "they repeat an earlier call's shapes and placements, beyond the allowance for repeats"


@dataclass
class _Row:
    right: list[str] = field(default_factory=list)
    """The rule of each call."""
    wrong: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first: Note | None = None
    lost: str | None = None


def _detail(call: Joined, deviation: Deviation, witness: Witness | None) -> str:
    detail = deviation.problem + (f" (output {deviation.output})" if len(call.outputs) > 1 else "")
    if witness:
        return witness.detail if witness.symptom.problem == deviation.problem else detail
    values = (
        ""
        if deviation.actual is None
        else ": expected {}, got {}".format(*evidence(deviation.expected, deviation.actual))
    )
    return f"{detail}{values}; no small repro was found"


class _Analysis:
    def __init__(self, start: Path, tallies: dict[int, Tally]) -> None:
        self._start, self._tallies = start, tallies
        self._rows: dict[str, _Row] = defaultdict(_Row)
        self._suspects: list[tuple[Joined, Deviation]] = []
        self._arguments: dict[str, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
        self._faults: dict[tuple[str, str], tuple[int, TracedFault]] = {}
        """By op and rule, each with its place in the run."""
        self._differing: list[tuple[Note, str, str]] = []
        self._cleared: set[str] = set()
        """The kinds of call that were in doubt, and right on a small case."""
        self._replays = Counter[bool]()

    @staticmethod
    def _tensors_of(call: Joined) -> str:
        return repr([call.note.op, call.labels, [(name, t.shape) for name, t in call.call.named_tensors]])

    def compare(self, notes: dict[int, Note]) -> None:
        note = notes[min(notes)]
        row = self._rows[note.op]
        brief = replace(note, inputs=[], outputs=[])
        row.first = min(row.first or brief, brief, key=lambda own: own.number)
        try:
            call = joined(notes, self._tallies)
            if not note.repeat:
                self._arguments[self._tensors_of(call)].append((note.number, note.given))
            if deviation := deviation_of(call):
                self._suspects.append((call, deviation))
            else:
                row.right.append(call.rule)
        except NotCompared as why:
            if isinstance(why, ReplicasDiffer):
                self._differing.append((brief, why.rule, why.detail))
            row.skipped[str(why)] += 1
        except Exception as error:  # It must not cost the other calls their results.
            row.lost = Failure.of(error, is_ours=True).text
            row.skipped[row.lost] += 1

    def _add_fault(self, at: Note | LostWrite, rule: str, detail: str, witness: Witness | None = None) -> None:
        self._rows[at.op].wrong += 1
        source = relative(at.source, self._start)
        fault = TracedFault(op=at.op, rule=rule, detail=detail, source=source, witness=witness)
        self._faults.setdefault((at.op, rule), (at.number, fault))

    def _look_into(self, call: Joined, deviation: Deviation) -> None:
        note, row, witness = call.note, self._rows[call.note.op], None
        is_replayed = note.kind in self._cleared and not deviation.is_certain
        if (note.op, call.rule) in self._faults:
            row.wrong += 1
            return
        if not is_replayed and self._replays[deviation.is_certain] < _MOST_REPLAYED:
            if not self._replays:
                harness.load()
            self._replays[deviation.is_certain] += 1
            before = sorted(
                (entry for entry in self._arguments[self._tensors_of(call)] if entry[0] < note.number),
                key=lambda entry: entry[0],
            )
            earlier = [given for _, given in before[:_MOST_EARLIER]]
            with contextlib.suppress(ForkFailed):
                forms = in_a_fork(lambda: small_witnesses(call, deviation, earlier), _SECONDS_PER_FAULT)
                witness, is_replayed = confirmed_form(forms, note.op, _SECONDS_PER_FAULT), True
        if witness or deviation.is_certain:
            self._add_fault(note, call.rule, _detail(call, deviation, witness), witness)
        else:
            self._cleared |= {note.kind} if is_replayed else set()
            then = "a small case is right" if is_replayed else "it was not tried on a small case"
            row.skipped[f"it differs by what rounding or ties could explain, and {then}"] += 1

    def _result(self, op: str, row: _Row) -> OpResult:
        wrong = {rule for own, rule in self._faults if own == op}
        return OpResult(
            op=op,
            correct=len(row.right),
            correct_rules=sorted(set(row.right) - wrong),
            incorrect=len(wrong),
            lost=row.lost,
            cases=len(row.right) + row.wrong,
            not_checked=None if row.right or row.wrong else row.skipped.most_common(1)[0][0],
            source=relative(row.first.source, self._start) if row.first else None,
        )

    def conclude(self, lost_writes: list[LostWrite]) -> Traced:
        for call, deviation in sorted(self._suspects, key=lambda suspect: suspect[0].note.number):
            self._look_into(call, deviation)
        for write in lost_writes:
            self._add_fault(write, write.rule, write.detail)
        if self._differing:  # The later ones may all come from the first.
            self._add_fault(*min(self._differing, key=lambda entry: entry[0].number))
        kinds = {name: kind for tally in reversed(self._tallies.values()) for name, kind in tally.kinds.items()}
        for kind in kinds.values():
            if 0 < kind.noted < kind.made:
                self._rows[kind.op].skipped[_LEFT_OUT] += kind.made - kind.noted
        skipped: dict[str, dict[str, int]] = defaultdict(dict)
        for op, row in sorted(self._rows.items()):
            for why, count in row.skipped.items():
                skipped[why][op] = count
        rows = [self._result(op, row) for op, row in sorted(self._rows.items())]
        faults = [fault for _, fault in sorted(self._faults.values(), key=lambda entry: entry[0])]
        layers = {on_dtensors for tally in self._tallies.values() for on_dtensors in tally.has_layers_on}
        return Traced(ops=rows, faults=faults, not_compared=dict(skipped), is_plain=layers == {False})


def analyse(folder: Path, start: Path) -> Traced:
    """Leaves this process as it is. Source lines are given relative to `start`. Raises ForkFailed."""

    def apart() -> Traced:
        start_afresh()
        analysis = _Analysis(start, read_tallies(folder))
        for notes in read_notes(folder):
            analysis.compare(notes)
        return analysis.conclude(read_lost_writes(folder))

    return in_a_fork(apart, _SECONDS)
