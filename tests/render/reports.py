"""Reports to render."""

from dataclasses import replace

from shardbot.gate.waivers import Fault, Waiver
from shardbot.render.wording.context import CommentContext
from shardbot.reports.verdict import decide
from shardbot_validator.protocol.report import Effort, Report, Run
from shardbot_validator.protocol.report.findings import (
    Collective,
    Counterexample,
    Counts,
    Finding,
    Operand,
    OpResult,
    RuleChange,
    SourceLine,
)
from shardbot_validator.protocol.report.grid import Cell
from shardbot_validator.protocol.report.xfails import XfailFlip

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
LINEAR = ["P(sum) -> P(sum)", "P(avg) -> P(avg)"]
GATHER, REDUCE = Collective(kind="all-gather", elements=4), Collective(kind="all-reduce", elements=1)
PATCH = '--- a/t.py\n+++ b/t.py\n@@ -1,2 +1 @@\n fails = {\n-    xfail("nansum"),\n'
FLIP = XfailFlip(
    test="TestOps::test_nansum", op="nansum", kind="unexpected_success", change="new", why="its rule changed"
)
GRID = [
    Cell(inputs=["S(0)"], outputs="S(0)", status="incorrect", base_status="communicates"),
    Cell(inputs=["P(sum)"], outputs="P(sum)", status="correct", base_status="correct"),
]


def op(name="aten.cumsum.default", **fields):
    usual = {"correct": 12, "correct_rules": LINEAR, "cases": 40, "why": "it uses a helper", "grid": GRID}
    return OpResult(op=name, **usual | {"base": Counts(correct=12, correct_rules=LINEAR)} | fields)


def moved(name, before, after, **fields):
    """An op whose own rule changed, from one list of correct rules to another."""
    base = Counts(correct=4 * len(before), correct_rules=before)
    usual = {"correct": 4 * len(after), "correct_rules": after, "base": base, "why": "its rule changed", "grid": []}
    return op(name, **usual | fields)


def change(kind, rule="P(sum) -> P(sum)", op="aten.cat.default", **fields):
    return RuleChange(**{"id": "10c0de", "op": op, "rule": rule, "change": kind} | fields)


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
    usual = {"run": run, "ops": [op(incorrect=sum(f.kind == "incorrect" and f.change != "fixed" for f in findings))]}
    return decide(Report(verdict="pass", findings=list(findings), **usual | fields))


def waiving(*blockers):
    return CommentContext(waivers=(Waiver(by="maintainer", reason="known", covers=tuple(map(Fault.of, blockers))),))


def blocked():
    """A PR that breaks one op, and gains, loses and changes rules of others."""
    wrong = [f"S({dim}) -> P(max), P(max)" for dim in range(3)] + ["[S(0), R] -> [P(max), R], [P(max), R]"]
    operand = Operand(name="x", shape=[2], dtype="int64", placement="S(0)", value="[0, 1]", pieces=["[0]", "[1]"])
    example = replace(
        EXAMPLE, call="torch.max(x, 0).indices", inputs=[operand], expected="1", actual="0", actual_pieces=["0", "0"]
    )
    gained = [f"S({dim}), S({dim}) -> S({dim})" for dim in range(2)]
    linear = [f"P({name}), P({name}) -> P({name})" for name in ("sum", "avg")]
    return report(
        *(finding(op="aten.max.dim", rule=rule, detail="wrong indices", example=example) for rule in wrong),
        finding(
            id="01d",
            op="aten.cat.default",
            rule="R, P(sum) -> P(sum)",
            change="existing",
            blocking=False,
            detail="wrong dtype",
        ),
        missing("S(1) -> S(1)", op="aten.cat.default", change="existing"),
        ops=[
            moved("aten.max.dim", LINEAR, LINEAR, incorrect=4, grid=GRID),
            moved("aten.select_scatter.default", [], gained + linear),
            moved("aten.cat.default", gained + linear[:1], gained),
            moved("aten.any.dim", LINEAR, LINEAR),
        ],
        rule_changes=[
            *(change("gained", rule, "aten.select_scatter.default", positions=["before dim"]) for rule in gained),
            *(change("gained", rule, "aten.select_scatter.default") for rule in linear),
            change("lost", linear[0], after=[REDUCE, REDUCE]),
            *(
                change(
                    "communication",
                    f"S({dim}) -> R",
                    "aten.any.dim",
                    positions=["at dim"],
                    before=[GATHER],
                    after=[REDUCE],
                )
                for dim in range(2)
            ),
        ],
        effort=Effort(changed_lines=16, cases=1840, planned_cases=1840),
        unreached_lines=[replace(RULE_LINE, line=line) for line in (420, 421)],
    )


