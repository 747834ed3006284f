import shutil
import subprocess

import pytest

from shardbot.builds.choose import choose_build
from shardbot.builds.settings import BuildChoice, BuildSettings, NoBuildFits
from shardbot.trees.changes import Change
from tests.builds.index import cut_nightly


@pytest.fixture
def choose(origin, index, tmp_path):
    def at(number, *, changed=("torch/distributed/tensor/_api.py",), **settings):
        base = origin.commits[number]
        change = Change(base_commit=base, head_commit=base, base={}, head={}, changed=changed)
        settings = BuildSettings(**{"source": "nightly", "index_url": f"{index.url}/"} | settings)
        return choose_build(
            settings, change, merge_base=base, clone_url=origin.url, git_env={}, cache=tmp_path / "cache"
        )

    return at


@pytest.fixture
def nightlies(origin, index):
    for number in (1, 5, 9):
        index.publish(f"2.14.0.dev2026010{number}+cpu", cut_nightly(origin.git, origin.commits[number]))


@pytest.mark.parametrize(
    ("merge_base", "day", "behind", "ahead"), [(0, 1, 0, 1), (5, 5, 0, 0), (7, 5, 2, 0), (8, 9, 0, 1), (11, 9, 2, 0)]
)
def test_the_nightly_nearest_to_the_merge_base_is_chosen(choose, nightlies, merge_base, day, behind, ahead):
    version = f"2.14.0.dev2026010{day}+cpu"
    chosen = choose(merge_base)
    assert all(other.behind + other.ahead >= behind + ahead for other in chosen.others)
    assert (chosen.source, chosen.version, chosen.behind, chosen.ahead) == ("nightly", version, behind, ahead)


def test_a_release_is_placed_by_its_own_commit(choose, nightlies, origin, index):
    index.publish("2.13.0", origin.commits[3])
    assert choose(3).version == "2.13.0"


def test_wheels_of_other_platforms_and_repositories_and_damaged_ones_are_passed_over(choose, nightlies, origin, index):
    index.publish("3.0", origin.commits[3], tag="cp27-none-win32")
    index.publish("3.1", "f" * 40)
    index.publish("3.2", origin.commits[3]).write_text("not a zip file")
    assert choose(3).version == "2.14.0.dev20260101+cpu"


def test_none_fits_when_the_nearest_is_too_far(choose, nightlies):
    with pytest.raises(NoBuildFits, match=r"dev20260109\+cpu, is 2 commits from the merge base, and the limit is 1"):
        choose(11, max_distance=1)


def test_none_fits_when_the_index_has_nothing_of_this_repository(choose, index):
    with pytest.raises(NoBuildFits, match="no wheel of torch"):
        choose(0)
    index.publish("3.1", "f" * 40)
    with pytest.raises(NoBuildFits, match="from a commit of this repository"):
        choose(0)


def test_an_index_that_is_down_may_be_tried_again_and_its_password_is_not_told(choose, index):
    index.down = True
    with pytest.raises(OSError, match=r"^the package index did not answer \(status 503\)$"):
        choose(0, index_url=index.url.replace("//", "//user:password@"))


def test_choosing_reads_a_sliver_of_each_wheel_once_and_fetches_no_files(choose, origin, index, tmp_path):
    index.publish("2.13.0", origin.commits[3], files={"torch/lib/libtorch.so": "x" * 5_000_000})
    choose(3)
    assert 0 < (served := index.bytes_served) < 200_000
    choose(4)
    assert index.bytes_served == served
    (history,) = (tmp_path / "cache/history").glob("*/objects")
    command = ["git", "--git-dir", history.parent, "cat-file", "--batch-all-objects", "--batch-check=%(objecttype)"]
    assert set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()) == {"commit"}


def test_an_index_that_serves_no_ranges_works_too(choose, nightlies, index):
    index.ranges = False
    assert choose(5).behind == 0


def test_the_command_is_for_prs_that_change_compiled_code_and_leave_the_submodules_addresses_alone(choose, nightlies):
    assert choose(5, command="make").source == "nightly"
    assert choose(5, changed=("aten/a.cpp",)).source == "nightly"
    assert choose(5, command="make", changed=("aten/a.cpp",)).source == "command"
    assert choose(5, command="make", changed=("aten/a.cpp", ".gitmodules")).source == "nightly"


def test_the_installed_torch_is_measured_where_its_commit_is_known(choose, origin, index, tmp_path, monkeypatch):
    assert choose(5, source="installed") == BuildChoice()
    shutil.unpack_archive(index.publish("2.13.0", origin.commits[2]), tmp_path / "site", "zip")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert choose(5, source="installed") == BuildChoice(version="2.13.0", behind=3)
