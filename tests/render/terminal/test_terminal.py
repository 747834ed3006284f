import io
import re

import pytest
from rich.console import Console

from shardbot.render.terminal.report import print_report
from tests.render import reports
from tests.render.reports import finding, op, report, report_saying


def printed(given, **options):
    console = Console(file=io.StringIO(), width=60)
    print_report(given, console, **options)
    return console.file.getvalue()


def test_the_table_has_the_columns_and_the_total_of_pytorchs_validator():
    name = "aten._scaled_dot_product_efficient_attention_backward.default"
    output = printed(
        report(
            ops=[
                op(incorrect=1, missing=2),
                op(name, correct=5, incorrect=1),
                op("aten.mm.out", not_checked="needs CUDA"),
            ]
        )
    )
    assert re.search(r"^Op +Correct +Incorrect +Missing +Time", output, re.MULTILINE)
    assert re.search(rf"^{name} +5 \(−7\) +1 \(\+1\) +0 ", output, re.MULTILINE)
    assert re.search(r"^aten.mm.out +- +- +- ", output, re.MULTILINE)
    assert re.search(r"^Total +17 +2 +2 ", output, re.MULTILINE)
    assert "aten.mm.out: needs CUDA" in output


def test_a_cause_is_printed_once_with_its_source_line_and_the_verdict_comes_last():
    output = printed(report(finding(), finding(op="aten.cumsum_.default")))
    assert output.count("at torch/distributed/tensor/_ops/_math_ops.py:412") == 1
    assert output.splitlines()[-1] == "Blocked: cumsum and cumsum_ now give wrong values"


@pytest.mark.parametrize(("repros", "scripts"), [(0, 0), (1, 2), (-1, 3)])
def test_repros_are_counted_for_each_op_and_are_not_wrapped(repros, scripts):
    script = f"print({'1 + ' * 40}1)\n"
    findings = [finding(repro=script), finding(repro=script, rule="R -> R"), finding(repro=script, op="aten.mm.out")]
    assert printed(report(*findings), repros=repros).count(script) == scripts


def test_incorrect_only_leaves_out_missing_rules():
    given = report(finding(kind="missing", blocking=False, rule="P(avg) -> P(avg)"))
    assert "P(avg)" in printed(given)
    assert "P(avg)" not in printed(given, incorrect_only=True)


def test_a_counterexample_shows_dtype_shares_and_the_results_placement_and_rule_changes_are_listed():
    assert """
      x = [0, 1], int64, as S(0)
        the ranks hold [0] | [1]
      expected 1
      got      0 as P(max)
        the ranks hold 0 | 0
""" in (output := printed(reports.blocked()))
    assert "  cat\n    - P(sum), P(sum) → P(sum)   now needs 2 all-reduces\n" in output


def test_validate_lists_correct_rules_and_its_sections_count_as_its_headline_does():
    output = printed(reports.validated())
    assert "  aten.cumsum.default\n    S(d) → S(d)\n    P(sum/avg) → P(sum/avg)\n" in output
    assert re.search(
        r"special cases \(1 rule\).*Incorrect \(2 rules, 1 cause\).*^Total +12 +3 +1 ", output, re.S | re.M
    )
    assert output.splitlines()[-1] == "2 incorrect rules, in cumsum; 1 more in special cases"


def test_a_wide_diff_leaves_level_rows_out_of_the_table_but_not_out_of_its_total():
    output = printed(reports.clean_and_wide())
    assert re.search(r"^311 ops with the base's counts", output, re.MULTILINE)
    assert re.search(rf"^Total +{311 * 12} ", output, re.MULTILINE)


def test_text_from_a_pr_cannot_drive_the_terminal():
    output = printed(report_saying("\x1b[2J[/bold][link=x]:smile:\x07"), repros=-1)
    assert not re.search("[\x1b\x07]", output)
    assert "[/bold][link=x]:smile:" in output
