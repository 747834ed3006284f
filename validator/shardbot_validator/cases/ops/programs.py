"""The program of an op's case: one call, perhaps after another op or an earlier call, or before a write."""

import functools
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from shardbot_validator.cases.blocks import values_needed
from shardbot_validator.cases.gpu import kernels_on
from shardbot_validator.cases.layouts import BROADCASTS, LAYOUTS, laid_out, layout_of
from shardbot_validator.cases.margins import WithMargins
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.deriving import with_outs
from shardbot_validator.cases.ops.producers import PRODUCERS
from shardbot_validator.cases.programs import Judged, Program, short_hash
from shardbot_validator.cases.reference import expected_outputs, what_is_defined
from shardbot_validator.cases.values import identical
from shardbot_validator.internals.ops import returns
from shardbot_validator.protocol.names import is_torchs
from shardbot_validator.protocol.results import Json

WarmUp = Literal["dtype", "strides", "mesh"]
_WARMED_WITH = {
    "dtype": "{0}.double()",
    "strides": LAYOUTS["transposed"],
    "mesh": "DTensor.from_local({0}.to_local(), sibling, {0}.placements, shape={0}.shape, stride={0}.stride())",
}
MAX_VALUES, MAX_ELEMENTS = 6000, 600_000
"""Of a call's tensors together. Only tensors in blocks have more elements than values."""
_MAX_ATEN_RESULT = 50_000
RANDOM_STATE = ("rng_state", "unused", "philox_seed", "philox_offset")
"""What attention passes from its forward op to its backward op. Without dropout, CUDA leaves it uninitialised."""


@dataclass(frozen=True, eq=False)
class Variant:
    """A call, and what happens around it."""

    call: Call
    before: Call | None = None
    """Called first, on the same tensors, to warm the sharding cache."""
    warm_up: WarmUp | None = None
    """The call is first made on tensors that differ in this alone."""
    write_through: bool = False
    """Zero the view that the call returns, and look at its base."""
    producer: str | None = None
    """The op that makes the first tensor."""
    layout: tuple[int, str] | None = None
    """One tensor, by its position, and how it lies in memory."""
    rarity: int = 0

    @property
    def is_bare(self) -> bool:
        return not (self.before or self.warm_up or self.write_through or self.producer or self.layout)

    @property
    def tensors(self) -> list[Any]:
        """The call's, with the values that a layout repeats."""
        index, layout = self.layout or (None, "")
        repeating = layout in BROADCASTS
        return [laid_out(t, layout) if repeating and at == index else t for at, t in enumerate(self.call.tensors)]

    @cached_property
    def json(self) -> Json:
        calls = {"call": self.call.json, "before": self.before and self.before.json}
        return vars(replace(self)) | calls

    @classmethod
    def from_json(cls, stored: Json) -> "Variant":
        before = stored["before"] and Call.from_json(stored["before"])
        layout = stored["layout"] and (int(stored["layout"][0]), stored["layout"][1])
        decoded: Json = {"call": Call.from_json(stored["call"]), "before": before, "layout": layout}
        return cls(**stored | decoded)


@dataclass(frozen=True, eq=False, kw_only=True)
class OpProgram(Program):
    variant: Variant
    mutated: tuple[int, ...]
    """The tensors that the call writes to. They count as outputs."""

    @property
    def call(self) -> Call:
        return self.variant.call

    @cached_property
    def key(self) -> str:
        variant = self.variant
        around = variant.warm_up, variant.write_through, variant.producer, variant.layout
        return short_hash(self.call.key, variant.before and variant.before.key, *around)

    @cached_property
    def json(self) -> Json:
        return {"variant": self.variant.json, "mutated": self.mutated, "judged": self.judged}

    @classmethod
    def from_json(cls, stored: Json) -> "OpProgram":
        return _written(Variant.from_json(stored["variant"]), tuple(stored["mutated"]), tuple(stored["judged"]))


def _name(index: int) -> str:
    return string.ascii_lowercase[index] if index < 26 else f"t{index}"


def _warmed(variant: Variant, names: list[str]) -> Iterator[str]:
    for name, tensor in zip(names, variant.call.tensors, strict=True):
        applies = {"dtype": tensor.dtype == torch.float32, "strides": tensor.ndim > 1, "mesh": True}
        yield _WARMED_WITH[variant.warm_up].format(name) if variant.warm_up and applies[variant.warm_up] else name


