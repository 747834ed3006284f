"""No order of events opens the gate. `python -m benchmarks.sequences` plays many more histories."""

import pytest

from tests.gate.any_order.routes import in_process
from tests.gate.any_order.story import play


@pytest.mark.parametrize("seed", [*range(40), 115, 260])  # The last two are orders that the others lack.
def test_a_wrong_pr_is_never_mergeable_a_clean_one_becomes_so_and_the_routes_end_alike(seed):
    with in_process():
        play(seed)
