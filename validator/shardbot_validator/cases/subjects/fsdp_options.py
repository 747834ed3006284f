"""What a run under `fully_shard` may vary: its model, its switches, how it calls the model and how it accumulates."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Option:
    """Lines for each stage of a run. Only `model` and `after_backward` are for the plain twin too."""

    prelude: str = ""
    model: tuple[str, ...] = ()
    """`{inputs}` and `{outputs}` stand for its widths."""
    keywords: str = ""
    """For `fully_shard`."""
    once_sharded: tuple[str, ...] = ()
    on_each_unit: tuple[str, ...] = ()
    before_forward: tuple[str, ...] = ()
    """`last` says whether the step ends with this microbatch."""
    after_microbatches: tuple[str, ...] = ()
    after_backward: tuple[str, ...] = ()
    call: str = ""
    """In place of `model(batch)`."""
    scales_gradients: int = 1
    widens: bool = False
    """The model's output is in float64."""
    needs_layers: bool = False
    """Each linear layer must be a unit of its own."""


_EXPERTS = """
class Experts(nn.ModuleList):
    def forward(self, x):
        return torch.stack([self[int(row[0] > 0)](row) for row in x])
"""
_SOMETIMES = """
class SometimesBiased(nn.Linear):
    uses_bias = True

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias if self.uses_bias else None)
"""
_SQUARE = "nn.Linear({outputs}, {outputs})"
_EXPERT = "nn.Linear({inputs}, {inputs})"
_ROUTED = (f"model[0] = nn.Sequential(Experts([{_EXPERT}, {_EXPERT}]), model[0])",)

MODELS = {
    "plain": Option(),
    "a frozen weight": Option(model=("model[0].weight.requires_grad_(False)",)),
    "a frozen layer": Option(model=("model[2].requires_grad_(False)",)),
    "an unused parameter": Option(model=("model[0].spare = nn.Parameter(torch.ones(3))",)),
    "a shared weight": Option(model=(f"model.extend([{_SQUARE}, {_SQUARE}])", "model[4].weight = model[3].weight")),
    "a layer used twice": Option(model=(f"model.extend([{_SQUARE}] * 2)",)),
    "three dims and buffers": Option(
        model=(
            "model.extend([nn.BatchNorm1d({outputs}).eval(), nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 4, {outputs})])",
            "model.append(nn.Flatten())",
        )
    ),
    "an ignored layer": Option(
        model=(f"model.append({_SQUARE}.requires_grad_(False))",),
        keywords="ignored_params=set(model[3].parameters())",
    ),
    "a parameter that some microbatches use": Option(
        prelude=_SOMETIMES, model=("model.append(SometimesBiased({outputs}, {outputs}))",)
    ),
    "branches that differ by rank": Option(prelude=_EXPERTS, model=_ROUTED),
    "branches filled with zeros": Option(
        prelude=_EXPERTS, model=_ROUTED, once_sharded=("model.set_reduce_scatter_unused_params(True)",)
    ),
}

_SYNC_LAST = "model.set_requires_gradient_sync(last)"


def _finalized(call: str) -> Option:
    return Option(
        once_sharded=("model.set_manual_backward_finalization(True)",),
        before_forward=("model.set_requires_gradient_sync(False)",),
        after_microbatches=("model.set_requires_gradient_sync(True)", call),
    )


ACCUMULATIONS = {
    "none": Option(),
    "reduced each time": Option(),
    "reduced once": Option(before_forward=(_SYNC_LAST,)),
    "all-reduced once": Option(before_forward=("model.set_requires_all_reduce(last)",)),
    "kept unsharded": Option(
        before_forward=(_SYNC_LAST, "model.set_reshard_after_backward(last)", "model.set_is_last_backward(last)")
    ),
    "finalized by hand": _finalized("model.finalize_backward()"),
    "finalized in the background": _finalized("model.finalize_backward(async_op=True).wait()"),
}

