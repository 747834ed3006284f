"""Respells an op's program with the calls that people write, such as `torch.topk` for `aten.topk.default`."""

import ast
import functools
import re
from collections.abc import Callable, Iterator, Sequence

import torch

from shardbot_validator.cases.ops.programs import OpProgram
from shardbot_validator.cases.ops.recording import calls_made_by
from shardbot_validator.cases.programs import Function
from shardbot_validator.internals.ops import tree_leaves

_OVERLOAD = re.compile(r"\baten\.\w+\.\w+(?=\()")
_AS_A_METHOD = ""


def _spellings(name: str) -> Iterator[str]:
    """The function that may stand for the op of that name, the likeliest first."""
    module, _, rest = name.partition("_")
    functions = [f"torch.{name}", f"torch.nn.functional.{name}", f"torch.{name.lstrip('_')}"]
    if module in ("linalg", "special", "fft"):
        functions.insert(0, f"torch.{module}.{rest}")
    if name.startswith("_") and name.endswith("_forward"):
        functions.append(f"torch.nn.functional.{name.removesuffix('_forward').strip('_')}")
    for spelling in [_AS_A_METHOD, *functions] if name.endswith("_") else [*functions, _AS_A_METHOD]:
        path = spelling.split(".")[1:] or ["Tensor", name]
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), path, torch)
        if callable(found) and (not path[-1].startswith("_") or name.startswith("_foreach_")):
            yield spelling


def _without_a_last_flag(arguments: list[ast.expr]) -> list[ast.expr]:
    """A private op may take one that its public function sets, as `_softmax` does."""
    return arguments[:-1] if ast.unparse(arguments[-1]) == "False" else arguments


def _respelled(lines: Sequence[str], *, overload: str, spelling: str) -> tuple[str, ...]:
    tree = ast.parse("\n".join(lines))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == overload and node.args:
            if spelling.startswith("torch.") and "._" in overload and "._" not in spelling:
                node.args = _without_a_last_flag(node.args)
            if spelling == _AS_A_METHOD:
                node.func = ast.Attribute(node.args.pop(0), overload.split(".")[1], ast.Load())
            else:
                node.func = ast.Name(spelling, ast.Load())
    return tuple(ast.unparse(tree).splitlines())


def _behaviour(program: OpProgram, lines: Sequence[str]) -> tuple[list[str], int] | None:
    """The aten calls that the lines make on plain tensors, and the number of their results."""
    function, results = Function(tuple(program.inputs), tuple(lines), program.prelude), []
    tensors = [program.laid_out(name, tensor.clone()) for name, tensor in program.inputs.items()]
    calls, _ = calls_made_by(lambda: results.extend(tree_leaves(function(tensors, {}))))
    return ([call.signature for call in calls], len(results)) if calls else None


def with_public_calls(program: OpProgram) -> Callable[[Sequence[str]], tuple[str, ...]]:
    """What respells the program's lines. A spelling is taken only if it dispatches the very same calls."""
    lines, taken = program.plain.lines, []
    if wanted := _behaviour(program, lines):
        for overload in dict.fromkeys(_OVERLOAD.findall("\n".join(lines))):
            spellings = _spellings(overload.split(".")[1])
            changes = (functools.partial(_respelled, overload=overload, spelling=own) for own in spellings)
            taken += next(([change] for change in changes if _behaviour(program, change(lines)) == wanted), [])
    return lambda lines: functools.reduce(lambda so_far, change: change(so_far), taken, tuple(lines))
