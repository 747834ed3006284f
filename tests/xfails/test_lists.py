import shlex
import subprocess
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from shardbot.errors import UsageError
from shardbot.render.github.xfails import xfail_markdown
from shardbot.xfails import apply_patch
from shardbot.xfails.editing import editable_lists, with_only, with_toggled
from shardbot.xfails.lists import MAIN_FILE, Unreadable, read_lists
from shardbot.xfails.patch import unified_diff
from shardbot_validator.protocol.report import Report, Run
from tests.xfails.sample import sample_text

SHARED = "torch/testing/_internal/shared.py"


def read(text, **others):
    files = {MAIN_FILE: textwrap.dedent(text), **others}
    return read_lists(lambda path: files[path].encode() if path in files else None, MAIN_FILE)


def toggled(text, *ops):
    file = read(text)
    return with_toggled(
        file, {(name, variant): file.lists[:1] for name, _, variant in (op.partition(":") for op in ops)}
    )[MAIN_FILE]


def listed(*lines):
    return "fails = {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def test_entries_are_found_in_named_inline_and_imported_lists():
    file = read(
        """\
        from torch.testing._internal.shared import dde
        fails: set = {
            xfail("max", "binary"),
            skip("max", variant_name="reduction"),
            xfail("sum", dtypes=(torch.half,)),
        }
        class TestOps:
            @unittest.skip("not an entry")
            @skipOps(fails | {skip("uniform")})
            def test_op(self, op): ...
        """,
        **{SHARED: 'dde = [xfail("cov")]\n'},
    )
    assert [(f.name, f.path, e.op, e.mark, e.node.lineno, e.conditional) for f in file.lists for e in f.entries] == [
        ("fails", MAIN_FILE, "max.binary", "xfail", 3, False),
        ("fails", MAIN_FILE, "max.reduction", "skip", 4, False),
        ("fails", MAIN_FILE, "sum", "xfail", 5, True),
        ("test_op", MAIN_FILE, "uniform", "skip", 9, False),
        ("dde", SHARED, "cov", "xfail", 1, False),
    ]
    assert [found.name for found in editable_lists(file)] == ["fails"]


@pytest.mark.parametrize(
    "content",
    [b"def (", b"\xff", b"# coding: rot13\n", b"x = 1\0", b"x = " + b"(" * 5000, b"x = 1" + b"+1" * 50_000, None],
)
def test_a_file_that_is_not_python_is_unreadable(content):
    with pytest.raises(Unreadable):
        read_lists(lambda path: content, MAIN_FILE)


@pytest.mark.parametrize(
    ("old", "new", "same_syntax", "same_harness"),
    [
        ("RANKS = 2", "RANKS = 2  # Enough.", True, True),
        ('    xfail("put"),\n', "", False, True),
        ("dtensor_fails | dtensor_fails_no_strategy", "dtensor_fails", False, True),
        ("    def cases(", "    def test_other(self): ...\n\n    def cases(", False, True),
        ("The first sample", "A sample", True, True),
        ("RANKS = 2", "RANKS = 4", False, False),
        ("fullgraph=True", "fullgraph=False", False, False),
    ],
)
def test_an_edit_to_marks_is_told_from_an_edit_to_what_tests_do(old, new, same_syntax, same_harness):
    assert old in sample_text()
    before, after = read(sample_text()), read(sample_text().replace(old, new))
    assert (before.syntax == after.syntax, before.harness == after.harness) == (same_syntax, same_harness)


EDITS = {
    "in order, despite a stray": (
        ['xfail("z"),', 'xfail("a"),', 'xfail("b"),', 'xfail("d"),'],
        ["c:v"],
        ['xfail("z"),', 'xfail("a"),', 'xfail("b"),', 'xfail("c", "v"),', 'xfail("d"),'],
    ),
    "several at one place": (['xfail("a"),'], ["c", "b"], ['xfail("a"),', 'xfail("b"),', 'xfail("c"),']),
    "in the file's quotes": (["xfail('b'),"], ["a"], ["xfail('a'),", "xfail('b'),"]),
    "not under a comment": (["# Random.", 'xfail("a"),'], ["b"], ['xfail("b"),', "# Random.", 'xfail("a"),']),
    "every duplicate goes": (['xfail("a"),  # Why.', 'xfail("b"),', 'xfail("a"),'], ["a"], ['xfail("b"),']),
    "a skip stays": (['skip("a"),', 'xfail("a"),'], ["a"], ['skip("a"),']),
    "a variant stays": (['xfail("a"),', 'xfail("a", "v"),'], ["a"], ['xfail("a", "v"),']),
    "an entry of several lines": (["xfail(", '    "a",', "),", 'xfail("b"),'], ["a"], ['xfail("b"),']),
    "a comment goes with its last entry": (
        ["# A.", 'xfail("a"),', "# B.", 'xfail("b"),'],
        ["a"],
        ["# B.", 'xfail("b"),'],
    ),
    "a comment stays for the others": (["# A.", 'xfail("a"),', 'xfail("b"),'], ["a"], ["# A.", 'xfail("b"),']),
    "one replaces the only other": (["# B.", 'xfail("b"),'], ["a", "b"], ['xfail("a"),']),
}


