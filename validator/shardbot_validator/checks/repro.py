"""Writes a case as a script that needs torch alone, and its public API wherever that can state the case."""

import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from shardbot_validator.cases.blocks import condensed, spread_source
from shardbot_validator.cases.gpu import KERNELS_ON_THE_GPU
from shardbot_validator.cases.layouts import SOURCES
from shardbot_validator.cases.ops.calls import literal
from shardbot_validator.cases.programs import IMPORTS, Case, as_imported, names_in
from shardbot_validator.cases.stand_ins import stand_in_source
from shardbot_validator.checks import comparison
from shardbot_validator.internals import library
from shardbot_validator.protocol.placement import PLAIN, as_source
from shardbot_validator.protocol.results import COMMUNICATES, RAISES, Symptom

_SCRIPT = '''\
"""{title}"""
import os
import sys
import tempfile
{imports}
RANKS, DEVICE = {ranks}, "cpu"

{definitions}


def {function}():
{check}


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{{store}}", rank=rank, world_size=RANKS)
{ending}


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        context = torch.multiprocessing.get_context("fork")
        ranks = [context.Process(target=main, args=(rank, f"{{folder}}/store")) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    ends = {{process.exitcode for process in ranks}}
    sys.exit(2 if ends - {{0, 7}} else 1 if 7 in ends else 0)  # 2: a rank failed, so there is no answer
'''

_ENDING = """\
found = {function}()
if found:
    print(f"{word} on rank {{rank}}: {{found}}", flush=True)
dist.barrier()
os._exit(7 if found else 0)"""
_ENDING_IF_IT_RAISES = """\
try:
    {function}()
    dist.barrier()
except Exception as error:
    print(f"{word} on rank {{rank}}: {{type(error).__name__}}: {{error}}", flush=True)
    os._exit(7)  # At once: the other ranks may be waiting in a collective.
os._exit(0)"""
_WRONG_RESULT = "mismatch", "MISMATCH"
"""The function that looks for a symptom, and the word that the script prints."""
_LOSSES = {COMMUNICATES: ("collectives", "COMMUNICATES"), RAISES: ("run", "RAISES")}
_IMPORTS = IMPORTS | {"CommDebugMode": "torch.distributed.tensor.debug"}

_CHECKS = {
    comparison.WRONG_VALUES: """\
actual = actual.full_tensor() if isinstance(actual, DTensor) else torch.as_tensor(actual)
expected = torch.as_tensor(expected)
alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
if not (alike and SAME):
    return f"expected {expected}, got {actual}"
""",
    comparison.WRONG_SHAPE: """\
if actual.shape != expected.shape:
    return f"expected shape {expected.shape}, got {actual.shape}"
""",
    comparison.WRONG_DTYPE: """\
if {actual.dtype, actual.to_local().dtype} != {expected.dtype}:
    return f"expected {expected.dtype}, got {actual.dtype} with a local {actual.to_local().dtype}"
""",
    comparison.NO_SUCH_DIM: """\
if any(getattr(placement, "dim", -1) >= expected.ndim for placement in actual.placements):
    return f"expected {expected.ndim} dims, got placements {actual.placements}"
""",
    comparison.WRONG_PIECE: """\
shards = [Replicate() if placement.is_partial() else placement for placement in actual.placements]
piece = distribute_tensor(expected.detach(), mesh, shards, src_data_rank=None).to_local()
if actual.to_local().shape != piece.shape:
    return f"as {actual.placements}, expected a local shape of {piece.shape}, got {actual.to_local().shape}"
""",
    comparison.STALE_SPEC: """\
spec = actual._spec.tensor_meta
if (spec.shape, spec.dtype) != (expected.shape, expected.dtype):
    return f"expected a spec of {expected.shape} and {expected.dtype}, got {spec}"
""",
    comparison.WRONG_COUNT: """\
if len(tree_leaves(actual)) != len(tree_leaves(expected)):
    return f"expected {len(tree_leaves(expected))} outputs, got {len(tree_leaves(actual))}"
""",
    comparison.NO_OUTPUT: """\
if actual is None:
    return f"expected {expected}, got None"
""",
    comparison.RANKS_DISAGREE: """\
seen = [None] * RANKS
dist.all_gather_object(seen, str(actual.placements))
if len(set(seen)) > 1:
    return f"expected the same placements on every rank, got {seen}"
""",
}

_FLOAT8_AS_BYTES = '''\
class Float8AsBytes(TorchDispatchMode):
    """NCCL gathers float8, and gloo does not."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        if str(op).endswith("all_gather_into_tensor.default") and "float8" in str(args[0].dtype):
            return op(args[0].view(torch.uint8), *args[1:]).view(args[0].dtype)
        return op(*args, **kwargs or {})'''


def _tensor(tensor: Any) -> str:
    if (few := condensed(tensor)) is not None:
        return spread_source(_tensor(few), tensor.shape)
    is_default = tensor.dtype in (torch.float32, torch.int64, torch.bool) and tensor.numel()
    options = "" if is_default else f", dtype={tensor.dtype}"
    if not tensor.numel():
        return f"torch.empty({list(tensor.shape)}{options})"
    return f"torch.tensor({literal(tensor.tolist())}{options})"


