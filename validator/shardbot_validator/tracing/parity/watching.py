"""Takes one rank's notes, from every call of a module, of `backward` and of an optimizer.

A step ends when the script next calls a model or `backward` after an update, so whatever it does to the weights after
`optimizer.step()` is part of the step.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardbot_validator.internals import ops, running
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.tracing.launching import Rank
from shardbot_validator.tracing.lines import frames, is_the_users, users_line
from shardbot_validator.tracing.parity.models import Models, kind_of
from shardbot_validator.tracing.parity.notes import Call, Draw, Kept, Step, Store, fingerprint, stored_of, write_step
from shardbot_validator.tracing.parity.nudging import Nudger, adds_up

_DEEPEST = 3


def _tensors_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if torch.is_tensor(value):
        yield name, value
    elif depth < _DEEPEST:
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
            value = getattr(value, "__dict__", {})
        is_listed = isinstance(value, list | tuple)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value) if is_listed else ():
            yield from _tensors_in(item, f"{name}.{key}" if name else str(key), depth + 1)


def _definition(module: Any) -> SourceLine | None:
    forward = getattr(type(module), "forward", None)  # A scripted module's class has none.
    code = forward and getattr(inspect.unwrap(forward), "__code__", None)
    return SourceLine(code.co_filename, code.co_firstlineno) if code and is_the_users(code.co_filename) else None


@functools.cache
def _may_draw(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


@functools.cache
def _is_a_collective(op: Any) -> bool:
    return "c10d" in getattr(op, "namespace", "")


def _draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention is tagged as random, whether or not it drops anything."""
    names = [argument.name for argument in running.schema_of(op).arguments]
    return "dropout_p" not in names or bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))


