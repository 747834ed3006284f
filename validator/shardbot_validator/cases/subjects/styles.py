"""Each parallel style and its options on a small module: outputs and gradients equal the unsharded module's."""

from typing import Any

import torch

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import keywords, numbers, piece
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, Placement, R, parse, shard

_LAYOUTS = (None, "R", "S(0)", "S(1)", "S(-1)")
_LOADED = ("for parameter, value in zip(module.parameters(), weights):", "    parameter.data.copy_(value)")
_PAIR = """
class Pair(nn.Module):
    def forward(self, x, other=None):
        return x * 2, other
"""
_PARTITIONING = """
def shard_linear(name, module, mesh):
    if isinstance(module, nn.Linear):
        module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)]))


def wrap(module, inputs, mesh):
    return DTensor.from_local(inputs[0], mesh)


def unwrap(module, output, mesh):
    return output.full_tensor()
"""
_STYLES = (
    *("ColwiseParallel", "RowwiseParallel", "SequenceParallel", "PrepareModuleInput", "PrepareModuleOutput"),
    *("PrepareModuleInputOutput", "MLP", "distribute_module"),
)


def _placement(layout: str | None) -> Placement | None:
    return parse(layout)[0] if layout else None


def _source(placement: Placement | None) -> str | None:
    return placement and placement.source


def _linear_or_embedding(
    style: str, size: int, variant: int, given: Placement | None, wanted: Placement | None, local: bool
) -> dict[str, Any]:
    is_embedding, is_colwise = variant == 2, style == "ColwiseParallel"
    if is_embedding and not is_colwise:
        given = given or R
    options = keywords(input_layouts=_source(given), output_layouts=_source(wanted), use_local_output=local)
    return {
        "module": f"nn.Embedding({size}, {size})"
        if is_embedding
        else f"nn.Linear({size}, {size}, bias={variant == 0})",
        "weights": [(size, size), (size,)][: 2 if variant == 0 else 1],
        "plan": f"{style}({options[2:]})",
        "takes": given or (R if is_colwise else shard(-1)),
        "gives": wanted or (shard(-1) if is_colwise else R),
        "indexes": is_embedding,
    }


def _norm(size: int, variant: int, given: Placement | None, local: bool) -> dict[str, Any]:
    dim = 0 if given == shard(0) else 1
    return {
        "module": (f"nn.LayerNorm({size})", f"nn.RMSNorm({size}, eps=1e-5)", f"nn.LayerNorm({size}, bias=False)")[
            variant
        ],
        "weights": [(size,)] * (2 if variant == 0 else 1),
        "plan": f"SequenceParallel({keywords(sequence_dim=None if dim else 0, use_local_output=local)[2:]})",
        "takes": shard(dim),
        "gives": shard(dim),
    }


def _preparing(style: str, variant: int, given: Placement, wanted: Placement, local: bool) -> dict[str, Any]:
    moved = f"{given.source}, desired_{{0}}_layouts={wanted.source}"
    inputs = f"input_layouts={moved.format('input')}"
    call = "module(x)[0]"
    if variant:
        layouts = f'{{"other": {given.source}}}, desired_input_kwarg_layouts={{"other": {wanted.source}}}'
        inputs = f"{inputs + ', ' if variant == 1 else ''}input_kwarg_layouts={layouts}"
        call = "module(x, other=x)[1]"
    slots = ("None, {}", "{}, None")[not variant]
    start, end = (wanted, given) if style == "PrepareModuleInputOutput" else (given, wanted)
    outputs = f"output_layouts=({slots.format(start.source)}), desired_output_layouts=({slots.format(end.source)})"
    options = {
        "PrepareModuleInput": inputs,
        "PrepareModuleOutput": outputs,
        "PrepareModuleInputOutput": f"{inputs}, use_local_input={variant != 1}, {outputs}",
    }
    plan = f"{style}({options[style]}, use_local_output={local})"
    made = {"module": "Pair()", "prelude": _PAIR, "weights": []}
    return made | {"plan": plan, "takes": given, "gives": end, "call": call}


def _mlp(size: int, variant: int, given: Placement, wanted: Placement, local: bool) -> dict[str, Any]:
    first = f"ColwiseParallel(input_layouts={given.source}, use_local_output={variant != 1})"
    last = f"RowwiseParallel(output_layouts={wanted.source}, use_local_output={local})"
    return {
        "module": f"nn.Sequential(nn.Linear({size}, {size}), nn.ReLU(), nn.Linear({size}, {size}))",
        "weights": [(size, size), (size,)] * 2,
        "plan": f'{{"0": {first}, "{"2" if variant < 2 else "[2-9]"}": {last}}}',
        "takes": given,
        "gives": wanted,
    }


