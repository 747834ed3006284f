"""Records which ops each OpInfo would send to DTensor.

It runs plain tensors, and expands every decomposition whether or not DTensor would use it. The result therefore
holds for any DTensor, and one recording serves every base with the same OpInfos. Every sample runs, and every
distinct call is expanded: a decomposition may branch on any size, as that of `isin` does on the number of elements.
"""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, get_args

import torch

from shardbot_validator.internals import Moved
from shardbot_validator.internals import xfails as internals
from shardbot_validator.protocol.xfails import Index, Mode, OpInfoCalls
from shardbot_validator.xfails import loading

# Any other `repr` may hold an address, and so differ between runs.
_PLAIN = (int, float, complex, str, torch.dtype, torch.memory_format, type(None))


def _signature(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{'nested' if value.is_nested else list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_signature, value))}]"
    if isinstance(value, dict):
        return _signature(list(value.items()))
    return repr(value) if isinstance(value, _PLAIN) else type(value).__name__


class _Recorder:
    def __init__(self) -> None:
        self.decompositions: defaultdict[str, set[str]] = defaultdict(set)
        self._expanded: set[tuple[str, str]] = set()
        self._decomposition_of = internals.decomposition_finder()
        self._intercepting = internals.interceptor()
        self._pytree = internals.pytree()

    def record(self, function: Callable[..., Any], samples: Iterable[tuple[Any, Any]]) -> dict[Mode, set[str]]:
        calls: dict[Mode, set[str]] = {mode: set() for mode in get_args(Mode)}
        paths = set()
        for args, kwargs in samples:
            eager: set[str] = set()
            result = self._run(eager, function, args, kwargs)
            calls["eager"] |= eager
            # The other modes cost four times as much, so samples that differ only in their numbers share one run.
            flags = [x for x in self._pytree.tree_leaves((args, kwargs)) if isinstance(x, bool | str | None)]
            if (path := (frozenset(eager), result is None, *flags)) in paths:
                continue
            paths.add(path)
            outputs = [x for x in self._pytree.tree_leaves(result) if getattr(x, "requires_grad", False)]
            self._run(calls["backward"], _backward, (outputs,), {})
            args, kwargs = self._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            for compiled in internals.as_compiled(function):
                self._run(calls["compiled"], compiled, args, kwargs)
        return calls

    def _run(self, calls: set[str], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Where `function` raises, a test would stop too. An error of our own inside it is raised afterwards."""
        own_errors: list[Exception] = []

        def dispatch(op: Any, args: Any, kwargs: Any) -> Any:
            calls.add(str(op))
            try:  # Here, below autograd, a decomposition calls the same ops as it does inside DTensor.
                self._expand(op, args, kwargs)
            except Exception as error:
                own_errors.append(error)
            return op(*args, **kwargs)

        result = None
        with self._intercepting(dispatch), contextlib.suppress(Exception):
            result = function(*args, **kwargs)
        if own_errors:
            raise own_errors[0]
        return result

    def _expand(self, op: Any, args: Any, kwargs: Any) -> None:
        """Trace `op`'s decomposition on meta tensors, as DTensor does."""
        decompose = self._decomposition_of(op)
        if decompose is None or (call := (str(op), _signature((args, kwargs)))) in self._expanded:
            return
        self._expanded.add(call)
        args, kwargs = self._pytree.tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        self._run(self.decompositions[str(op)], decompose, args, kwargs)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(() if tensor.is_nested else tensor.shape, dtype=tensor.dtype, device="meta")


def _backward(outputs: Sequence[torch.Tensor]) -> None:
    torch.autograd.backward(outputs, [torch.ones(output.shape, dtype=output.dtype) for output in outputs])


def record(tests: Sequence[str]) -> Index:
    """The reach of these tests' OpInfos, and the ops in each decomposition that was met."""
    _prove_recording()
    recorder, opinfos = _Recorder(), {}
    for name in tests:
        parameters = loading.tests[name].parameters
        samples = list(_samples(parameters["op"], parameters.get("dtype") or torch.float32))
        digest = hashlib.sha256(_signature(samples).encode()).hexdigest()[:16]
        calls = {mode: sorted(ops) for mode, ops in recorder.record(parameters["op"].op, samples).items()}
        opinfos[parameters["op"].full_name] = OpInfoCalls(calls=calls, sample_digest=digest)
    return Index(opinfos=opinfos, decompositions={op: sorted(ops) for op, ops in recorder.decompositions.items()})


def _samples(opinfo: Any, dtype: Any) -> Iterator[tuple[Any, Any]]:
    torch.manual_seed(0)
    samples = opinfo.sample_inputs("cpu", dtype, requires_grad=True)
    with contextlib.suppress(Exception):  # The file's sample sizes break some generators part of the way through.
        yield from (((sample.input, *sample.args), sample.kwargs) for sample in samples)


def _prove_recording() -> None:
    """An index that is empty by our fault would choose no test, and read as "no flips"."""
    recorder = _Recorder()
    calls = recorder.record(torch.sin, [((torch.ones(2, requires_grad=True),), {})])
    for mode, ops in calls.items():
        if ("aten.cos.default" if mode == "backward" else "aten.sin.default") not in ops:
            raise Moved(f"the way to record {mode} calls is gone")
    if not any(recorder.decompositions.values()):
        raise Moved("the way to trace a decomposition is gone")
