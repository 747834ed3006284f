"""Some tests assert that an op has no rule, so that its decomposition is what they test. A new rule breaks them."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import replace

from shardbot.trees.changes import TESTS
from shardbot.trees.overlay import Tree
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.results import Registry

_CHECK = "check_no_strategy"


def _with_a_rule(registry: Registry) -> set[str]:
    """The check does not look at handlers."""
    return {op for op, rule in registry.rules.items() if rule.kind not in (None, "handler")}


def broken_checks(path: str, source: bytes, newly_ruled: Collection[str]) -> Iterator[str]:
    """A sentence for each. A file that does not parse has none."""
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call) and node.args]
        checked = {node.lineno: ast.unparse(node.args[0]) for node in calls if ast.unparse(node.func).endswith(_CHECK)}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    for line, argument in sorted(checked.items()):
        if (op := argument.removeprefix("torch.ops.")) in newly_ruled:
            yield (
                f"{path.removeprefix(TESTS)}, line {line}, expects {op} to have no rule, and it now has one. "
                f"That test will fail until you remove its part for this op."
            )


def with_ruleless_checks(report: Report, tree: Tree, base: Registry, head: Registry) -> Report:
    """With a warning for each such assertion, in the head's tests, about an op that gains a rule."""
    newly_ruled = _with_a_rule(head) - _with_a_rule(base)
    warnings = [
        warning
        for path, source in sorted(tree.files.items() if newly_ruled else ())
        if path.startswith(TESTS) and source and _CHECK.encode() in source
        for warning in broken_checks(path, source, newly_ruled)
    ]
    details = report.xfail_details
    return replace(report, xfail_details=replace(details, warnings=[*warnings, *details.warnings]))
