"""Records the calls that an author makes of a library's ops, and the calls that their backward makes."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.programs import is_too_large
from shardbot_validator.cases.ops.recording import most_varied
from shardbot_validator.internals import library, ops
from shardbot_validator.internals.running import running_node_number
from shardbot_validator.library import importing
from shardbot_validator.library.backward import differentiate, has_no_formula, run_with_grad
from shardbot_validator.library.samples import call_of, samples_from, why_too_large
from shardbot_validator.library.wrappers import Wrapper, following_wrappers
from shardbot_validator.protocol.examples import Differentiated, Examples

_EXAMPLES_PER_OP = 6


class _Made(NamedTuple):
    call: Call
    requiring_grad: list[int]


def _is_differentiable(call: Call, requiring_grad: list[int]) -> bool:
    try:
        differentiate(run_with_grad(call, requiring_grad), torch.ones_like)
    except Exception:  # A backward may insist on sizes that its forward does not.
        return False
    return True


class Recorder:
    def __init__(self, noted: Collection[str], with_a_rule: Collection[str]) -> None:
        """It keeps the calls of the `noted` ops."""
        self._noted, self._with_a_rule = noted, with_a_rule
        self._made: dict[str, dict[str, _Made]] = defaultdict(dict)
        self._wrappers: dict[str, dict[object, Wrapper]] = defaultdict(dict)
        self._examples: dict[str, Examples] = defaultdict(Examples)

    def add(self, call: Call) -> None:
        """Before it runs, since it may write to its tensors."""
        made = self._made[str(call.op)]
        known = made.get(call.signature) or _Made(call.with_tensors(t.detach().cpu().clone() for t in call.tensors), [])
        wanted = {at for at, tensor in enumerate(call.tensors) if tensor.requires_grad}
        made[call.signature] = _Made(known.call, sorted(wanted.union(known.requiring_grad)))

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], *, in_a_backward: bool = False) -> Any:
        if str(op) not in self._noted or not (call := call_of(op, args, kwargs)).tensors:
            return op(*args, **kwargs)
        is_new = call.signature not in self._made[str(op)]
        # A saved tensor requires grad, but no one asked for the backward's own backward.
        self.add(call.with_tensors(t.detach() for t in call.tensors) if in_a_backward else call)
        try:
            return op(*args, **kwargs)
        except Exception:
            if is_new:  # A call that the op rejects, and the author catches, is no sample.
                del self._made[str(op)][call.signature]
            raise

    def _add_wrapper(self, op: str, wrapper: Wrapper) -> None:
        known, tensors = self._wrappers[op], wrapper.tensors
        form = wrapper.function, *((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors)
        if any(tensor.requires_grad for tensor in tensors) and form not in known and len(known) < _EXAMPLES_PER_OP:
            known[form] = wrapper.copy()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def note(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            in_a_backward = running_node_number() is not None
            if wrappers and str(op) in self._noted and not in_a_backward:
                self._add_wrapper(str(op), wrappers[0])
            return self._run(op, args, kwargs, in_a_backward=in_a_backward)

        with following_wrappers() as wrappers, ops.Intercepting(note):
            yield

    def _record_backward(self, forward: str, run: Callable[[], Any]) -> bool:
        """Whether there is one, and it runs."""
        own = self._examples[forward]

        def note(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if str(op) in self._with_a_rule and str(op) not in own.backward_ops:
                own.backward_ops.append(str(op))
            return self._run(op, args, kwargs, in_a_backward=True)

        try:
            result = run()
            with ops.Intercepting(note):
                differentiate(result, torch.randn_like)
        except Exception as error:
            if not has_no_formula(error):
                own.backward_fails = f"its backward raises on plain tensors: {importing.where_it_raised(error)}"
            return False
        return True

    def _differentiate(self, op: str, call: Call, requiring_grad: list[int]) -> None:
        if not self._record_backward(op, lambda: run_with_grad(call, requiring_grad)):
            return
        forms = samples_from(call, lambda form: _is_differentiable(form, requiring_grad))
        if why := why_too_large(forms):
            self._examples[op].too_large = why
        else:
            small = next(form for form in forms if not is_too_large(form))
            self._examples[op].differentiated.append(Differentiated(call=small.json, requiring_grad=requiring_grad))

    def _differentiate_wrapper(self, op: str, wrapper: Wrapper) -> None:
        own = self._examples[op]
        if self._record_backward(op, wrapper.run):
            own.raising = own.raising or wrapper.raising_on_replicas()

    def _shrink(self, op: str, call: Call) -> None:
        if why := why_too_large(forms := samples_from(call)):
            self._examples[op].too_large = why
        else:
            self._examples[op].forms.append([form.json for form in forms if not is_too_large(form)])

    def examples(self) -> dict[str, Examples]:
        """Raises if an op rejects a call that was added."""
        for op, wrappers in self._wrappers.items():
            for wrapper in wrappers.values():
                self._differentiate_wrapper(op, wrapper)
        for op, made in list(self._made.items()):
            for call, requiring_grad in _varied([own for own in made.values() if own.requiring_grad]):
                self._differentiate(op, call, requiring_grad)
        for op, made in self._made.items():
            for call, _ in _varied(list(made.values())):
                self._shrink(op, call)
        return dict(self._examples)


def _can_be_stored(call: Call) -> bool:
    try:
        _ = call.with_tensors([None] * len(call.tensors)).json
    except TypeError:
        return False
    return True


def _varied(made: list[_Made]) -> list[_Made]:
    by_call = {own.call: own for own in made if _can_be_stored(own.call)}
    return [by_call[call] for call in most_varied(list(by_call), _EXAMPLES_PER_OP)]


def record_examples() -> dict[str, Examples]:
    recorder = Recorder(set(importing.loaded.ops), importing.loaded.rules)
    torch.manual_seed(0)
    try:
        with recorder.watching():
            made = getattr(sys.modules[library.imported[0]], "examples", lambda: None)()
            list(made if isinstance(made, Iterator) else ())
    except BaseException as error:
        raise importing.LibraryError(f"its examples() raises {importing.where_it_raised(error)}") from None
    return recorder.examples()
