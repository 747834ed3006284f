"""Imports torch once for all the trees of a review, where they agree on every file that the import loads.

In a sandbox each tree imports for itself: a fork would share its parent's sandbox, and so the head the base's.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from functools import cached_property

from shardbot.runner.host import Host
from shardbot.runner.server import Server, TaskFailed, start_server
from shardbot.trees.overlay import Tree
from shardbot_validator.protocol.tasks import EndServer, ForkServer, ImportTorch

log = logging.getLogger(__name__)


class SharedImport:
    def __init__(self, tree: Tree, host: Host, stack: contextlib.ExitStack, *, marked: tuple[str, ...] = ()) -> None:
        """It imports from `tree`, and lasts as long as `stack`."""
        self.marked = marked
        self._tree, self._host, self._importing = tree, host, threading.Lock()
        self._parent = stack.enter_context(start_server(tree, host)) if host.trusts_the_code else None

    @cached_property
    def _loaded(self) -> set[str] | None:
        try:
            return set(self._parent.run(ImportTorch(str(self._tree.root), self.marked))) if self._parent else None
        except TaskFailed as failure:  # Each tree's own server will say whose fault that is.
            log.info("torch could not be imported for all trees at once: %r", str(failure))
            return None

    def _fits(self, tree: Tree) -> bool:
        with self._importing:
            loaded = self._loaded if tree.build == self._tree.build else None
        differing = (path for path in {*tree.files, *self._tree.files} if tree.read(path) != self._tree.read(path))
        return loaded is not None and loaded.isdisjoint(differing)

    @contextlib.contextmanager
    def _forked(self, parent: Server, tree: Tree) -> Iterator[Server]:
        (its_input, requests), (replies, its_output), (printed, its_errors) = os.pipe(), os.pipe(), os.pipe()
        streams = os.fdopen(requests, "wb"), os.fdopen(replies, "rb"), os.fdopen(printed, "rb")
        server, its_ends = Server(*streams, tree, self._host), (its_input, its_output, its_errors)
        try:
            pid = parent.run(ForkServer(str(tree.root), [f"/proc/{os.getpid()}/fd/{end}" for end in its_ends]))
        finally:
            for end in its_ends:
                os.close(end)
        try:
            yield server
        finally:
            server.close()
            parent.send(EndServer(pid))

    def start(self, tree: Tree) -> contextlib.AbstractContextManager[Server]:
        """Waits for the import."""
        is_shared = self._parent and self._fits(tree)
        return self._forked(self._parent, tree) if self._parent and is_shared else start_server(tree, self._host)
