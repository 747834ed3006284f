"""Describes a tree's live registry: which ops have rules, and every definition that each rule depends on."""

import sys

import torch
from torch.distributed import tensor as dtensor

from shardbot_validator import startup
from shardbot_validator.coverage import repository_path
from shardbot_validator.dependencies import Graph
from shardbot_validator.internals import ops
from shardbot_validator.internals.dtensor import rule_kinds, singletons
from shardbot_validator.loading import importing
from shardbot_validator.results import Registry


def describe() -> Registry:
    kinds = rule_kinds()
    names = {str(op): kind for op, kind in kinds.items()}
    api = [dtensor.DTensor, dtensor.distribute_tensor, dtensor.Partial, dtensor.Replicate, dtensor.Shard]
    graph = Graph(singletons(), api, startup.produced)
    files = (getattr(module, "__file__", None) for name, module in sys.modules.items() if name.startswith("torch"))
    return Registry(
        torch=torch.__version__,
        overloads=sorted({*ops.all_overloads(), *names, *importing.loaded.ops}),
        library=importing.loaded,
        decomposed=sorted(str(op) for op in ops.decompositions() if isinstance(op, ops.OpOverload)),
        composite=ops.composite_overloads(),
        views=sorted(str(op) for op in kinds if op.is_view),
        pointwise=sorted(str(op) for op in kinds if torch.Tag.pointwise in op.tags),
        need_cuda=sorted(str(op) for op in kinds if not ops.runs_on(op, "cpu")),
        rules={op: graph.rule(op, names.get(op)) for op in sorted(graph.ops)},
        core=graph.core,
        definitions=graph.definitions,
        executed_on_import=startup.executed_on_import,
        modules=sorted(repository_path(file) for file in files if file and "/torch/" in file),
    )