def missing(rule, **fields):
    bare = {"id": "abc123", "kind": "missing", "blocking": False, "detail": "", "example": None, "repro": None}
    return finding(rule=rule, **bare | fields)


def refusal(rule="S(0) -> ?", **fields):
    return missing(rule, **{"id": "def456", "kind": "refuses", "detail": "RuntimeError: no strategy"} | fields)


def clean_and_wide():
    ops = [op(f"aten.operator_{number}.default", why=f"it uses helper_{number}", grid=[]) for number in range(310)]
    ops += [op(f"aten.unlucky_{number}.default", not_checked=f"reason {number % 5}") for number in range(12)]
    old = [finding(id=f"old{n}", op=row.op, change="existing", blocking=False) for n, row in enumerate(ops[:90])]
    return report(
        *old,
        ops=[op("dtensor.redistribute", grid=[]), *ops],
        effort=Effort(changed_lines=3, cases=6200, planned_cases=228_000, subjects_left=40),
        notes=["The build is a nightly."],
        xfails_not_checked="there is no test file",
    )


def wide_loss():
    """300 ops lose the same rules, and each tenth gains one of its own."""
    names, lost = [f"aten.operator_{number}.default" for number in range(300)], ["P(max) -> P(max)", "P(min) -> P(min)"]
    changes = [change("lost", rule, name, id=name, after=[REDUCE]) for name in names for rule in lost]
    changes += [change("gained", f"R -> S({number})", name) for number, name in enumerate(names[::10])]
    return report(ops=[moved(name, LINEAR + lost, LINEAR) for name in names], rule_changes=changes)


def other_subjects():
    """A gradient on a mesh of three dims, a parallel style, and a new guard."""
    placement = "[S(0), R, P(sum)]"
    weight = Operand(name="w", shape=[1], dtype="bfloat16", placement="plain", value="[2.]", pieces=[])
    x = Operand(
        name="x", shape=[2], dtype="float32", placement=placement, value="[1., 2.]", pieces=["[.5]"] * 4 + ["[1.]"] * 4
    )
    example = replace(
        EXAMPLE,
        call="y = x.to_local() * w; y.sum().backward(); x.grad",
        mesh=[2, 2, 2],
        inputs=[x, weight],
        actual_pieces=["[1.]"] * 8,
    )
    guard = "cannot guard on u0 < 4"
    return report(
        finding(
            op="dtensor.gradients", rule=f"{placement}, plain -> {placement}", example=example, detail="wrong gradient"
        ),
        finding(id="5717e", op="dtensor.parallel_styles", rule="ColwiseParallel: R -> S(1)", rarity=1),
        refusal(op="dtensor.compile", detail=guard, source=SourceLine("torch/distributed/tensor/_utils.py", 77)),
        ops=[
            op(f"dtensor.{name}", incorrect=int(name != "compile"))
            for name in ("gradients", "parallel_styles", "compile")
        ],
        rule_changes=[change("raises", "S(0) -> S(0)", "dtensor.compile", error=guard)],
    )


