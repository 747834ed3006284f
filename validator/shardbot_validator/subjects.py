"""The subjects that are not ops. Standard library only: the bot plans with their sizes and costs."""

from dataclasses import dataclass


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


OPERATIONS = {
    "dtensor.redistribute": Workload(cases=1200, step=100, milliseconds=12),
    "dtensor.distribute_tensor": Workload(cases=240, step=80, milliseconds=40, real_ranks=True),
    "dtensor.from_local": Workload(cases=120, step=60, milliseconds=40, real_ranks=True),
    "dtensor.factories": Workload(cases=200, step=50),
    "dtensor.checkpoint": Workload(cases=200, step=50),
    "dtensor.gradients": Workload(cases=720, step=60, milliseconds=16),
    "dtensor.local_map": Workload(cases=96, milliseconds=20),
    "dtensor.layouts": Workload(cases=480, step=60, milliseconds=16),
    "dtensor.compile": Workload(cases=36, step=1, milliseconds=2500, real_ranks=True),
    "dtensor.parallel_styles": Workload(cases=240, step=40, milliseconds=40),
    "dtensor.loss_parallel": Workload(cases=96, step=48, milliseconds=100, real_ranks=True),
    "dtensor.register_sharding": Workload(cases=96, step=48),
    "dtensor.random": Workload(cases=48, milliseconds=200, real_ranks=True, needs_cuda=True),
}
SELF_TEST = "dtensor.self_test"


def is_op(subject: str) -> bool:
    return not subject.startswith("dtensor.")
