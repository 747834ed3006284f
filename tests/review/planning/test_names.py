import pytest

from shardbot.errors import UsageError
from shardbot.review.planning.names import Vocabulary

REACHED = {
    "squeeze": ["aten.squeeze.default", "aten.squeeze.dim"],
    "nn.functional.mse_loss": ["aten.mse_loss.default", "aten.mse_loss_backward.default"],
    "nn.functional.normalize": ["aten.div.Tensor"],
    "masked.normalize": ["aten.div.Tensor"],
    "zeros": [],
}
REGISTERED = ["aten.squeeze.default", "aten.squeeze.dim", "aten.squeeze_.dim", "aten.sum.default", "aten.sum.out"]
VOCABULARY = Vocabulary(
    opinfos=REACHED,
    overloads=[*REGISTERED, "aten.sum.dim_DimnameList", "aten.glu.default"],
    registered=REGISTERED,
    named_by=lambda names: {name: REACHED[name] for name in names},
)


@pytest.mark.parametrize(
    ("typed", "ops"),
    [
        ("squeeze", REGISTERED[:3]),
        ("Squeeze", REGISTERED[:3]),
        ("torch.squeeze", REGISTERED[:3]),
        ("mse_loss", REACHED["nn.functional.mse_loss"]),
        ("aten.sum", REGISTERED[3:]),
        ("aten::sum.out", ["aten.sum.out"]),
        ("torch.ops.aten.sum.out", ["aten.sum.out"]),
        ("glu", ["aten.glu.default"]),
        ("sum.out, glu,", ["aten.glu.default", "aten.sum.out"]),
        ("aten.su*", REGISTERED[3:]),
        ("nn.functional.m*", REACHED["nn.functional.mse_loss"]),
    ],
)
def test_a_name_selects_what_it_reaches(typed, ops):
    assert sorted(VOCABULARY.select([typed]).ops) == ops


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("sqeeze", "unknown op 'sqeeze'; did you mean squeeze"),
        ("normalize", "ambiguous: it could be nn.functional.normalize, masked.normalize"),
        ("x*", "unknown op 'x\\*'"),
        (" , ", "no op was named"),
    ],
)
def test_a_bad_name_says_why(typed, message):
    with pytest.raises(UsageError, match=message):
        VOCABULARY.select([typed])


def test_a_name_that_reaches_nothing_is_kept_so_that_it_shows_as_not_checked():
    assert VOCABULARY.select(["zeros"]).reach_nothing == ["zeros"]
