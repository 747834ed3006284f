"""Compares every tensor of one step, and says which of the differences matter.

Inside a model, ranks may lay a tensor out in ways that nobody could guess. So a difference there counts only if it
reaches the model's output, a gradient or an update, and only if no module around it comes out right.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardbot_validator.tracing.parity.comparing import MOSTLY_ROUNDING, Comparison
from shardbot_validator.tracing.parity.fitting import size
from shardbot_validator.tracing.parity.notes import Call, Kept
from shardbot_validator.tracing.parity.pairing import Paired, module_of
from shardbot_validator.tracing.pieces import NotCompared

Outcome = Literal["agrees", "departs", "unknown"]
_NO_FIT = "the ranks' tensors do not make up its shape on one rank"
_OTHER_START = "the ranks hold other initial values for it"
_MADE_GOOD = "the ranks hold it in a form of their own, though what follows from it agrees"


@dataclass
class Row:
    """Of a module or a parameter."""

    right: int = 0
    skipped: Counter[str] = field(default_factory=Counter)


@dataclass
class History:
    """What the steps so far have shown."""

    rows: dict[str, Row] = field(default_factory=lambda: defaultdict(Row))
    weights: dict[str, Kept] = field(default_factory=dict)
    """On one rank, as the step begins."""
    odd: dict[str, Callable[[], Comparison]] = field(default_factory=dict)
    """The initial weights that differ. If all that follows from them agrees, they only have another form."""
    reordered: set[str] = field(default_factory=set)
    """The modules whose weights the ranks hold in another order, or padded, as a fused projection may need."""
    unsteady: dict[str, Any] = field(default_factory=dict)
    """A mask of each weight's elements whose gradient has been mere rounding. Adam moves them by a full step."""
    trained: set[str] = field(default_factory=set)
    verified: set[str] = field(default_factory=set)
    """The trained parameters whose gradient or update agreed."""
    outputs_agreed_in: set[int] = field(default_factory=set)
    """The steps in which a model's did."""
    in_doubt: list[str] = field(default_factory=list)
    """The modules whose output differs plainly, where what follows agrees only within a wide tolerance."""


def ancestors(call: Call) -> Iterator[Call]:
    while call.parent:
        yield (call := call.parent)


