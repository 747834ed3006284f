import pytest

from shardbot.review.planning.spent import Spent


@pytest.mark.parametrize(
    ("spent", "share", "is_worth_asking"),
    [
        (Spent(cases=100, decisions=200), 0.5, True),
        (Spent(cases=100, decisions=200, run_at_head=80, run_at_base=10), 0.95, True),
        (Spent(cases=100, decisions=200, run_at_head=80, run_at_base=80), 1.3, False),
        (Spent(cases=4, decisions=8, run_at_head=4, run_at_base=4), 1.5, True),
    ],
)
def test_decisions_are_asked_for_while_they_spare_more_than_they_cost(spent, share, is_worth_asking):
    assert (spent.share, spent.is_worth_asking) == (pytest.approx(share), is_worth_asking)
