"""The code that shardbot answers for, as prefixes of paths in PyTorch's repository.

This one list decides which PRs wake the bot, what a tree takes from its commit, which statements are marked, and
what a cache may leave out of its key.
"""

from collections.abc import Iterable


def _in_distributed(*names: str) -> tuple[str, ...]:
    return tuple(f"torch/distributed/{name}" for name in names)


DTENSOR = "torch/distributed/tensor/"
RULES = f"{DTENSOR}_ops/"
BUILT_ON_OPS = tuple(f"{DTENSOR}{folder}/" for folder in ("parallel", "experimental", "debug", "examples"))
"""No call of an op comes here."""
CONTEXT_PARALLEL = (f"{DTENSOR}experimental/_context_parallel/", f"{DTENSOR}experimental/_attention.py")
DECOMPOSITIONS = ("torch/_decomp/", "torch/_refs/")
"""Only those count from which DTensor derives a rule."""
PROPAGATION = (RULES, *(DTENSOR + name for name in ("_sharding_prop.py", "_op_schema.py", "_decompositions.py")))
"""Where DTensor decides. The rest carries its decisions out."""
MESHES = _in_distributed("device_mesh.py", "_mesh_layout.py")
COLLECTIVES = _in_distributed("_functional_collectives", "functional_collectives.py")
FSDP = _in_distributed("fsdp/_fully_shard/")
CHECKPOINTS = _in_distributed(
    "_state_dict_utils.py",
    "checkpoint/default_planner.py",
    "checkpoint/planner_helpers.py",
    "checkpoint/resharding.py",
    "checkpoint/state_dict.py",
)
BELOW_DTENSOR = (*MESHES, *COLLECTIVES)
ABOVE_DTENSOR = (*FSDP, *CHECKPOINTS)
DISTRIBUTED_CODE = (DTENSOR, *BELOW_DTENSOR, *ABOVE_DTENSOR)
CHECKED_CODE = (*DISTRIBUTED_CODE, *DECOMPOSITIONS)


def code_to_mark(edited: Iterable[str]) -> tuple[str, ...]:
    """Marking a file means compiling it anew, so DTensor's neighbours are marked only for a change to them."""
    paths = list(edited)
    parts = (BELOW_DTENSOR + ABOVE_DTENSOR, DECOMPOSITIONS)
    return DTENSOR, *(prefix for part in parts if any(path.startswith(part) for path in paths) for prefix in part)
