"""A report's faults as one test file in PyTorch's style, which needs torch alone."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from shardbot.render.wording.summary import Cause, sections_of, short_name
from shardbot.render.wording.text import one_line, printable
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.findings import Finding

_MOST_OPS_PER_CAUSE = 3
"""Each test starts its own ranks, which takes seconds."""
_WIDTH = 88
_HARNESS = (
    "import unittest",
    "from importlib.util import find_spec",
    "import torch",
    "from torch.testing._internal.common_utils import IS_CI",
    "from torch.testing._internal.common_utils import run_tests",
    "from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase",
    "from torch.testing._internal.distributed._tensor.common_dtensor import with_comms",
)
_CLASS = """\
class {name}(DTensorTestBase):
    @property
    def device_type(self):
        return "cpu"

    @property
    def world_size(self):
        return {world_size}
"""
_MAIN = """\
if __name__ == "__main__":
    if IS_CI and not find_spec("xmlrunner"):  # run_tests would import it.
        unittest.main()
    run_tests()
"""
_NO_TESTS = "# There is no fault to write a test for.\n"


def to_be_tested(causes: Iterable[Cause]) -> list[Finding]:
    """Of each cause, the best example in each of its first few ops."""
    chosen: list[Finding] = []
    for cause in causes:
        best: dict[str, Finding] = {}
        for finding in cause.findings:
            if finding.kind == "incorrect" and finding.test:
                best.setdefault(finding.op, finding)
        chosen += list(best.values())[:_MOST_OPS_PER_CAUSE]
    return chosen


def faults_to_test(report: Report) -> list[Finding]:
    """Those that a change brings or fixes, or all of one tree. A test of an old fault would fail with the PR too."""
    sections = sections_of(report)
    return to_be_tested([*sections["incorrect"], *sections["excused"], *sections["fixed"]])


def _imports(statements: Iterable[str]) -> str:
    names, others = defaultdict(set), set()
    for statement in statements:
        if found := re.fullmatch(r"from (\S+) import (.+)", statement):
            names[found[1]].add(found[2])
        else:
            others.add(statement)

    def importing(module: str) -> str:
        listed = sorted(names[module], key=str.lower)
        line = f"from {module} import {', '.join(listed)}"
        return (
            line
            if len(line) <= _WIDTH
            else "\n    ".join([f"from {module} import (", *(f"{n}," for n in listed)]) + "\n)"
        )

    lines = [*sorted(line for line in others if " = " not in line), *map(importing, sorted(names))]
    of_torch = [line for line in lines if re.match(r"\w+ torch\b", line)]
    of_a_library = [line for line in lines if "#" in line]
    standard = [line for line in lines if line not in of_torch + of_a_library]
    groups = standard, of_torch, of_a_library, sorted(line for line in others if " = " in line)
    return "\n\n".join("\n".join(group) for group in groups if group)


def _names(findings: Sequence[Finding]) -> Iterator[str]:
    seen = Counter[str]()
    for finding in findings:
        placements = finding.rule.partition(" ->")[0].replace("S(", "shard(").replace("P(", "partial(")
        about = f"{short_name(finding.op).removeprefix('dtensor.')} {re.sub(r'R(?![A-Za-z])', 'replicate', placements)}"
        name = "_".join(["test", *re.findall("[a-z0-9]+", about.lower())[:10]])[:80]
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}_case_{seen[name]}"


def _method(name: str, finding: Finding, body: str) -> str:
    about = one_line(f"Regression test for {finding.rule}: {finding.detail}.", 400)
    comment = textwrap.fill(about, _WIDTH - 8, initial_indent="# ", subsequent_indent="# ")
    return f"\n    @with_comms\n    def {name}(self):\n" + textwrap.indent(f"{comment}\n{body}\n", " " * 8)


def file_of_tests(findings: Sequence[Finding]) -> str:
    """With a class for each world size."""
    methods, imports = defaultdict(list), list(_HARNESS)
    for name, finding in zip(_names(findings), findings, strict=True):
        if test := finding.test:
            methods[test.world_size].append(_method(name, finding, test.body))
            imports += test.imports
    if not methods:
        return _NO_TESTS
    classes = [
        _CLASS.format(name=f"DistRegression{f'{size}Ranks' if len(methods) > 1 else ''}Test", world_size=size)
        + "".join(own)
        for size, own in sorted(methods.items())
    ]
    parts = [f'# Owner(s): ["oncall: distributed"]\n\n{_imports(imports)}\n', *classes]
    return printable("\n\n".join([*parts, _MAIN]))


def render_tests(report: Report) -> str:
    return file_of_tests(faults_to_test(report))