@pytest.mark.parametrize(("before", "ops", "after"), EDITS.values(), ids=EDITS)
def test_an_edit_keeps_the_order_and_style_of_the_list(before, ops, after):
    assert toggled(listed(*before), *ops) == listed(*after)


def test_an_emptied_set_stays_a_set_and_can_be_filled_again():
    assert toggled(listed('xfail("a"),'), "a") == "fails = set()\n"
    assert toggled("fails = set()\n", "a") == listed('xfail("a"),')


UNDER_IF = """\
fails = {
    xfail("a"),
}

# Only the old kernels fail.
if old_kernels:
    fails |= {
        # Why.
        xfail("b"),
        xfail("c"),
    }

others = 1
"""


def test_entries_under_an_if_are_removed_and_the_last_takes_the_if_along():
    file = read(UNDER_IF)
    assert [(found.name, found.under_if) for found in file.lists] == [("fails", False), ("fails", True)]
    one, both = (with_toggled(file, {(op, ""): file.lists[1:] for op in ops})[MAIN_FILE] for ops in ("b", "bc"))
    assert one == UNDER_IF.replace('        xfail("b"),\n', "")
    assert both == listed('xfail("a"),') + "\nothers = 1\n"
    assert read(both).harness == file.harness


def test_a_probe_keeps_what_is_not_a_plain_entry():
    file = read('é = 1; fails = {xfail("a"), *more, xfail("b", dtypes=half)}\n')
    probed = with_only(file, {file.lists[0]: [("c", "v")]})[MAIN_FILE]
    assert probed == """é = 1; fails = set([*more, xfail('b', dtypes=half), xfail("c", "v")])\n"""


NAMES = st.sampled_from("abcdef")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(NAMES, st.booleans()), min_size=1), st.sets(NAMES))
def test_toggling_ops_changes_exactly_their_membership(entries, ops):
    lines = [line for name, commented in entries for line in ["# Why."] * commented + [f'xfail("{name}"),']]
    scope = {"xfail": str}
    exec(toggled(listed(*lines), *ops), scope)
    assert scope["fails"] == {name for name, _ in entries} ^ ops


@pytest.fixture
def repo(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / MAIN_FILE).parent.mkdir(parents=True)
    (tmp_path / "torch").mkdir()
    return tmp_path


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("last", ["", "# \f \u2028 no newline"])
def test_git_applies_the_patch_from_any_folder_whatever_the_line_endings(repo, ending, last):
    old = listed('xfail("a"),', 'xfail("c"),').replace("\n", ending) + last
    (repo / MAIN_FILE).write_bytes(old.encode())
    apply_patch(repo / "torch", unified_diff(MAIN_FILE, old.encode(), toggled(old, "b", "c").encode()))
    assert (repo / MAIN_FILE).read_bytes() == old.replace('"c"', '"b"').encode()


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("top", "encoding"), [("", "utf-8"), ("", "utf-8-sig"), ("# coding: latin-1\n# Caf\xe9\n", "latin-1")]
)
def test_the_patch_applies_as_copied_from_the_comment_however_the_file_was_saved(repo, top, encoding, ending):
    old = (top + listed('xfail("a"),', 'xfail("c"),', 'xfail("d"),')).replace("\n", ending).encode(encoding)
    (repo / MAIN_FILE).write_bytes(old)
    file = read_lists(lambda path: old, MAIN_FILE)
    new = with_toggled(file, {("b", ""): file.lists, ("c", ""): file.lists})[MAIN_FILE]
    patch = unified_diff(MAIN_FILE, old, new.encode(file.encodings[MAIN_FILE]))
    report = Report(verdict="pass", run=Run(command="diff"), xfail_patch=patch)
    _, sentence, _, block = MarkdownIt().parse(xfail_markdown(report, 5000))
    name, command = (token.content for token in sentence.children if token.type == "code_inline")
    (repo / name).write_text(block.content)
    subprocess.run(shlex.split(command), cwd=repo, check=True)
    assert (repo / MAIN_FILE).read_bytes().splitlines() == old.replace(b'"c"', b'"b"').splitlines()


def test_a_list_is_found_on_the_first_line_of_an_imported_file_with_a_bom():
    file = read("from torch.testing._internal.shared import dde\n", **{SHARED: '\ufeffdde = [xfail("cov")]\n'})
    assert [found.name for found in file.lists] == ["dde"]


def test_a_patch_that_no_longer_fits_changes_nothing(repo):
    (repo / MAIN_FILE).write_text("edited meanwhile\n")
    with pytest.raises(UsageError, match="does not apply"):
        apply_patch(repo, unified_diff(MAIN_FILE, b"old\n", b"new\n"))
    assert (repo / MAIN_FILE).read_text() == "edited meanwhile\n"
