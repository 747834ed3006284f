"""A case is a few lines of Python on placed inputs, with a plain twin. The check and the repro run the same lines."""

import functools
import hashlib
import json
import pkgutil
import random
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from shardbot_validator.cases.layouts import laid_out
from shardbot_validator.cases.pieces import Shares, split
from shardbot_validator.internals import private
from shardbot_validator.protocol.placement import MAX, MIN, PLAIN, SUM, Mesh, Placements, R, label
from shardbot_validator.protocol.report.findings import Position
from shardbot_validator.protocol.results import Cases

Judged = Literal["values", "shape", "nothing"]
"""How much of an output is defined. A random or uninitialised one has only its shape and spec."""

_DTENSOR = "torch.distributed.tensor"
_OF_CONTEXT_PARALLEL = (
    *("context_parallel", "context_parallel_unshard", "set_rotate_method", "_context_parallel_shard", "_cp_options"),
    *("_ContextParallel", "_enable_context_parallel_dispatcher", "_disable_context_parallel_dispatcher"),
    *("_HeadTailLoadBalancer", "_PerDocumentHeadTailLoadBalancer", "_PTRRLoadBalancer"),
)
_FSDP = "torch.distributed.fsdp"
_CHECKPOINT = "torch.distributed.checkpoint"
_ALIASES = {"dcp": "checkpoint", "funcol": "_functional_collectives"}
"""Modules, under the names that PyTorch's own code gives them."""
IMPORTS = {
    **dict.fromkeys(("inf", "nan"), "math"),
    "nn": "torch",
    "tensor": "torch.distributed",
    **dict.fromkeys(("DTensor", "Partial", "Replicate", "Shard"), _DTENSOR),
    **dict.fromkeys(("distribute_module", "distribute_tensor", "init_device_mesh"), _DTENSOR),
    **dict.fromkeys(("local_map", "register_sharding"), f"{_DTENSOR}.experimental"),
    **dict.fromkeys(("ColwiseParallel", "RowwiseParallel", "SequenceParallel"), f"{_DTENSOR}.parallel"),
    **dict.fromkeys(("PrepareModuleInput", "PrepareModuleInputOutput", "PrepareModuleOutput"), f"{_DTENSOR}.parallel"),
    **dict.fromkeys(("loss_parallel", "parallelize_module"), f"{_DTENSOR}.parallel"),
    **dict.fromkeys(_OF_CONTEXT_PARALLEL, f"{_DTENSOR}.experimental._attention"),
    **dict.fromkeys(("create_block_mask", "create_mask"), "torch.nn.attention.flex_attention"),
    **dict.fromkeys(("contextmanager", "suppress"), "contextlib"),
    "combinations": "itertools",
    "patch": "unittest.mock",
    "_random": _DTENSOR,
    **dict.fromkeys(("CPUOffloadPolicy", "MixedPrecisionPolicy", "fully_shard"), _FSDP),
    **dict.fromkeys(("DataParallelMeshDims", "register_fsdp_forward_method", "share_comm_ctx"), _FSDP),
    **dict.fromkeys(("StateDictOptions", "get_state_dict", "set_state_dict"), f"{_CHECKPOINT}.state_dict"),
    **dict.fromkeys(("set_model_state_dict", "set_optimizer_state_dict"), f"{_CHECKPOINT}.state_dict"),
    **dict.fromkeys(_ALIASES, "torch.distributed"),
    "DeviceMesh": "torch.distributed.device_mesh",
    "checkpoint": "torch.utils.checkpoint",
    "deepcopy": "copy",
    "_StridedShard": f"{_DTENSOR}.placement_types",
    "mark_unbacked": "torch._dynamo.decorators",
    **dict.fromkeys(("tree_leaves", "tree_map_only"), "torch.utils._pytree"),
    "TorchDispatchMode": "torch.utils._python_dispatch",
}
"""What a program may name besides `torch`, `dist`, `aten` and `tempfile`, with the module of each."""
SETTING = ("mesh", "sibling", "rank")
"""A program that names one of these gets it as an argument. `rank` is the position in the mesh."""
FILE = "<case>"


def short_hash(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=6).hexdigest()


def names_in(source: str) -> set[str]:
    return set(re.findall(r"(?<![\w.\"'])[A-Za-z_]\w*", source))


def as_imported(name: str) -> str:
    """What follows `from ... import`."""
    return f"{_ALIASES[name]} as {name}" if name in _ALIASES else name


def _imported(name: str) -> Any:
    return private(f"{IMPORTS[name]}.{_ALIASES[name]}" if name in _ALIASES else f"{IMPORTS[name]}:{name}")


def namespace_for(source: str) -> dict[str, Any]:
    torch = pkgutil.resolve_name("torch")
    always = {"torch": torch, "dist": torch.distributed, "aten": torch.ops.aten, "tempfile": tempfile}
    return {"__name__": "case", **always, **{name: _imported(name) for name in names_in(source) & IMPORTS.keys()}}


@functools.cache
def _after(prelude: str) -> dict[str, Any]:
    exec(compile(prelude, FILE, "exec"), namespace := namespace_for(prelude))
    return namespace