CALLS = {
    "plain": Option(),
    "an input with a gradient": Option(call="model(batch.detach().requires_grad_())"),
    "by keyword": Option(call="model(input=batch)"),
    "two forwards for one backward": Option(call="torch.cat([model(row) for row in batch.split(1)])"),
    "recomputed": Option(call="checkpoint(model, batch, use_reentrant=False)"),
    "another method": Option(
        once_sharded=("model.predict = model.forward", 'register_fsdp_forward_method(model, "predict")'),
        call="model.predict(batch)",
    ),
    "after an evaluation": Option(before_forward=("with torch.no_grad():", "    model(batch)")),
    "unsharded by hand": Option(before_forward=("model.unshard()",)),
    "unsharded in the background": Option(before_forward=("model.unshard(async_op=True).wait()",)),
}

_COLLECTIVES = """
class Collective:
    def __init__(self, run):
        self.run = run

    def allocate(self, size, *, dtype, device):
        return torch.full(size, -1, dtype=dtype, device=device)

    def __call__(self, **arguments):
        tensors = [arguments.pop(name) for name in ("output_tensor", "input_tensor", "tensor") if name in arguments]
        return self.run(*tensors, **arguments)
"""
_EXTENSION = """
def gather_in_float64(shard):
    def after(outputs, metadata, dtype, *, out=None):
        if out is None:
            whole = outputs[0].to(dtype, copy=True)
            return whole, (whole,)
        getattr(out, "_local_tensor", out).data.view(-1).copy_(outputs[0].view(-1))

    shard.fsdp_pre_all_gather = lambda mesh, size, stride, module, policy: ((shard.double(),), None)
    shard.fsdp_post_all_gather = after
"""


def _switch(*lines: str) -> Option:
    return Option(once_sharded=lines)


SWITCHES = {
    "none": Option(),
    "float64": Option(keywords="mp_policy=MixedPrecisionPolicy(torch.float64)", widens=True),
    "reduced in float64": Option(keywords="mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64)"),
    "offloaded": Option(keywords="offload_policy=CPUOffloadPolicy(pin_memory=False)"),
    "sums only": Option(on_each_unit=("unit.set_force_sum_reduction_for_comms(True)",)),
    "zeros for unused parameters": _switch("model.set_reduce_scatter_unused_params(True)"),
    "resharded later": _switch("model.set_reshard_after_forward(True)"),
    "prefetching": Option(
        once_sharded=(
            "model[0].set_modules_to_forward_prefetch([model[2]])",
            "model[2].set_modules_to_backward_prefetch([model[0]])",
        ),
        needs_layers=True,
    ),
    "an all-reduce hook": Option(
        on_each_unit=("unit.set_all_reduce_hook(lambda gradients: gradients.mul_(2))",), scales_gradients=2
    ),
    "own collectives": Option(
        prelude=_COLLECTIVES,
        on_each_unit=(
            "unit.set_custom_all_gather(Collective(dist.all_gather_into_tensor))",
            "unit.set_custom_reduce_scatter(Collective(dist.reduce_scatter_tensor))",
        ),
    ),
    "own all-reduce": Option(
        prelude=_COLLECTIVES, on_each_unit=("unit.set_custom_all_reduce(Collective(dist.all_reduce))",)
    ),
    "an all-gather extension": Option(
        prelude=_EXTENSION, once_sharded=("gather_in_float64(model[2].weight._local_tensor)",)
    ),
    "more buffers and groups": _switch(
        "model.set_reduce_scatter_max_input_buffers(2)", "model.set_separate_reduce_scatter_group()"
    ),
    "storage kept": _switch("model.set_keep_unsharded_storage(True)", "model.set_reduce_scatter_input_fn(None)"),
    "one stream": _switch("model.set_unshard_in_current_stream(True)"),
    "a shared context": Option(once_sharded=("share_comm_ctx([model, model[0], model[2]])",), needs_layers=True),
    "converted": _switch("model.double().float()"),
    "materialized": _switch(
        "state = deepcopy(model.state_dict())", 'model.to_empty(device="cpu").load_state_dict(state)'
    ),
    "assigned": _switch("model.load_state_dict(deepcopy(model.state_dict()), assign=True)"),
    "an abandoned step": _switch("model(x.to_local().flatten(0, -2))", "model.reset_iter_state()"),
    "clipped": Option(after_backward=("nn.utils.clip_grad_norm_(model.parameters(), 0.25)",)),
}