def _distributed(size: int, ranks: int, variant: int) -> dict[str, Any]:
    """Replicated whole, or with functions that shard the linear layer and wrap what goes in and out."""
    functions = keywords(partition_fn="shard_linear", input_fn="wrap", output_fn="unwrap")
    return {
        "module": f"nn.Sequential(nn.Linear({size}, {size}), nn.BatchNorm1d({ranks}).eval())",
        "weights": [(size, size), (size,), (ranks,), (ranks,)],
        "applied": f"distribute_module(module, mesh{functions if variant else ''})",
        "prelude": _PARTITIONING if variant else "",
        "takes": R,
        "gives": R,
    }


def _write(
    style: str,
    mesh: Mesh,
    variant: int,
    given: str | None,
    wanted: str | None,
    local_output: bool,
    local_input: bool,
    backward: bool,
) -> Written | None:
    size, start, end = 2 * mesh.size, _placement(given), _placement(wanted)
    if style in _STYLES[:2]:
        made = _linear_or_embedding(style, size, variant, start, end, local_output)
    elif style == "SequenceParallel":
        made = _norm(size, variant, start, local_output)
    elif style.startswith("Prepare"):
        made = _preparing(style, variant, start or R, end or R, local_output)
    elif style == "MLP":
        made = _mlp(size, variant, start or R, end or R, local_output)
    else:
        local_input = local_output = variant > 0
        made = _distributed(size, mesh.size, variant)
    shape = (mesh.size, mesh.size, size)
    x = numbers(shape[:2], torch.int64) % size if made.get("indexes") else numbers(shape) / 8 - 2
    takes, gives = ((p._replace(dim=p.dim % ndim),) for p, ndim in ((made["takes"], x.ndim), (made["gives"], 3)))
    weights = {f"w{at}": numbers(own, seed=at) / 8 - 1 for at, own in enumerate(made["weights"])}
    inputs = {"x": x, "g": numbers(shape, seed=1) / 8, **weights}
    # A sequence-parallel module takes a DTensor in any placement.
    placed = parse(wanted or "R") if style == "SequenceParallel" and not local_input and wanted != "S(-1)" else takes

    leaves = "[*module.parameters()]" if made.get("indexes") else "[x, *module.parameters()]"
    start_lines = [f"module = {made['module']}", *([f"weights = [{', '.join(weights)}]", *_LOADED] if weights else [])]
    needs_grad = [] if made.get("indexes") else ["x.requires_grad_()"]
    call = [*needs_grad, f"y = {made.get('call', 'module(x)')}"]
    applied = made.get("applied") or f"parallelize_module(module, mesh, {made['plan']})"
    body = [*start_lines, applied, *(["x = x.to_local().detach()"] if local_input else []), *call]
    twin = [*start_lines, *call]
    # The piece shows the layout, even where the output is a DTensor. A backward pass would only raise on a wrong one.
    own = piece("y", shape, gives, mesh)
    results, expected = (["y"], [own]) if local_output else (["y", "y.to_local()"], ["y", own])
    if backward:
        results.append(f"*torch.autograd.grad(y, {leaves}, {'g.to_local()' if local_output else 'g'})")
        twin.append(f"grads = list(torch.autograd.grad(y, {leaves}, g))")
        twin += [f"grads[0] = {piece('grads[0]', x.shape, takes, mesh)}"] if local_input and needs_grad else []
        expected.append("*grads")
    body.append(f"return {', '.join(results)}")
    twin.append(f"return {', '.join(expected)}")
    prelude = made.get("prelude", "")
    program = Program(inputs=inputs, body=tuple(body), twin=tuple(twin), prelude=prelude, title=style, in_rule=(1, 1))
    return program, mesh, [placed, gives, *[common.plain(mesh)] * len(weights)]


STYLES = Recipe(
    {
        "style": _STYLES,
        "mesh": (*common.LINES[:2], Mesh((2,), "inner")),
        "variant": (0, 1, 2),
        "given": _LAYOUTS,
        "wanted": _LAYOUTS,
        "local_output": (True, False),
        "local_input": (True, False),
        "backward": (False, True),
    },
    _write,
    planned={"style": (*_STYLES, *_STYLES[:2]), "backward": (False, True, True)},
)