class Watcher:
    def __init__(self, rank: Rank, store: Store, steps: int, nudger: Nudger | None) -> None:
        self._rank, self._store, self._steps, self._nudger = rank, store, steps, nudger
        self._process, self._models = os.getpid(), Models()
        self._step, self._number = Step(), 0
        self._weights: dict[str, Kept] = {}
        """As the step began."""
        self._made_at: weakref.WeakKeyDictionary[Any, dict[str, SourceLine | None]] = weakref.WeakKeyDictionary()
        self._running: list[tuple[Any, Call | None]] = []
        self._backwards = self._optimizers = 0
        """How many are under way. Either may be nested."""
        self._has_an_optimizer = False

    @property
    def _is_off(self) -> bool:
        """In a data loader's worker, after the last step, and while checkpointing repeats a forward."""
        is_in_backward = self._backwards or running.running_node_number() is not None
        return bool(is_in_backward) or self._number >= self._steps or os.getpid() != self._process

    def _keep(self, tensors: Mapping[str, Any]) -> dict[str, Kept]:
        with running.unobserved():
            return {name: self._store.keep(tensor) for name, tensor in tensors.items()}

    def _note_precision(self, tensors: Any) -> None:
        for tensor in ops.tree_leaves(tensors):
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                self._step.epsilon = max(self._step.epsilon, float(torch.finfo(tensor.dtype).eps))

    def _note_new_weights(self) -> None:
        if new := {name: own for name, own in self._models.parameters().items() if name not in self._weights}:
            self._step.initial |= (kept := self._keep(new))
            self._weights |= kept
            for name, module, own in self._models.owned():
                self._step.made_at[name] = self._made_at.get(module, {}).get(own)

    def _trained(self) -> dict[str, Any]:
        return {name: own for name, own in self._models.parameters().items() if own.requires_grad}

    def _note_update(self) -> bool:
        """Whether there was one. A script with no optimizer may update its weights by hand."""
        if not (self._step.updated_at or (self._step.losses and not self._has_an_optimizer)):
            return False
        weights = self._keep(self._trained())
        is_changed = any(stored_of(kept) != stored_of(self._weights.get(name)) for name, kept in weights.items())
        if is_updated := bool(self._step.updated_at) or is_changed:
            self._step.updated = weights
            self._weights |= weights
        return is_updated

    def _between_steps(self) -> None:
        if self._running or self._optimizers or self._backwards or os.getpid() != self._process:
            return
        if self._number < self._steps and self._note_update():
            write_step(self._rank.folder, self._number, self._step)
            self._step, self._number = Step(), self._number + 1
        if self._number >= self._steps and torch.is_grad_enabled():  # One rank may evaluate while the others wait.
            self._rank.stop()

    def _begin_call(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if not self._running:
            self._models.meet(module)
            self._note_new_weights()
        if (path := self._models.path_of(module)) is None:
            return None
        parent = self._innermost_call()
        inputs = dict(_tensors_in(dict(enumerate(args)) | kwargs))
        is_a_model = parent is None and next(module.parameters(), None) is not None
        return Call(
            path=path,
            kind=kind_of(module),
            parent=parent,
            is_training=parent.is_training if parent else torch.is_grad_enabled(),
            source=users_line(),
            definition=_definition(module),
            inputs=self._keep(inputs),
            data=[name for name, tensor in inputs.items() if is_a_model and tensor.grad_fn is None],
        )

    def _innermost_call(self) -> Call | None:
        return next((call for _, call in reversed(self._running) if call), None)

    def _call(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._between_steps()
        if self._is_off or (not self._running and any(map(running.infers_a_stages_shapes, frames()))):
            return original(module, *args, **kwargs)
        call = self._begin_call(module, args, kwargs)
        self._running.append((module, call))
        try:
            with self._noting_what_is_declared(module, call):
                result = original(module, *args, **kwargs)
        finally:
            self._running.pop()
        if call:
            outputs = dict(_tensors_in(result))
            call.outputs = self._keep(outputs)
            self._note_precision(outputs)
            self._step.calls.append(call)
            for name, _ in module.named_parameters(call.path, recurse=False):
                self._step.used_at.setdefault(name, call.source)
        return result

    def _noting_what_is_declared(self, module: Any, call: Call | None) -> contextlib.AbstractContextManager[Any]:
        """A parallel style makes DTensors of a module's inputs in a hook, which ours follows."""
        if not (call and any(isinstance(own, DTensor) for own in module.parameters(recurse=False))):
            return contextlib.nullcontext()

        def note(_: Any, args: Any) -> None:
            placed = {name: tensor for name, tensor in _tensors_in(args) if isinstance(tensor, DTensor)}
            call.declared = list(self._keep(placed).values())

        return module.register_forward_pre_hook(note)  # type: ignore[no-any-return]

    def _backward(self, original: Callable[..., Any], /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        self._between_steps()
        if self._is_off:
            return original(tensors, *args, **kwargs)
        self._step.losses += list(self._keep(dict(_tensors_in(tensors))).values())
        self._step.backward_at = users_line()
        self._backwards += 1
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self._backwards -= 1
            self._step.after_backward = self._keep({name: own.grad for name, own in self._trained().items()})

    def _note_gradients(self, optimizer: Any) -> None:
        self._step.updated_at = users_line()
        self._models.parameters()
        for group in optimizer.param_groups:
            named = {self._models.updated_by_an_optimizer(own): own for own in group["params"] if own.requires_grad}
            self._step.gradients |= self._keep({name: own.grad for name, own in named.items()})
            if isinstance(rate := group.get("lr"), int | float):
                self._step.rates |= dict.fromkeys(named, rate)

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        self._has_an_optimizer = True
        self._optimizers += 1
        if self._optimizers == 1 and self._number < self._steps:
            self._note_gradients(optimizer)
            self._note_new_weights()

    def _after_update(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._optimizers -= 1
        has_a_closure = any(map(callable, [*args[1:], *kwargs.values()]))  # Which makes the gradients.
        if has_a_closure and not self._optimizers and self._number < self._steps:
            self._note_gradients(optimizer)
        # A pipeline's later stage never starts another step, since it waits for one that has stopped.
        if not (self._optimizers or self._backwards) and self._number == self._steps - 1:
            write_step(
                self._rank.folder, self._number, dataclasses.replace(self._step, updated=self._keep(self._trained()))
            )

    def _on_registration(self, module: Any, name: str, _: Any) -> None:
        if not self._running:
            self._made_at.setdefault(module, {})[name] = users_line()

    def _note_draw(self, op: Any, result: Any) -> None:
        for _, tensor in list(_tensors_in(result))[-1:]:
            local = running.held_by_this_rank(tensor)
            if running.storage_of(local) is not None and not local.is_meta:
                values, is_in_place = fingerprint(local.detach().cpu()), running.schema_of(op).is_mutable
                draw = Draw(values, users_line(), self._innermost_call(), len(self._step.calls), is_in_place)
                self._step.draws.append(draw)

    def _handle(self, op: Any, args: Any, kwargs: dict[str, Any], _: bool) -> Any:
        self._rank.beat()
        result = op(*args, **kwargs)
        if self._running:
            for name in map(self._models.name_of, args):
                if name and name not in self._step.used_at:
                    self._step.used_at[name] = users_line()
        if _may_draw(op) and not self._is_off and _draws(op, args, kwargs):
            self._note_draw(op, result)
        elif _is_a_collective(op):
            self._note_precision(args)
        elif self._nudger and adds_up(op):
            is_training = any(getattr(argument, "requires_grad", False) for argument in args)
            if is_training or self._running or self._backwards or self._optimizers:  # And not making the data.
                self._nudger.nudge(result)
        return result

    def _finish(self, *, is_whole: bool) -> None:
        """A step that an error cut short is left out: what differs in it might have been made good."""
        if os.getpid() != self._process or self._number >= self._steps or self._optimizers:
            return
        if not self._note_update():
            if not is_whole:
                return
            if self._step.losses and not self._number:  # The gradients are all that such a script makes.
                self._step.gradients = self._keep({name: own.grad for name, own in self._trained().items()})
        write_step(self._rank.folder, self._number, self._step)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A compiled function hides its modules, so it runs eagerly."""
        call, backward = nn.Module.__call__, torch.autograd.backward

        def watched_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(call, module, *args, **kwargs)

        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            return self._backward(backward, tensors, *args, **kwargs)

        is_whole = False
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                mock.patch.object(nn.Module, "__call__", watched_call),
                mock.patch.object(torch.autograd, "backward", watched_backward),
                register_module_parameter_registration_hook(self._on_registration),
                register_optimizer_step_pre_hook(self._before_update),
                register_optimizer_step_post_hook(self._after_update),
                running.Watching(self._handle),
            ):
                yield
            is_whole = True
        except SystemExit as error:
            is_whole = not error.code
            raise
        finally:
            self._finish(is_whole=is_whole)
