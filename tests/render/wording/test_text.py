import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from shardbot.render.wording.text import code, code_cell, fenced, inline, one_line, printable

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"`*_[]()<>!|~\\&#@:/.-+=$ \n\r\ta1\x1b\u202e", "```", "www.", "http://", "&amp;", "<b>", "<!--", "1. "]
hostile = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@seeded
@given(hostile)
@example("1. item")
@example("[a](http://b)")
def test_inline_text_reads_as_it_was_written_and_links_nowhere(text):
    blocks = MARKDOWN.parse(inline(text))
    assert [block.type for block in blocks] in ([], ["paragraph_open", "inline", "paragraph_close"])
    spans = blocks[1].children if blocks else []
    assert {span.type for span in spans} <= {"text"}
    shown = "".join(span.content for span in spans)
    assert shown.replace("\u200b", "") == one_line(text)
    assert not re.search(r"@\w|#\d|://|www\.|:\w+:", shown)


@seeded
@given(hostile)
def test_a_code_span_cannot_be_closed_from_inside(text):
    spans = MARKDOWN.parse(f"a {code(text)} b")[1].children
    assert [span.type for span in spans] == ["text", "code_inline", "text"]


@seeded
@given(hostile)
def test_a_table_cell_cannot_be_ended_from_inside(text):
    page = MARKDOWN.render(f"|a|b|c|\n|-|-|-|\n| {inline(text)} | {code_cell(text)} | last |")
    assert "<td>last</td>" in page


@seeded
@given(hostile)
def test_a_fence_cannot_be_closed_from_inside(text):
    blocks = MARKDOWN.parse(f"{fenced(text, 'python')}\nafter")
    assert [block.type for block in blocks] == ["fence", "paragraph_open", "inline", "paragraph_close"]


def test_a_patch_goes_through_a_fence_unchanged():
    patch = '@@ -1,2 +1 @@\n @ops(op_db)\n-\txfail("é"),\n \n'
    assert MARKDOWN.parse(fenced(patch, "diff"))[0].content == patch


@pytest.mark.parametrize("escape", [inline, code, fenced])
@pytest.mark.parametrize("text", ["@pytorchbot merge", "<!-- shardbot -->"])
def test_nothing_addresses_a_bot_that_reads_the_source(escape, text):
    assert text not in escape(text)


def test_names_with_underscores_stay_readable_in_the_source():
    assert inline("select_scatter: timed out") == "select_scatter: timed out"


def test_control_codes_are_spelled_out():
    assert printable("\x1b[2J\u202e\ud800\x9b\r") == r"\x1b[2J\u202e\ud800\x9b\r"


def test_a_long_line_is_shortened():
    assert one_line("a" * 50, 10) == "a" * 9 + "…"
