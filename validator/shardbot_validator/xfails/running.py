"""Runs one test of the loaded file, in a child of the server."""

import time
import unittest
from typing import Any

import torch
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from shardbot_validator.xfails import loading
from shardbot_validator.xfails.failures import describe_failure


class _Result(unittest.TestResult):
    """What the test's body did, whatever its mark."""

    def __init__(self, expected_to_fail: bool) -> None:
        super().__init__()
        self._expected_to_fail = expected_to_fail
        self.outcome: dict[str, Any] = {"status": "passed"}

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.outcome = {"status": "skipped"}

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self.outcome = {"status": "failed", **describe_failure(err[1])}

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        # Under an xfail only set-up and tear-down get here, and their failure says nothing of the op.
        self.outcome = {"status": "unfinished" if self._expected_to_fail else "failed", **describe_failure(err[1])}

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.addError(test, err)


def run_test(name: str) -> dict[str, Any]:
    test = loading.tests[name]
    reached = _trace_propagation()
    result = _Result(expected_to_fail=test.mark == "xfail")
    unittest.TestSuite([test.case(test.method)]).run(result)
    return result.outcome | {"seconds": time.process_time(), "reached": reached}


def _trace_propagation() -> dict[str, list[str]]:
    """From now on, collects each op whose sharding is propagated, by the mode that it runs in."""
    reached: dict[str, list[str]] = {}
    if propagate := getattr(ShardingPropagator, "_propagate_tensor_meta_non_cached", None):

        def traced(self: Any, op_schema: Any) -> Any:
            compiling = torch._guards.TracingContext.try_get() is not None
            mode = "compiled" if compiling else "backward" if torch._C._current_graph_task_id() >= 0 else "eager"
            if (op := str(op_schema.op)) not in reached.setdefault(mode, []):
                reached[mode].append(op)
            return propagate(self, op_schema)

        ShardingPropagator._propagate_tensor_meta_non_cached = traced
    return reached
