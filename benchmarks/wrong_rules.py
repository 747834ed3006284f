"""Reports' incorrect rules as a Markdown page, a row per cause: `python -m benchmarks.wrong_rules REPORT...`."""

import math
import sys
from collections import defaultdict
from pathlib import Path

from shardbot.render.wording.text import code_cell, inline
from shardbot.reports.as_json import load_report
from shardbot_validator.protocol.report.findings import Finding, OpResult
from shardbot_validator.protocol.rules import Rule
from shardbot_validator.protocol.subjects import OPERATIONS

HEADER = """\
# Wrong results in torch {torch}

{rules:,} incorrect rules in {ops} of {checked:,} checked subjects, as {causes} causes,
from a sample of {cases:,} cases.
Each was confirmed on real gloo ranks ({device}, seed {seed}). A longer run finds more. A cause is a rule function with
a symptom, so one bug can have several rows. A row shows its plainest case, and those that a user is likeliest to meet
come first. The reports have every rule, with its repro. To write this page:

```sh
shardbot validate --all-registered --budget 1 --incorrect-only --python PYTHON_WITH_THAT_TORCH --json ops.json
shardbot validate redistribute loss_parallel gradients aten.argmax.default aten.view.default --incorrect-only \\
    --python PYTHON_WITH_THAT_TORCH --json others.json
shardbot validate fsdp meshes parallel_layers gradient_layouts --incorrect-only \\
    --python PYTHON_WITH_THAT_TORCH --json training.json
python -m benchmarks.wrong_rules ops.json others.json training.json > docs/wrong-rules.md
```

| Rule's source | Subjects | Rules | Smallest case | Placements | Fault |
|:--|--:|--:|:--|:--|:--|"""
PROGRAMS = """
## In whole programs

These subjects run a training step or several calls in a row, so a row names the situation and not a rule. They are not
in the figures above: {cases:,} cases of {checked} subjects gave them, each confirmed on real gloo ranks.

| Subject | Situation | Smallest case | Ranks | Fault |
|:--|:--|:--|--:|:--|"""


def likelihood(finding: Finding) -> tuple[object, ...]:
    return bool(finding.needs or finding.excuse), finding.rarity, finding.example.size, finding.op


def row(findings: list[Finding]) -> str:
    first = min(findings, key=likelihood)
    source = f"{Path(first.source.path).name}:{first.source.line}" if first.source else first.op
    fault = first.detail.partition(" (")[0] + (f"; needs {first.needs}" if first.needs else "")
    fault += f"; {first.excuse}" if first.excuse else ""
    call = code_cell(first.example.call.replace("aten.", ""), 110)
    counts = f"{len({finding.op for finding in findings})} | {len(findings)}"
    return f"| {code_cell(source)} | {counts} | {call} | {code_cell(first.rule, 60)} | {inline(fault)} |"


def program_row(finding: Finding) -> str:
    situation, example = Rule.parse(finding.rule).title.removesuffix(": "), finding.example
    call, fault = code_cell(example.call, 320), inline(finding.detail.partition(" (")[0])
    return f"| {code_cell(finding.op)} | {inline(situation)} | {call} | {math.prod(example.mesh)} | {fault} |"


def is_a_program(subject: str) -> bool:
    return subject in OPERATIONS and bool(OPERATIONS[subject].area)


def totals(ops: list[OpResult]) -> dict[str, int]:
    return {"checked": sum(op.not_checked is None for op in ops), "cases": sum(op.cases for op in ops)}


def main(*paths: str) -> None:
    """A later report replaces what an earlier one says of the same subject."""
    rows, found = {}, {}
    for report in (load_report(Path(path).read_bytes()) for path in paths):
        rows |= {op.op: op for op in report.ops}
        found |= {op.op: [f for f in report.findings if f.op == op.op and f.kind == "incorrect"] for op in report.ops}
    programs = [rows.pop(name) for name in list(rows) if is_a_program(name)]
    rules, causes = [finding for name in rows for finding in found[name]], defaultdict(list)
    for finding in rules:
        causes[finding.id].append(finding)
    counts = {"rules": len(rules), "ops": len({finding.op for finding in rules}), "causes": len(causes)}
    print(HEADER.format(**counts, **totals(list(rows.values())), **vars(report.run)))
    for findings in sorted(causes.values(), key=lambda own: min(map(likelihood, own))):
        print(row(findings))
    print(PROGRAMS.format(**totals(programs)))
    for finding in sorted((finding for op in programs for finding in found[op.op]), key=likelihood):
        print(program_row(finding))


if __name__ == "__main__":
    main(*sys.argv[1:])
