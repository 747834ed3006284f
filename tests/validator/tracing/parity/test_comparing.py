"""One tensor of one rank against the ranks' plain tensors, with no run."""

import math

import pytest
import torch

from shardbot_validator.tracing.parity.comparing import Comparison
from shardbot_validator.tracing.parity.describing import how_it_departs
from shardbot_validator.tracing.parity.notes import Store
from shardbot_validator.tracing.pieces import NotCompared

WHOLE, OTHER = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
MASK = torch.full((6, 8), torch.finfo(torch.float32).min).triu(1)


@pytest.fixture
def compare(tmp_path):
    store = Store(tmp_path, 1000)

    def compare(ranks, one=WHOLE, nudged=(), **options):
        several = {rank: [store.keep(tensor)] for rank, tensor in enumerate(ranks)}
        return Comparison(store, [store.keep(one)], several, [[store.keep(own)] for own in nudged], **options)

    return compare


FORMS = {
    "replicas": [WHOLE, WHOLE * (1 + 1e-6)],
    "rows": WHOLE.chunk(2),
    "uneven columns": WHOLE.split([3, 3, 2], 1),
    "an empty piece": WHOLE.split([2, 2, 2, 0]),
    "rows, each on two ranks": [half for half in WHOLE.chunk(2) for _ in range(2)],
    "rows then columns": [piece for half in WHOLE.chunk(2) for piece in half.chunk(2, 1)],
    "shares of a sum": [OTHER, WHOLE - OTHER],
    "shares of a mean": [WHOLE + OTHER, WHOLE - OTHER],
    "shares of rows": [share for a, b in zip(WHOLE.chunk(2), OTHER.chunk(2), strict=True) for share in (b, a - b)],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_plain_tensor_may_be_the_whole_a_piece_or_a_share(compare, form):
    assert compare(FORMS[form]).agrees(shares=True)
    assert compare(FORMS[form]).agrees(shares=False) == ("shares" not in form)
    assert not compare(FORMS[form], one=WHOLE + 0.01 * OTHER).agrees(shares=True)


def test_pieces_that_happen_to_be_equal_are_pieces(compare):
    assert compare(torch.ones(8).chunk(4), one=torch.ones(8)).agrees(shares=False)


@pytest.mark.parametrize(
    ("ranks", "how"),
    [
        ([2 * WHOLE] * 2, "off by a factor of 2, the number of ranks"),
        ([WHOLE / 2] * 2, "off by a factor of 1/2, one over the number of ranks"),
        ((0.7 * WHOLE).chunk(2), "off by a factor of 0.7"),
        (WHOLE.chunk(2, 1)[::-1], "permuted along dim 1"),
        ([WHOLE.T.reshape(6, 8)] * 2, "permuted: it has the right values in other places"),
        ([OTHER, WHOLE - OTHER], "one rank's share only: the ranks' values add up"),
        ([WHOLE, OTHER], "different between ranks, and right only on rank 0"),
        ([WHOLE[:3]] * 2, "the same piece on every rank"),
        ([0 * WHOLE] * 2, "zero"),
        ([WHOLE.where(WHOLE < 1, math.nan)] * 2, "NaN or infinite"),
        ([WHOLE.flatten()] * 2, "of shape [48] on a rank"),
        ([OTHER] * 2, "off by 1"),
    ],
)
def test_a_departure_is_told_by_its_kind(compare, ranks, how):
    assert not compare(ranks).agrees(shares=False)
    assert how_it_departs(compare(ranks)).startswith(how)


def test_the_tolerance_is_how_far_a_nudge_moves_the_tensor(compare):
    ranks = [WHOLE + 0.01 * OTHER] * 2
    assert compare(ranks, nudged=[WHOLE + 0.005 * OTHER]).agrees(shares=False)
    assert not compare(ranks, nudged=[WHOLE + 0.001 * OTHER]).agrees(shares=False)
    with pytest.raises(NotCompared, match="rounding alone"):
        compare(ranks, nudged=[OTHER]).agrees(shares=False)


def test_a_mask_hides_no_error_beside_it(compare):
    assert compare((WHOLE + MASK).chunk(2), one=WHOLE + MASK).agrees(shares=False)
    assert not compare((OTHER + MASK).chunk(2), one=WHOLE + MASK).agrees(shares=False)


def test_an_update_may_differ_only_where_the_gradient_was_mere_rounding(compare):
    gradient, on_ranks = WHOLE.clone(), WHOLE.clone()
    gradient[0, 0], on_ranks[0, 0] = 1e-8, -1e-8
    unsteady = compare([on_ranks] * 2, one=gradient).unsteady()
    assert not compare([on_ranks.sign()] * 2, one=gradient.sign()).agrees(shares=False)
    assert compare([on_ranks.sign()] * 2, one=gradient.sign(), ignored=unsteady).agrees(shares=False)
    assert not compare([2 * on_ranks.sign()] * 2, one=gradient.sign(), ignored=unsteady).agrees(shares=False)


def test_rows_may_come_in_another_order_if_replicas_share_it(compare):
    assert compare([WHOLE[0::2], WHOLE[1::2]]).reordered_dim(padding=False) == 0
    assert compare([WHOLE, WHOLE.flip(0)]).reordered_dim(padding=False) is None
    padded = torch.cat([WHOLE, torch.zeros(2, 8)]).chunk(2)
    assert [compare(padded).reordered_dim(padding=padding) for padding in (True, False)] == [0, None]
