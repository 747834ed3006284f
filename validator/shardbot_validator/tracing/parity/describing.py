"""Says how a tensor departs: off by a factor, permuted, one rank's share only, or different between ranks."""

import math
from typing import Any

import torch

from shardbot_validator.protocol.placement import SUM, R
from shardbot_validator.tracing.parity.comparing import Comparison
from shardbot_validator.tracing.parity.fitting import Fit, distance, distinct, finite, size


def is_one_piece_on_every_rank(compared: Comparison) -> bool:
    """Though the pieces should differ, as when each rank draws its shard from the same seed."""
    pieces = [
        compared.store.load(own).held.local for own, *_ in compared.several.values() if not isinstance(own, str | None)
    ]
    if not pieces[1:] or len(distinct(pieces)) > 1 or pieces[0].unique().numel() < 2:
        return False
    return bool(pieces[0].numel() < compared.expected.numel()) and compared.has_a_fitting_shape


def differs_between_ranks(compared: Comparison) -> bool:
    """Though each rank holds a whole."""
    first, *others = compared.held.tensors
    are_wholes = all(tensor.shape == compared.expected.shape for tensor in compared.held.tensors)
    return compared.replicas_differ or (are_wholes and any(distance(first, own) > compared.allowed for own in others))


def _factor(compared: Comparison, fit: Fit) -> float | None:
    wanted, held = (finite(tensor - compared.start).double() for tensor in (compared.expected, fit.whole))
    if not compared.scale or wanted.numel() < 2:
        return None
    factor = float((wanted * held).sum()) / compared.scale**2
    rest = distance(factor * wanted, held)
    return factor if rest <= compared.allowed * max(1, abs(factor)) and 4 * rest < fit.error else None


def _nearest(compared: Comparison) -> Fit | None:
    return min(compared.fits(shares=False), key=lambda fit: fit.error, default=None)


def factor_of(compared: Comparison) -> float | None:
    fit = _nearest(compared)
    return _factor(compared, fit) if fit and not differs_between_ranks(compared) else None


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if 0.1 <= share < 1000 else f"{100 * share:.2g}%"


def _sample(expected: Any, actual: Any) -> str:
    place = [int(i) for i in torch.unravel_index((expected - actual).abs().nan_to_num(0).argmax(), expected.shape)]
    values = f"{float(actual[tuple(place)]):.6g} where one rank has {float(expected[tuple(place)]):.6g}"
    return f"{values}, at {place}" if place else values


def as_shares(compared: Comparison) -> Fit | None:
    """If the ranks' values would be right once reduced."""
    return next((fit for fit in compared.fits(shares=True) if fit.is_of_shares and fit.error <= compared.allowed), None)


def _between_ranks(compared: Comparison) -> str:
    if fit := as_shares(compared):
        verb = "add up" if SUM in fit.placements else "average"
        return f"one rank's share only: the ranks' values {verb} to the right one, and nothing has reduced them"
    ranks = zip(compared.several, compared.held.tensors, strict=False)
    right = [str(rank) for rank, own in ranks if distance(compared.expected, own) <= compared.allowed]
    declared = ", though it is declared Replicate" if compared.replicas_differ else ""
    which = f"right only on rank {', '.join(right[:8])}" if right else "right on none"
    return f"different between ranks{declared}, and {which}"


def _by_a_factor(factor: float, ranks: int) -> str:
    if math.isclose(factor, ranks, rel_tol=0.02):
        return f"off by a factor of {ranks}, the number of ranks"
    if math.isclose(factor * ranks, 1, rel_tol=0.02):
        return f"off by a factor of 1/{ranks}, one over the number of ranks"
    return f"off by a factor of {factor:.{3 if abs(factor - 1) > 0.05 else 6}g}"


def how_it_departs(compared: Comparison) -> str:
    """A phrase that can follow "is"."""
    expected, tensors = compared.expected, compared.held.tensors
    if differs_between_ranks(compared):
        return _between_ranks(compared)
    if (fit := _nearest(compared)) is None:
        shapes = " or ".join(dict.fromkeys(str(list(tensor.shape)) for tensor in tensors))
        return f"of shape {shapes} on a rank, which does not make up one rank's {list(expected.shape)}"
    if fit.error == math.inf:
        return "NaN or infinite in other places than on one rank"
    if is_one_piece_on_every_rank(compared):
        return "the same piece on every rank, where each should hold its own"
    if size(fit.whole - compared.start) <= compared.allowed:
        return "unchanged" if compared.before else "zero"
    if (factor := _factor(compared, fit)) is not None:
        return ("changed by an update that is " if compared.before else "") + _by_a_factor(factor, len(tensors))
    if not compared.before and (dim := compared.reordered_dim(padding=False)) is not None:
        return f"permuted along dim {dim}"
    in_order = (tensor.flatten().sort().values for tensor in (expected, fit.whole))
    # Under a wide tolerance, any two large tensors of one distribution are alike once sorted.
    if compared.is_sharp and distance(*in_order) <= compared.allowed:
        return "permuted: it has the right values in other places"
    joined = "" if set(fit.placements) == {R} else " once its pieces are joined"
    if not compared.scale:
        return f"different{joined}: {_sample(expected, fit.whole)}"
    error, allowed = (_percent(own / compared.scale) for own in (fit.error, compared.allowed))
    of = "the update" if compared.before else "its norm"
    return f"off by {error} of {of}{joined}, where rounding explains {allowed}: {_sample(expected, fit.whole)}"
