"""Writes strategies as the Python that a maintainer would paste. It decides nothing."""

import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shardbot.suggest.strategy import Strategy
from shardbot_validator.protocol.strategies import Argument, GeneralRule

_WIDTH = 88  # PyTorch's.
_DTENSOR = "torch.distributed.tensor"
_IMPORTS = {
    "torch._ops": ["OpOverload"],
    _DTENSOR: ["Partial", "Replicate", "Shard"],
    f"{_DTENSOR}._op_schema": ["ArgsType", "KwargsType", "RuntimeSchemaInfo"],
    f"{_DTENSOR}._ops.single_dim_strategy": ["_ShardingPlaceholder", "register_single_dim_strategy"],
    f"{_DTENSOR}.experimental": ["register_sharding"],
    f"{_DTENSOR}.placement_types": ["Partial", "Placement", "Replicate"],
    "math": ["inf", "nan"],
}
_ROWS = "list[list[Placement | _ShardingPlaceholder]]"
_REDUCTION = re.compile(r'Partial\(("\w+")\)')


def _indented(lines: Iterable[str], depth: int = 1) -> list[str]:
    return [textwrap.indent(line, "    " * depth) for line in lines]


def _bracketed(opening: str, items: Sequence[str], closing: str, depth: int) -> list[str]:
    """On one line if that fits at `depth`, else with one line inside, else with a line for each item."""
    joined, room = ", ".join(items), _WIDTH - 4 * depth
    if len(opening + joined + closing) <= room:
        return [opening + joined + closing]
    return [opening, *_indented([joined] if len(joined) <= room - 4 else [f"{item}," for item in items]), closing]


def _if_all(guards: Sequence[str], depth: int) -> list[str]:
    if len(line := f"if {' and '.join(guards)}:") <= _WIDTH - 4 * depth:
        return [line]
    return ["if (", *_indented([guards[0], *(f"and {guard}" for guard in guards[1:])]), "):"]


def comment(text: str, depth: int = 0) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH - 4 * depth,
        initial_indent="# ",
        subsequent_indent="# ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _names_in(lines: Iterable[str]) -> set[str]:
    code = (line for line in lines if not line.lstrip().startswith("#"))
    return set(re.findall(r"(?<![\w.\"])[A-Za-z_]\w*", "\n".join(code)))


def _append(rule: GeneralRule, is_public: bool, depth: int) -> list[str]:
    if is_public:
        parts = [f"[{', '.join(rule.outputs)}]", f"[{', '.join(rule.inputs)}]"]
        opening, closing = "()"
    else:
        parts, (opening, closing) = [*rule.outputs, *rule.inputs], "[]"
        if len(set(parts)) == 1 and len(parts) > 2:
            return [f"strategies.append([{parts[0]}] * {len(parts)})"]
    row = _bracketed(opening, parts, closing, depth + 1)
    if len(row) == 1:
        return _bracketed("strategies.append(", row, ")", depth)
    return ["strategies.append(", *_indented(row), ")"]


def _rows(rules: Sequence[GeneralRule], is_public: bool, depth: int) -> Iterator[str]:
    """Rules that differ only in their reduction share a loop."""
    alike: dict[object, list[tuple[str, GeneralRule]]] = {}
    for rule in rules:
        text = f"{rule.outputs} {rule.inputs}"
        reductions = set(_REDUCTION.findall(text))
        key = _REDUCTION.sub("P", text) if len(reductions) == 1 else text
        alike.setdefault(key, []).append((min(reductions, default=""), rule))
    for group in alike.values():
        rule = group[0][1]
        if len(group) == 1:
            yield from _append(rule, is_public, depth)
            continue
        inputs, outputs = (
            [_REDUCTION.sub("Partial(reduce_op)", p) for p in own] for own in (rule.inputs, rule.outputs)
        )
        yield f"for reduce_op in ({', '.join(reduction for reduction, _ in group)}):"
        yield from _indented(_append(replace(rule, inputs=inputs, outputs=outputs), is_public, depth + 1))


def _block(rules: Sequence[GeneralRule], is_public: bool) -> list[str]:
    """Of rules with one condition."""
    first = rules[0]
    depth = 1 + bool(first.guards) + bool(first.setup) + bool(first.dim_guards)
    lines = list(_rows(rules, is_public, depth))
    if first.dim_guards:
        lines = [*_if_all(first.dim_guards, depth - 1), *_indented(lines)]
    if first.setup:
        lines = ["for d in range(ndim):", *_indented(lines)]
        for step in reversed(first.setup):
            if re.findall(r"\w+", step.removeprefix("def "))[0] in _names_in(lines):
                spaced = ["", *step.split("\n"), ""] if step.startswith("def ") else [step]
                lines = spaced + lines[spaced[-1] == lines[0] == "" :]
    if first.guards:
        lines = [*_if_all(first.guards, 1), *_indented(lines)]
    return [*comment(f"Holds {first.condition or 'always'}.", 1), *lines]


def _blocks(strategy: Strategy) -> list[str]:
    together: dict[object, list[GeneralRule]] = {}
    for rule in strategy.rules:
        together.setdefault((*rule.guards, *rule.setup, *rule.dim_guards), []).append(rule)
    is_public = strategy.form == "register_sharding"
    return [line for rules in together.values() for line in ("", *_block(rules, is_public))]