def placing_the_inputs(case: Case, naming: str) -> list[str]:
    """Defines each input, and its placed twin under the name that `naming` makes of its own."""
    lines, program = [], case.program
    for (name, whole), placements, pieces in zip(program.inputs.items(), case.placements, case.pieces, strict=True):
        lay_out = SOURCES[program.layouts.get(name, "contiguous")].format
        placed = naming.format(name)
        lines.append(f"{name} = {_tensor(whole)}")
        lines += [f"{name} = {lay_out(name)}"] if name in program.layouts else []
        if PLAIN in placements:
            lines.append(f"{placed} = {name}.clone()")
        elif name in program.layouts or any(placement.is_partial for placement in placements):
            lines.append(f"mine = [{', '.join(map(_tensor, pieces))}][rank]")
            sizes = f"shape={name}.shape, stride={name}.stride()"
            lines.append(f"{placed} = DTensor.from_local({lay_out('mine')}, mesh, {as_source(placements)}, {sizes})")
        else:
            lines.append(
                f"{placed} = distribute_tensor({name}.clone(), mesh, {as_source(placements)}, src_data_rank=None)"
            )
    return lines


def _comparison(symptom: Symptom) -> list[str]:
    relative, absolute = float(symptom.relative_tolerance), float(symptom.absolute_tolerance)
    close = f"torch.allclose(actual, expected, rtol={relative:g}, atol={absolute:g}, equal_nan=True)"
    lines, index = [], int(symptom.output)
    if symptom.is_one_of_several and symptom.problem != comparison.WRONG_COUNT:
        lines.append(f"actual, expected = tree_leaves(actual)[{index}], tree_leaves(expected)[{index}]")
    return [
        *lines,
        _CHECKS[symptom.problem].replace("SAME", close if relative else "torch.equal(actual, expected)").rstrip(),
    ]


def _by_module(code: str) -> dict[str, list[str]]:
    by_module: dict[str, list[str]] = {}
    for name in sorted(names_in(code) & _IMPORTS.keys()):
        by_module.setdefault(_IMPORTS[name], []).append(as_imported(name))
    return by_module


def _library_imports() -> Iterator[str]:
    for module in library.imported:
        is_plain = module.replace(".", "_").isidentifier()
        yield f"{f'import {module}' if is_plain else f'__import__({module!r})'}  # Must be on PYTHONPATH."


def import_statements(code: str) -> list[str]:
    """One for each name, besides `torch`, `dist`, `aten` and `tempfile`."""
    lines = [f"from {module} import {name}" for module, names in _by_module(code).items() for name in names]
    return [*lines, *_library_imports()]


def _imports(code: str) -> str:
    lines = [f"from {module} import {', '.join(names)}" for module, names in sorted(_by_module(code).items())]
    lines += [f"\n{line}" for line in _library_imports()]
    standard = [line for line in lines if line.startswith("from ") and not line.startswith("from torch")]
    others = [line for line in lines if line not in standard]
    aten = "\naten = torch.ops.aten" if "aten" in names_in(code) else ""
    return "\n".join([*standard, "\nimport torch\nimport torch.distributed as dist", *others, aten])


def _within(manager: str, lines: list[str]) -> list[str]:
    return [f"with {manager}:", *(f"    {line}" for line in lines)]


def with_its_kernels(case: Case, calls: list[str], device: str) -> tuple[list[str], list[str]]:
    """The definitions that the case needs, and `calls` within the modes that it needs."""
    preludes = [stand_in_source(case.subject), case.program.prelude.strip()]
    if device == "cuda":
        calls = _within("KernelsOnTheGpu()", calls)
        preludes.append(KERNELS_ON_THE_GPU.strip())
    if any("float8" in str(tensor.dtype) for tensor in case.program.inputs.values()):
        calls = _within("Float8AsBytes()", calls)
        preludes.append(_FLOAT8_AS_BYTES)
    return list(filter(None, preludes)), calls


def checking_function(symptom: Symptom) -> str:
    """The name of the script's function that returns what it finds, or for `RAISES` raises."""
    return _LOSSES.get(symptom.problem, _WRONG_RESULT)[0]


def write_repro(case: Case, symptom: Symptom, title: str, device: str) -> str:
    program = case.program
    functions = [program.distributed.source("call")]
    call = f"call({', '.join([*(f'{name}_' for name in program.inputs), *program.distributed.setting])})"
    if symptom.problem == RAISES:
        calls, checks = [call], []
    elif symptom.problem == COMMUNICATES:
        calls = _within("CommDebugMode() as mode", [call])
        checks = ['return ", ".join(f"{count} {op}" for op, count in mode.get_comm_counts().items())']
    else:
        functions += [program.plain.source("plain")] if program.twin else []
        calls = [f"actual = {call}", f"expected = {'plain' if program.twin else 'call'}({program.plain.parameters})"]
        checks = _comparison(symptom)
    preludes, calls = with_its_kernels(case, calls, device)
    steps = [*placing_the_inputs(case, "{}_"), *calls, *checks]
    position = [f"rank = {case.mesh.position_source}"] if "rank" in names_in("\n".join(steps)) else []
    check = "\n".join([*case.mesh.source, *position, *steps])
    definitions = "\n" + "\n\n\n".join([*preludes, *functions])
    function, word = _LOSSES.get(symptom.problem, _WRONG_RESULT)
    ending = (_ENDING_IF_IT_RAISES if symptom.problem == RAISES else _ENDING).format(function=function, word=word)
    return _SCRIPT.format(
        title=title,
        imports=_imports(definitions + check),
        ranks=case.mesh.world_size,
        definitions=definitions,
        function=function,
        check=textwrap.indent(check, "    "),
        ending=textwrap.indent(ending, "    "),
    )
