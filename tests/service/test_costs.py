"""What busy days cost in requests to GitHub's API, of which an installation has 5,000 an hour."""

from tests.service.pulls import commit, scripted_service

STACK = 5
LABELLED = 20
ONCE = 8
"""For the token, the repository and the author's permission."""


def requests_since(github, start):
    """Without the sweep's three lists, which cost the same on a quiet day."""
    sweep = ("/pulls", "/issues/comments", "/gh-readonly-queue")
    made = [it for it in github.exchanges[start:] if not it.path.endswith(sweep)]
    return len(made)


def test_pushing_a_stack_costs_ten_requests_a_pr(github, bot, monkeypatch):
    numbers = range(len(github.pulls) + 1, len(github.pulls) + 1 + STACK)
    body = "".join(f"* #{number}\n" for number in reversed(numbers))
    for deed, order in (("open", -1), ("push", 1), ("push", -1)):
        start, deliveries, head = len(github.exchanges), [], "main"
        monkeypatch.setattr(github, "on_delivery", deliveries.append)  # ghstack pushes all its branches at once.
        for number in numbers:
            github.set_branch(base := f"gh/maintainer/{number}/base", head)
            head = commit(github, parent=head)
            github.open_pull(head, base=base, body=body) if deed == "open" else github.push(number, head)
            github.change_pull(number, "edited")
        for delivery in deliveries[::order]:
            github.deliver(delivery)
        assert bot.check(head)["conclusion"] == "success"
        assert requests_since(github, start) <= 10 * STACK + ONCE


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
