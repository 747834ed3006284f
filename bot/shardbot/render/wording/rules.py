"""States rules as a maintainer would: `S(d) → S(d)` once, where a report has one for each dim, reduction and mesh."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from shardbot_validator.protocol.report.findings import OpResult, Position
from shardbot_validator.protocol.rules import Rule, Tensors, side_text

_SHARD_DIM = re.compile(r"(?<=S\()\d{1,2}\b")
_REDUCTION = re.compile(r"(?<=P\()\w+(?=\))")
_AND_SO_ON = ("…",)
_USUAL_REDUCTIONS = ("sum", "avg", "max", "min")
_CONDITIONS: dict[frozenset[Position], tuple[str, str]] = {
    frozenset({"before dim"}): ("for d before dim", "when dim > {}"),
    frozenset({"at dim"}): ("", "when dim = {}"),
    frozenset({"after dim"}): ("for d after dim", "when dim < {}"),
    frozenset({"before dim", "after dim"}): ("for d other than dim", "when dim ≠ {}"),
    frozenset({"before dim", "at dim"}): ("for d up to dim", "when dim ≥ {}"),
    frozenset({"at dim", "after dim"}): ("for d from dim on", "when dim ≤ {}"),
}
"""For a rule seen on several dims, and for one seen on a single dim."""


@dataclass(frozen=True)
class GeneralRule:
    text: str
    condition: str
    covers: tuple[Rule, ...]

    def __str__(self) -> str:
        return f"{self.text} {self.condition}".rstrip()


def arrow(rule: str) -> str:
    """A title that stands for no placed tensors is said alone."""
    if ": " in rule:
        rule = rule.removesuffix(" -> ()").removesuffix(": () -> ?").removesuffix(": ()")
    return rule.replace("->", "→")


def is_explained(rule: Rule, stated: Collection[Rule]) -> bool:
    """Whether a rule on a mesh of several dims says no more than the stated rules do of each dim."""
    return rule.mesh_dims > 1 and all(part in stated or part.is_replicated for part in rule.on_each_mesh_dim)


def _any_number_of_tensors(rules: Collection[Rule]) -> dict[Rule, Rule]:
    """Each rule, with `S(0), …` for a side on which the op takes or gives a list of tensors placed alike."""

    def shortener(sides: list[Tensors]) -> dict[Tensors, Tensors]:
        alike = [side for side in sides if len(set(side)) == 1]
        counts = set(map(len, alike))
        return {side: (side[0], _AND_SO_ON) for side in alike} if len(counts) > 1 and max(counts) > 2 else {}

    inputs, outputs = shortener([rule.inputs for rule in rules]), shortener([rule.outputs for rule in rules])
    if not inputs and not outputs:
        return {rule: rule for rule in rules}
    return {r: Rule(r.title, inputs.get(r.inputs, r.inputs), outputs.get(r.outputs, r.outputs)) for r in rules}


@functools.lru_cache(maxsize=20_000)
def _over_dims(text: str) -> tuple[str, int | None]:
    """A rule's text with its dims counted from the first, which is `d`; and that dim."""
    if not (found := _SHARD_DIM.search(text)):
        return text, None
    first = int(found[0])
    return _SHARD_DIM.sub(lambda dim: f"d{int(dim[0]) - first:+}".removesuffix("+0").replace("-", "−"), text), first


def _dims_by_inputs(op: OpResult | None) -> dict[str, set[int]]:
    """The dims on which the op was tried, for each pattern of inputs such as `S(d), R`."""
    tried = defaultdict(set)
    for cell in op.grid if op else ():
        pattern, dim = _over_dims(", ".join(cell.inputs))
        if dim is not None:
            tried[pattern].add(dim)
            if len(set(cell.inputs)) == 1:
                tried[_over_dims(f"{cell.inputs[0]}, …")[0]].add(dim)
    return tried


