"""Imports a test file and reads the marks off the tests that it generates."""

import contextlib
import sys
import types
import unittest
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardbot_validator.internals import Moved
from shardbot_validator.internals import xfails as internals
from shardbot_validator.protocol.xfails import GeneratedTest, Listing, Mark

_MARK_FLAGS: dict[Mark, str] = {"skip": "__unittest_skip__", "xfail": "__unittest_expecting_failure__"}


@dataclass(frozen=True)
class LoadedTest:
    case: type[unittest.TestCase]
    method: str

    @property
    def parameters(self) -> Mapping[str, Any]:
        return internals.bound_parameters(getattr(self.case, self.method))

    @property
    def mark(self) -> Mark | None:
        owners = (self.case, getattr(self.case, self.method))
        marks = (mark for mark, flag in _MARK_FLAGS.items() if any(getattr(owner, flag, False) for owner in owners))
        return next(marks, None)


tests: dict[str, LoadedTest] = {}
"""The loaded file's tests, by `Class::method`. Forked tasks inherit them."""
_decorators_before_loading: list[tuple[Any, Any]] = []


def load(root: str, path: str) -> Listing:
    """Import the test file into the server, and list its tests."""
    _decorators_before_loading.extend((op, op.decorators) for op in internals.op_db())
    file = Path(root, path)
    sys.path.insert(0, str(file.parent))
    source = file.read_bytes()
    try:
        module = _execute(file.stem, file, source)
    except Exception as error:
        return Listing(import_error=f"{type(error).__name__}: {error}".replace(f"{root}/", ""))
    tests.update(_tests_of(module))
    _warm_up()
    try:
        with_strategy, warnings = internals.ops_with_strategy(), []
    except Moved as moved:  # They only narrow the choice of tests.
        with_strategy, warnings = set(), [f"shardbot needs updating: {moved}, so more tests were chosen than needed."]
    return Listing(
        tests={name: _describe(test) for name, test in tests.items()},
        opinfos=sorted(op.full_name for op in internals.op_db()),
        ops_with_strategy=sorted(with_strategy),
        warnings=warnings,
    )


def _warm_up() -> None:
    """Pay once for what `torch.compile` imports on first use: over a second in each test otherwise."""
    with contextlib.suppress(Moved):  # Only a speed-up.
        internals.stop_timing_guards()
    torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True, dynamic=True)(torch.ones(4))
    torch.compiler.reset()


def marks_with(root: str, path: str, sources: Mapping[str, str], ops: Sequence[str]) -> dict[str, Mark | None]:
    def marks(op_db: list[Any]) -> dict[str, Mark | None]:
        internals.op_db()[:] = op_db
        for op, decorators in _decorators_before_loading:  # An older `skipOps` adds its marks to `op_db` itself.
            op.decorators = decorators
        for other in sources.keys() - {path}:
            name = other.removesuffix(".py").replace("/", ".") if other.startswith("torch/") else Path(other).stem
            _execute(name, Path(root, other), sources[other])
        return {name: test.mark for name, test in _tests_of(_execute(Path(path).stem, Path(root, path), sources[path]))}

    every_op = [op for op, _ in _decorators_before_loading]
    try:  # Generating the tests of every op takes seconds.
        return marks([op for op in every_op if op.full_name in ops])
    except Exception:  # An older `skipOps` insists that each entry's op exists.
        return marks(every_op)


def _execute(name: str, file: Path, source: str | bytes) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = str(file), name.rpartition(".")[0]
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _tests_of(module: types.ModuleType) -> Iterator[tuple[str, LoadedTest]]:
    for name, case in list(vars(module).items()):
        if isinstance(case, type) and issubclass(case, unittest.TestCase) and getattr(case, "__test__", True):
            for method in unittest.defaultTestLoader.getTestCaseNames(case):
                yield f"{name}::{method}", LoadedTest(case, method)


def _describe(test: LoadedTest) -> GeneratedTest:
    others = dict(test.parameters)
    op = others.pop("op", None)
    if op is None or not internals.is_opinfo(op):
        return GeneratedTest(family=test.case.__name__, mark=test.mark)
    return GeneratedTest(
        family=f"{test.case.__name__}::{getattr(test.case, test.method).__name__} {others}",
        mark=test.mark,
        name=op.name,
        variant=op.variant_test_name,
        simple=internals.is_elementwise(op) and op.supports_autograd,
    )
