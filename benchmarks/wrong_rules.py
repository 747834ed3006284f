"""Reports' incorrect rules as a Markdown page, a row per cause: `python -m benchmarks.wrong_rules REPORT...`."""

import sys
from collections import defaultdict
from pathlib import Path

from shardbot.render.wording.text import code_cell, inline
from shardbot.reports.as_json import load_report
from shardbot_validator.protocol.report.findings import Finding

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
python -m benchmarks.wrong_rules ops.json others.json > docs/wrong-rules.md
```

| Rule's source | Subjects | Rules | Smallest case | Placements | Fault |
|:--|--:|--:|:--|:--|:--|"""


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


def main(*paths: str) -> None:
    """A later report replaces what an earlier one says of the same subject."""
    rows, found = {}, {}
    for report in (load_report(Path(path).read_bytes()) for path in paths):
        rows |= {op.op: op for op in report.ops}
        found |= {op.op: [f for f in report.findings if f.op == op.op and f.kind == "incorrect"] for op in report.ops}
    causes = defaultdict(list)
    for finding in (finding for own in found.values() for finding in own):
        causes[finding.id].append(finding)
    totals = {
        "rules": sum(map(len, found.values())),
        "ops": sum(map(bool, found.values())),
        "causes": len(causes),
        "checked": sum(op.not_checked is None for op in rows.values()),
        "cases": sum(op.cases for op in rows.values()),
    }
    print(HEADER.format(**totals, **vars(report.run)))
    for findings in sorted(causes.values(), key=lambda own: min(map(likelihood, own))):
        print(row(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
