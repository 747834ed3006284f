"""DTensor under `torch.compile`. Compiling is slow, so a planned case does many things in one graph."""

from collections.abc import Sequence

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects.common import numbers, piece
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, Placements, as_source, parse

_MESH = Mesh((2,))
_COMPILED = 'f = torch.compile(f, backend="aot_eager", fullgraph=True, dynamic={dynamic})'
_TARGETS = ("S(0)", "R", "S(1)")
_INCOMING = ("P(sum)", "R", "S(0)")
_LATER_CALLS = ("P(max)", "P(sum)", "S(1)")
# None returns a view of its input, which DTensor refuses under compile.
_OPS = ("x * 2 + 1", "x.sum(0)", "(x.t() @ x).sum(1)", "x.softmax(1)", "torch.cat([x, x], 1)", "x.unsqueeze(0) * 2")
_ALL = None


def _some(options: Sequence[str], which: int | None) -> Sequence[str]:
    return options if which is _ALL else options[which : which + 1]


def _compiling(results: Sequence[str], sizes: str) -> list[str]:
    marked = ["mark_unbacked(a, 0)"] if sizes == "unbacked" else []
    return ["def f(x):", f"    return [{', '.join(results)}]", _COMPILED.format(dynamic=sizes == "dynamic"), *marked]


def _moves(shape: tuple[int, ...], sizes: str, which: int | None) -> tuple[list[str], list[str]]:
    targets = [parse(target) for target in _some(_TARGETS, which)]
    moved = [f"x.redistribute(mesh, {as_source(target)})" for target in targets]
    body = [*_compiling(moved, sizes), "moved = f(a)", "return *moved, *[b.to_local() for b in moved]"]
    return body, [f"return {', '.join([*['a'] * len(targets), *(piece('a', shape, at, _MESH) for at in targets)])}"]


def _write(scenario: str, source: str, sizes: str, rows: int, which: int | None) -> Written | None:
    shape = (rows, 3)
    inputs, placements = {"a": numbers(shape)}, [parse(source)]

    def more(name: str, options: Sequence[str]) -> list[str]:
        chosen: list[Placements] = [parse(option) for option in _some(options, which)]
        inputs.update({f"{name}{at}": numbers(shape, seed=at + 1) for at in range(len(chosen))})
        placements.extend(chosen)
        return [f"{name}{at}" for at in range(len(chosen))]

    if scenario == "redistribute":
        body, twin = _moves(shape, sizes, which)
    elif scenario == "ops":
        body = [*_compiling(_some(_OPS, which), sizes), "return f(a)"]
        twin = ["x = a", f"return [{', '.join(_some(_OPS, which))}]"]
    elif scenario == "call again":
        calls = f"return [f(x) for x in ({', '.join(['a', *more('b', _LATER_CALLS)])})]"
        body, twin = [*_compiling(["x * x"], sizes), calls], ["f = lambda x: [x * x]", calls]
    else:
        local = "DTensor.from_local(x.to_local() * 3, mesh, x.placements, shape=x.shape, stride=x.stride())"
        forward = local if scenario == "backward through to_local" else "x * 3"
        gradients = f"return [torch.autograd.grad(f(a), a, g) for g in ({', '.join(more('g', _INCOMING))},)]"
        body = ["a.requires_grad_()", *_compiling([forward], sizes), gradients]
        twin = ["a.requires_grad_()", "f = lambda x: [x * 3]", gradients]
    if sizes == "unbacked" and (rows < 2 or scenario not in ("redistribute", "ops")):
        return None
    title = f"{scenario}, {sizes} sizes"
    return Program(inputs=inputs, body=tuple(body), twin=tuple(twin), title=title, in_rule=(1, 1)), _MESH, placements


COMPILE = Recipe(
    {
        "scenario": ("redistribute", "ops", "backward", "call again", "backward through to_local"),
        "source": ("R", "S(0)", "P(sum)"),
        "sizes": ("static", "dynamic", "unbacked"),
        "rows": (4, 7, 1),
        "which": (0, 1, 2, _ALL),
    },
    _write,
    planned={"which": (_ALL,), "rows": (7, 7, 7, 4, 1)},
)
