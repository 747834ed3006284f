import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from shardbot.gate.waivers import Fault, Waiver
from shardbot.render.github.comment import MARKER, render_comment, render_reply
from shardbot.render.wording.context import CommentContext
from shardbot_validator.protocol.report.findings import Counts
from tests.render import reports
from tests.render.reports import (
    EXAMPLE,
    FLIP,
    LINEAR,
    PATCH,
    change,
    finding,
    moved,
    op,
    refusal,
    report,
    report_saying,
    waiving,
)

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
KINDS = reports.of_every_kind()


def in_the_open(comment):
    return re.sub(r"<details>.*?</details>\n", "", comment, flags=re.DOTALL)


def test_a_blocked_pr_gets_its_counterexample_and_what_else_it_changes():
    assert in_the_open(render_comment(reports.blocked())) == (
        """<!-- shardbot -->
### ❌ Blocked: `max.dim` now gives wrong indices
Also, `cat` loses a rule; `any.dim` communicates differently; `select_scatter` gains rules.

**`max.dim`: `S(0) → P(max), P(max)`** and 3 more rules: wrong indices, from `_math_ops.py:412`. \
If it is intended: `@shardbot waive c0ffee <reason>`
| `torch.max(x, 0).indices` | Whole | Rank 0 | Rank 1 |
|:--|:--|:--|:--|
| `x`, int64, as `S(0)` | `[0, 1]` | `[0]` | `[1]` |
| Result, as `P(max)` | **`0`, expected `1`** | `0` | `0` |

#### What this PR changes
```diff
  cat
-   P(sum), P(sum) → P(sum)   now needs 2 all-reduces
  any.dim
!   S(dim) → R   an all-reduce of 1 element, in place of an all-gather of 4 elements
  select_scatter
+   S(d), S(d) → S(d)                     for d before dim
+   P(sum/avg), P(sum/avg) → P(sum/avg)
```
| Op | Correct rules | Incorrect | Missing |
|:--|--:|--:|--:|
| ❌ `max.dim` | 2 | **4 (+4)** | 0 |
| `select_scatter` | 4 (+4) | 0 | 0 |
| `cat` | 2 (−1) | 0 | 0 |

**Checked:** 14 of the 16 changed lines, by 1,840 cases from 4 ops. **Not reached:** `_math_ops.py:420-421`.
<sub>Head `a1b2c3d` against merge base `e4f5a6b` · torch 2.13.0 · cpu · seed 0 · 0 s · sampled, not proved · \
`R` replicated, `S(d)` sharded on dim d, `P(op)` pending reduction · more ops: `@shardbot validate squeeze`</sub>
"""
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_comment_is_short_and_is_read_as_the_markdown_it_is_meant_to_be(kind):
    comment = render_comment(KINDS[kind])
    assert kind == "validate" or len(in_the_open(comment).splitlines()) <= 30
    page = re.sub(r"<code.*?</code>", "", MARKDOWN.render(comment), flags=re.DOTALL)
    assert not re.search(r"\|:--|\*\*|###|(?<!\\)```", page)
    assert page.count("<table>") == len(re.findall(r"^\| ?:--", comment, flags=re.MULTILINE))


def test_a_clean_pr_takes_three_lines_however_wide_and_still_says_what_was_not_checked():
    comment = render_comment(reports.clean_and_wide())
    assert in_the_open(comment).splitlines() == [
        MARKER,
        "### ✅ No new incorrect results, no rule lost; 52 ops not checked",
        "**Checked:** all 3 changed lines, by a sample of 6,200 of the 228,000 cases from `redistribute` and 310 ops. "
        "**Not checked:** `unlucky_0`, `unlucky_5` and 1 more op (reason 0); 9 other ops; 40 ops beyond the budget; "
        "xfail entries.",
    ]
    assert len(comment) < 4000


def test_ops_with_the_same_changes_are_named_together():
    comment = render_comment(reports.wide_loss())
    assert "  operator_0, operator_1, operator_2 and 297 more ops\n-   P(max/min) → P(max/min) " in in_the_open(comment)
    assert "R → S(29)" in comment


def test_many_losses_do_not_hide_a_gain():
    lost = [change("lost", f"R -> S({dim}), P(sum)".replace("R", "R, " * dim + "S(0)")) for dim in range(40)]
    comment = in_the_open(render_comment(report(rule_changes=[*lost, change("gained", "P(max) -> P(max)")])))
    assert "+   P(max) → P(max)" in comment
    assert len(comment.splitlines()) <= 30


def test_an_op_that_had_no_rule_says_so_once():
    rules = ["R, R -> R", "S(0), S(0) -> S(0)", "S(0), R -> S(0)", "P(sum), R -> P(sum)"]
    comment = render_comment(report(rule_changes=[change("gained", rule, error="no strategy") for rule in rules]))
    assert (
        "  cat   (each raised before)\n+   S(0), S(0) → S(0)\n+   S(0), R → S(0)\n+   P(sum), R → P(sum)\n```"
        in comment
    )


def test_a_large_example_is_unfolded_only_if_it_blocks():
    large = replace(EXAMPLE, inputs=[replace(EXAMPLE.inputs[0], value=str([1.5] * 30))])
    assert "| Whole |" in in_the_open(render_comment(report(finding(example=large))))
    special = render_comment(report(finding(example=large, blocking=False, needs="ties")))
    assert "| Whole |" in special
    assert "| Whole |" not in in_the_open(special)


def test_a_migration_is_said_to_keep_every_rule_only_if_it_does():
    kept = moved("aten.cat.default", LINEAR, LINEAR)
    assert "This PR keeps every rule of `cat`." in render_comment(report(ops=[kept]))
    for harmed in (
        report(ops=[kept], rule_changes=[change("communication")]),
        report(finding(op=kept.op), ops=[kept]),
        report(ops=[moved("aten.cat.default", LINEAR, LINEAR[:1])]),
        report(ops=[replace(kept, not_checked="timed out")]),
    ):
        assert "keeps every rule" not in render_comment(harmed)


def test_a_fix_and_a_break_both_show_in_a_level_count():
    row = moved("aten.cumsum.default", ["S(0) -> S(0)"], ["S(1) -> S(1)"], incorrect=1)
    row = replace(row, base=replace(row.base, incorrect=1))
    given = report(finding(), finding(rule="S(1) -> R", change="fixed", blocking=False), ops=[row])
    assert "| ❌ `cumsum` | 1 (+1 −1) | **1 (+1 −1)** | 0 |" in render_comment(given)


def test_a_stored_report_without_rules_counts_cases_and_claims_nothing_of_lost_rules():
    comment = render_comment(report(ops=[op(correct_rules=[], base=Counts(correct=54))]))
    assert "| Op | Correct cases |" in comment
    assert "| `cumsum` | 12 (−42) | 0 | 0 |" in comment
    assert "no rule lost" not in comment


def test_findings_with_one_cause_are_one_entry_with_the_smallest_example():
    large = finding(op="aten.cummax.default", example=replace(EXAMPLE, call="the large call", size=99))
    comment = render_comment(report(large, finding(), finding(rule="S(1) -> S(1)", example=None, repro=None)))
    assert comment.count("| Whole |") == 1
    assert "the large call" not in comment
    assert "**`cumsum`: `S(0) → S(0)`** and 2 more rules (also in `cummax`)" in comment


def test_causes_are_ranked_by_rarity_and_those_of_a_trace_stay_in_order():
    rare, usual = finding(id="1", op="aten.abs.default", rarity=3), finding(id="2", op="aten.mse_loss.default")
    assert re.findall(r"^\*\*`(\w+)`", render_comment(report(rare, usual)), re.MULTILINE) == ["mse_loss", "abs"]
    assert re.findall(r"^\*\*`(\w+)`", render_comment(reports.traced()), re.MULTILINE) == ["mse_loss_backward", "add"]


@pytest.mark.parametrize("kind", ["trace", "two builds"])
def test_only_a_pr_is_called_one(kind):
    assert not re.search("this PR|@shardbot", render_comment(KINDS[kind]), re.IGNORECASE)


def test_long_results_are_cut_where_they_still_differ():
    zeros = "0.0, " * 200
    example = replace(EXAMPLE, expected=f"[{zeros}7.0, {zeros}0.0]", actual=f"[{zeros}9.0, {zeros}0.0]")
    assert re.search(r"`….*9\.0.*…`, expected `….*7\.0.*…`", render_comment(report(finding(example=example))))


def test_a_program_on_three_mesh_dims_shows_its_steps_its_plain_inputs_and_every_rank():
    comment = in_the_open(render_comment(reports.other_subjects()))
    assert "```python\ny = x.to_local() * w\ny.sum().backward()\nx.grad\n```\n| on a 2 × 2 × 2 mesh |" in comment
    assert "| Rank 7 (1, 1, 1) |" in comment
    assert "| `w`, bfloat16, a plain tensor |" in comment


def test_a_new_guard_is_unfolded_with_its_expression_and_line_and_shown_once():
    comment = render_comment(reports.other_subjects())
    assert "cannot guard on u0 &lt; 4, at `_utils.py:77`" in in_the_open(comment)
    assert comment.count("cannot guard") == 1


def test_a_case_that_now_raises_is_shown_once():
    raises = change("raises", "S(0) -> S(0)", "aten.cumsum.default", error="RuntimeError: no strategy")
    comment = render_comment(report(refusal(), rule_changes=[raises]))
    assert comment.count("no strategy") == 1
    assert "-   S(0) → S(0)   now raises RuntimeError: no strategy" in in_the_open(comment)


def test_an_excused_fault_is_at_the_top_with_its_true_cause():
    first = render_comment(KINDS["excused"]).splitlines()[2]
    assert first.endswith("**Does not block:** the plain kernel disagrees with itself.")


def test_a_waiver_shows_who_and_why_and_clears_only_its_own_finding():
    comment = render_comment(report(finding(), finding(id="other", op="aten.mm.default")), waiving(finding()))
    assert "### ❌ Blocked: `mm` now gives wrong values" in comment
    assert "**Waived** by `maintainer`: known." in comment
    assert "waive c0ffee" not in comment


def test_a_lost_rule_that_blocks_says_how_to_waive_it_and_then_who_did():
    given = KINDS["blocking loss"]
    assert "`@shardbot waive ID <reason>`, with `10c0de` for `cat` (lost)." in render_comment(given)
    waived = render_comment(given, waiving(*given.rule_changes))
    assert "**Waived** by `maintainer`: known." in waived
    assert "10c0de" not in waived


def test_old_faults_fold_away_while_fixes_refusals_and_gaps_stay_in_the_open():
    findings = [
        finding(op="aten.old.default", change="existing", blocking=False),
        finding(op="aten.mended.default", change="fixed", blocking=False),
        refusal(op="aten.refusing.default"),
        finding(op="aten.doubtful.default", kind="unconfirmed", blocking=False),
    ]
    gaps = {"unreached_lines": [reports.RULE_LINE], "uncovered_files": ["aten/a.cpp"]}
    comment = render_comment(report(*findings, ops=[op(), op("aten.slow.out", not_checked="timed out")], **gaps))
    for folded in ("`old`", "`doubtful`"):
        assert folded in comment
        assert folded not in in_the_open(comment)
    for seen in ("`mended`", "no strategy", "`slow.out` (timed out)", "**Not reached:**", "aten/a.cpp"):
        assert seen in in_the_open(comment)


def test_xfail_edits_are_unfolded_where_there_is_room_and_never_lost():
    assert "Xfail entries to update" in in_the_open(render_comment(report(xfails=[FLIP], xfail_patch=PATCH)))
    assert PATCH in render_comment(KINDS["blocked with xfails"])


def test_validate_lists_correct_rules_conditions_and_an_overload_that_always_raises():
    comment = render_comment(reports.validated())
    assert "cumsum\n  S(d) → S(d)\n  P(sum/avg) → P(sum/avg)\n```" in comment
    assert "- `cumsum`: `R → S(0)` (for finite values)." in comment
    assert "#### Raises an error\n- `amax.out`" in comment
    assert "Not checked" not in comment


def test_a_reply_has_no_marker_and_shows_unchanged_ops_and_their_rules():
    reply = render_reply(report())
    assert MARKER not in reply
    assert "| `cumsum` | 2 | 0 | 0 |" in in_the_open(reply)
    assert "P(sum/avg) → P(sum/avg)" in in_the_open(reply)


def test_the_whole_registry_fits_and_says_what_was_cut():
    comment = render_comment(reports.whole_registry(), CommentContext(details_url="https://bot.example/r/1"))
    assert len(comment) < 60_000
    assert len(in_the_open(comment).splitlines()) <= 30
    rows = len(re.findall(r"^\| .*`operator", comment, flags=re.MULTILINE))
    assert f"And {1400 - rows:,} more ops, in the [full report](https://bot.example/r/1)" in comment
    assert comment.count("<details>") == comment.count("</details>")


@pytest.mark.parametrize("character", "`<&\x00@a")
def test_endless_strings_fit(character):
    assert len(render_comment(report_saying(character * 70_000))) < 60_000


@pytest.mark.parametrize(
    "text", ["@all <img src=x> [a](http://b) #1 www.c.d", "`\n```\n</details>\n# @all |\n<img src=x>", MARKER]
)
def test_text_from_a_pr_stays_text(text):
    context = CommentContext(
        waivers=(Waiver(by=text, reason=text, covers=tuple(map(Fault.of, report_saying(text).findings))),)
    )
    for comment in (
        render_comment(report_saying(text), context).removeprefix(MARKER),
        render_reply(report_saying(text)),
    ):
        page = re.sub(r"<code.*?</code>", "", MARKDOWN.render(comment), flags=re.DOTALL)
        assert not re.search(r"<(a|img|h1)\b|@all|#1|://|www\.", page)
        assert page.count("<details>") == page.count("</details>")
        assert MARKER not in comment