def _body(variant: Variant, names: list[str], mutated: tuple[int, ...]) -> list[str]:
    source, results = variant.call.source(names), returns(variant.call.op)
    written = [names[index] for index in mutated]
    if variant.write_through:
        return [f"{source}{'[-1]' if 'List' in str(results[0].type) else ''}.zero_()", "return a"]
    if written and all(result.alias_info for result in results):
        return [source, f"return {', '.join(written)}"]
    return [f"return {', '.join([source, *written])}"]


def _as_if_loaded(tensor: Any) -> Any:
    """`contiguous()` would keep any stride of a dim of size 1, which a stored case loses and a kernel may check."""
    return tensor.clone(memory_format=torch.contiguous_format) if 1 in tensor.shape else tensor.contiguous()


def _written(variant: Variant, mutated: tuple[int, ...], judged: tuple[Judged, ...]) -> OpProgram:
    tensors, preparation = variant.tensors, ()
    names = [_name(index) for index in range(len(tensors))]
    layouts = {name: "transposed" for name, t in zip(names, tensors, strict=True) if layout_of(t) == "transposed"}
    if variant.layout:
        index, layout = variant.layout
        layouts[names[index]] = layout
    if variant.producer:  # Its second input comes last.
        first, *extra = PRODUCERS[variant.producer].inputs(tensors[0])
        made = PRODUCERS[variant.producer].source.format("a", _name(len(tensors)))
        tensors, preparation = [first, *tensors[1:], *extra], (f"a = {made}",)  # type: ignore[assignment]
    body = _body(variant, names, mutated)
    earlier = [variant.before.source(names)] if variant.before else []
    earlier += [variant.call.source(_warmed(variant, names))] if variant.warm_up else []
    return OpProgram(
        variant=variant,
        mutated=mutated,
        inputs={_name(index): _as_if_loaded(tensor) for index, tensor in enumerate(tensors)},
        body=(*earlier, *body),
        twin=tuple(body) if variant.warm_up == "mesh" else None,
        preparation=preparation,
        layouts=layouts,
        judged=judged,
        in_rule=(len(names), None),
    )


def _is_random(call: Call) -> bool:
    if "dropout_p" in call.parameters:
        return bool(call.value("dropout_p"))
    name = str(call.op)
    return torch.Tag.nondeterministic_seeded in call.op.tags or "empty" in name or "resize" in name


@functools.lru_cache(maxsize=64)
def _mutated(call: Call, device: str) -> tuple[int, ...]:
    """Found by running the call, since schemas do not always say."""
    tensors = WithMargins(call.tensors).tensors
    with kernels_on(device):
        call.run(tensors)
    return tuple(
        index
        for index, (name, original) in enumerate(call.named_tensors)
        if ((alias := call.parameters[name].alias_info) and alias.is_write) or not identical(original, tensors[index])
    )


def is_too_large(call: Call) -> bool:
    return call.elements > MAX_ELEMENTS or sum(map(values_needed, call.tensors)) > MAX_VALUES


def build_program(variant: Variant, device: str) -> tuple[OpProgram, list[Any]]:
    """The program, and those of its outputs that have values. Raises if the plain op rejects it."""
    variant = replace(variant, call=with_outs(variant.call, device))
    if not variant.call.tensors or is_too_large(variant.call):
        raise ValueError("it has no tensor, or too large a one")
    program = _written(variant, _mutated(variant.call, device), ())
    most = _MAX_ATEN_RESULT if is_torchs(str(variant.call.op)) else MAX_ELEMENTS
    outputs, judged = what_is_defined(program, device, is_random=_is_random(variant.call), most=most)
    if "storage_offset" in variant.call.parameters:  # With margins, a view past the end of its tensor raises nothing.
        expected_outputs(program, device)
    for name in ("output_mask", "grad_input_mask"):
        for index, wanted in enumerate(variant.call.given.get(name, ())):
            judged[index] = judged[index] if wanted else "nothing"
    for index, result in enumerate(returns(variant.call.op)):
        if result.name in RANDOM_STATE and judged[index] == "values":
            judged[index] = "shape"
    defined = [
        output if how == "values" else getattr(output, "shape", None)
        for output, how in zip(outputs, judged, strict=True)
    ]
    return replace(program, judged=tuple(judged)), defined


def valid_program(variant: Variant, device: str) -> OpProgram | None:
    try:
        return build_program(variant, device)[0]
    except Exception:  # Kernels reject a call with any kind of error.
        return None


def with_calls(program: OpProgram, change: Callable[[Call], Call]) -> OpProgram:
    """The same program on other tensors, which the plain op has not been asked about."""
    variant = program.variant
    changed = replace(variant, call=change(variant.call), before=variant.before and change(variant.before))
    return _written(changed, program.mutated, program.judged)
