"""What busy days cost in requests to GitHub's API, of which an installation has 5,000 an hour."""

import random

import pytest

from tests.gate.any_order.routes import App, in_process
from tests.service.pulls import scripted_service
from tests.standin.ghstack import Ghstack

STACK = 5
LABELLED = 20
ONCE = 8
"""For the token, the repository and the author's permission."""


def requests_since(github, start):
    """Without the sweep's three lists, which cost the same on a quiet day."""
    sweep = ("/pulls", "/issues/comments", "/gh-readonly-queue")
    made = [it for it in github.exchanges[start:] if not it.path.endswith(sweep)]
    return len(made)


@pytest.mark.parametrize("seed", range(6))
def test_pushing_a_stack_costs_ten_requests_a_pr(seed, tmp_path):
    """The cost depends on the order of the jobs, so a seed sets that order, and not the machine's load."""
    with in_process():
        app = App(random.Random(seed), tmp_path)
        stack = Ghstack(app.github)
        numbers = [stack.add({}) for _ in range(STACK)]
        for push, top_first in enumerate((True, False, True)):
            app.github.requests = 0
            for number in numbers:
                stack.amend(number, {f"torch/distributed/tensor/{number}_{push}.py": "right"})
            stack.submit(top_first=top_first)
            app.drain(reviews=True)
            assert app.github.checks_on(stack.head(numbers[-1]))[-1]["conclusion"] == "success"
            assert app.github.requests + STACK <= 10 * STACK  # A real review also asks for its files' sizes.


def cost_of_a_stack(size, folder):
    """The jobs and the requests, with the jobs in a random order and the lowest PR wrong."""
    app = App(random.Random(size), folder)
    stack, app.github.requests = Ghstack(app.github), 0
    for index in range(size):
        top = stack.add({f"torch/distributed/tensor/{index}.py": "right" if index else "wrong amin max"})
    stack.submit()
    app.drain(reviews=True)
    assert app.github.merge_bot_would(stack.head(top)) == "refuse"
    return app.jobs_run, app.github.requests + size  # A real review also asks for its files' sizes.


def test_a_stack_costs_in_proportion_to_its_height(tmp_path):
    with in_process():
        (few_jobs, _), (jobs, requests) = (cost_of_a_stack(size, tmp_path) for size in (10, 100))
    assert jobs <= 15 * few_jobs
    assert requests <= 10 * 100 + ONCE


def test_labelling_old_prs_costs_two_requests_each(github, tmp_path, monkeypatch):
    monkeypatch.setattr(github, "on_delivery", lambda delivery: None)
    monkeypatch.setattr(github, "webhook_url", None)
    numbers = [github.open_pull(github.commit("main", {"README.md": str(index)})) for index in range(LABELLED)]
    for pull in github.pulls.values():
        pull["updated_at"] = "2020-01-01T00:00:00Z"
    with scripted_service(github, tmp_path, sweep_seconds=2) as bot:
        bot.until(lambda: github.exchanges[-1].path.endswith("/issues/comments") if github.exchanges else None)
        start = len(github.exchanges)
        for number in numbers:
            github.change_pull(number, "labeled")
        bot.until(lambda: all(github.checks_on(github.pulls[n]["head"]["sha"]) for n in numbers), timeout=600)
        bot.settle()
        assert requests_since(github, start) <= 2 * LABELLED + ONCE