@dataclass(frozen=True)
class Function:
    """Some lines of a program, over its inputs."""

    inputs: tuple[str, ...]
    lines: tuple[str, ...]
    prelude: str = ""

    @cached_property
    def setting(self) -> list[str]:
        named = names_in("\n".join(self.lines))
        return [name for name in SETTING if name in named]

    @property
    def parameters(self) -> str:
        return ", ".join([*self.inputs, *self.setting])

    def source(self, name: str) -> str:
        return "\n    ".join([f"def {name}({self.parameters}):", *self.lines])

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        source = self.source("function")
        exec(compile(source, FILE, "exec"), namespace := _after(self.prelude) | namespace_for(source))
        return namespace["function"]  # type: ignore[no-any-return]

    def __call__(self, tensors: list[Any], setting: Mapping[str, Any]) -> Any:
        return self.compiled(*tensors, *[setting[name] for name in self.setting])


_function = functools.lru_cache(maxsize=4096)(Function)


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    inputs: dict[str, Any]
    """Whole, plain and contiguous."""
    body: tuple[str, ...]
    twin: tuple[str, ...] | None = None
    """What the body means on plain tensors. None if it runs on them as it is."""
    preparation: tuple[str, ...] = ()
    """Runs first, in both. The rule names the placements that it leaves."""
    prelude: str = ""
    """Runs once in a process, outside any function."""
    layouts: dict[str, str] = field(default_factory=dict)
    judged: tuple[Judged, ...] = ()
    """For each output. Where it is empty, all values are."""
    title: str = ""
    """Leads the rule, where placements alone do not say what was done."""
    in_rule: tuple[int | None, int | None] = (None, None)
    """How many of the inputs, and of the outputs, the rule names. None for all."""

    def _as_function(self, lines: tuple[str, ...]) -> Function:
        return _function(tuple(self.inputs), lines, self.prelude)

    @cached_property
    def distributed(self) -> Function:
        return self._as_function(self.preparation + self.body)

    @cached_property
    def plain(self) -> Function:
        return self._as_function(self.preparation + (self.twin or self.body))

    @cached_property
    def steps(self) -> tuple[Function | None, Function]:
        """`distributed` in two: the preparation, which returns the inputs anew, and the body."""
        returning = (*self.preparation, f"return [{', '.join(self.inputs)}]")
        return self._as_function(returning) if self.preparation else None, self._as_function(self.body)

    def laid_out(self, name: str, tensor: Any) -> Any:
        return laid_out(tensor, self.layouts[name]) if name in self.layouts else tensor

    @cached_property
    def strides(self) -> list[tuple[int, ...]]:
        return [self.laid_out(name, tensor).stride() for name, tensor in self.inputs.items()]


@dataclass(frozen=True, eq=False, kw_only=True)
class Case:
    subject: str
    program: Program
    mesh: Mesh
    placements: tuple[Placements, ...]
    """One for each of the program's inputs."""
    shares: Shares = "hostile"
    seed: int = 0

    @property
    def id(self) -> str:
        raise NotImplementedError

    def stored(self) -> Cases:
        """This case alone, as data."""
        raise NotImplementedError

    def simpler(self, device: str) -> Iterator[Callable[[], "Case | None"]]:
        """Makers of cases that are a step simpler. One gives None if its case is invalid."""
        raise NotImplementedError

    def neighbour(self, rng: random.Random) -> "Case | None":
        """A case that differs in a choice or two, or None if that one is invalid."""
        raise NotImplementedError

    @property
    def shows_a_rule(self) -> bool:
        return True

    @property
    def position(self) -> Position | None:
        return None

    @cached_property
    def pieces(self) -> list[list[Any]]:
        """For each input, what each rank of the mesh holds."""
        return [
            split(tensor, placements, self.mesh.shape, self.shares, zlib.crc32(f"{self.seed} {index}".encode()))
            for index, (tensor, placements) in enumerate(
                zip(self.program.inputs.values(), self.placements, strict=True)
            )
        ]

    @property
    def labels(self) -> list[str]:
        return [label(placements) for placements in self.placements[: self.program.in_rule[0]]]

    @property
    def rarity(self) -> int:
        """How many unusual things it takes."""
        used = {placement for placements in self.placements for placement in placements} - {R, PLAIN}
        unusual = {p for p in used if p.kind != "S"}
        rare = {p for p in unusual if p != SUM} | (unusual & {MAX, MIN})
        mesh = (self.mesh.ndim - 1) + (self.mesh.kind != "whole")
        return bool(unusual) + 2 * bool(rare) + mesh + bool(self.program.layouts) + 2 * bool(self.program.preparation)

    @cached_property
    def size(self) -> int:
        """Orders cases, simplest first. A placed tensor of one element or none makes a poor example."""
        tensors = list(self.program.inputs.values())
        placed = (t for t, at in zip(tensors, self.placements, strict=True) if not set(at) <= {R, PLAIN})
        poor = sum(tensor.numel() < 2 for tensor in placed)
        extras = self.rarity + max(0, self.mesh.world_size - 2)
        return 10_000 * extras + 1000 * poor + sum(tensor.numel() + tensor.ndim for tensor in tensors)
