"""Reports to render."""

from dataclasses import replace

from shardbot.review.verdict import decide
from shardbot_validator.report import Report, Run
from shardbot_validator.report.rules import Cell, Counterexample, Counts, Finding, Operand, OpResult, SourceLine

RULE_LINE = SourceLine("torch/distributed/tensor/_ops/_math_ops.py", 412)
EXAMPLE = Counterexample(
    call="aten.cumsum.default(a, -1)",
    mesh=[2],
    inputs=[Operand(name="a", shape=[2], dtype="float32", placement="S(0)", value="[1., 2.]", pieces=["[1.]", "[2.]"])],
    expected="[1., 3.]",
    actual="[1., 2.]",
    actual_pieces=["[1.]", "[2.]"],
    size=2,
)
GRID = [
    Cell(inputs=["S(0)"], outputs="S(0)", status="incorrect", base_status="communicates"),
    Cell(inputs=["P(sum)"], outputs="P(sum)", status="correct", base_status="correct"),
]


def op(name="aten.cumsum.default", **fields):
    usual = {"correct": 12, "incorrect": 1, "base": Counts(correct=12), "why": "its rule changed", "grid": GRID}
    return OpResult(op=name, **usual | fields)


def finding(**fields):
    usual = Finding(
        id="c0ffee",
        op="aten.cumsum.default",
        kind="incorrect",
        rule="S(0) -> S(0)",
        change="new",
        blocking=True,
        detail="wrong values",
        source=RULE_LINE,
        example=EXAMPLE,
        repro="import torch\nprint('MISMATCH')\n",
    )
    return replace(usual, **fields)


def report(*findings, command="diff", **fields):
    run = Run(command=command, base="e4f5a6b" + "0" * 33, head="a1b2c3d" + "0" * 33, torch="2.13.0", device="cpu")
    return decide(Report(verdict="pass", run=run, findings=list(findings), **{"ops": [op()]} | fields))


def report_saying(text):
    """A report with `text` in every string that a PR's code can choose."""
    operand = Operand(name=text, shape=[1], dtype=text, placement=text, value=text, pieces=[text, text])
    example = Counterexample(
        call=text, mesh=[2], inputs=[operand], expected=text, actual=text, actual_pieces=[text, text], size=1
    )
    source = SourceLine(text, 1)
    said = finding(id=text, op=text, rule=text, detail=text, source=source, example=example, repro=text)
    others = [
        replace(said, kind=kind, change=change, blocking=False)
        for kind in ("incorrect", "missing", "refuses", "unconfirmed")
        for change in ("new", "existing", "fixed")
    ]
    grid = [Cell(inputs=[text, text], outputs=text, status="incorrect")]
    return replace(
        report(
            said, replace(said, op=f"{text}2", rule=f"{text}2"), replace(said, blocking=False, needs="ties"), *others
        ),
        run=Run(command="diff", base=text, head=text, torch=text, device=text, profile=text),
        ops=[op(text, why=text, source=source, grid=grid), op(f"{text}3", not_checked=text)],
        undecided_because=text,
        unreached_lines=[source],
        uncovered_files=[text],
        notes=[text],
        xfails_not_checked=text,
        xfail_patch=text,
    )


def whole_registry(size=1300):
    names = [f"aten.operator_{number}.default" for number in range(size)]
    placements = ["R", "S(0)", "S(1)", "P(sum)", "P(avg)", "P(max)"]
    grid = [Cell(inputs=[a, b], outputs=a, status="correct") for a in placements for b in placements]
    findings = [finding(id=f"{n:06x}", op=name, repro="# a line\n" * 200) for n, name in enumerate(names[::4])]
    findings += [finding(id=f"old{n}", op=name, change="existing", blocking=False) for n, name in enumerate(names)]
    return report(*findings, ops=[op(name, why=f"it reaches {name}", grid=grid) for name in names])
