"""The imported trees of a review: a head, and in a diff its base."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from shardbot.options import Options
from shardbot.review.planning.samples import Samples, open_samples
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import DoesNotImport, Slots, Validator, start_validator
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build, Tree, lay_out, move_onto_build
from shardbot_validator.protocol.checked_code import DTENSOR, code_to_mark


class DoesNotFit(TaskFailed):
    undecided_kind = "does not fit the build"


@dataclass(frozen=True, kw_only=True)
class Trees:
    head: Validator
    base: Validator | None = None
    samples: list[Samples]
    """The base's, then the head's if they may differ."""
    change: Change | None = None
    """None unless two commits are compared."""
    notes: list[str] = field(default_factory=list)

    @property
    def each(self) -> list[Validator]:
        """The head comes last."""
        return [self.base, self.head] if self.base else [self.head]


@contextlib.contextmanager
def _opened(named: dict[str, Tree], options: Options, host: Host, *, marked: tuple[str, ...]) -> Iterator[Trees]:
    slots = Slots(host.jobs)
    with contextlib.ExitStack() as stack:
        *base, head = (
            stack.enter_context(start_validator(name, tree, options, host, slots, marked=marked))
            for name, tree in named.items()
        )
        first, *others = named.values()
        sampled = [first, *(tree for tree in others if tree.key("torch/testing/") != first.key("torch/testing/"))]
        samples = [stack.enter_context(open_samples(tree, options, host)) for tree in sampled]
        yield Trees(head=head, base=base[0] if base else None, samples=samples)


@contextlib.contextmanager
def one_tree(change: Change | None, options: Options, host: Host, *, marked: tuple[str, ...] = ()) -> Iterator[Trees]:
    """The head of `change`, or the installed torch."""
    files, earlier = (change.head, change.base) if change else ({}, {})
    with (
        lay_out(Build.of(host.python), files, deleted=earlier) as tree,
        _opened({"the tree": tree}, options, host, marked=marked) as trees,
    ):
        yield trees


@contextlib.contextmanager
def laid_out(change: Change, build: Build) -> Iterator[tuple[Tree, Tree]]:
    with (
        lay_out(build, change.base, deleted=change.head) as base,
        lay_out(build, change.head, deleted=change.base) as head,
    ):
        yield base, head


@contextlib.contextmanager
def _commits(change: Change, build: Build, options: Options, host: Host) -> Iterator[Trees]:
    with (
        laid_out(change, build) as (base, head),
        _opened({"the base": base, "the head": head}, options, host, marked=code_to_mark(change.changed)) as trees,
    ):
        trees.each[0].start().result()
        yield replace(trees, change=change)


@contextlib.contextmanager
def two_commits(change: Change, options: Options, host: Host) -> Iterator[Trees]:
    """Raises TaskFailed, with a sentence for the report, if the base does not import."""
    build = Build.of(host.python)
    with contextlib.ExitStack() as stack:
        try:
            trees = stack.enter_context(_commits(change, build, options, host))
        except DoesNotImport as failure:
            if (moved := move_onto_build(change, build)) is None:
                raise DoesNotFit(f"{failure}; and the change does not apply to the build's own files") from failure
            note = f"On this build {failure}, so the change was applied to the build's own files."
            trees = replace(stack.enter_context(_commits(moved, build, options, host)), notes=[note])
        yield trees


@contextlib.contextmanager
def two_builds(base_python: str, head_python: str, options: Options, host: Host) -> Iterator[Trees]:
    with (
        lay_out(Build.of(base_python), {}) as base,
        lay_out(Build.of(head_python), {}) as head,
        _opened({"the base": base, "the head": head}, options, host, marked=(DTENSOR,)) as trees,
    ):
        yield trees
