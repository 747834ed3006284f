"""Writes an incorrect case as a script that needs torch alone."""

import math
import re
import textwrap
from typing import Any

import torch

from shardbot_validator.cases.calls import literal
from shardbot_validator.cases.placements import as_source
from shardbot_validator.cases.programs import Case
from shardbot_validator.checks.comparison import tolerance
from shardbot_validator.checks.simulation import WRONG_VALUES, Outcome

_SCRIPT = '''\
"""{title}"""
import os
import sys
import tempfile
{imports}
aten = torch.ops.aten
MESH, DEVICE = {mesh}, "{device}"


def call({names}):
{body}


def mismatch(mesh):
{inputs}
    actual = call({distributed})
    expected = call({names})
{comparison}


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{{store}}", rank=rank, world_size={ranks}){set_device}
    found = mismatch(init_device_mesh(DEVICE, MESH))
    if found:
        print(f"MISMATCH on rank {{rank}}: {{found}}", flush=True)
    dist.barrier()
    os._exit(1 if found else 0)


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        context = torch.multiprocessing.get_context("{start_method}")
        ranks = [context.Process(target=main, args=(rank, f"{{folder}}/store")) for rank in range({ranks})]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))
'''

_VALUES = """\
actual = actual.full_tensor() if isinstance(actual, DTensor) else torch.as_tensor(actual)
expected = torch.as_tensor(expected)
alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
if not (alike and {same}):
    return f"expected {{expected}}, got {{actual}}"
"""

_SPEC = """\
local, spec = actual._local_tensor, actual._spec
if any(getattr(placement, "dim", -1) >= expected.ndim for placement in spec.placements):
    return f"expected {expected.ndim} dims, got placements {spec.placements}"
piece, _ = compute_local_shape_and_global_offset(expected.shape, mesh, spec.placements, skip_offset=True)
want = [(tuple(shape), expected.dtype) for shape in (expected.shape, expected.shape, piece)]
got = [(tuple(part.shape), part.dtype) for part in (actual, spec.tensor_meta, local)]
if got != want:
    return f"as the DTensor, its spec and its local tensor, expected {want}, got {got}"
"""

_OTHER = {
    "wrong number of outputs": """\
if len(tree_leaves(actual)) != len(tree_leaves(expected)):
    return f"expected {len(tree_leaves(expected))} outputs, got {len(tree_leaves(actual))}"
""",
    "a missing output": """\
if actual is None:
    return f"expected {expected}, got None"
""",
    "placements that differ between ranks": """\
seen = [None] * mesh.size()
dist.all_gather_object(seen, str(actual.placements))
if len(set(seen)) > 1:
    return f"expected the same placements on every rank, got {seen}"
""",
}

_IMPORTS_BY_USE = {
    "compute_local_shape_and_global_offset": "torch.distributed.tensor._utils",
    "_StridedShard": "torch.distributed.tensor.placement_types",
    "tree_leaves": "torch.utils._pytree",
}


def _tensor(tensor: Any, device: str) -> str:
    options = (
        "" if tensor.dtype in (torch.float32, torch.int64, torch.bool) and tensor.numel() else f", dtype={tensor.dtype}"
    )
    options += "" if device == "cpu" else ", device=DEVICE"
    if not tensor.numel():
        return f"torch.empty({list(tensor.shape)}{options})"
    if tensor.ndim == 2 and not tensor.is_contiguous() and tensor.t().is_contiguous():
        return f"{_tensor(tensor.t(), device)}.t()"
    return f"torch.tensor({literal(tensor.tolist())}{options})"


def _inputs(case: Case, device: str) -> list[str]:
    lines = []
    for (name, whole), placements, pieces in zip(
        case.program.inputs.items(), case.placements, case.pieces, strict=True
    ):
        placed = f"mesh, [{', '.join(map(as_source, placements))}]"
        lines.append(f"{name} = {_tensor(whole, device)}")
        if any(text.startswith("P") for text in placements):
            lines.append(f"shares = [{', '.join(_tensor(piece.contiguous(), device) for piece in pieces)}]")
            sizes = f"shape={name}.shape, stride={name}.stride()"
            lines.append(f"{name}_ = DTensor.from_local(shares[dist.get_rank()], {placed}, {sizes})")
        else:
            lines.append(f"{name}_ = distribute_tensor({name}.clone(), {placed}, src_data_rank=None)")
    return lines


def _comparison(outcome: Outcome, outputs: list[Any], returns_list: bool) -> str:
    if outcome.problem == WRONG_VALUES:
        relative, absolute = tolerance(torch.as_tensor(outputs[outcome.output]))
        close = f"torch.allclose(actual, expected, rtol={relative:g}, atol={absolute:g}, equal_nan=True)"
        check = _VALUES.format(same=close if relative else "torch.equal(actual, expected)")
    else:
        check = _OTHER.get(outcome.problem, _SPEC)
    if outcome.problem == "wrong number of outputs":
        return check
    pick = f"actual, expected = tree_leaves(actual)[{outcome.output}], tree_leaves(expected)[{outcome.output}]\n"
    return check if len(outputs) == 1 and not returns_list else pick + check


def write_repro(case: Case, outcome: Outcome, outputs: list[Any], title: str, device: str) -> str:
    """`outputs` are the plain op's."""
    program = case.program
    returns_list = any("List" in str(result.type) for result in program.call.op._schema.returns)
    parts = {
        "body": "\n".join(program.preparation + program.body),
        "inputs": "\n".join(_inputs(case, device)),
        "comparison": _comparison(outcome, outputs, returns_list).rstrip(),
    }
    code = "\n".join(parts.values())
    used = [name for name in ("DTensor", "Partial", "Replicate", "Shard", "distribute_tensor") if name in code]
    imports = [
        *(["from math import inf, nan"] if re.search(r"\b(inf|nan)\b", code) else []),
        "\nimport torch\nimport torch.distributed as dist",
        f"from torch.distributed.tensor import {', '.join([*used, 'init_device_mesh'])}",
        *(f"from {module} import {name}" for name, module in _IMPORTS_BY_USE.items() if name in code),
    ]
    return _SCRIPT.format(
        title=title,
        imports="\n".join(imports) + "\n",
        mesh=case.mesh,
        ranks=math.prod(case.mesh),
        device=device,
        set_device="\n    torch.cuda.set_device(0)" if device == "cuda" else "",
        start_method="spawn" if device == "cuda" else "fork",
        names=", ".join(program.inputs),
        distributed=", ".join(f"{name}_" for name in program.inputs),
        **{name: textwrap.indent(text, "    ") for name, text in parts.items()},
    )