class StepComparison:
    def __init__(self, paired: Paired, number: int, history: History) -> None:
        self.paired, self.number, self.history = paired, number, history
        self._before = dict(history.weights) | paired.one.initial
        history.weights = self._before | paired.one.updated
        self._is_batch_reordered = False
        self._known: dict[object, bool] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._departing: dict[int, str] = {}
        """For each such call, which of its outputs."""
        self._compare_initial_weights()
        models = [call for call in paired.one.calls if call.parent is None]
        differing = [(call, name) for call in models for name in call.data if not self._is_same_data(call, name)]
        for call in paired.one.calls:
            self._outcomes[id(call)] = self._compare_outputs(call)
        self.other_data = [(call, name) for call, name in differing if self._outcomes[id(call)] != "agrees"]
        if any(self._outcomes[id(call)] == "agrees" for call in models):
            history.outputs_agreed_in.add(number)
        self._are_gradients_verified = False
        self.gradients: list[str] = []
        self.updates: list[str] = []
        for name in paired.one.after_backward | paired.one.gradients | paired.one.updated:
            self._compare_training_of(name)

    def _try(self, row: str, agrees: Callable[[], bool]) -> Outcome:
        try:
            is_right = agrees()
        except NotCompared as why:
            self.history.rows[row].skipped[str(why)] += 1
            return "unknown"
        self.history.rows[row].right += is_right
        return "agrees" if is_right else "departs"

    def _compare_initial_weights(self) -> None:
        for name in self.paired.one.initial:
            compared = functools.partial(self.paired.parameter, "initial", name)
            if self._try(name, lambda: compared().agrees(shares=False)) == "departs":  # noqa: B023
                self.history.odd[name] = compared
                if compared().reordered_dim(padding=True) is not None:
                    self.history.reordered.add(module_of(name))

    def _forms(self, call: Call, side: str, name: str) -> list[Comparison]:
        """In a pipeline, only the first stage gets the model's input and only the last gives its output."""
        forms = self.paired.tensor_of(call, side, name)
        held = [frozenset(step.after_backward | step.initial) for step in self.paired.ranks]
        stages = dict.fromkeys(held) if call.parent is None and len(set(held)) > 1 else {}
        on_stages = (
            replace(form, several={rank: kept for rank, kept in form.several.items() if held[rank] == stage})
            for stage in stages
            for form in forms
        )
        return [*forms, *(form for form in on_stages if form.several)]

    def _is_right(self, call: Call, side: str, name: str, *, shares: bool, in_any_order: bool) -> bool:
        first, *others = self._forms(call, side, name)

        def is_right(form: Comparison) -> bool:
            # All of a module's calls end to end make one comparison, whichever of them asks.
            asked = (call.path, call.is_training) if form.one[1:] else id(call)
            if (
                key := (asked, side, name, tuple(form.several), len(form.one), shares, in_any_order)
            ) not in self._known:
                is_alike = form.agrees(shares=shares)
                self._known[key] = is_alike or (in_any_order and form.reordered_dim(padding=False) is not None)
            return self._known[key]

        if is_right(first):
            return True
        for form in others:
            with contextlib.suppress(NotCompared):
                if is_right(form):
                    return True
        if side == "outputs" and not (first.has_a_fitting_shape or (first.held.is_placed and call.parent is None)):
            raise NotCompared(_NO_FIT)
        return False

    def input_agrees(self, call: Call, name: str) -> bool:
        """Raises NotCompared."""
        return self._is_right(call, "inputs", name, shares=False, in_any_order=self._is_batch_reordered)

    def has_the_same_batch(self, call: Call) -> bool:
        """Whether a model's first input agrees, and is no mere mask."""
        with contextlib.suppress(NotCompared):
            batch = self.paired.tensor_of(call, "inputs", call.data[0])[0].expected
            return self.input_agrees(call, call.data[0]) and bool(batch.unique().numel() > 2)
        return False

    def _is_same_data(self, call: Call, name: str) -> bool:
        try:
            if self.input_agrees(call, name):
                return True
            if self.has_the_same_batch(call):  # So this input must come in its order.
                return False
            is_reordered = self._is_right(call, "inputs", name, shares=False, in_any_order=True)
        except NotCompared:
            return True  # Its outputs will tell.
        self._is_batch_reordered |= is_reordered
        return is_reordered

    def _output_agrees(self, call: Call, name: str) -> bool:
        agrees = functools.partial(self._is_right, call, "outputs", name, in_any_order=self._is_batch_reordered)
        is_the_result = call.parent is None and not (self.paired.one.losses or self.history.trained)
        if is_the_result and agrees(shares=True) and not agrees(shares=False):
            raise NotCompared("each rank has a share of it, and no gradient shows whether the script adds them up")
        return agrees(shares=True)

    def _compare_outputs(self, call: Call) -> Outcome:
        outcomes = set()
        for name in call.outputs:
            outcomes.add(outcome := self._try(call.name, functools.partial(self._output_agrees, call, name)))
            if outcome == "departs":
                self._departing.setdefault(id(call), name)
        return "departs" if "departs" in outcomes else "agrees" if "agrees" in outcomes else "unknown"

    def gradient(self, name: str) -> Comparison:
        """As late as it was seen."""
        return self.paired.parameter("gradients" if name in self.paired.one.gradients else "after_backward", name)

    def update(self, name: str) -> Comparison:
        compared = self.paired.parameter("updated", name, self._before.get(name))
        return replace(compared, ignored=self.history.unsteady.get(name))

    def _gradient_agrees(self, name: str, *, shares: bool) -> bool:
        if not self.parameter_agrees(name, compared := self.gradient(name), shares=shares):
            return False
        if (unsteady := compared.unsteady()) is not None:
            self.history.unsteady[name] = unsteady | self.history.unsteady.get(name, False)
        return True

    def parameter_agrees(self, name: str, compared: Comparison, *, shares: bool) -> bool:
        """Raises NotCompared. A gradient that does not exist is zero."""
        held = {rank: kept for rank, kept in compared.several.items() if kept != [None]}
        if compared.one == [None]:
            return not held or not any(map(size, replace(compared, several=held).held.tensors))
        if not held:
            return not compared.scale
        compared = replace(compared, several=held)
        if compared.agrees(shares=shares):
            return True
        is_reordered = module_of(name) in self.history.reordered
        if is_reordered and compared.reordered_dim(padding=True) is not None:
            return True
        if name in self.history.odd and not (is_reordered and compared.has_a_fitting_shape):
            raise NotCompared(_OTHER_START)
        return False

    def _is_made_good_by_the_optimizer(self, name: str) -> bool:
        """It may reduce the shares itself, or have a learning rate that makes up for their scale."""
        one, ranks = self.paired.one, self.paired.ranks
        if name not in one.gradients or any(step.rates.get(name) != one.rates.get(name) for step in ranks):
            return True
        return self.parameter_agrees(name, self.gradient(name), shares=True)

    def _compare_training_of(self, name: str) -> None:
        one = self.paired.one
        is_final = name in one.gradients
        gradient = update = "unknown"
        if is_final or name in one.after_backward:
            if is_final and not any(name in step.gradients for step in self.paired.ranks):
                self.history.rows[name].skipped["on several ranks, no optimizer gets its gradient"] += 1
            else:
                gradient = self._try(name, lambda: self._gradient_agrees(name, shares=not is_final))
        if name in one.updated:
            update = self._try(name, lambda: self.parameter_agrees(name, self.update(name), shares=False))
        if gradient == "departs" and update == "agrees":
            with contextlib.suppress(NotCompared):
                if self._is_made_good_by_the_optimizer(name):
                    gradient = "unknown"
                    self.history.rows[name].skipped[_MADE_GOOD] += 1
        self.gradients += [name] if gradient == "departs" else []
        self.updates += [name] if update == "departs" else []
        self.history.trained.add(name)
        if gradient == "agrees" or (update == "agrees" and MOSTLY_ROUNDING not in self.history.rows[name].skipped):
            self.history.verified.add(name)
            self._are_gradients_verified = True

    def output(self, call: Call) -> tuple[str, Comparison]:
        """The first of a departing call's outputs that does."""
        name = self._departing[id(call)]
        return name, self.paired.tensor_of(call, "outputs", name)[0]

    def is_made_good(self, path: str) -> bool:
        """Whether that module, or one around it, comes out right."""
        calls = (own for call in self.paired.one.calls if call.path == path for own in (call, *ancestors(call)))
        return any(self._outcomes.get(id(call)) == "agrees" for call in calls)

    @property
    def departing(self) -> list[Call]:
        return [call for call in self.paired.one.calls if id(call) in self._departing]

    @property
    def lasting(self) -> list[Call]:
        """The calls whose output departs, with no call around them that comes out right."""
        return [c for c in self.departing if all(self._outcomes.get(id(own)) != "agrees" for own in ancestors(c))]

    def _is_no_layout(self, call: Call) -> bool:
        _, compared = self.output(call)
        return compared.replicas_differ or (compared.is_one_whole and compared.reordered_dim(padding=True) is None)

    def _matters(self, call: Call) -> bool:
        model = [call, *ancestors(call)][-1]
        if not model.is_training and self.history.verified and any(own is model for own, _ in self.other_data):
            return False  # Ranks often share out an evaluation as they please.
        if call is model and not (model.is_training and self._are_gradients_verified):
            return True
        # Gradients may hide a plain error in an output: the loss may be linear in it, or their tolerance wide.
        return self._is_no_layout(call)

    @property
    def departs(self) -> bool:
        if self.gradients or self.updates:
            return True
        odd = (compared() for name, compared in self.history.odd.items() if name in self.paired.one.initial)
        return any(compared.replicas_differ for compared in odd) or any(map(self._matters, self.lasting))

    def excuse_the_rest(self) -> None:
        """For a step that does not depart."""
        odd = (name for name in self.paired.one.initial if name in self.history.odd)
        for name in (*odd, *(call.name for call in self.departing)):
            self.history.rows[name].skipped[_MADE_GOOD] += 1
        in_training = (call for call in self.departing if call.is_training)
        self.history.in_doubt += [
            c.name for c in in_training if not self.output(c)[1].is_sharp and self._is_no_layout(c)
        ]