def _bounds(dims: list[int], without: Collection[int]) -> str:
    """`S(d)` alone claims every dim. Only dims that were tried can narrow that, and scattered ones are chance."""
    first, last = dims[0], dims[-1]
    if any(first < dim < last for dim in without):
        return "for some d"
    has_lower, has_higher = any(dim < first for dim in without), any(dim > last for dim in without)
    if has_lower and has_higher:
        return f"for d from {first} to {last}"
    return f"for d ≥ {first}" if has_lower else f"for d ≤ {last}" if has_higher else ""


def _merge_dims(
    pattern: str, rules: dict[Rule, Rule], positions: frozenset[Position], tried: Mapping[str, set[int]]
) -> GeneralRule:
    example, covers = next(iter(rules.values())), tuple(rules)
    dims = sorted({dim for rule in rules.values() if (dim := _over_dims(str(rule))[1]) is not None})
    several, single = _CONDITIONS.get(positions, ("", ""))
    if len(dims) < 2:
        return GeneralRule(arrow(str(example)), single.format(*dims) if dims else "", covers)
    if positions == {"at dim"}:
        return GeneralRule(pattern.replace("S(d", "S(dim"), "", covers)
    lowest = max(map(int, re.findall(r"S\(d−(\d+)", pattern)), default=0)
    without = {dim for dim in tried.get(_over_dims(side_text(example.inputs))[0], ()) if dim >= lowest} - set(dims)
    return GeneralRule(pattern, several or _bounds(dims, without), covers)


def _merge_reductions(rules: Iterable[GeneralRule]) -> list[GeneralRule]:
    alike: dict[tuple[str, str], dict[str, GeneralRule]] = defaultdict(dict)
    for rule in rules:
        reductions = set(_REDUCTION.findall(rule.text))
        pattern = _REDUCTION.sub("_", rule.text) if len(reductions) == 1 else rule.text
        alike[pattern, rule.condition][min(reductions, default="")] = rule
    merged = []
    for (pattern, condition), group in alike.items():
        names = [name for name in dict.fromkeys([*_USUAL_REDUCTIONS, *group]) if name in group]
        text = pattern.replace("P(_)", f"P({'/'.join(names)})")
        merged.append(GeneralRule(text, condition, tuple(rule for name in names for rule in group[name].covers)))
    return merged


def _plainest_first(rule: GeneralRule) -> tuple[int, bool, bool, int, str]:
    """Shards come before partials, and `S(0), S(0)` before `R, S(0)`."""
    first = rule.covers[0]
    return first.mesh_dims, "SS(" in rule.text, "P(" in side_text(first.inputs), len(set(first.inputs)), rule.text


def generalise(rules: Mapping[Rule, Collection[Position]], op: OpResult | None = None) -> list[GeneralRule]:
    """`rules` has each rule's positions against the op's `dim`. `op` tells on which dims it was tried."""
    stated = sorted(rule for rule in rules if not is_explained(rule, rules))
    by_pattern: dict[str, dict[Rule, Rule]] = defaultdict(dict)
    for rule, short in _any_number_of_tensors(stated).items():
        by_pattern[_over_dims(arrow(str(short)))[0]][rule] = short
    tried = _dims_by_inputs(op)
    merged = (
        _merge_dims(pattern, group, frozenset(position for rule in group for position in rules[rule]), tried)
        for pattern, group in by_pattern.items()
    )
    return sorted(_merge_reductions(merged), key=_plainest_first)


def in_general(rules: Iterable[str], op: OpResult | None = None) -> list[str]:
    return list(map(str, generalise(dict.fromkeys(map(Rule.parse, rules), ()), op)))


def correct_rules(op: OpResult) -> list[str]:
    """Those for several mesh dims only where no case on one dim tells: a few cases of such a mesh prove less."""
    tried = {tuple((placement,) for placement in cell.inputs) for cell in op.grid}

    def adds_nothing(rule: Rule) -> bool:
        return rule.mesh_dims > 1 and all(part.is_replicated or part.inputs in tried for part in rule.on_each_mesh_dim)

    return in_general((rule for rule in op.correct_rules if not adds_nothing(Rule.parse(rule))), op)
