"""What an author is told of a fix, a failed fix, DTensor's decision and a changed rule."""

import ast
import re
from dataclasses import replace

import pytest

from shardbot.render.github.comment import headline, render_comment
from shardbot.render.wording.regression_tests import render_tests
from shardbot.reports.verdict import decide, with_the_patch_applied
from shardbot_validator.protocol.report.findings import Decision, Move, RegressionTest
from shardbot_validator.protocol.report.grid import Cell
from shardbot_validator.protocol.report.xfails import XfailDetails, XfailEdit
from tests.render.reports import EXAMPLE, FLIP, GATHER, PATCH, change, finding, op, report

TEST = RegressionTest(imports=["from math import inf"], world_size=2, body="self.assertEqual(inf, 1)")
FIXED = finding(change="fixed", blocking=False, test=TEST)
LEFT = finding(change="existing", blocking=False, still_wrong=True, rule="S(1) -> S(1)", test=TEST)
HANG = "raises on some ranks only, which hangs a real job: RuntimeError: empty"


def unfolded(shown):
    return re.sub(r"(?s)<details>.*?</details>", "", render_comment(shown))


@pytest.mark.parametrize(
    ("shown", "start"),
    [
        (report(FIXED), "Fixes wrong values in cumsum; no new incorrect results, no rule lost"),
        (report(LEFT), "No new incorrect results, but cumsum is still wrong"),
        (report(FIXED, LEFT), "Fixes wrong values in cumsum; cumsum is still wrong in other cases; no new"),
        (report(replace(LEFT, needs="ties")), "No new incorrect results, no rule lost"),
        (report(replace(FIXED, needs="ties")), "Fixes wrong values in cumsum, in special cases"),
        (report(FIXED, finding()), "Blocked: cumsum now gives wrong values"),
        (
            report(finding(kind="refuses", blocking=False, detail=HANG)),
            "No new incorrect results, but cumsum can now hang",
        ),
        (
            report(
                rule_changes=[change(kind, op="aten.cumsum.default", in_some_calls=True) for kind in ("raises", "lost")]
            ),
            "No new incorrect results, but cumsum now raises on some inputs and loses a rule in some calls",
        ),
    ],
)
def test_the_headline_says_what_happened(shown, start):
    assert headline(shown).startswith(start)


def test_a_fault_that_is_left_is_in_the_open_and_a_fix_brings_its_test_in_a_fold():
    assert "#### Still wrong, as at the base\n**`cumsum`: `S(1) → S(1)`**" in unfolded(report(LEFT))
    assert "@with_comms" in render_comment(report(FIXED)) and "@with_comms" not in unfolded(report(FIXED))


def test_inputs_that_were_redistributed_are_not_put_as_a_rule():
    decision = Decision(moves=[Move(name="a", before="S(0)", after="R")], ran="R -> R", is_a_view_of_a_copy=True)
    comment = unfolded(report(finding(rule="S(0) -> R", example=replace(EXAMPLE, decision=decision))))
    assert "**`cumsum` on `S(0)`**" in comment
    assert "redistributed `a` from `S(0)` to `R`, and then ran `R → R`, so the view is of a copy." in comment


def test_a_program_keeps_its_indentation():
    lines = ["for batch in a:", "    y = model(batch)", "    y.backward()", "return model.weight.grad"]
    assert "\n".join(lines) in unfolded(report(finding(example=replace(EXAMPLE, lines=lines))))


def test_a_gain_has_its_condition_and_its_backward_and_a_loss_its_repro():
    gained = change(
        "gained", "S(1) -> P(sum)", "aten.pdist.default", condition="p == 1", backward_lacks="aten.b.default"
    )
    shown = report(rule_changes=[gained, change("lost", after=[GATHER], repro="print('COMMUNICATES')")])
    assert "+   S(1) → P(sum)   only for p == 1" in unfolded(shown)
    assert "The backward of `pdist` raises: `b` has no rule." in unfolded(shown)
    assert "print('COMMUNICATES')" in render_comment(shown)


def test_an_op_that_has_lost_its_strategy_takes_one_line():
    error = "NotImplementedError: Operator aten.cat.default has no strategy."
    changes = [change("raises", f"{own} -> {own}", error=error) for own in ("R", "S(0)", "P(sum)")]
    row = op("aten.cat.default", grid=[Cell(inputs=["R"], outputs="?", status="refuses")])
    assert "  cat\n-   any placements   now raises NotImplementedError: the op has no strategy\n```" in unfolded(
        report(ops=[row], rule_changes=changes)
    )


def test_the_file_of_tests_has_the_faults_brought_and_fixed_under_names_that_are_safe():
    odd = finding(id="0dd", op='aten.x"""\nimport os.default', detail="a\nb", test=replace(TEST, world_size=4))
    module = ast.parse(render_tests(report(FIXED, LEFT, finding(test=TEST), odd)))
    classes = {node.name: [own.name for own in node.body[2:]] for node in module.body if isinstance(node, ast.ClassDef)}
    assert classes == {
        "DistRegression2RanksTest": ["test_cumsum_shard_0", "test_cumsum_shard_0_case_2"],
        "DistRegression4RanksTest": ["test_x_import_os_shard_0"],
    }
    assert not ast.parse(render_tests(report(LEFT))).body


EDITS = [
    XfailEdit(op="nansum", set="no_strategy", action="remove", passing=["TestLocalDTensorOpsCPU::test"]),
    XfailEdit(op="nansum", set="dde", action="add", failing=["TestUnbackedDTensorOpsCPU::test"], guard="u0 < 4"),
]
PATCHED = report(xfails=[FLIP], xfail_patch=PATCH, xfail_details=XfailDetails(edits=EDITS))


def test_each_xfail_edit_says_why_it_is_made():
    assert (
        "**remove** from `no_strategy`, since it passes in Local<br>"
        "**add** to `dde`, since it still fails in Unbacked: cannot guard on `u0 < 4`"
    ) in unfolded(PATCHED)


def test_once_the_patch_is_applied_only_what_it_left_needs_updating():
    applied = with_the_patch_applied(decide(PATCHED, xfails_block=True), xfails_block=True)
    assert applied.verdict == "pass" and not re.search("to update|need updating|git apply", render_comment(applied))
    left = with_the_patch_applied(replace(PATCHED, xfails=[FLIP, replace(FLIP, op="mm")]), xfails_block=True)
    assert headline(left) == "Blocked: xfail entries need updating"
