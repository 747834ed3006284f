"""Writes an incorrect case as a test of the kind that PyTorch keeps under `test/distributed/tensor/`."""

import ast
from dataclasses import replace

from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.programs import Case, Function, names_in
from shardbot_validator.checks import comparison
from shardbot_validator.checks.public_calls import with_public_calls
from shardbot_validator.checks.repro import import_statements, placing_the_inputs, with_its_kernels
from shardbot_validator.internals.ops import returns
from shardbot_validator.protocol.report.findings import RegressionTest
from shardbot_validator.protocol.results import Symptom

_PLACED = "dist_{}"
_ASSERTIONS = {
    comparison.WRONG_SHAPE: ["self.assertEqual(actual.shape, expected.shape)"],
    comparison.WRONG_DTYPE: [
        "self.assertEqual(actual.dtype, expected.dtype)",
        "self.assertEqual(actual.to_local().dtype, expected.dtype)",
    ],
    comparison.NO_SUCH_DIM: [
        'dims = [getattr(placement, "dim", -1) for placement in actual.placements]',
        "self.assertEqual([dim for dim in dims if dim >= expected.ndim], [])",
    ],
    comparison.WRONG_PIECE: [
        "shards = [Replicate() if p.is_partial() else p for p in actual.placements]",
        "piece = distribute_tensor(expected.detach(), mesh, shards, src_data_rank=None)",
        "self.assertEqual(actual.to_local().shape, piece.to_local().shape)",
    ],
    comparison.STALE_SPEC: [
        "self.assertEqual(actual._spec.tensor_meta.shape, expected.shape)",
        "self.assertEqual(actual._spec.tensor_meta.dtype, expected.dtype)",
    ],
    comparison.WRONG_COUNT: ["self.assertEqual(len(tree_leaves(actual)), len(tree_leaves(expected)))"],
    comparison.NO_OUTPUT: ["self.assertIsNotNone(actual)"],
    comparison.RANKS_DISAGREE: [
        "seen = [None] * self.world_size",
        "dist.all_gather_object(seen, str(actual.placements))",
        "self.assertEqual(seen, seen[:1] * self.world_size)",
    ],
}


def _functions(case: Case) -> tuple[Function, Function]:
    """The distributed one, and its plain twin."""
    program = case.program
    if not isinstance(case, OpCase):
        return program.distributed, program.plain
    respelled = with_public_calls(case.program)
    distributed, plain = (replace(own, lines=respelled(own.lines)) for own in (program.distributed, program.plain))
    return distributed, plain


def _calling(case: Case) -> tuple[list[str], list[str]]:
    """The functions to define, and the statements that assign `actual` and `expected`."""
    distributed, plain = _functions(case)
    placed = [_PLACED.format(name) for name in distributed.inputs]
    if isinstance(case, OpCase) and len(distributed.lines) == 1:
        expression = distributed.lines[0].removeprefix("return ")
        return [], [
            f"actual = {_renamed(expression, dict(zip(distributed.inputs, placed, strict=True)))}",
            f"expected = {expression}",
        ]
    functions = {"run": distributed} | ({"run_plain": plain} if case.program.twin else {})
    return [function.source(name) for name, function in functions.items()], [
        f"actual = run({', '.join([*placed, *distributed.setting])})",
        f"expected = {list(functions)[-1]}({plain.parameters})",
    ]


def _renamed(expression: str, names: dict[str, str]) -> str:
    tree = ast.parse(expression)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return ast.unparse(tree)


def _is_a_flat_sequence(case: Case) -> bool:
    if not isinstance(case, OpCase) or case.program.mutated or case.program.variant.write_through:
        return False
    results = returns(case.program.call.op)
    return len(results) == 1 or not any("List" in str(result.type) for result in results)


def _assertions(case: Case, symptom: Symptom, *, is_a_dtensor: bool) -> list[str]:
    lines, index = [], symptom.output
    if symptom.is_one_of_several and symptom.problem != comparison.WRONG_COUNT:
        picked = f"{{}}[{index}]" if _is_a_flat_sequence(case) else f"tree_leaves({{}})[{index}]"
        lines.append(f"actual, expected = {picked.format('actual')}, {picked.format('expected')}")
    if symptom.problem != comparison.WRONG_VALUES:
        return lines + _ASSERTIONS[symptom.problem]
    relative, absolute = symptom.relative_tolerance, symptom.absolute_tolerance
    tolerance = f", atol={absolute:g}, rtol={relative:g}" if relative else ""
    return [*lines, f"self.assertEqual(actual{'.full_tensor()' if is_a_dtensor else ''}, expected{tolerance})"]


def write_test(case: Case, symptom: Symptom, device: str, *, is_a_dtensor: bool) -> RegressionTest:
    """It defines all that it needs within itself, so that no two tests of a file can clash."""
    functions, calls = _calling(case)
    preludes, calls = with_its_kernels(case, calls, device)
    steps = [*placing_the_inputs(case, _PLACED), *calls, *_assertions(case, symptom, is_a_dtensor=is_a_dtensor)]
    mesh = [line.replace("DEVICE", "self.device_type") for line in case.mesh.source]
    position = [f"rank = {case.mesh.position_source}"] if "rank" in names_in("\n".join(steps)) else []
    body = "\n\n".join([*preludes, *functions, "\n".join([*mesh, *position, *steps])]).replace("\n\n\n", "\n\n")
    always = {
        "tempfile": "import tempfile",
        "dist": "import torch.distributed as dist",
        "aten": "aten = torch.ops.aten",
    }
    imports = [*import_statements(body), *(line for name, line in always.items() if name in names_in(body))]
    return RegressionTest(imports=imports, world_size=case.mesh.world_size, body=body)
