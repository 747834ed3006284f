"""The whole stage, on real torch."""

import contextlib
import subprocess
import sys
from dataclasses import replace

import pytest

from shardbot.errors import Cancelled
from shardbot.options import Options
from shardbot.runner.host import Host
from shardbot.trees.changes import read_change
from shardbot.trees.overlay import Build, lay_out
from shardbot.xfails import apply_patch, compare_xfails, op_xfails
from shardbot.xfails.lists import read_lists
from shardbot.xfails.suite import index_key
from shardbot_validator.protocol.report import Report, Run
from tests.checkout import Checkout
from tests.xfails.sample import TEST_FILE, add_replicating_strategy, add_test_file, flip_xfails

EMPTY = Report(verdict="pass", run=Run(command="diff"))
LOCAL = "TestLocalDTensorOpsCPU::test_dtensor_op_db_{}_cpu_float32".format
UNBACKED = "TestUnbackedDTensorOpsCPU::test_unbacked_dtensor_op_db_{}_cpu_float32".format
NO_PROCESSES = Host(launcher=lambda *arguments, **keywords: pytest.fail("a process was started"))


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@contextlib.contextmanager
def trees(checkout):
    change, build = read_change(checkout.root, "HEAD", None), Build.of(sys.executable)
    with lay_out(build, change.base) as base, lay_out(build, change.head) as head:
        yield base, head


def compare(checkout, *affected, any_op=None, host=None, **options):
    """The working tree against its last commit."""
    with trees(checkout) as (base, head):
        reasons = dict.fromkeys(affected, "edited")
        return compare_xfails(base, head, reasons, Options(**options), host or Host(jobs=1), any_op=any_op).add_to(
            EMPTY
        )


def edits_in(report):
    lines = report.xfail_patch.splitlines()
    return [line[0] + line[1:].strip() for line in lines if line[0] in "+-" and line[:3] not in ("+++", "---")]


def test_flips_are_found_and_the_patched_file_passes(checkout):
    add_test_file(checkout)
    as_saved_on_windows = (checkout.root / TEST_FILE).read_text().replace("\n", "\r\n").encode("utf-8-sig")
    (checkout.root / TEST_FILE).write_bytes(as_saved_on_windows)
    checkout.commit()
    flip_xfails(checkout)
    add_replicating_strategy(checkout, "prims.where.default")
    report = compare(checkout, "aten.put.default", "aten.mm.default", "prims.where.default")

    flips = {flip.test: flip for flip in report.xfails}
    successes = [test(op) for test in (LOCAL, UNBACKED) for op in ("put", "renorm")]
    assert {name: (flip.kind, flip.change) for name, flip in flips.items()} == {
        UNBACKED("mm"): ("unbacked_failure", "new"),
        **dict.fromkeys(successes, ("unexpected_success", "new")),
    }
    mm, renorm = flips[UNBACKED("mm")], flips[LOCAL("renorm")]
    assert mm.regression and mm.guard.startswith("u") and mm.frame.path.startswith("torch/distributed/tensor/_ops/")
    assert renorm.why == "reaches prims.where.default through the decomposition of aten.renorm.default (edited)"
    [entry] = renorm.entries
    assert entry.set == "dtensor_fails_no_strategy"
    assert "renorm" in (checkout.root / TEST_FILE).read_text().splitlines()[entry.source.line - 1]
    assert edits_in(report) == ['-xfail("put"),', '-xfail("renorm"),', '+xfail("mm"),']
    edits = report.xfail_details.edits
    assert [(edit.op, edit.action, edit.passing, edit.failing, edit.guard) for edit in edits] == [
        ("mm", "add", [], [UNBACKED("mm")], mm.guard),
        *((op, "remove", [LOCAL(op), UNBACKED(op)], [], None) for op in ("put", "renorm")),
    ]
    assert (
        report.xfail_details == replace(EMPTY.xfail_details, tests_run=6, edits=edits)
        and report.xfails_not_checked is None
    )

    apply_patch(checkout.root, report.xfail_patch)
    with trees(checkout) as (_, head):
        command = [sys.executable, "-B", head.root / TEST_FILE, *(f"-k_{op}_cpu" for op in ("put", "renorm", "mm"))]
        done = subprocess.run(command, env={"PYTHONPATH": head.root}, capture_output=True, text=True, check=False)
    assert "OK (expected failures=1)" in done.stderr


def test_a_change_to_the_lists_of_an_older_file_is_checked_against_the_base(checkout):
    add_test_file(checkout, "older")
    checkout.edit(TEST_FILE, '    skip("empty_like"),\n', '    skip("empty_like"),\n    xfail("neg"),\n')
    checkout.commit()
    checkout.edit(TEST_FILE, '    xfail("put"),\n', '    xfail("sin"),\n')
    report = compare(checkout, "aten.neg.default")

    assert {(flip.op, flip.kind, flip.change, flip.regression) for flip in report.xfails} == {
        ("put", "failure", "new", False),
        ("sin", "unexpected_success", "new", False),
        ("neg", "unexpected_success", "existing", False),
    }
    assert "aten.put.default does not have a sharding strategy" in report.xfails[2].error
    assert edits_in(report) == ['+xfail("put"),', '-xfail("sin"),']


