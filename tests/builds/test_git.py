import io
import json
import subprocess
import zipfile

import pytest

from shardbot.errors import UsageError
from shardbot.trees.changes import Change, read_change
from shardbot.trees.git import merge_base
from shardbot_validator.protocol.checked_code import DTENSOR
from tests.standin.state import State


@pytest.fixture
def repo(tmp_path):
    subprocess.run(["git", "init", "-q", "-b", "main", tmp_path / "repo"], check=True)
    repo = State(tmp_path / "repo", "example/pytorch")
    repo.root = repo.commit(None, {f"{DTENSOR}rules.py": "first"})
    repo.set_branch("main", repo.commit(repo.root, {"README.md": "later"}))
    repo.set_branch("topic", repo.commit(repo.root, {f"{DTENSOR}rules.py": "second"}))
    return repo


def test_the_merge_base_is_where_the_head_or_the_working_tree_left_the_base(repo):
    assert merge_base(repo.folder, "main", "topic") == merge_base(repo.folder, "topic", None) == repo.root


def test_without_a_merge_base_the_cause_is_named(repo, tmp_path):
    with pytest.raises(UsageError, match="unrelated"):
        merge_base(repo.folder, "main", repo.commit(None, {"other": ""}))
    repo.git("clone", "--depth=1", "--no-single-branch", f"file://{repo.folder}", tmp_path / "shallow")
    with pytest.raises(UsageError, match="shallow"):
        merge_base(tmp_path / "shallow", "origin/topic", None)


def test_a_base_above_the_trunk_is_not_merged_and_packing_keeps_that(repo):
    upper = repo.commit("topic", {f"{DTENSOR}rules.py": "third"})
    for since, merged in ((None, True), ("topic", True), (repo.root, False)):
        assert Change.unpack(read_change(repo.folder, "topic", upper, since=since).pack()).base_is_merged is merged


def test_a_change_packed_by_the_last_release_is_not_taken_for_merged():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("change.json", json.dumps({"base": "a", "head": "b", "changed": [], "deleted": []}))
    assert not Change.unpack(packed.getvalue()).base_is_merged
