"""Imports a test file and reads the marks off the tests that it generates."""

import inspect
import sys
import types
import unittest
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.testing._internal import common_methods_invocations as opinfos
from torch.testing._internal.opinfo.core import OpInfo


@dataclass(frozen=True)
class GeneratedTest:
    case: type[unittest.TestCase]
    method: str

    @property
    def parameters(self) -> Mapping[str, Any]:
        """What `@ops` bound. A test's name cannot be parsed back into its op and variant."""
        bound = inspect.signature(getattr(self.case, self.method), follow_wrapped=False).parameters.get("param_kwargs")
        return bound.default if bound else {}

    @property
    def mark(self) -> str | None:
        owners = (self.case, getattr(self.case, self.method))
        for mark, flag in (("skip", "__unittest_skip__"), ("xfail", "__unittest_expecting_failure__")):
            if any(getattr(owner, flag, False) for owner in owners):
                return mark
        return None


tests: dict[str, GeneratedTest] = {}
"""The loaded file's tests, by `Class::method`. Forked tasks inherit them."""
_decorators_before_loading = [(op, op.decorators) for op in opinfos.op_db]


def load(root: str, path: str) -> dict[str, Any]:
    """Import the test file into the server, and list its tests."""
    file = Path(root, path)
    sys.path.insert(0, str(file.parent))
    tests.update(_tests_of(_execute(file.stem, file, file.read_text())))
    _warm_up()
    dispatcher = DTensor._op_dispatcher
    propagator = dispatcher.sharding_propagator
    registries = (
        propagator.op_strategy_funcs,
        getattr(propagator, "op_single_dim_strategy_funcs", {}),
        dispatcher._custom_op_handlers,
    )
    return {
        "tests": {name: _describe(test) for name, test in tests.items()},
        "opinfos": sorted(op.full_name for op in opinfos.op_db),
        "ops_with_strategy": sorted({str(op) for registry in registries for op in registry}),
    }


def _warm_up() -> None:
    """Pay once for what `torch.compile` imports on first use: over a second in each test otherwise."""
    torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True, dynamic=True)(torch.ones(4))
    torch._dynamo.reset()


def marks_with(root: str, path: str, sources: Mapping[str, str], ops: Sequence[str]) -> dict[str, str | None]:
    """The marks on the tests of `ops` if the test file, and the modules that it takes lists from, held `sources`."""

    def marks(op_db: list[Any]) -> dict[str, str | None]:
        opinfos.op_db[:] = op_db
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


def _execute(name: str, file: Path, source: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = str(file), name.rpartition(".")[0]
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _tests_of(module: types.ModuleType) -> Iterator[tuple[str, GeneratedTest]]:
    for name, case in list(vars(module).items()):
        if isinstance(case, type) and issubclass(case, unittest.TestCase) and getattr(case, "__test__", True):
            for method in unittest.defaultTestLoader.getTestCaseNames(case):
                yield f"{name}::{method}", GeneratedTest(case, method)


def _describe(test: GeneratedTest) -> dict[str, Any]:
    others = dict(test.parameters)
    op = others.pop("op", None)
    if not isinstance(op, OpInfo):
        return {"family": test.case.__name__, "mark": test.mark}
    family = f"{test.case.__name__}::{getattr(test.case, test.method).__name__} {others}"
    return {"family": family, "mark": test.mark, "name": op.name, "variant": op.variant_test_name}
