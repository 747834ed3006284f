"""Random ops: replicas agree, and no two shards or draws share their numbers.

DTensor gives each shard an offset into a counter-based generator, and the CPU has none. So a plain one stands in.
"""

import torch

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import has_pieces, placed
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, as_source

_PRELUDE = '''
class Philox(torch.Generator):
    """Stands in for CUDA's generator. For a small tensor, each seed and offset there gives numbers of its own."""

    def set_state(self, state, device=None):
        self.state = state.clone().view(torch.int64)
        assert self.state[1] % 4 == 0
        torch.default_generator.manual_seed(hash(tuple(self.state.tolist())) % 2**32)
        self.unused = torch.get_rng_state()

    def get_state(self, device=None):
        has_drawn = not torch.equal(torch.get_rng_state(), self.unused)
        return (self.state + torch.tensor([0, 4 * has_drawn])).view(torch.uint8)


def seeded(seed):
    generator = Philox()
    generator.set_state(torch.tensor([seed, 0]).view(torch.uint8))
    return generator


@contextmanager
def as_on_a_gpu(mesh):
    default, tracker = seeded(0), object.__new__(_random.OffsetBasedRNGTracker)
    with suppress(RuntimeError):  # It refuses the CPU, once it is set up.
        tracker.__init__(mesh, run_state_sync=False)
    with (
        patch.multiple(torch.cpu, create=True, get_rng_state=default.get_state, set_rng_state=default.set_state),
        patch.object(torch.accelerator, "current_accelerator", lambda *args, **kwargs: torch.device("cpu")),
        patch.object(_random, "_rng_tracker", tracker),
    ):
        yield


def compared(draws, mesh):
    """How many pairs of replicas differ, and how many pairs of other pieces start with the same numbers."""
    mine, everyones = [], [None] * dist.get_world_size()
    for turn, draw in enumerate(draws):
        shard = [at for at, own in zip(mesh.get_coordinate(), draw.placements) if hasattr(own, "dim")]
        mine.append(((turn, shard), draw.to_local().flatten()[:36].tolist()))
    dist.all_gather_object(everyones, mine)
    pairs = [(a == b, x == y) for (a, x), (b, y) in combinations(sum(everyones, []), 2) if x or y]
    return torch.tensor([pairs.count((True, False)), pairs.count((False, True))])
'''

_DRAWS = {
    "rand_like": "torch.rand_like(a)",
    # These gather the dim that they draw from, so their offsets must follow other placements than the input's.
    "multinomial": "torch.multinomial(a.flatten(1), 36, True{generator})",
    "multinomial by columns": "torch.multinomial(a.flatten(1).t(), 36, True{generator})",
    "normal_": "a.clone().normal_(0, 1{generator})",
    "uniform_": "a.clone().uniform_(0, 1{generator})",
    "randn_like": "torch.randn_like(a)",
    "randint_like": "torch.randint_like(a, 9)",
    "randint_like with a low end": "torch.randint_like(a, 2, 9)",
    "bernoulli": "torch.bernoulli(a{generator})",
    "bernoulli_": "a.clone().bernoulli_(0.5{generator})",
    "native_dropout": "torch.native_dropout(a, 0.5, True)[0]",
    "exponential_": "a.clone().exponential_(1{generator})",
    "geometric_": "a.clone().geometric_(0.5{generator})",
    "log_normal_": "a.clone().log_normal_(0, 1{generator})",
    "rand": "tensor.rand(a.shape, device_mesh=mesh, placements={placements})",
    "randn": "tensor.randn(a.shape, device_mesh=mesh, placements={placements})",
}
_SHAPES = ((12, 12), (25, 9), (4, 4, 9))
"""Each piece holds so many numbers that two honest draws never agree."""


def _write(draw: str, mesh: Mesh, pattern: str, shape: tuple[int, ...], own_generator: bool) -> Written | None:
    whole = torch.full(shape, 0.5)
    if not (placements := placed(pattern, mesh, whole)) or not has_pieces(shape, placements, mesh):
        return None
    if own_generator and "{generator}" not in _DRAWS[draw]:
        return None
    drawing = _DRAWS[draw].format(placements=as_source(placements), generator=", generator=own" * own_generator)
    body = (
        "with as_on_a_gpu(mesh):",
        *["    own = seeded(1)"] * own_generator,
        f"    draws = [{drawing} for _ in range(3)]",
        "return compared(draws, mesh)",
    )
    twin = ("return torch.tensor([0, 0])",)
    program = Program(inputs={"a": whole}, body=body, twin=twin, prelude=_PRELUDE, title=draw, in_rule=(1, 0))
    return program, mesh, [placements]


RANDOM = Recipe(
    {
        "draw": tuple(_DRAWS),
        "mesh": (*common.SMALL_MESHES[:3], Mesh((2,), "outer")),
        "pattern": (*common.SHARDED, *common.STRIDED[:2]),
        "shape": _SHAPES,
        "own_generator": (False, True),
    },
    _write,
    strength=2,
)
