"""The coordinator's half: which build a PR gets."""

import contextlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from shardbot.builds.history import History
from shardbot.builds.index import VERSION_FILE, Wheel, built_from, git_version, list_wheels
from shardbot.builds.settings import BuildChoice, BuildSettings, NoBuildFits
from shardbot.digests import digest
from shardbot.runner.cache import Cache
from shardbot.trees.changes import Change

_CANDIDATES = 8


def choose_build(
    settings: BuildSettings, change: Change, *, merge_base: str, clone_url: str, git_env: Mapping[str, str], cache: Path
) -> BuildChoice:
    """`merge_base` is the PR's with the default branch, which for the top of a stack is not `change.base_commit`."""
    # Submodules are fetched outside the sandbox, so a PR may not say where from.
    if settings.command and change.uncovered and ".gitmodules" not in change.changed:
        return BuildChoice(source="command", clone_url=clone_url)
    history = History(cache / "history" / digest(clone_url)[:16], clone_url, git_env)
    with FileLock(history.folder.with_suffix(".lock")):
        if settings.source == "nightly":
            return _nearest_nightly(settings, history, merge_base, Cache(cache))
        return _installed(history, merge_base)


def _installed(history: History, merge_base: str) -> BuildChoice:
    """The distance only goes into a note, so nothing that fails here stops the run."""
    with contextlib.suppress(OSError, importlib.metadata.PackageNotFoundError):
        torch = importlib.metadata.distribution("torch")
        history.fetch(merge_base)
        commit = git_version(Path(str(torch.locate_file(VERSION_FILE))).read_bytes())
        if commit and (distance := history.distance(commit, merge_base)):
            return BuildChoice(version=torch.version, behind=distance[0], ahead=distance[1])
    return BuildChoice()


def _nearest_nightly(settings: BuildSettings, history: History, merge_base: str, cache: Cache) -> BuildChoice:
    wheels = list_wheels(settings.index_url)
    if not wheels:
        raise NoBuildFits("No build fits: the package index has no wheel of torch for this Python and platform")
    history.fetch(merge_base)
    day = history.day(merge_base)
    # Dates only make the short list. Commits decide, because a nightly is cut from a branch that can lag by days.
    nightlies = sorted((wheel for wheel in wheels if wheel.day), key=lambda wheel: abs((wheel.day or day) - day))
    releases = [wheel for wheel in wheels if not wheel.day]
    placed = []
    for wheel in nightlies[:_CANDIDATES] + releases[:_CANDIDATES]:
        commit = _commit_of(wheel, cache)
        if commit and (distance := history.distance(commit, merge_base)):
            behind, ahead = distance
            placed.append((behind + ahead, ahead, behind, str(wheel.version)))
    if not placed:
        raise NoBuildFits("No build fits: no wheel on the package index was built from a commit of this repository")
    apart, ahead, behind, version = min(placed)
    if apart > settings.max_distance:
        advice = "rebase this PR" if ahead > behind else "try again after the next nightly"
        raise NoBuildFits(
            f"No build fits: the nearest, torch {version}, is {apart} commits from the merge base, "
            f"and the limit is {settings.max_distance}; {advice}"
        )
    nearest, *others = (
        BuildChoice(source="nightly", version=version, behind=behind, ahead=ahead)
        for apart, ahead, behind, version in sorted(placed)
        if apart <= settings.max_distance
    )
    return nearest.model_copy(update={"others": tuple(others)})


def _commit_of(wheel: Wheel, cache: Cache) -> str | None:
    key = ("built from", wheel.url)
    commit: str | None = cache.get(key)
    if commit is None and (commit := built_from(wheel)):
        cache.put(key, commit)
    return commit
