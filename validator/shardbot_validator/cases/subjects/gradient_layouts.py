"""A gradient may lie in memory otherwise than its tensor. Its values must hold, and its strides must fit its data."""

from shardbot_validator.cases import layouts
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import is_even, numbers, piece, placed
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, as_source

_LAYOUTS = ("contiguous", "transposed", "sliced", "channels_last")
# Each is the identity on the whole tensor. `{0}` lays the incoming gradient out.
_ROUTES = {
    "to_local": ("a.to_local()", "g.to_local()"),
    "full_tensor": ("a.full_tensor()", "g.full_tensor()"),
    "redistribute": ("a.redistribute(mesh, {other})", "g.redistribute(mesh, {other})"),
    "from_local": ("DTensor.from_local(a.to_local(), mesh, a.placements, shape=a.shape, stride=a.stride())", "g"),
    "local_map": ("local_map(torch.clone, list(a.placements))(a)", "g"),
}
_USES = {
    # As a collective, a fused optimizer or a custom kernel reads it.
    "read as memory": (
        ("local = grad.contiguous().to_local()", "return grad, local.as_strided([local.numel()], [1])"),
        "return g, {piece}.flatten()",
    ),
    "reshaped": (("return grad.reshape(len(grad), -1)",), "return g.reshape(len(g), -1)"),
    "accumulated": (
        ("for _ in range(2):", "    b.backward(incoming, retain_graph=True)", "return a.grad"),
        "return 2 * g",
    ),
}


def _write(
    use: str, route: str, layout: str, incoming: str, pattern: str, other: str, mesh: Mesh, shape: tuple[int, ...]
) -> Written | None:
    whole = numbers(shape)
    placements, target = placed(pattern, mesh, whole), placed(other, mesh, whole)
    if not (placements and target and all(layouts.fits(own, whole) for own in (layout, incoming))):
        return None
    if layout == incoming == "contiguous" or (route == "local_map" and not is_even(shape, placements, mesh)):
        return None
    forward, gradient = (source.format(other=as_source(target)) for source in _ROUTES[route])
    lines, expected = _USES[use]
    body = (
        "a.requires_grad_()",
        f"b, incoming = {forward}, {gradient}",
        *([] if incoming == "contiguous" else [f"incoming = {layouts.LAYOUTS[incoming].format('incoming')}"]),
        *([] if use == "accumulated" else ["[grad] = torch.autograd.grad(b, a, incoming)"]),
        *lines,
    )
    program = Program(
        inputs={"a": whole, "g": numbers(shape, seed=1)},
        body=body,
        twin=(expected.format(piece=piece("g", shape, placements, mesh)),),
        layouts={} if layout == "contiguous" else {"a": layout},
        title=f"{route}, {use}",
        in_rule=(1, 1),
    )
    return program, mesh, [placements, placements]


GRADIENT_LAYOUTS = Recipe(
    {
        "use": tuple(_USES),
        "route": tuple(_ROUTES),
        "layout": _LAYOUTS,
        "incoming": _LAYOUTS,
        "pattern": ("S(0) S(0)", "R R", "S(0) S(1)"),
        "other": ("R R", "S(0) S(0)", "S(1) S(1)"),
        "mesh": common.SMALL_MESHES[:3],
        "shape": ((4, 4), (5, 3), (4, 6, 2), (4, 2, 2, 3)),
    },
    _write,
    planned={"use": ("read as memory", *_USES), "layout": ("contiguous", *_LAYOUTS)},
)
