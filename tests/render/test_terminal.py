import io
import re

import pytest
from rich.console import Console

from shardbot.render.terminal import print_report
from tests.render.reports import finding, op, report, report_saying


def printed(given, **options):
    console = Console(file=io.StringIO(), width=60)
    print_report(given, console, **options)
    return console.file.getvalue()


def test_the_table_has_the_columns_and_the_total_of_pytorchs_validator():
    name = "aten._scaled_dot_product_efficient_attention_backward.default"
    output = printed(report(ops=[op(missing=2), op(name, correct=5), op("aten.mm.out", not_checked="needs CUDA")]))
    assert re.search(r"^Op +Correct +Incorrect +Missing +Time", output, re.MULTILINE)
    assert re.search(rf"^{name} +5 \(−7\) +1 \(\+1\) +0 ", output, re.MULTILINE)
    assert re.search(r"^aten.mm.out +- +- +- ", output, re.MULTILINE)
    assert re.search(r"^Total +17 +2 +2 ", output, re.MULTILINE)
    assert "aten.mm.out: needs CUDA" in output


def test_a_cause_is_printed_once_with_its_source_line_and_the_verdict_comes_last():
    output = printed(report(finding(), finding(op="aten.cumsum_.default")))
    assert output.count("rule at torch/distributed/tensor/_ops/_math_ops.py:412") == 1
    assert output.splitlines()[-1] == "Blocked: this PR adds 2 incorrect sharding rules, in cumsum and cumsum_"


@pytest.mark.parametrize(("repros", "scripts"), [(0, 0), (1, 2), (-1, 3)])
def test_repros_are_counted_for_each_op_and_are_not_wrapped(repros, scripts):
    script = f"print({'1 + ' * 40}1)\n"
    findings = [finding(repro=script), finding(repro=script, rule="R -> R"), finding(repro=script, op="aten.mm.out")]
    assert printed(report(*findings), repros=repros).count(script) == scripts


def test_incorrect_only_leaves_out_missing_rules():
    given = report(finding(kind="missing", blocking=False, rule="P(avg) -> P(avg)"))
    assert "P(avg)" in printed(given)
    assert "P(avg)" not in printed(given, incorrect_only=True)


def test_text_from_a_pr_cannot_drive_the_terminal():
    output = printed(report_saying("\x1b[2J[/bold][link=x]:smile:\x07"), repros=-1)
    assert not re.search("[\x1b\x07]", output)
    assert "[/bold][link=x]:smile:" in output
