"""For a step that departs: what did so first, or why the two runs cannot be compared."""

import contextlib
import math
from collections.abc import Iterator

from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.traced import TracedFault
from shardbot_validator.tracing.lines import at
from shardbot_validator.tracing.parity.comparing import Comparison
from shardbot_validator.tracing.parity.describing import (
    as_shares,
    differs_between_ranks,
    factor_of,
    how_it_departs,
    is_one_piece_on_every_rank,
)
from shardbot_validator.tracing.parity.fitting import finite
from shardbot_validator.tracing.parity.notes import Call, Draw, stored_of
from shardbot_validator.tracing.parity.pairing import Paired, module_of
from shardbot_validator.tracing.parity.steps import StepComparison, ancestors
from shardbot_validator.tracing.pieces import NotCompared

_STANDARD_ERRORS = 6
_SAME_WEIGHTS = "Build the whole model from one seed and then shard it, or load a checkpoint"
_SAME_DATA = "Make one global batch from a fixed seed, whatever the number of ranks, and give each rank its part"
_NO_DROPOUT = "Set dropout to 0 while you compare, or draw for the whole tensor from one seed and slice that"


class NotComparable(Exception):
    """Neither a pass nor a fault. The message says how to mend it."""

    def __init__(self, why: str, remedy: str) -> None:
        super().__init__(f"the two runs cannot be compared: {why}. {remedy}.")


def _other_scale(compared: Comparison) -> float | None:
    """How many times as large the values are, if chance cannot explain that. 0 for memory that nothing initialised."""
    fit, *_ = compared.fits(shares=False)
    wanted, held = (finite(tensor).double().square() for tensor in (compared.expected, fit.whole))
    if fit.error == math.inf or not (wanted.any() and held.any()):
        return 0
    chance = math.sqrt(float(wanted.var(correction=0) + held.var(correction=0)) / wanted.numel())
    factor = math.sqrt(held.mean() / wanted.mean())
    is_beyond_chance = abs(float(wanted.mean() - held.mean())) > _STANDARD_ERRORS * chance
    return factor if is_beyond_chance and abs(factor - 1) > 0.1 else None


