"""A few optimizer steps under `fully_shard` equal the plain model's on the whole batch: gradients, weights, outputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects.common import keywords, numbers
from shardbot_validator.cases.subjects.fsdp_options import ACCUMULATIONS, CALLS, MODELS, SWITCHES, Option
from shardbot_validator.cases.subjects.parallelism import Parallelism, indented, perceptron
from shardbot_validator.cases.subjects.recipes import Recipe, Written, mostly
from shardbot_validator.protocol.placement import as_source

_MICROBATCHES = 3
_ROWS_PER_RANK = 2
_PARALLELISMS = (
    *(Parallelism(shards=2), Parallelism(shards=1), Parallelism(replicas=2, shards=2)),
    *(Parallelism(shards=3), Parallelism(shards=4), Parallelism(replicas=2, shards=1)),
    *(Parallelism(replicas=1, shards=2), Parallelism(shards=2, tensor_parallel=2)),
    *(Parallelism(shards=1, tensor_parallel=2), Parallelism(replicas=2, shards=2, tensor_parallel=2)),
)
_EVEN, _WIDE = (4, 4, 4), (4, 8, 4)
_WIDTHS = (_EVEN, (3, 5, 3), (2, 1, 2), _WIDE, (5, 7, 1))
_UNITS = {"root": [], "layers": ["model[0]", "model[2]"], "one group": ["[model[0], model[2]]"]}
_SHARD_DIMS = (None, "lambda p: Shard(1) if p.ndim > 1 else None", "lambda p: Shard(-1)")
_ROUTED = ("branches that differ by rank", "branches filled with zeros")
_OCCASIONAL = "a parameter that some microbatches use"
_REUSED = "a layer used twice"
_MESH_DIMS = (None, 'replicate="x", shard="y"', 'shard="x"', 'shard=("x", "y")', 'replicate=("x", "y")')
"""With these, the whole model is made of DTensors on the whole mesh, and FSDP is told which dims are its own."""
_BY_ROWS = "model[0].weight = nn.Parameter(distribute_tensor(model[0].weight, mesh, [Replicate(), Shard(0)]))"


@dataclass(frozen=True, kw_only=True)
class _Run:
    parallelism: Parallelism
    model: str
    widths: tuple[int, int, int]
    units: str
    shard_dim: str | None
    reshard: bool | int | None
    accumulation: str
    divide_factor: int | None
    switch: str
    call: str
    mesh_dims: str | None
    steps: int

    @property
    def options(self) -> list[Option]:
        return [MODELS[self.model], SWITCHES[self.switch], ACCUMULATIONS[self.accumulation], CALLS[self.call]]

    def lines(self, stage: Callable[[Option], Iterable[str]]) -> list[str]:
        return [line for option in self.options for line in stage(option)]

    @property
    def accumulates(self) -> bool:
        return self.accumulation != "none"

    def suiting_its_mesh_dims(self) -> "_Run":
        """Few picks would fit them by chance."""
        if self.mesh_dims is None:
            return self
        has_tensor_parallel, regroups = self.mesh_dims == 'shard="x"', "(" in self.mesh_dims
        return replace(
            self,
            parallelism=Parallelism(0, 2, 2) if has_tensor_parallel else Parallelism(2, 2),
            model="plain",
            call="plain",
            switch=self.switch if self.switch in ("float64", "prefetching") else "none",
            reshard=None if type(self.reshard) is int else self.reshard,
            divide_factor=None if regroups else self.divide_factor,
            shard_dim=None if regroups else self.shard_dim,
        )

    @property
    def is_valid(self) -> bool:
        _, shards, tensor_parallel = self.parallelism
        is_routed, is_even = self.model in _ROUTED, self.widths in (_EVEN, _WIDE) and shards != 3
        is_to_fewer_ranks = type(self.reshard) is int and 1 < self.reshard < shards
        ruled_out = (
            SWITCHES[self.switch].needs_layers and self.units != "layers",
            type(self.reshard) is int and shards % self.reshard,
            is_to_fewer_ranks and (not is_even or self.switch == "an all-gather extension"),
            self.switch == "an all-gather extension" and not is_even,
            self.switch == "own all-reduce" and not self.parallelism.replicas,
            SWITCHES[self.switch].widens and self.model in ("three dims and buffers", "an ignored layer"),
            self.accumulation == "all-reduced once" and not self.parallelism.replicas,
            self.model == _OCCASIONAL and not self.accumulates,
            is_routed and (tensor_parallel or shards == 1 or self.switch == "clipped"),
            tensor_parallel and (self.widths[1] == 1 or self.switch == "clipped"),
        )
        return not any(ruled_out)

    def batch(self) -> Any:
        ranks = self.parallelism.data_parallel
        x = numbers((_MICROBATCHES, ranks * _ROWS_PER_RANK, self.widths[0])) / 16 - 1.5
        if self.model in _ROUTED:  # The sign of a row's first value picks its branch.
            rank_of_row = torch.arange(ranks).repeat_interleave(_ROWS_PER_RANK)
            x[..., 0] = (x[..., 0].abs() + 1) * (1 - 2 * (rank_of_row % 2))
        return x if self.accumulates else x[0]

    def building(self) -> list[str]:
        widths = {"inputs": self.widths[0], "outputs": self.widths[2]}
        return [*perceptron(self.widths), *(line.format(**widths) for line in self.lines(lambda option: option.model))]

    def _dividing(self) -> list[str]:
        if self.divide_factor is None:
            return []
        # Any other factor is applied inside the collective, which gloo cannot do.
        suits_gloo = self.parallelism.shards in (1, self.divide_factor)
        summing = [] if suits_gloo else ["unit.set_force_sum_reduction_for_comms(True)"]
        return [f"unit.set_gradient_divide_factor({self.divide_factor})", *summing]

    def sharding(self) -> list[str]:
        given = keywords(reshard_after_forward=self.reshard, shard_placement_fn=self.shard_dim)
        given += "".join(f", {option.keywords}" for option in self.options if option.keywords)
        units = [*_UNITS[self.units], *(["model[3]"] if self.model == _REUSED else []), "model"]
        below, mesh = self.parallelism.below_fsdp, self.parallelism.data_mesh
        if self.mesh_dims:
            below = [*([_BY_ROWS] if below else []), "distribute_module(model, mesh)"]
            mesh = f"mesh, dp_mesh_dims=DataParallelMeshDims({self.mesh_dims})"
        call = f"fully_shard({{}}, mesh={mesh}{given})"
        each = [*self._dividing(), *self.lines(lambda option: option.on_each_unit)]
        if units == ["model"]:
            sharded = [call.format("model"), *(line.replace("unit.", "model.") for line in each)]
        else:
            one = ["unit = unit[0] if isinstance(unit, list) else unit"] if each and self.units == "one group" else []
            sharded = [f"for unit in {', '.join(units)}:", *indented([call.format("unit"), *one, *each])]
        return [*below, *sharded, *self.lines(lambda option: option.once_sharded)]

    def _forward(self) -> str:
        call, at = CALLS[self.call].call or "model(batch)", as_source(self.parallelism.of_a_batch(0))
        if self.mesh_dims:
            call = f"model(DTensor.from_local(batch, mesh, {at})).redistribute(mesh, {at}).to_local()"
        return call + ".float()" * SWITCHES[self.switch].widens

    def _backward(self, *, is_plain: bool) -> list[str]:
        batches = "x" if is_plain else "x.to_local()"
        scale = Fraction(self.parallelism.data_parallel, self.divide_factor or self.parallelism.data_parallel)
        scale *= SWITCHES[self.switch].scales_gradients
        loss = f"(y.square().mean() * {scale})" if is_plain and scale != 1 else "y.square().mean()"
        call = "model(batch)" if is_plain else self._forward()
        before = [] if is_plain else self.lines(lambda option: option.before_forward)
        before += ["model[3].uses_bias = index == 1"] if self.model == _OCCASIONAL else []
        lines = [*before, f"y = {call}", f"{loss}.backward()"]
        if not self.accumulates:
            return [f"batch = {batches}", *lines]
        last = [f"last = index == {_MICROBATCHES - 1}"] if any("(last)" in line for line in before) else []
        ending = [] if is_plain else self.lines(lambda option: option.after_microbatches)
        return [f"for index, batch in enumerate({batches}):", *indented([*last, *lines]), *ending]

    def training(self, *, is_plain: bool) -> list[str]:
        step = [*self._backward(is_plain=is_plain), *self.lines(lambda o: o.after_backward), "optimizer.step()"]
        loop = [f"for step in range({self.steps}):", *indented(["optimizer.zero_grad()", *step])]
        whole = "y" if is_plain else f"DTensor.from_local(y, mesh, {as_source(self.parallelism.of_a_batch(0))})"
        results = ["*[p.grad for p in model.parameters()]", "*model.parameters()"]
        if self.model in _ROUTED:  # A rank may lack a gradient there. The weights show what came of it.
            results.reverse()
        return [
            "optimizer = torch.optim.SGD(model.parameters(), lr=0.125)",
            *(loop if self.steps > 1 else step),
            f"return {', '.join(results)}, {whole}",
        ]


def _write(**choices: Any) -> Written | None:
    run = _Run(**choices).suiting_its_mesh_dims()
    if not run.is_valid:
        return None
    if run.model == _ROUTED[0]:
        # Releases get this wrong. Together with an option that a change brings, it would pass for the change's fault.
        run = replace(
            run, switch="none", call="plain", accumulation="none", divide_factor=None, shard_dim=None, reshard=None
        )
    program = Program(
        inputs={"x": run.batch()},
        body=(*run.building(), *run.sharding(), *run.training(is_plain=False)),
        twin=(*run.building(), *run.training(is_plain=True)),
        prelude="\n".join(option.prelude for option in run.options if option.prelude),
        title=run.model if run.model == _ROUTED[0] else run.parallelism.title,
        in_rule=(0, 0),
    )
    return program, run.parallelism.mesh, [run.parallelism.of_a_batch(int(run.accumulates))]


FSDP = Recipe(
    {
        "mesh_dims": _MESH_DIMS,
        "switch": tuple(SWITCHES),
        "call": tuple(CALLS),
        "model": tuple(MODELS),
        "accumulation": tuple(ACCUMULATIONS),
        "divide_factor": (None, 4, 2, 3),
        "shard_dim": _SHARD_DIMS,
        "reshard": (None, True, False, 2),
        "units": tuple(_UNITS),
        "parallelism": _PARALLELISMS,
        "widths": _WIDTHS,
        "steps": (1, 2),
    },
    _write,
    planned={
        "steps": (2,),
        "mesh_dims": mostly(_MESH_DIMS, 100),
        "parallelism": (*_PARALLELISMS[:-1] * 2, _PARALLELISMS[-1]),
        "accumulation": ("none", "all-reduced once", *ACCUMULATIONS),
        "reshard": (None, True, False, 2, 2),
        "shard_dim": mostly(_SHARD_DIMS, 2),
        "divide_factor": mostly((None, 4, 2, 3), 3),
        "call": mostly(tuple(CALLS), 4),
    },
    strength=2,
)
