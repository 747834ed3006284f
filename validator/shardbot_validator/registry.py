"""Describes a tree's live registry: which ops have rules, and every definition that each rule depends on."""

import importlib
import sys
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.distributed.tensor import DTensor

from shardbot_validator.coverage import repository_path
from shardbot_validator.dependencies import Graph
from shardbot_validator.results import Registry

_HANDLERS = "_custom_op_handlers"
_KINDS = {
    "op_to_rules": "rule",
    "op_strategy_funcs": "op_strategy",
    "op_single_dim_strategy_funcs": "single_dim_strategy",
    _HANDLERS: "handler",
}


def _singletons() -> list[Any]:
    return [DTensor._op_dispatcher, DTensor._op_dispatcher.sharding_propagator]


def rule_kinds() -> dict[Any, str]:
    tables = {name: table for owner in _singletons() for name, table in vars(owner).items()}
    return {op: kind for name, kind in _KINDS.items() for op in tables.get(name, ()) if hasattr(op, "_schema")}


def _has_kernel(op: Any, key: str) -> bool:
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    except RuntimeError:  # An overload that only TorchScript has.
        return False


def is_composite(op: Any) -> bool:
    return _has_kernel(op, "CompositeImplicitAutograd")


def needs_cuda(op: Any) -> bool:
    on_cpu = ("CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    if any(_has_kernel(op, key) for key in on_cpu):
        return False
    # A CPU build has no CUDA kernels to find, so the name must say it.
    return _has_kernel(op, "CUDA") or any(word in str(op) for word in ("attention", "cudnn", "_fused_", "scaled_"))


def gpu_name() -> str | None:
    return torch.cuda.get_device_name(0) if torch.cuda.is_available() else None


def describe(produced: dict[str, str]) -> Registry:
    """`produced` is what `startup.start` returned: chained cases depend on it, whatever their op."""
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    overloads = sorted(n if n.count(".") == 2 else f"{n}.default" for n in names if n.startswith(("aten.", "prims.")))
    kinds = {str(op): kind for op, kind in rule_kinds().items()}
    api = importlib.import_module("torch.distributed.tensor")
    graph = Graph(_singletons(), [DTensor, api.distribute_tensor, api.Partial, api.Replicate, api.Shard], produced)
    files = (getattr(module, "__file__", None) for name, module in sys.modules.items() if name.startswith("torch"))
    composite = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    composite = [name.replace("::", ".") + ("" if "." in name else ".default") for name in composite]
    return Registry(
        torch=torch.__version__,
        gpu=gpu_name(),
        overloads=sorted({*overloads, *kinds}),
        decomposed=sorted(str(op) for op in decomposition_table if hasattr(op, "_schema")),
        composite=sorted(composite),
        views=sorted(str(op) for op in rule_kinds() if op.is_view),
        rules={op: graph.rule(op, kinds.get(op)) for op in sorted(graph.ops)},
        core=graph.core,
        definitions=graph.definitions,
        modules=sorted(repository_path(file) for file in files if file and "/torch/" in file),
    )
