import pytest

from shardbot_validator.protocol.rules import Rule


@pytest.mark.parametrize(
    "text",
    ["S(0), R -> S(0)", "[S(0), P(sum)] -> [R, R], ...", "Colwise: R -> S(-1)", "ones: () -> R", "no -> rule!", ""],
)
def test_any_text_reads_back_as_it_was(text):
    assert str(Rule.parse(text)) == text


@pytest.mark.parametrize(
    ("rule", "on_one_dim", "is_implied"),
    [
        ("[R, S(0)], [S(1), R] -> [S(1), P(max)]", "S(0), R -> P(max)", True),
        ("[R, S(0)], plain -> [R, S(0)], ...", "S(0), plain -> S(0), ...", True),
        ("[S(0), S(0)] -> [R, R]", "S(0) -> P(max)", False),
        ("S(0) -> R", "S(0) -> R", False),
    ],
)
def test_a_rule_on_two_mesh_dims_is_implied_by_that_of_one(rule, on_one_dim, is_implied):
    assert Rule.parse(rule).is_implied_by({Rule.parse(on_one_dim)}) == is_implied
