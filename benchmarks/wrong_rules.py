"""A report's incorrect rules as a Markdown page, a row per cause: `python -m benchmarks.wrong_rules REPORT`."""

import sys
from collections import defaultdict
from pathlib import Path

from shardbot.render.text import code_cell, inline
from shardbot.review.reports import load_report
from shardbot_validator.report.rules import Finding

HEADER = """\
# Wrong rules in torch {torch}

{rules:,} incorrect rules in {ops} of {checked:,} checked overloads, as {causes} causes.
Each was confirmed on real gloo ranks ({device}, seed {seed}).
A cause is a rule function with a symptom, so one bug can have several rows. A row shows its smallest case.
Those marked "needs" show only with such values. The report has every rule, with its repro. To write this page:

```sh
shardbot validate --all-registered --python PYTHON_WITH_THAT_TORCH --json report.json
python -m benchmarks.wrong_rules report.json > docs/wrong-rules.md
```

| Rule's source | Overloads | Rules | Smallest case | Placements | Fault |
|:--|--:|--:|:--|:--|:--|"""


def row(findings: list[Finding]) -> str:
    first = min(findings, key=lambda finding: finding.example.size)
    source = f"{Path(first.source.path).name}:{first.source.line}" if first.source else "decomposition"
    fault = first.detail.partition(" (")[0] + (f"; needs {first.needs}" if first.needs else "")
    call = code_cell(first.example.call.replace("aten.", ""), 110)
    counts = f"{len({finding.op for finding in findings})} | {len(findings)}"
    return f"| {code_cell(source)} | {counts} | {call} | {code_cell(first.rule, 60)} | {inline(fault)} |"


def main(path: str) -> None:
    report = load_report(Path(path).read_bytes())
    incorrect = [finding for finding in report.findings if finding.kind == "incorrect"]
    causes = defaultdict(list)
    for finding in incorrect:
        causes[finding.id].append(finding)
    totals = {"rules": len(incorrect), "ops": len({finding.op for finding in incorrect}), "causes": len(causes)}
    print(HEADER.format(**totals, **vars(report.run), checked=sum(op.not_checked is None for op in report.ops)))
    for findings in sorted(causes.values(), key=lambda found: (found[0].needs is not None, found[0].op)):
        print(row(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
