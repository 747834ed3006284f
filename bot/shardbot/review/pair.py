"""Two imported trees, with what each one's registry says."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from shardbot.options import Options
from shardbot.review.catalog import Catalog, open_catalog
from shardbot.runner.host import Host
from shardbot.runner.server import ServerEnded, TaskFailed
from shardbot.runner.validator import NEEDS_UPDATING, DoesNotImport, NeedsUpdating, Slots, Validator, start_validator
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build, Tree, lay_out, move_onto_build
from shardbot_validator.results import Registry
from shardbot_validator.tasks import DescribeRegistry

_MOVED = "On this build {}, so the change was applied to the build's own files."


class BaseDoesNotImport(TaskFailed):
    pass


@dataclass(frozen=True, kw_only=True)
class Pair:
    change: Change | None
    """None for two built torches."""
    base: Validator
    head: Validator
    base_registry: Registry
    head_registry: Registry
    catalogs: list[Catalog]
    """The base's, then the head's if its samples may differ."""
    notes: list[str]


def _registry(validator: Validator) -> Registry:
    try:
        return validator.run(DescribeRegistry())
    except (DoesNotImport, NeedsUpdating, ServerEnded):
        raise
    except TaskFailed as failure:
        raise NeedsUpdating(
            f"{NEEDS_UPDATING}: on {validator.name}, {str(failure).removeprefix('Moved: ')}"
        ) from failure


def _pair(
    trees: list[Tree],
    change: Change | None,
    notes: list[str],
    options: Options,
    host: Host,
    stack: contextlib.ExitStack,
) -> Pair:
    slots = Slots(host.jobs)
    base, head = (
        stack.enter_context(start_validator(name, tree, options, host, slots, with_coverage=True))
        for name, tree in zip(("the base", "the head"), trees, strict=True)
    )
    beside = ThreadPoolExecutor(1)
    head_registry = beside.submit(_registry, head)
    beside.shutdown(wait=False)
    try:
        base_registry = _registry(base)
    except DoesNotImport as failure:
        raise BaseDoesNotImport(str(failure)) from failure
    sampled = trees[:1] if trees[0].key("torch/testing/") == trees[1].key("torch/testing/") else trees
    return Pair(
        change=change,
        base=base,
        head=head,
        base_registry=base_registry,
        head_registry=head_registry.result(),
        catalogs=[stack.enter_context(open_catalog(tree, options, host)) for tree in sampled],
        notes=notes,
    )


def _pair_of_change(
    change: Change, build: Build, notes: list[str], options: Options, host: Host, stack: contextlib.ExitStack
) -> Pair:
    sides = ((change.base, change.head), (change.head, change.base))
    trees = [stack.enter_context(lay_out(build, files, deleted=other)) for files, other in sides]
    return _pair(trees, change, notes, options, host, stack)


@contextlib.contextmanager
def pair_of_commits(change: Change, options: Options, host: Host) -> Iterator[Pair]:
    """Raises TaskFailed, with a sentence for the report, if a tree does not import."""
    build = Build.of(host.python)
    with contextlib.ExitStack() as stack:
        try:
            pair = _pair_of_change(change, build, [], options, host, stack)
        except BaseDoesNotImport as failure:
            stack.close()
            if (moved := move_onto_build(change, build)) is None:
                raise TaskFailed(f"{failure}; and the change does not apply to the build's own files") from failure
            pair = _pair_of_change(moved, build, [_MOVED.format(failure)], options, host, stack)
        yield pair


@contextlib.contextmanager
def pair_of_builds(base_python: str, head_python: str, options: Options, host: Host) -> Iterator[Pair]:
    with contextlib.ExitStack() as stack:
        trees = [stack.enter_context(lay_out(Build.of(python), {})) for python in (base_python, head_python)]
        yield _pair(trees, None, [], options, host, stack)
