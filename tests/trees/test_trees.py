import sys
from dataclasses import replace

import pytest

from shardbot.errors import UsageError
from shardbot.trees.changes import Change, read_change
from shardbot.trees.overlay import Build, lay_out, move_onto_build
from shardbot_validator.protocol.checked_code import DTENSOR
from tests.checkout import Checkout
from tests.command import MATH_OPS, RIGHT_AMIN, WRONG_AMIN

BUILD = Build.of(sys.executable)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_a_rename_gives_both_names_and_survives_packing(checkout):
    checkout.git("mv", MATH_OPS, "torch/moved.py")
    change = read_change(checkout.root / "torch", checkout.base, checkout.commit())
    assert change.changed == (MATH_OPS, "torch/moved.py")
    assert (MATH_OPS in change.head, change.head["torch/moved.py"]) == (False, change.base[MATH_OPS])
    assert Change.unpack(change.pack()) == change


def test_the_working_tree_includes_untracked_files(checkout):
    checkout.write(DTENSOR + "new.py", "x = 1\n")
    assert read_change(checkout.root, "HEAD", None).head[DTENSOR + "new.py"] == b"x = 1\n"


def test_a_committed_symlink_is_not_followed(checkout):
    (checkout.root / DTENSOR / "link.py").symlink_to(__file__)
    assert DTENSOR + "link.py" not in read_change(checkout.root, checkout.base, checkout.commit()).head


@pytest.mark.parametrize("revision", ["nowhere", "--output=x"])
def test_a_bad_revision_is_named(checkout, revision):
    with pytest.raises(UsageError, match=f"'{revision}' is not a revision"):
        read_change(checkout.root, revision, None)


def test_a_repository_without_dtensor_is_not_a_pytorch_checkout(checkout):
    checkout.git("rm", "-rq", "torch")
    with pytest.raises(UsageError, match="is not a PyTorch checkout"):
        read_change(checkout.root, checkout.commit(), None)


def test_a_tree_adds_replaces_and_deletes_files_and_leaves_the_build_alone():
    original, gone = BUILD.read(MATH_OPS), DTENSOR + "_random.py"
    with lay_out(BUILD, {MATH_OPS: b"edited", DTENSOR + "new/a.py": b"added"}, deleted=[gone]) as tree:
        assert (tree.root / MATH_OPS).read_bytes() == b"edited"
        assert (tree.root / DTENSOR / "new/a.py").read_bytes() == b"added"
        assert not (tree.root / gone).exists()
        assert (tree.root / "torch/version.py").exists()
    assert (BUILD.read(MATH_OPS), BUILD.read(DTENSOR + "new/a.py")) == (original, None)
    assert BUILD.read(gone)


def test_a_change_that_conflicts_with_the_build_cannot_be_moved_onto_it(checkout):
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    change = read_change(checkout.root, "HEAD", None)
    assert WRONG_AMIN.encode() in move_onto_build(change, BUILD).head[MATH_OPS]
    elsewhere = change.base[MATH_OPS].replace(RIGHT_AMIN.encode(), b'aten.amin.default: "sum"')
    assert move_onto_build(replace(change, base={MATH_OPS: elsewhere}), BUILD) is None


def test_editing_the_dtensor_of_a_development_build_keeps_its_recordings(tmp_path):
    def key_with(dtensor, other):
        for path, text in {"torch/distributed/tensor/_api.py": dtensor, "torch/functional.py": other}.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        return Build("python", (tmp_path / "torch",), ()).key

    assert key_with("a = 1", "b = 1") == key_with("a = 2  # Edited.", "b = 1") != key_with("a = 1", "b = 2")
