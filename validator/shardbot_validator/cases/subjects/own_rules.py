"""Rules that a user registers with `register_sharding`. The self-test plants a wrong one in the same way."""

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import numbers, placed
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, shard

_SCAN = """
@torch.library.custom_op("example::scan", mutates_args=())
def scan(x: torch.Tensor, dim: int, times: int, *, other: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    return x.cumsum(dim) * times, x.flip(other)


scan.register_fake(lambda x, *args, **kwargs: (torch.empty_like(x), torch.empty_like(x)))


@register_sharding(torch.ops.example.scan.default)
def scan_rules(x, dim, times, other=0):
    kept = [Replicate(), Partial(), *(Shard(d) for d in range(x.ndim) if d not in (dim, other))]
    return [([placement] * 2, [placement, None, None]) for placement in kept]
"""
_ARGUMENTS = ("0, 1", "1, 1", "2, 1", "1, 2", "1, 1, other=1", "1, 1, other=2", "2, 1, other=2")

_PLANTED = """
@torch.library.custom_op("example::{name}", mutates_args=())
def {name}(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum({dim})


{name}.register_fake(lambda x: torch.empty_like(x))
register_sharding(torch.ops.example.{name}.default)(lambda x: [([Shard(0)], [Shard(0)])])
"""


def _write(arguments: str, earlier: str | None, pattern: str, mesh: Mesh) -> Written | None:
    whole = numbers((4, 3, 2))
    placements = placed(pattern, mesh, whole)
    body = (*([f"scan(a, {earlier})"] if earlier else []), f"return scan(a, {arguments})")
    return (Program(inputs={"a": whole}, body=body, prelude=_SCAN), mesh, [placements]) if placements else None


def _plant(is_wrong: bool) -> Written:
    name = "scan_down" if is_wrong else "scan_across"
    prelude = _PLANTED.format(name=name, dim=0 if is_wrong else 1)
    return (
        Program(inputs={"a": numbers((4, 2))}, body=(f"return {name}(a)",), prelude=prelude),
        Mesh((2,)),
        [(shard(0),)],
    )


REGISTER_SHARDING = Recipe(
    {
        "arguments": _ARGUMENTS,
        "earlier": (None, *_ARGUMENTS),
        "pattern": ("R S(0)", "S(0) S(1)", "S(1) S(2)", "S(2) P(sum)"),
        "mesh": (common.LINES[0], Mesh((2, 2))),
    },
    _write,
)
PLANTED_RULE = Recipe({"is_wrong": (False, True)}, _plant)
