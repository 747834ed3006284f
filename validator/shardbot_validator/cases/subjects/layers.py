"""Parallel styles one after another, on modules with their real options and on sizes that the ranks do not divide."""

from typing import NamedTuple

import torch

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import numbers
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh


class _Layer(NamedTuple):
    module: str
    style: str | None = None
    """`{ending}` stands for the options of its output."""


_FROM_WHOLE = "input_layouts=Replicate(), "
_ROWS = f"RowwiseParallel({_FROM_WHOLE}{{ending}})"
_COLUMNS = "ColwiseParallel({ending})"
_EMBEDDING = "nn.Embedding({words}, {features}{option})"
_FIRST = {
    "rowwise linear": (_Layer("nn.Linear({features}, {features})", _ROWS),),
    "rowwise embedding": (_Layer(_EMBEDDING, _ROWS),),
    "colwise embedding": (_Layer(_EMBEDDING, _COLUMNS),),
    "perceptron": (
        _Layer("nn.Linear({features}, {words})", "ColwiseParallel(use_local_output=False)"),
        _Layer("nn.Tanh()"),
        _Layer("nn.Linear({words}, {features}, bias=False)", "RowwiseParallel({ending})"),
    ),
}
_NORM = _Layer("nn.LayerNorm({features})", "SequenceParallel()")
_HEAD = _Layer("nn.Linear({features}, {words})", "ColwiseParallel(input_layouts=Shard(1), use_local_output=False)")
_THEN = {
    "nothing": (),
    "a norm": (_NORM,),
    "a head": (_HEAD,),
    "a norm and a head": (_Layer("nn.RMSNorm({features}, eps=0.01)", _NORM.style), _HEAD),
    "a norm without weights": (_Layer("nn.LayerNorm({features}, elementwise_affine=False)", _NORM.style),),
}
_OPTIONS = ("", ", padding_idx=0", ", padding_idx=-1", ", padding_idx=3", ", scale_grad_by_freq=True")


def _write(
    backward: bool,
    option: str,
    first: str,
    then: str,
    hands_on_pieces: bool,
    mesh: Mesh,
    tokens: int,
    features: int,
    words: int,
) -> Written | None:
    is_lost = hands_on_pieces and tokens % mesh.size  # No rank can tell the sequence's length from its own piece.
    # Ranks that disagree about a length would crash gloo in their next collective.
    if (hands_on_pieces and then == "nothing") or (is_lost and (backward or "head" in then)):
        return None
    blanks = {"words": words, "features": features, "option": option}
    blanks["ending"] = f"output_layouts=Shard(1){'' if hands_on_pieces else ', use_local_output=False'}"
    layers = (*_FIRST[first], *_THEN[then])
    plan = ", ".join(f'"{at}": {layer.style.format(**blanks)}' for at, layer in enumerate(layers) if layer.style)
    modules = ", ".join(layer.module.format(**blanks) for layer in layers)
    model = ("torch.manual_seed(0)", f"model = nn.Sequential({modules})")
    is_indexed = "embedding" in first
    x = numbers((2, tokens), torch.int64) % words if is_indexed else numbers((2, tokens, features)) / 16 - 1
    gradients = "*torch.autograd.grad(y.sin().sum(), [*model.parameters()])"
    ending = ("y = model(x)", f"return y, {gradients}") if backward else ("return model(x)",)
    program = Program(
        inputs={"x": x},
        body=(*model, f"parallelize_module(model, mesh, {{{plan}}})", *ending),
        twin=(*model, *ending),
        title="uneven pieces handed on" if is_lost else first,
        in_rule=(0, 0),
    )
    return program, mesh, [common.plain(mesh)]


LAYERS = Recipe(
    {
        "backward": (False, True),
        "option": _OPTIONS,
        "first": tuple(_FIRST),
        "then": tuple(_THEN),
        "hands_on_pieces": (False, True),
        "mesh": common.LINES[:2],
        "tokens": (6, 5, 1),
        "features": (6, 5),
        "words": (6, 7, 4),
    },
    _write,
    planned={"backward": (False, True, True, True), "tokens": (6, 6, 5, 5, 1)},
)
