"""What busy days cost in requests to GitHub's API, of which an installation has 5,000 an hour."""

import random

from tests.gate.any_order.routes import App, in_process
from tests.service.pulls import script_files, scripted_service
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


def test_pushing_a_stack_costs_ten_requests_a_pr(github, bot):
    stack = Ghstack(github)
    numbers = [stack.add(script_files()) for _ in range(STACK)]
    for top_first in (True, False, True):
        start = len(github.exchanges)
        for number in numbers:
            stack.amend(number, script_files())
        stack.submit(top_first=top_first)
        assert bot.check(stack.head(numbers[-1]))["conclusion"] == "success"
        assert requests_since(github, start) <= 10 * STACK + ONCE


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
