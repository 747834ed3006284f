"""Describes a tree's live registry: which ops have rules, and every definition that each rule depends on."""

from collections.abc import Collection
from typing import Any

import torch
from torch.distributed import tensor as dtensor

from shardbot_validator.cases.stand_ins import STOOD_IN_FOR
from shardbot_validator.checks import harness
from shardbot_validator.internals import ops
from shardbot_validator.internals.dtensor import rule_kinds, singletons
from shardbot_validator.library import importing
from shardbot_validator.protocol.checked_code import DECOMPOSITIONS
from shardbot_validator.protocol.results import Registry
from shardbot_validator.registry.dependencies import Graph
from shardbot_validator.server.importing import executed_on_import
from shardbot_validator.server.marks import marked_code


def _derived(ruled: Collection[Any]) -> dict[Any, Any]:
    """Left out unless decompositions are marked: only a change to them can tell two trees apart here."""
    if not set(DECOMPOSITIONS) & set(marked_code()):
        return {}
    return {
        op: decomposition
        for op, decomposition in ops.decompositions().items()
        if isinstance(op, ops.OpOverload) and op not in ruled and not ops.is_composite(op)
        if any("Tensor" in str(parameter.type) and not parameter.is_out for parameter in ops.parameters(op).values())
    }


def describe() -> Registry:
    kinds = rule_kinds()
    names = {str(op): kind for op, kind in kinds.items()}
    api = [dtensor.DTensor, dtensor.distribute_tensor, dtensor.Partial, dtensor.Replicate, dtensor.Shard]
    graph = Graph(singletons(), api, harness.produced, _derived(kinds))
    return Registry(
        torch=torch.__version__,
        overloads=sorted({*ops.all_overloads(), *names, *importing.loaded.ops}),
        library=importing.loaded,
        decomposed=sorted(str(op) for op in ops.decompositions() if isinstance(op, ops.OpOverload)),
        composite=ops.composite_overloads(),
        views=sorted(str(op) for op in kinds if op.is_view),
        pointwise=sorted(str(op) for op in kinds if torch.Tag.pointwise in op.tags),
        need_cuda=sorted(str(op) for op in kinds if not (ops.runs_on(op, "cpu") or str(op) in STOOD_IN_FOR)),
        stood_in_for=sorted(STOOD_IN_FOR),
        rules={op: graph.rule(op, names.get(op)) for op in sorted(graph.ops)},
        core=graph.core,
        definitions=graph.definitions,
        executed_on_import=executed_on_import,
    )
