"""The base's decisions and results, kept for the next review on the same files.

Only a base that is merged writes here, and its server runs no code that the head wrote: cases travel as data. So one
PR cannot put anything where another reads.
"""

from collections.abc import Callable
from typing import TypeVar

from shardbot.runner.cache import Cache
from shardbot.runner.server import TaskFailed, parse
from shardbot.trees.changes import UNBACKED_LISTS
from shardbot.trees.overlay import Tree
from shardbot_validator.protocol.results import Cases, Checked, Decided

Answer = TypeVar("Answer", Checked, Decided)


def _is_whole(answer: Checked | Decided) -> bool:
    return isinstance(answer, Decided) or not any(own.status in ("no result", "crashes") for own in answer.results)


class StoredAnswers:
    def __init__(self, cache: Cache, tree: Tree, *, writes: bool) -> None:
        self._cache, self._files, self._writes = cache, tree.key("torch/", without=(UNBACKED_LISTS,)), writes

    def through(
        self,
        kind: type[Answer],
        work: list[Cases],
        how: object,
        ask: Callable[[list[Cases]], list[Answer | TaskFailed]],
    ) -> list[Answer | TaskFailed]:
        """An answer for each of `work`, which `ask` gives where none is stored."""
        keys = [(kind.__name__, self._files, how, own.subject, own.device, own.cases) for own in work]
        stored = {at: parse(kind, found) for at, key in enumerate(keys) if (found := self._cache.get(key)) is not None}
        missing = [at for at in range(len(work)) if at not in stored]
        fresh = dict(zip(missing, ask([work[at] for at in missing]), strict=True))
        for at, answer in fresh.items():
            if self._writes and not isinstance(answer, TaskFailed) and _is_whole(answer):
                self._cache.put(keys[at], answer)
        return [stored[at] if at in stored else fresh[at] for at in range(len(work))]