def validated():
    rules = [f"S({dim}) -> S({dim})" for dim in range(3)] + ["[S(0), S(1)] -> [S(0), S(1)]", *LINEAR]
    return report(
        *(finding(rule=f"P({name}) -> P({name})", change=None, blocking=False) for name in ("max", "min")),
        finding(id="71e5", rule="S(3) -> R", change=None, blocking=False, needs="ties"),
        missing("R -> S(0)", change=None, condition="for finite values"),
        refusal(op="aten.amax.out", change=None),
        ops=[
            op(correct_rules=rules, incorrect=3, missing=1, base=None, why=None, grid=[]),
            op(
                "aten.amax.out",
                correct=0,
                correct_rules=[],
                base=None,
                why=None,
                grid=[],
                not_checked="DTensor refuses every case",
            ),
        ],
        command="validate",
    )


def traced():
    faults = [
        finding(id=name, op=f"aten.{name}.default", change=None, rarity=rarity, source=SourceLine("train.py", line))
        for name, rarity, line in (("mse_loss_backward", 5, 31), ("add", 0, 40))
    ]
    ops = [op(fault.op, incorrect=1, base=None, why=None, grid=[]) for fault in faults]
    return replace(report(*faults, ops=ops), run=Run(command="trace", torch="2.16.0"), verdict="fail")


def two_builds():
    return replace(blocked(), run=Run(command="diff", base="2.15.0+cpu", head="2.16.0+cpu", torch="2.16.0+cpu"))


def report_saying(text):
    """A report with `text` in every string that a PR's code can choose."""
    operand = Operand(name=text, shape=[1], dtype=text, placement=text, value=text, pieces=[text, text])
    example = Counterexample(
        call=text, mesh=[2], inputs=[operand], expected=text, actual=text, actual_pieces=[text, text], size=1
    )
    source = SourceLine(text, 1)
    said = finding(id=text, op=text, rule=text, detail=text, source=source, example=example, repro=text, condition=text)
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
        rule_changes=[
            RuleChange(
                id=text,
                op=text,
                rule=text,
                change=kind,
                blocking=True,
                error=text,
                after=[Collective(kind=text, elements=1)],
            )
            for kind in ("gained", "lost", "raises", "communication")
        ],
        ops=[
            op(text, why=text, source=source, grid=grid, correct_rules=[text, f"{text}: R -> S(0)"]),
            op(f"{text}3", not_checked=text),
        ],
        undecided_because=text,
        unreached_lines=[source],
        uncovered_files=[text],
        notes=[text],
        xfails_not_checked=text,
        xfail_patch=text,
    )


def whole_registry(size=1400):
    names = [f"aten.operator_{number}.default" for number in range(size)]
    placements = ["R", "S(0)", "S(1)", "P(sum)", "P(avg)", "P(max)"]
    grid = [Cell(inputs=[a, b], outputs=a, status="correct") for a in placements for b in placements]
    findings = [finding(id=f"{n:06x}", op=name, repro="# a line\n" * 200) for n, name in enumerate(names[::4])]
    findings += [finding(id=f"old{n}", op=name, change="existing", blocking=False) for n, name in enumerate(names)]
    rules = [f"{a}, {b} -> {a}" for a in placements for b in placements]
    changes = [change("lost", rules[number % 36], name) for number, name in enumerate(names)]
    ops = [op(name, why=f"it reaches {name}", grid=grid, correct_rules=rules) for name in names]
    return report(*findings, ops=ops, rule_changes=changes)


def of_every_kind():
    return {
        "blocked": blocked(),
        "blocked with xfails": replace(blocked(), xfails=[FLIP], xfail_patch=PATCH),
        "clean": clean_and_wide(),
        "wide loss": wide_loss(),
        "blocking loss": report(rule_changes=[change("lost", blocking=True)]),
        "excused": report(finding(blocking=False, excuse="the plain kernel disagrees with itself")),
        "migration": report(ops=[moved("aten.cat.default", LINEAR, LINEAR)]),
        "undecided": report(ops=[], undecided_because="shardbot needs updating: `op_strategy_funcs` has moved"),
        "other subjects": other_subjects(),
        "validate": validated(),
        "trace": traced(),
        "two builds": two_builds(),
    }
