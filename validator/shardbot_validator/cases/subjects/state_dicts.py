"""A model and its optimizer, trained under one parallelism and restored under another, go on as the plain ones do."""

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.checkpoint_files import in_a_shared_folder
from shardbot_validator.cases.subjects.common import keywords, numbers
from shardbot_validator.cases.subjects.parallelism import indented, parallelized, perceptron
from shardbot_validator.cases.subjects.recipes import Recipe, Written, mostly
from shardbot_validator.protocol.placement import Mesh

_BY_COLUMNS = "shard_placement_fn=lambda p: Shard(p.ndim - 1)"
_ON_A_LINE = {
    "fully_shard": ["fully_shard(model, mesh=mesh)"],
    "plain": [],
    "tensor parallel": [parallelized("mesh")],
    "by columns": [f"fully_shard(model, mesh=mesh, {_BY_COLUMNS})"],
}
_ON_A_GRID = {
    "fully_shard": ["fully_shard(model, mesh=mesh._flatten())"],
    "plain": [],
    "tensor parallel": [parallelized('mesh["y"]'), 'fully_shard(model, mesh=mesh["x"])'],
    "by columns": [f"fully_shard(model, mesh=mesh, {_BY_COLUMNS})"],
    "HSDP": ["fully_shard(model, mesh=mesh)"],
}
_MODELS = {
    "plain": [],
    "a frozen weight": ["model[0].weight.requires_grad_(False)"],
    "a shared weight": [
        "model.extend([nn.Linear({0}, {0}), nn.Linear({0}, {0})])",
        "model[4].weight = model[3].weight",
    ],
    "buffers": ["model.append(nn.BatchNorm1d({0}).eval())", "model[3].running_mean += seed + 1"],
}
# Adam divides by a gradient's size, which would magnify the rounding of a small one but for `eps`.
_OPTIMIZERS = ("SGD({}, lr=lr, momentum=0.5)", "Adam({}, lr=lr, eps=0.01)")
_GROUPS = (
    "model.parameters()",
    '[{"params": model[:2].parameters(), "lr": lr / 2}, {"params": model[2:].parameters()}]',
)
_ROUTES = {
    "files": {},
    "whole": {"full_state_dict": True},
    "from the first rank": {"full_state_dict": True, "broadcast_from_rank0": True},
    "in memory": {},
}
_STEP = ("optimizer.zero_grad()", "model(x).square().mean().backward()", "optimizer.step()")


def _restoring(route: str) -> list[str]:
    restore = "set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)"
    if route == "from the first rank":
        return [
            "weights, moments = saved if rank == 0 else ({}, {})",
            "set_model_state_dict(model, weights, options=options)",
            "set_optimizer_state_dict(model, optimizer, moments, options=options)",
        ]
    if route != "files":
        return ["weights, moments = saved", restore]
    through_files = [
        'dcp.save(dict(zip(["model", "optimizer"], saved)), checkpoint_id=folder)',
        "dcp.load(state, checkpoint_id=folder)",
    ]
    return [
        'state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer, options=options)))',
        *in_a_shared_folder(through_files),
        'weights, moments = state["model"], state["optimizer"]',
        restore,
    ]


def _write(
    option: str | None,
    model: str,
    groups: str,
    optimizer: str,
    route: str,
    mesh: Mesh,
    saved_under: str,
    loaded_under: str,
    widths: tuple[int, int, int],
) -> Written | None:
    ways = _ON_A_GRID if mesh.ndim > 1 else _ON_A_LINE
    if not {saved_under, loaded_under} <= ways.keys() or (route == "in memory" and saved_under != loaded_under):
        return None
    if (option, route) == ("cpu_offload", "whole"):  # Only the first rank would have anything to load.
        return None
    if option == "flatten_optimizer_state_dict" and _ROUTES[route]:  # It cannot be loaded whole.
        return None
    building = [
        *(line.replace("seed(0)", "seed(seed)") for line in perceptron(widths)),
        *(line.format(widths[2]) for line in _MODELS[model]),
        "return model",
    ]
    made = f"return torch.optim.{optimizer.format(groups)}"
    helpers = ["def build(seed):", *indented(building), "def optimizer_of(model, lr):", *indented([made])]
    first, again = "optimizer = optimizer_of(model, 0.125)", "optimizer = optimizer_of(model, 0.5)"
    options = keywords(**_ROUTES[route], **({option: True} if option else {}))
    body = (
        *(*helpers, "model = build(0)", *ways[saved_under], first, *_STEP),
        f"options = StateDictOptions({options[2:]})",
        "saved = get_state_dict(model, optimizer, options=options)",
        *("model = build(1)", *ways[loaded_under], again, *_restoring(route), *_STEP),
        "return [*model.state_dict().values()]",
    )
    twin = (*helpers, "model = build(0)", first, *_STEP, *_STEP, body[-1])
    x = numbers((2, widths[0])) / 4 - 1
    program = Program(inputs={"x": x}, body=body, twin=twin, title=route, in_rule=(0, 0))
    return program, mesh, [common.plain(mesh)]


STATE_DICTS = Recipe(
    {
        "option": (None, "flatten_optimizer_state_dict", "cpu_offload"),
        "model": tuple(_MODELS),
        "groups": _GROUPS,
        "optimizer": _OPTIMIZERS,
        "route": tuple(_ROUTES),
        "mesh": (*common.LINES[:2], Mesh((2, 2), "flattened")),
        "saved_under": tuple(_ON_A_GRID),
        "loaded_under": tuple(_ON_A_GRID),
        "widths": ((4, 4, 4), (3, 5, 3), (2, 7, 1)),
    },
    _write,
    planned={"optimizer": mostly(_OPTIMIZERS, 2)},
    strength=2,
)
