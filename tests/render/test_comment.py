import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from shardbot.gate.waivers import Fault, Waiver
from shardbot.render.comment import MARKER, headline, render_comment, render_reply
from shardbot.render.context import CommentContext
from shardbot_validator.report.rules import Counts
from shardbot_validator.report.xfails import XfailDetails, XfailFlip
from tests.render.reports import EXAMPLE, RULE_LINE, finding, op, report, report_saying, whole_registry

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
WAIVED = CommentContext(
    waivers=(Waiver(by="maintainer", reason="fixed by the next PR", covers=(Fault.of(finding()),)),)
)
FLIP = XfailFlip(test="TestOps::test_nansum", kind="unexpected_success", change="new")
ADDS = "this PR adds 1 incorrect sharding rule, in cumsum"


def in_the_open(comment):
    return re.sub(r"<details>.*?</details>", "", comment, flags=re.DOTALL)


def test_a_blocked_pr_gets_the_rule_its_smallest_case_its_line_and_how_to_waive_it():
    assert render_comment(report(finding())) == (
        """<!-- shardbot -->
### ❌ Blocked: this PR adds 1 incorrect sharding rule, in `cumsum`

| Op | Correct | Incorrect | Missing |
|:--|--:|--:|--:|
| ❌ `cumsum` | 12 | **1 (+1)** | 0 |

**`cumsum`: `S(0) → S(0)`** is incorrect: wrong values.
- Smallest case found: `aten.cumsum.default(a, -1)` on 2 ranks, with `a = [1., 2.]` as `S(0)`.
- Expected `[1., 3.]`, got `[1., 2.]`.
- Rule: `torch/distributed/tensor/_ops/_math_ops.py:412`
- If this is intended, a maintainer can comment `@shardbot waive c0ffee <reason>`

<details><summary>Reproduce</summary>

```python
import torch
print('MISMATCH')
```
</details>

<details><summary>Why these ops were chosen</summary>

- `cumsum`: its rule changed.
</details>

<sub>Head `a1b2c3d` against base `e4f5a6b` · torch 2.13.0 · cpu · seed 0 · 0 s · sampled, not proved · `R` replicated, \
`S(d)` sharded on dim d, `P(op)` pending reduction · more ops: `@shardbot validate squeeze`</sub>
"""
    )


@pytest.mark.parametrize(
    ("given", "context", "title"),
    [
        (report(), {}, "No new incorrect sharding rules, no xfail edits needed"),
        (report(xfails_not_checked="no test file"), {}, "No new incorrect sharding rules"),
        (report(xfail_details=XfailDetails(ops_not_run=["sum"])), {}, "No new incorrect sharding rules"),
        (report(xfails=[FLIP]), {}, "No new incorrect sharding rules; xfail entries need updating"),
        (replace(report(xfails=[FLIP]), verdict="fail"), {}, "Blocked: xfail entries need updating"),
        (report(finding()), {}, f"Blocked: {ADDS}"),
        (report(finding()), {"advisory": True}, f"Would block: {ADDS}"),
        (report(finding()), {"waivers": WAIVED.waivers}, f"Waived: {ADDS}, no xfail edits needed"),
        (report(finding(blocking=False, needs="ties")), {}, f"Not blocking: {ADDS}, no xfail edits needed"),
        (report(), {"held_by": (7,)}, "Blocked: held by #7, lower in this stack"),
        (report(ops=[], undecided_because="no import"), {}, "Not validated: no sharding rules were checked"),
        (report(ops=[op(not_checked="needs CUDA")], xfails_not_checked="no"), {}, "No sharding rules were checked"),
        (
            report(ops=[op(), op("aten.mm.default", not_checked="crashed")], command="validate"),
            {},
            "No incorrect sharding rules in the 1 of 2 ops checked",
        ),
        (report(finding(change=None, blocking=False), command="validate"), {}, "1 incorrect sharding rule, in cumsum"),
    ],
)
def test_the_headline_claims_no_more_than_was_checked(given, context, title):
    assert headline(given, CommentContext(**context)) == title


def test_findings_with_one_cause_are_one_entry_with_the_smallest_example():
    large = finding(op="aten.cummax.default", example=replace(EXAMPLE, call="the large call", size=99))
    comment = render_comment(report(large, finding(), finding(rule="S(1) -> S(1)", example=None, repro=None)))
    assert comment.count("Smallest case found") == 1
    assert "the large call" not in comment
    assert "Also `S(1) → S(1)`. Also in `cummax`." in comment


def test_a_waiver_shows_who_and_why_and_clears_only_its_own_finding():
    comment = render_comment(report(finding(), finding(id="other", op="aten.mm.default")), WAIVED)
    assert "### ❌ Blocked: this PR adds 1 incorrect sharding rule, in `mm`" in comment
    assert "**Waived** by `maintainer`: fixed by the next PR" in comment
    assert "waive c0ffee" not in comment


def test_a_waiver_does_not_hide_that_a_changed_op_went_unchecked():
    crashed = op("aten.mm.default", not_checked="crashed", required_by="aten.mm.default")
    assert headline(report(finding(), ops=[op(), crashed]), WAIVED).startswith("Not validated")


def test_old_faults_fold_away_while_fixes_refusals_and_gaps_stay_in_the_open():
    findings = [
        finding(op="aten.old.default", change="existing", blocking=False),
        finding(op="aten.mended.default", change="fixed", blocking=False),
        finding(op="aten.refusing.default", kind="refuses", blocking=False, detail="no strategy"),
        finding(op="aten.doubtful.default", kind="unconfirmed", blocking=False),
    ]
    ops = [
        op("aten.old.default", base=Counts(correct=12, incorrect=1), grid=[]),
        op("aten.slow.out", not_checked="timed out"),
    ]
    gaps = {"unreached_lines": [RULE_LINE], "uncovered_files": ["aten/a.cpp"], "notes": ["Ran on CPU."]}
    comment = render_comment(report(*findings, ops=ops, **gaps))
    for folded in ("`old`", "`doubtful`"):
        assert folded in comment
        assert folded not in in_the_open(comment)
    for seen in ("`mended`", "no strategy", "`slow.out`: timed out", "1 changed line", "aten/a.cpp", "Ran on CPU."):
        assert seen in in_the_open(comment)


def test_a_reply_has_no_marker_and_shows_unchanged_ops():
    reply = render_reply(report(ops=[op(base=Counts(correct=12, incorrect=1), grid=[])]))
    assert MARKER not in reply
    assert "| `cumsum` | 12 | 1 | 0 |" in in_the_open(reply)


def test_the_whole_registry_fits_and_says_what_was_cut():
    comment = render_comment(whole_registry(), CommentContext(details_url="https://bot.example/r/1"))
    assert len(comment) < 60_000
    rows = len(re.findall(r"^\| .*`operator", comment, flags=re.MULTILINE))
    assert f"Cut to fit: {1300 - rows:,} more ops, in the [full report](https://bot.example/r/1)" in comment
    assert comment.count("<details>") == comment.count("</details>")
    assert comment.endswith("</sub>\n")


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
