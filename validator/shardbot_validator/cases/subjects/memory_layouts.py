"""A DTensor's strides must fit its data: whatever follows an op must behave as it does on a plain tensor."""

from shardbot_validator.cases import layouts
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import numbers, placed
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh

_STEPS = {
    "mul": "{0} * 2",
    "nothing": "{0}",
    "clone": "{0}.clone()",
    "cast": "{0}.double()",
    "transpose": "{0}.mT",
    "slice": "{0}[..., ::2]",
    "sum": "{0}.sum(-1, keepdim=True)",
    "zeros_like": "torch.zeros_like({0}) + 3",
    "redistribute": "{0}.redistribute(mesh, [Shard(0)] * mesh.ndim) * 1",
    "round trip": "DTensor.from_local({0}.to_local() * 1, mesh, {0}.placements)",
}
_PLAIN_STEPS = {"redistribute": "{0} * 1", "round trip": "{0} * 1"}
# Each of these trusts the strides: to skip a copy, or to choose between a view and a copy.
_FOLLOWERS = {
    "contiguous": ("return b.contiguous().flatten(1)",),
    "write": ("b.flatten(1).zero_()", "return b"),
    "write to contiguous": ("b.contiguous().zero_()", "return b"),
    "reshape": ("return b.reshape(len(b), -1)",),
}


def _write(
    step: str, follower: str, layout: str, warmed_with: str | None, pattern: str, mesh: Mesh, shape: tuple[int, ...]
) -> Written | None:
    whole = numbers(shape)
    placements = placed(pattern, mesh, whole)
    is_aliased = layout == "expanded" and step in ("nothing", "transpose", "slice")
    if not placements or warmed_with == layout or (is_aliased and "write" in follower):
        return None
    if not all(layouts.fits(name, whole) for name in (layout, warmed_with or layout)):
        return None
    if step == "round trip" and not common.is_even(shape, placements, mesh):
        return None
    warm = layouts.LAYOUTS[warmed_with or "contiguous"].format("a.contiguous()")

    def lines(source: str) -> tuple[str, ...]:
        return *([source.format(warm)] if warmed_with else []), f"b = {source.format('a')}", *_FOLLOWERS[follower]

    program = Program(
        inputs={"a": whole[:1].expand(shape).contiguous() if layout == "expanded" else whole},
        body=lines(_STEPS[step]),
        twin=lines(_PLAIN_STEPS.get(step, _STEPS[step])),
        layouts={} if layout == "contiguous" else {"a": layout},
        title=f"{step}, {follower}",
    )
    return program, mesh, [placements]


LAYOUTS = Recipe(
    {
        "step": tuple(_STEPS),
        "follower": tuple(_FOLLOWERS),
        "layout": tuple(layouts.LAYOUTS),
        "warmed_with": (None, "contiguous", "transposed", "channels_last"),
        "pattern": ("S(0) S(0)", "R R", "S(0) R"),
        "mesh": common.SMALL_MESHES[:3],
        "shape": ((4, 2, 3), (4, 2, 2, 3), (5, 3, 2, 2)),
    },
    _write,
)