class Locator:
    """Its methods raise NotComparable."""

    def __init__(self, step: StepComparison, so_far: list[Paired]) -> None:
        self._step, self._one, self._so_far = step, step.paired.one, so_far

    def _fault(self, op: str, what: str, detail: str, source: SourceLine | None) -> TracedFault:
        return TracedFault(op=op, rule=f"{what} in step {self._step.number}", detail=detail, source=source)

    def _other_draws(self) -> list[Draw]:
        """Those that the one rank made outside its modules, and none of the several did."""
        made = {draw.values for paired in self._so_far for step in paired.ranks for draw in step.draws}
        draws = (draw for paired in self._so_far for draw in paired.one.draws)
        return [draw for draw in draws if draw.values not in made and not draw.within]

    def _other_data_draws(self) -> list[Draw]:
        return [draw for draw in self._other_draws() if not draw.is_in_place]

    def _require_the_same_draws(self, calls: int) -> None:
        """In the step's modules, until that many calls had ended."""
        made = [{draw.values for draw in step.draws} for step in self._step.paired.ranks]
        for draw in self._one.draws:
            if draw.within and draw.calls_before < calls and not all(draw.values in own for own in made):
                raise NotComparable(f"{draw.within.name} draws other random numbers{at(draw.source)}", _NO_DROPOUT)

    def _is_only_another_form(self, name: str, compared: Comparison) -> bool:
        if compared.replicas_differ:
            return False
        if not compared.has_a_fitting_shape:
            return True
        if self._step.lasting:
            return self._step.is_made_good(module_of(name))
        return module_of(name) in self._step.history.reordered

    def _beyond_chance(self, name: str, compared: Comparison) -> str | None:
        """How an initial weight departs. None if other random numbers would explain it."""
        if (
            not self._other_draws()
            or module_of(name) in self._step.history.reordered
            or differs_between_ranks(compared)
            or is_one_piece_on_every_rank(compared)
            or factor_of(compared) is not None
        ):
            return how_it_departs(compared)
        if factor := _other_scale(compared):
            return f"other random numbers, and {factor:.2g} times as large: is a shard initialised for its own size?"
        return how_it_departs(compared) if factor is not None else None

    def _in_initial_weights(self) -> Iterator[TracedFault]:
        made_at = {name: line for paired in self._so_far for name, line in paired.ranks[0].made_at.items()}
        odd = ((name, compare()) for name, compare in self._step.history.odd.items())
        details = {
            name: self._beyond_chance(name, own) for name, own in odd if not self._is_only_another_form(name, own)
        }
        if details and not any(details.values()):
            raise NotComparable(f"{next(iter(details))} starts from other random numbers", _SAME_WEIGHTS)
        for name, detail in details.items():
            if detail:
                yield TracedFault(op=name, rule="initial value", detail=detail, source=made_at.get(name))

    def _in_data(self) -> Iterator[TracedFault]:
        for call, name in sorted(self._step.other_data, key=lambda data: not data[0].is_training)[:1]:
            compared = self._step.paired.tensor_of(call, "inputs", name)[0]
            is_a_mistake = compared.replicas_differ or is_one_piece_on_every_rank(compared)
            # Positions, a mask or labels that differ where the tokens agree are the script's own doing.
            if not is_a_mistake and (self._other_data_draws() or not self._step.has_the_same_batch(call)):
                shapes = (
                    f"{list(compared.held.tensors[0].shape)} on each rank, and {list(compared.expected.shape)} on one"
                )
                why = f"in step {self._step.number}, {call.name} gets other data{at(call.source)}, of shape {shapes}"
                raise NotComparable(why, _SAME_DATA)
            yield self._fault(
                call.name,
                f"input {name}" if call.inputs.keys() - {name} else "input",
                how_it_departs(compared),
                call.source,
            )

    def _maker_of(self, call: Call, name: str) -> Call | None:
        """The innermost module whose output is that input of the call."""
        earlier = self._one.calls[: next(index for index, own in enumerate(self._one.calls) if own is call)]
        stored = stored_of(call.inputs[name])
        return next((own for own in earlier if stored in map(stored_of, own.outputs.values())), None)

    def _about_inputs(self, call: Call, output: str = "") -> str | None:
        """None if they agree. `output` is how that departs."""
        for name in call.inputs:
            with contextlib.suppress(NotCompared):
                if not self._step.input_agrees(call, name):
                    how = how_it_departs(self._step.paired.tensor_of(call, "inputs", name)[0])
                    maker = self._maker_of(call, name)
                    origin = f", made in {call.parent.name}," if call.parent else ""
                    origin = f", which {maker.name} gave," if maker else origin
                    return f"Its input{origin} is already {'so' if how == output else how}"
        return None

    def _in_an_output(self, call: Call) -> TracedFault:
        name, compared = self._step.output(call)
        inputs = self._about_inputs(call, how := how_it_departs(compared))
        detail = f"{how}. {inputs or 'No input of it departs'}"
        source = call.source if inputs else call.definition or call.source
        return self._fault(call.name, f"output {name}" if len(call.outputs) > 1 else "output", detail, source)

    def _in_outputs(self) -> Iterator[TracedFault]:
        for call in self._step.lasting[:1]:
            self._require_the_same_draws(1 + next(i for i, own in enumerate(self._one.calls) if own is call))
            if not any(own.data for own in (call, *ancestors(call))) and self._about_inputs(call):
                self._require_the_same_targets()
            yield self._in_an_output(call)

    def _in_a_diluted_output(self, parameter: str) -> Iterator[TracedFault]:
        """A wide tolerance may let the modules around a wrong output pass, until a gradient beside it gives it away."""
        for call in self._step.departing:
            is_beside = call.parent and (not call.parent.path or parameter.startswith(f"{call.parent.path}."))
            if is_beside and call.path not in self._step.history.reordered and not self._step.output(call)[1].is_sharp:
                yield self._in_an_output(call)
                return

    def _require_the_same_targets(self) -> None:
        """They reach the loss through no model, so only their random numbers can be seen to differ."""
        for draw in self._other_data_draws():
            raise NotComparable(f"the loss differs, after other random numbers were drawn{at(draw.source)}", _SAME_DATA)

    def _departing_loss(self) -> Comparison | None:
        with contextlib.suppress(NotCompared):
            loss = self._step.paired.loss()
            return loss if loss.expected.numel() == 1 and not loss.agrees(shares=True) else None
        return None

    def _in_a_share_as_the_result(self) -> Iterator[TracedFault]:
        """A share is a fair output, until the loss is computed from it."""
        for model in [call for call in self._one.calls if call.parent is None and call.is_training]:
            for name, kept in model.outputs.items():
                with contextlib.suppress(NotCompared):
                    compared = self._step.paired.tensor_of(model, "outputs", name)[0]
                    if compared.expected.numel() > 1 and differs_between_ranks(compared):
                        call = next(c for c in self._one.calls if stored_of(kept) in map(stored_of, c.outputs.values()))
                        yield self._fault(call.name, "output", how_it_departs(compared), call.source)

    def _was_right_after_backward(self, name: str, *, shares: bool) -> bool:
        with contextlib.suppress(NotCompared):
            if name in self._one.gradients and name in self._one.after_backward:
                return self._step.parameter_agrees(
                    name, self._step.paired.parameter("after_backward", name), shares=shares
                )
        return False

    def _went_wrong_later(self, name: str) -> bool:
        """Than backward, and not for want of a reduction."""
        if self._was_right_after_backward(name, shares=False):
            return True
        with contextlib.suppress(NotCompared):
            was_a_share = self._was_right_after_backward(name, shares=True)
            return was_a_share and not differs_between_ranks(self._step.gradient(name))
        return False

    def _in_a_gradient(self, name: str, loss: Comparison | None) -> TracedFault:
        compared, used_at = self._step.gradient(name), self._step.paired.ranks[0].used_at.get(name)
        used_at = used_at or self._one.used_at.get(name) or self._one.backward_at
        if compared.one == [None]:
            return self._fault(name, "gradient", "there is one, where one rank has none", used_at)
        if lacking := [str(rank) for rank, kept in compared.several.items() if kept == [None]]:
            return self._fault(name, "gradient", f"there is none on rank {', '.join(lacking[:8])}", used_at)
        how = how_it_departs(compared)
        if not as_shares(compared) and self._was_right_after_backward(name, shares=True):
            was = "It was right" if self._was_right_after_backward(name, shares=False) else "Each rank had its share"
            detail = f"{how}. {was} after backward, so look at what reduces, scales or clips it"
            return self._fault(name, "gradient", detail, self._one.updated_at or self._one.backward_at)
        if loss:
            values = ", ".join(f"{float(own):.6g}" for own in loss.held.tensors[:8])
            detail = f"{how}. The loss already differs: {values} on the ranks, and {float(loss.expected):.6g} on one"
            return self._fault(name, "gradient", detail, self._one.backward_at)
        return self._fault(name, "gradient", how, used_at if factor_of(compared) is None else self._one.backward_at)

    def _in_gradients(self) -> Iterator[TracedFault]:
        if not self._step.gradients:
            return
        self._require_the_same_draws(len(self._one.calls) + 1)
        if loss := self._departing_loss():
            if share := next(self._in_a_share_as_the_result(), None):
                yield share
                return
            self._require_the_same_targets()
        # Backward goes from the last parameter used to the first. Clipping then spreads one's error to all the others.
        used = {name: index for index, name in enumerate(self._one.used_at)}
        names = sorted(self._step.gradients, key=lambda name: (self._went_wrong_later(name), -used.get(name, -1)))
        if not self._went_wrong_later(names[0]):
            yield from self._in_a_diluted_output(names[0])
        yield from (self._in_a_gradient(name, loss) for name in names)

    def _in_updates(self) -> Iterator[TracedFault]:
        for name in self._step.updates:
            detail, rate = how_it_departs(self._step.update(name)), self._one.rates.get(name)
            rates = {step.rates.get(name) for step in self._step.paired.ranks}
            if rates == {None} and rate is not None:
                detail += ". On several ranks, no optimizer holds it"
            elif (other := next(iter(rates - {rate, None}), None)) is not None and rate is not None:
                detail += f". Its learning rate is {other:g}, and {rate:g} on one rank"
            yield self._fault(name, "updated value", detail, self._one.updated_at or self._one.backward_at)

    def faults(self) -> Iterator[TracedFault]:
        """Of the first stage of the step that has any. All that comes later follows from them."""
        for stage in (self._in_initial_weights, self._in_data, self._in_outputs, self._in_gradients, self._in_updates):
            faults = stage()
            if first := next(faults, None):
                yield first
                yield from faults
                return