def _reading(argument: Argument, position: int) -> str:
    """DTensor is not given the arguments that are left at their defaults."""
    if argument.is_keyword:
        return f'kwargs_schema.get("{argument.name}", {argument.default})'.replace(", None)", ")")
    given = f"args_schema[{position}]"
    return given if argument.default is None else f"{given} if len(args_schema) > {position} else {argument.default}"


def schema_info(strategy: Strategy) -> str:
    """Every argument that is no tensor may change the result's shape or dtype, so all are in the cache's key."""
    others = [(at, own) for at, own in enumerate(strategy.arguments) if own.kind == "other"]
    parts = [str(at) for at, own in others if not own.is_keyword][:1]
    if keywords := [f'"{own.name}"' for _, own in others if own.is_keyword]:
        parts.append(f"static_kwargkey=[{', '.join(keywords)}]")
    parts += ["needs_pytree=True"] * any(own.kind == "tensors" for own in strategy.arguments)
    return f"RuntimeSchemaInfo({', '.join(parts)})"


def function_name(strategy: Strategy) -> str:
    _, name, overload = strategy.op.split(".")
    stem = "_".join([name.strip("_"), *[overload.lower()] * (overload != "default")])
    suffixes = {"strategy": "single_dim_strategy", "more rows": "more_strategies", "register_sharding": "sharding"}
    return f"{stem}_{suffixes[strategy.form]}"


def reference(op: str) -> str:
    return op if op.startswith("aten.") else f"torch.ops.{op}"


def _single_dim(strategy: Strategy) -> list[str]:
    blocks = _blocks(strategy)
    used = _names_in(blocks)
    reads = [
        f"{own.variable} = {_reading(own, at)}" for at, own in enumerate(strategy.arguments) if own.variable in used
    ]
    options = [f"schema_info={schema_info(strategy)}"] * (not schema_info(strategy).endswith("()"))
    decorator = _bracketed("@register_single_dim_strategy(", [reference(strategy.op), *options], ")", 0)
    tensors = ", ".join(own.name for own in strategy.arguments if own.kind != "other")
    body = [f'"""Rows hold the outputs, and then {tensors}."""', *reads, f"strategies: {_ROWS} = []", *blocks]
    return [
        *(decorator if strategy.form == "strategy" else ()),
        f"def {function_name(strategy)}(",
        "    op: OpOverload, args_schema: ArgsType, kwargs_schema: KwargsType",
        f") -> {_ROWS}:",
        *_indented([*body, "return strategies"]),
    ]


def _public(strategy: Strategy) -> list[str]:
    """`register_sharding` passes specs, and wants the replicated rule spelled out."""
    blocks = [line.replace("_ShardingPlaceholder", "Shard") for line in _blocks(strategy)]
    used, parameters, reads, specs = _names_in(blocks), list[str](), [], []
    for own in strategy.arguments:
        name = own.name if own.is_keyword or own.kind != "other" else own.variable
        parameters += ["*"] * (own.is_keyword and "*" not in parameters)
        parameters.append(name if own.default is None else f"{name}={own.default}")
        specs += {"tensor": [name], "tensors": [f"*{name}"], "other": []}[own.kind]
        if own.variable in used and own.variable != name:
            one = 'getattr({0}, "tensor_meta", {0})'
            each = f"[{one.format('spec')} for spec in {name}]"
            reads.append(f"{own.variable} = {({'tensor': one.format(name), 'tensors': each, 'other': name})[own.kind]}")
    outputs = ", ".join(["Replicate()"] * len(strategy.rules[0].outputs))
    start = [
        f'replicated = [Replicate() for spec in [{", ".join(specs)}] if hasattr(spec, "shape")]',
        f"strategies = [([{outputs}], replicated)]",
    ]
    return [
        f"@register_sharding(torch.ops.{strategy.op})",
        *_bracketed(f"def {function_name(strategy)}(", parameters, "):", 0),
        *_indented([*reads, *start, *blocks, "return strategies"]),
    ]


def _imports(used: set[str]) -> Iterator[str]:
    """Inside DTensor, its package is still being imported, so only a library's code may take names from that."""
    is_public = "register_sharding" in used
    modules = {
        m: names for m, names in _IMPORTS.items() if m != (f"{_DTENSOR}.placement_types" if is_public else _DTENSOR)
    }
    yield "import torch"
    for module, names in modules.items():
        wanted = [name for name in names if name in used]
        if len(line := f"from {module} import {', '.join(wanted)}") > _WIDTH:
            yield from [f"from {module} import (", *(f"    {name}," for name in wanted), ")"]
        elif wanted:
            yield line
    yield from ["", "", "aten = torch.ops.aten"] * ("aten" in used)


def _heading(strategy: Strategy) -> list[str]:
    at = f" ({strategy.existing.path}:{strategy.existing.line})" if strategy.existing else ""
    if strategy.form == "more rows":
        what = [
            f"Add these rows to the strategy of {strategy.op}{at}.",
            f"Its schema_info must cover {schema_info(strategy)}.",
        ]
    else:
        what = [f"This replaces the rule of {strategy.op}{at}."] * strategy.has_rule
    return [line for text in (*what, *strategy.remarks) for line in comment(text)]


def module_of(strategies: Sequence[Strategy], extra: Sequence[str] = ()) -> str:
    """With the imports that they, and the `extra` lines after them, need."""
    functions = ((*_heading(s), *(_public if s.form == "register_sharding" else _single_dim)(s)) for s in strategies)
    lines = [*itertools.chain.from_iterable(("", "", *function) for function in functions), *extra]
    return "\n".join([*_imports(_names_in(lines)), *lines, ""])
