"""What one case and one decision cost, beside what DTensor alone must spend: `python -m benchmarks.floor`.

The floor is one uncached propagation and each rank's kernel, with the plain kernel to compare with. It is measured on
a fake process group, whose collectives cost nothing. A decision's floor is that propagation alone.
"""

import itertools
import time

import torch
from torch.distributed.tensor import DTensor, init_device_mesh

from shardbot_validator.cases import planning
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.placing import op_cases
from shardbot_validator.cases.ops.selection import Selector
from shardbot_validator.checks import harness
from shardbot_validator.checks.deciding import decide
from shardbot_validator.checks.judging import judge
from shardbot_validator.checks.ranks import Threads
from shardbot_validator.internals import dtensor, sharing
from shardbot_validator.protocol.placement import PLAIN
from shardbot_validator.protocol.scope import Scope

aten = torch.ops.aten
MATRIX = torch.randperm(24).reshape(4, 6) - 11.5
SAMPLES = [
    Call(aten.add.Tensor, {"self": MATRIX, "other": MATRIX / 2}),
    Call(aten.mm.default, {"self": MATRIX, "mat2": MATRIX.t().contiguous()}),
    Call(aten.sum.dim_IntList, {"self": MATRIX, "dim": [0]}),
    Call(aten.transpose.int, {"self": MATRIX, "dim0": 0, "dim1": 1}),
]


def floor_seconds(case, mesh) -> tuple[float, float]:
    """Of the case, and of its decision."""
    call, wholes = case.program.call, list(case.program.inputs.values())
    placed = [
        DTensor.from_local(pieces[0], mesh, [dtensor.to_torch(placement)], shape=whole.shape, stride=whole.stride())
        for whole, pieces, (placement,) in zip(wholes, case.pieces, case.placements, strict=True)
    ]
    dtensor.clear_caches()
    seconds = []
    for tensors in (placed, placed, wholes):  # The second rank finds the propagation cached.
        started = time.process_time()
        call.run(tensors)
        seconds.append(time.process_time() - started)
    return sum(seconds), seconds[0] - seconds[1]


def main() -> None:
    harness.load()
    scope = Scope(world_size=2)
    plans = (op_cases(Selector(sample.op, [sample], scope, "cpu"), scope) for sample in SAMPLES)
    cases = [case for plan in plans for case in itertools.islice(plan, 200) if case.program.variant.is_bare]
    cases = [case for case in cases if (PLAIN,) not in case.placements]
    dtensor.fake_process_group()
    mesh, floors = init_device_mesh("cpu", (2,)), {}
    for case in cases:
        try:
            floors[case] = floor_seconds(case, mesh)
        except RuntimeError:  # DTensor refuses the case.
            continue
    torch.distributed.destroy_process_group()
    sharing.share_propagation()
    ranks, started = Threads("cpu"), time.process_time()
    for case in floors:
        judge(case, ranks)
    running, started = time.process_time() - started, time.process_time()
    batch = [planning.store(op, own) for op, own in itertools.groupby(floors, lambda case: case.subject)]
    decide(batch, [], speed_ups=True, infers_shapes=False)
    for at, (what, seconds) in enumerate({"case": running, "decision": time.process_time() - started}.items()):
        ours, floor = (1000 * own / len(floors) for own in (seconds, sum(both[at] for both in floors.values())))
        print(
            f"A {what} costs {ours:.1f} ms, {ours / floor:.2f} times the floor of {floor:.1f} ms ({len(floors)} cases)."
        )


if __name__ == "__main__":
    main()