def test_another_file_is_run_too_and_what_cannot_be_patched_or_finished_is_said(checkout):
    add_test_file(checkout)
    other = "test/distributed/tensor/test_more_ops.py"
    checkout.edit(
        TEST_FILE,
        "        mesh = ",
        '        while op.name == "exp":\n            pass\n        mesh = ',
    )
    checkout.edit(TEST_FILE, '    skip("empty_like"),\n', '    skip("empty_like"),\n    skip("exp"),\n')
    checkout.git("add", "-A")
    checkout.git("mv", TEST_FILE, other)
    checkout.commit()
    checkout.edit(other, '    skip("exp"),\n', '    xfail("cos"), xfail("renrom"),\n')
    report = compare(checkout, op_seconds=5)

    assert [(flip.test, flip.kind) for flip in report.xfails] == [(f"{other}::{LOCAL('cos')}", "unexpected_success")]
    assert report.xfail_patch is None
    assert report.xfails_not_checked == f"there is no {TEST_FILE}"
    typo, no_patch = report.xfail_details.warnings
    assert "renrom" in typo and "Did you mean renorm?" in typo and no_patch.startswith("No patch for cos")
    assert ("exp", "unfinished") in {(test.op, test.state) for test in report.xfail_details.unsettled}


def test_validate_says_whether_each_entry_of_an_op_still_holds(checkout):
    add_test_file(checkout)
    flip_xfails(checkout)
    with trees(checkout) as (_, head):
        outcome = op_xfails(head, ["put", "empty_like"], ["aten.masked_scatter.default"], Options(), Host(jobs=1))
        assert op_xfails(head, ["abs"], ["aten.abs.default"], Options(), NO_PROCESSES).add_to(EMPTY) == EMPTY
    local, unbacked = "TestLocalDTensorOpsCPU", "TestUnbackedDTensorOpsCPU"
    assert [(e.op, e.set, e.classes, e.holds) for e in outcome.entries if e.source.path == TEST_FILE] == [
        ("empty_like", "dtensor_fails", [local], None),
        ("masked_scatter", "dtensor_fails_no_strategy", [local, unbacked], True),
        ("put", "dtensor_fails_no_strategy", [local, unbacked], False),
        ("masked_scatter", "ops_unbacked_dtensor_dde", [unbacked], True),
    ]


def test_a_file_that_does_not_import_is_not_checked(checkout):
    add_test_file(checkout)
    checkout.edit(TEST_FILE, "import unittest\n", "import absent\n")
    report = compare(checkout, xfails_block=True)
    assert "No module named 'absent'" in report.xfails_not_checked
    assert "No module named 'absent'" in report.undecided_because
    assert not report.xfails and report.xfail_patch is None


def test_a_private_name_that_moved_is_blamed_on_shardbot(checkout):
    add_test_file(checkout)
    moved = "del torch.testing._internal.opinfo.core.UnaryUfuncInfo"
    checkout.edit(TEST_FILE, "RANKS = 2", f"{moved}\nRANKS = 2")
    because = compare(checkout, xfails_block=True).undecided_because
    assert "shardbot needs updating: torch.testing._internal.opinfo.core.UnaryUfuncInfo is gone" in because


def test_a_class_in_which_every_test_fails_does_not_confirm_its_xfails(checkout):
    add_test_file(checkout)
    checkout.edit(TEST_FILE, "        mesh = ", '        raise OSError("no device")\n        mesh = ')
    checkout.commit()
    checkout.edit(TEST_FILE, '    skip("empty_like"),\n', '    skip("empty_like"),\n    xfail("neg"),\n')
    report = compare(checkout, xfails_block=True)
    assert "TestLocalDTensorOpsCPU does not work here" in report.xfails_not_checked
    assert "no device" in report.undecided_because and not report.xfails


def test_the_index_is_kept_through_edits_that_cannot_change_it(checkout):
    def same_key():
        with trees(checkout) as both:
            return len({index_key(tree, read_lists(tree.read, TEST_FILE)) for tree in both}) == 1

    definitions = "torch/testing/_internal/opinfo/definitions/special.py"
    source = Build.of(sys.executable).read(definitions).decode()
    add_test_file(checkout)
    checkout.write(definitions, source)
    checkout.commit()
    flip_xfails(checkout)
    checkout.edit(TEST_FILE, '    xfail("put"),\n', "    # Fixed.\n")
    checkout.write(definitions, f"# A remark.\n{source}")
    assert same_key()
    checkout.write(definitions, f"{source}op_db.pop()\n")
    assert not same_key()


def test_nothing_is_started_without_a_file_or_where_nothing_can_flip(checkout):
    assert (
        compare(checkout, any_op="the core changed", host=NO_PROCESSES).xfails_not_checked == f"there is no {TEST_FILE}"
    )
    add_test_file(checkout)
    checkout.commit()
    checkout.edit(TEST_FILE, "RANKS = 2", "RANKS = 2  # Enough.")
    checkout.write("test/distributed/tensor/test_api.py", '@unittest.skip("slow")\ndef test(): skip("why")\n')
    assert compare(checkout, host=NO_PROCESSES) == EMPTY
    checkout.edit(TEST_FILE, "RANKS = 2", "RANKS = = 2")
    assert "SyntaxError" in compare(checkout, host=NO_PROCESSES).xfails_not_checked


def test_a_cancelled_run_stops(checkout):
    add_test_file(checkout)
    host = Host(jobs=1)
    host.cancelled.set()
    with pytest.raises(Cancelled):
        compare(checkout, any_op="the core changed", host=host)
