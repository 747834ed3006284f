"""The subjects that are not ops. A line in `OPERATIONS` is all that registers one."""

from dataclasses import dataclass

from shardbot_validator.protocol.checked_code import CHECKPOINTS, COLLECTIVES, CONTEXT_PARALLEL, DTENSOR, FSDP, MESHES


@dataclass(frozen=True, kw_only=True)
class Workload:
    cases: int
    """The most that a subject's plan holds."""
    step: int = 24
    """The fewest that are worth running together."""
    milliseconds: int = 10
    """Roughly what one case costs on both trees. The budget counts this, and not the clock."""
    real_ranks: bool = False
    """Threads would share state that each process must have to itself, or would hide how gloo reads memory."""
    needs_cuda: bool = False
    is_derived: bool = False
    """DTensor traces a decomposition for each call, so deciding is nearly all of a case's cost."""
    has_a_stand_in: bool = False
    """Plain code on the CPU does what only CUDA has a kernel for."""
    recipe: str = ""
    """`module:NAME` in `cases/subjects/`. An op has none."""
    area: tuple[str, ...] = ()
    """Prefixes of `path:function`. With any, a diff runs it only for an edit there, or one that it is `about`."""
    about: str = ""
    """A pattern for the words of an edit, in code that ops share, which few cases but its own would execute."""


def _in_dtensor(*places: str) -> tuple[str, ...]:
    return tuple(DTENSOR + place for place in places)


_STYLES = _in_dtensor("parallel/style.py")
_MASKS = _in_dtensor("_ops/_embedding_ops.py", "_ops/_mask_buffer.py", "placement_types.py:_MaskPartial")
_PARTIALS = _in_dtensor("placement_types.py:Partial", "_ops/_math_ops.py:_NormPartial")
_TRACING = _in_dtensor("_api.py:DTensor.__tensor_", "_api.py:DTensor.__coerce_", "_api.py:DTensor._stable_hash")
_AUTOGRAD = _in_dtensor(
    "_api.py:_ToTorchTensor",
    "_api.py:_FromTorchTensor",
    "_redistribute.py:Redistribute",
    "_redistribute.py:_redistribute_backward",
)
_FSDP_LOADING = (
    f"{FSDP[0]}_fsdp_param.py:FSDPParam.reset_",
    f"{FSDP[0]}_fsdp_param_group.py:FSDPParamGroup._register_state",
)

OPERATIONS = {
    "dtensor.redistribute": Workload(recipe="redistribution:REDISTRIBUTE", cases=1200, step=100, milliseconds=12),
    "dtensor.made_partials": Workload(recipe="made_partials:MADE_PARTIALS", cases=96, step=48),
    "dtensor.distribute_tensor": Workload(
        recipe="creation:DISTRIBUTE_TENSOR", cases=240, step=80, milliseconds=40, real_ranks=True
    ),
    "dtensor.from_local": Workload(recipe="creation:FROM_LOCAL", cases=120, step=60, milliseconds=40, real_ranks=True),
    "dtensor.factories": Workload(recipe="creation:FACTORIES", cases=200, step=50),
    "dtensor.checkpoint": Workload(recipe="checkpoints:CHECKPOINT", cases=200, step=50),
    "dtensor.gradients": Workload(recipe="gradients:GRADIENTS", cases=720, step=60, milliseconds=16),
    "dtensor.local_map": Workload(recipe="gradients:LOCAL_MAP", cases=96, milliseconds=20),
    "dtensor.layouts": Workload(recipe="memory_layouts:LAYOUTS", cases=480, step=60, milliseconds=16),
    "dtensor.compile": Workload(
        recipe="compiling:COMPILE",
        cases=36,
        step=1,
        milliseconds=2500,
        real_ranks=True,
        about="sym(?!m)|guard|tracing|unbacked|fake|compil|dynamo|tangent|__tensor_",
    ),
    "dtensor.parallel_styles": Workload(recipe="styles:STYLES", cases=240, step=40, milliseconds=40),
    "dtensor.loss_parallel": Workload(
        recipe="parallel_loss:LOSS_PARALLEL", cases=96, step=24, milliseconds=300, real_ranks=True
    ),
    "dtensor.register_sharding": Workload(recipe="own_rules:REGISTER_SHARDING", cases=96, step=48),
    "dtensor.fsdp": Workload(recipe="fsdp:FSDP", cases=120, step=15, milliseconds=500, area=FSDP),
    "dtensor.fsdp_precision": Workload(
        recipe="fsdp_precision:PRECISION", cases=90, step=30, milliseconds=80, area=FSDP
    ),
    "dtensor.meshes": Workload(recipe="meshes:MESHES", cases=300, step=50, milliseconds=60, area=MESHES),
    "dtensor.collectives": Workload(
        recipe="collectives:EAGER", cases=400, step=100, milliseconds=40, real_ranks=True, area=COLLECTIVES
    ),
    "dtensor.compiled_collectives": Workload(
        recipe="collectives:COMPILED", cases=10, step=5, milliseconds=3000, real_ranks=True, area=COLLECTIVES
    ),
    "dtensor.checkpoint_files": Workload(
        recipe="checkpoint_files:FILES", cases=150, step=30, milliseconds=160, area=CHECKPOINTS
    ),
    "dtensor.state_dicts": Workload(
        recipe="state_dicts:STATE_DICTS", cases=60, step=10, milliseconds=600, area=(*CHECKPOINTS, *_FSDP_LOADING)
    ),
    "dtensor.parallel_layers": Workload(
        recipe="layers:LAYERS", cases=90, step=15, milliseconds=150, area=(*_STYLES, *_MASKS)
    ),
    "dtensor.gradient_layouts": Workload(
        recipe="gradient_layouts:GRADIENT_LAYOUTS", cases=160, step=40, milliseconds=40, area=_AUTOGRAD
    ),
    "dtensor.compiled_partials": Workload(
        recipe="compiled_partials:PARTIALS",
        cases=16,
        step=4,
        milliseconds=1600,
        real_ranks=True,
        area=(*_MASKS, *_PARTIALS, *_TRACING),
    ),
    "dtensor.random": Workload(
        recipe="randomness:RANDOM",
        cases=144,
        step=48,
        milliseconds=170,
        real_ranks=True,
        has_a_stand_in=True,
        area=(f"{DTENSOR}_random.py",),
        about="(?<![a-z])(rand|rng)",
    ),
    "dtensor.context_parallel": Workload(
        recipe="ring_attention:RING_ATTENTION",
        cases=96,
        step=24,
        milliseconds=350,
        real_ranks=True,
        has_a_stand_in=True,
        area=CONTEXT_PARALLEL,
    ),
    "dtensor.load_balancers": Workload(
        recipe="load_balancing:LOAD_BALANCERS",
        cases=72,
        step=36,
        milliseconds=130,
        real_ranks=True,
        area=CONTEXT_PARALLEL,
    ),
    "dtensor.flex_attention": Workload(
        recipe="load_balancing:FLEX_ATTENTION",
        cases=32,
        step=16,
        milliseconds=450,
        real_ranks=True,
        has_a_stand_in=True,
        area=CONTEXT_PARALLEL,
    ),
}
SELF_TEST = "dtensor.self_test"


def is_op(subject: str) -> bool:
    return not subject.startswith("dtensor.")
