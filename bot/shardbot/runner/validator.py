"""The validator's tasks on one tree, with each reply validated."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any, TypeVar

from shardbot.options import Options
from shardbot.runner.host import Host
from shardbot.runner.server import Server, TaskFailed, parse, start_server, surviving_crashes
from shardbot.trees.overlay import Tree
from shardbot_validator.results import Confirmation, Registry, Survey, Witness
from shardbot_validator.scope import Scope

log = logging.getLogger(__name__)

T = TypeVar("T")
_SHRINK_TRIES = 24
_IMPORT_SECONDS = 120


class Checker:
    """Starts importing its tree at once, in the background. Its methods raise TaskFailed if that fails."""

    def __init__(self, engine: Server, options: Options, slots: threading.Semaphore, measure_coverage: bool) -> None:
        self.tree = engine.tree
        self.ran_foreign_code = False
        """Set once a script from another tree has run here: later replies are no longer this tree's alone."""
        self._engine = engine
        self._limits: dict[str, Any] = {"cpu_seconds": options.op_seconds, "memory_mib": options.op_memory_mib}
        self._slots = slots
        starter = ThreadPoolExecutor(1)
        self._started = starter.submit(
            engine.call, "startup:start", fork=False, cpu_seconds=_IMPORT_SECONDS, measure_coverage=measure_coverage
        )
        starter.shutdown(wait=False)

    def _call(self, kind: type[T], task: str, **arguments: Any) -> T:
        self._started.result()
        with self._slots:
            return parse(kind, self._engine.call(task, **self._limits, **arguments))

    def registry(self) -> Registry:
        return self._call(Registry, "registry:describe", produced=self._started.result())

    def survey(self, op: str, recorded: list[Any], scope: Scope) -> Survey:
        """A call that kills the process is left out and counted, so that the op's other calls are still checked."""

        def attempt(crashing: list[str]) -> Survey:
            arguments = {"op": op, "recorded": recorded, "scope": asdict(scope), "crashing": crashing}
            survey = self._call(Survey, "checks.survey:survey", **arguments)
            return replace(survey, crashes=sum(crumb.startswith("dtensor") for crumb in crashing))

        return surviving_crashes(attempt)

    def write_up(self, cases: list[Any], device: str, *, every_step: bool = False) -> list[list[Witness]]:
        arguments = {"cases": cases, "device": device, "every_step": every_step}
        try:
            return self._call(list[list[Witness]], "checks.witnesses:write_up", max_tries=_SHRINK_TRIES, **arguments)
        except TaskFailed as failure:
            log.info("shrinking failed, so the cases keep their size: %r", str(failure))
            return self._call(list[list[Witness]], "checks.witnesses:write_up", max_tries=0, **arguments)

    def replay(self, cases: list[Any], device: str) -> list[bool]:
        return self._call(list[bool], "checks.witnesses:replay", cases=cases, device=device) if cases else []

    def confirm(self, repros: list[str]) -> list[Confirmation]:
        return self._call(list[Confirmation], "checks.confirmation:confirm", repros=repros) if repros else []


@contextlib.contextmanager
def start_checker(
    tree: Tree, options: Options, host: Host, slots: threading.Semaphore, *, measure_coverage: bool = False
) -> Iterator[Checker]:
    """`slots` bounds the tasks that run at once, over all the trees that share it."""
    with start_server(tree, host) as engine:
        yield Checker(engine, options, slots, measure_coverage)
