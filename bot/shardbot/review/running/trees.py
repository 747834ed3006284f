"""The imported trees of a review: a head, and in a diff its base."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from shardbot.options import Options
from shardbot.review.planning.samples import Samples, open_samples
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed, parse
from shardbot.runner.shared_import import SharedImport
from shardbot.runner.validator import DoesNotImport, Slots, Validator, open_validator
from shardbot.trees.changes import UNBACKED_LISTS, Change
from shardbot.trees.overlay import EDITED_IN_PLACE, Build, Tree, lay_out, move_onto_build
from shardbot_validator.protocol.checked_code import DTENSOR, code_to_mark
from shardbot_validator.protocol.results import Registry
from shardbot_validator.protocol.tasks import DescribeRegistry, ImportTree, LoadHarness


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


class _Opening:
    """The first tree of a review, with all that a second may share with it."""

    def __init__(
        self, name: str, tree: Tree, options: Options, host: Host, stack: contextlib.ExitStack, marked: tuple[str, ...]
    ) -> None:
        self._options, self._host, self._slots = options, host, Slots(host.jobs)
        self._torch = SharedImport(tree, host, stack, marked=marked)
        self.first = stack.enter_context(open_validator(name, tree, options, host, self._slots, self._torch))
        self.samples = stack.enter_context(open_samples(tree, options, host, self._torch))

    @contextlib.contextmanager
    def with_head(self, tree: Tree) -> Iterator[Trees]:
        options, host, samples = self._options, self._host, [self.samples]
        with contextlib.ExitStack() as stack:
            head = stack.enter_context(open_validator("the head", tree, options, host, self._slots, self._torch))
            head.start()
            if len({own.key("torch/testing/", without=EDITED_IN_PLACE) for own in (tree, self.first.tree)}) > 1:
                samples.append(stack.enter_context(open_samples(tree, options, host, self._torch)))
            yield Trees(head=head, base=self.first, samples=samples)


@contextlib.contextmanager
def one_tree(change: Change | None, options: Options, host: Host, *, marked: tuple[str, ...] = ()) -> Iterator[Trees]:
    """The head of `change`, or the installed torch."""
    files, earlier = (change.head, change.base) if change else ({}, {})
    with contextlib.ExitStack() as stack:
        tree = stack.enter_context(lay_out(Build.of(host.python), files, deleted=earlier))
        opening = _Opening("the tree", tree, options, host, stack, marked)
        opening.first.start()
        yield Trees(head=opening.first, samples=[opening.samples])


@contextlib.contextmanager
def laid_out(change: Change, build: Build) -> Iterator[tuple[Tree, Tree]]:
    with (
        lay_out(build, change.base, deleted=change.head) as base,
        lay_out(build, change.head, deleted=change.base) as head,
    ):
        yield base, head


class Bench:
    """Opens the two trees of one change after another, and keeps the base for as long as it stays the same."""

    def __init__(self, options: Options, host: Host, *, keeps_the_base_ready: bool = False) -> None:
        self._options, self._host, self.build = options, host, Build.of(host.python)
        self._keeps_the_base_ready = keeps_the_base_ready
        self._stack = contextlib.ExitStack()
        self._kept: tuple[object, _Opening] | None = None

    def close(self) -> None:
        self._kept = None
        self._stack.close()

    def _identity(self, change: Change) -> object:
        """Of its base as a tree. Comparing the files is cheaper than any digest."""
        added = {path for path in change.head.keys() - change.base.keys() if self.build.read(path) is not None}
        return change.base, added, code_to_mark(change.changed)

    def _key(self, base: Tree, change: Change) -> object:
        return "registry", base.key("torch/", without=(UNBACKED_LISTS,)), code_to_mark(change.changed)

    @contextlib.contextmanager
    def _on_a_new_base(self, change: Change, head: Tree) -> Iterator[Trees]:
        """A base whose registry is stored is not imported until it has a case to run."""
        self.close()
        tree = self._stack.enter_context(lay_out(self.build, change.base, deleted=change.head))
        base = _Opening("the base", tree, self._options, self._host, self._stack, code_to_mark(change.changed))
        cache, key = Cache(self._host.cache, ImportTree, LoadHarness, DescribeRegistry), self._key(tree, change)
        stored = None if self._options.load or self._keeps_the_base_ready else cache.get(key)
        if stored:
            base.first.recall(parse(Registry, stored))
        else:
            base.first.start()
        with base.with_head(head) as trees:
            registry = base.first.registry
            if change.base_is_merged and not (stored or self._options.load):
                cache.put(key, registry)
            self._kept = self._identity(change), base
            yield trees

    @contextlib.contextmanager
    def _commits(self, change: Change) -> Iterator[Trees]:
        kept = self._kept[1] if self._kept and self._kept[0] == self._identity(change) else None
        with (
            lay_out(self.build, change.head, deleted=change.base) as head,
            kept.with_head(head) if kept else self._on_a_new_base(change, head) as trees,
        ):
            yield replace(trees, change=change)

    @contextlib.contextmanager
    def trees(self, change: Change) -> Iterator[Trees]:
        """Raises TaskFailed, with a sentence for the report, if the base does not import."""
        with contextlib.ExitStack() as stack:
            try:
                trees = stack.enter_context(self._commits(change))
            except DoesNotImport as failure:
                if (moved := move_onto_build(change, self.build)) is None:
                    raise DoesNotFit(f"{failure}; and the change does not apply to the build's own files") from failure
                note = f"On this build {failure}, so the change was applied to the build's own files."
                trees = replace(stack.enter_context(self._commits(moved)), notes=[note])
            yield trees


@contextlib.contextmanager
def two_commits(change: Change, options: Options, host: Host) -> Iterator[Trees]:
    with contextlib.closing(Bench(options, host)) as bench, bench.trees(change) as trees:
        yield trees


@contextlib.contextmanager
def two_builds(base_python: str, head_python: str, options: Options, host: Host) -> Iterator[Trees]:
    with contextlib.ExitStack() as stack:
        base, head = (stack.enter_context(lay_out(Build.of(python), {})) for python in (base_python, head_python))
        opening = _Opening("the base", base, options, host, stack, (DTENSOR,))
        opening.first.start()
        yield stack.enter_context(opening.with_head(head))
