"""Runs one test of the loaded file, in a child of the server."""

import time
import unittest
from dataclasses import replace
from typing import Any

from shardbot_validator.internals import Moved
from shardbot_validator.internals import xfails as internals
from shardbot_validator.protocol.xfails import Mode, Result
from shardbot_validator.xfails import loading
from shardbot_validator.xfails.failures import describe_failure


class _Listener(unittest.TestResult):
    def __init__(self, expected_to_fail: bool) -> None:
        super().__init__()
        self._expected_to_fail = expected_to_fail
        self.result = Result(status="unfinished", error="it reported no result")

    def addSuccess(self, test: unittest.TestCase) -> None:
        self.result = Result(status="passed")

    addUnexpectedSuccess = addSuccess

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.result = Result(status="skipped")

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self.result = describe_failure(err[1])

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        # Under an xfail only set-up and tear-down get here, and their failure says nothing of the op.
        self.result = replace(describe_failure(err[1]), status="unfinished" if self._expected_to_fail else "failed")

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.addError(test, err)


def run_test(name: str, traced: bool) -> Result:
    """Only a `traced` test has any code of ours inside it."""
    test = loading.tests[name]
    reached: dict[Mode, list[str]] = {}
    warnings = []

    def note(op: str, compiling: bool, in_backward: bool) -> None:
        ops = reached.setdefault("compiled" if compiling else "backward" if in_backward else "eager", [])
        if op not in ops:
            ops.append(op)

    if traced:
        try:
            internals.watch_propagation(note)
        except Moved as moved:  # A trace only narrows the choice of tests.
            warnings.append(f"shardbot needs updating: {moved}, so more tests were chosen than needed.")
    listener = _Listener(expected_to_fail=test.mark == "xfail")
    unittest.TestSuite([test.case(test.method)]).run(listener)
    return replace(listener.result, seconds=time.process_time(), reached=reached, warnings=warnings)
