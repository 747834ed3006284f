"""Fifty PRs through everything at once, on PostgreSQL with two workers. The seed fixes the deeds, not their timing."""

import contextlib
import os
import random
import time

from tests.checkout import TORCH
from tests.service.pulls import open_pull, push, scripted_service, scripted_worker
from tests.standin import Fault

PULLS = 50
SEED = 5
REAL = "torch/distributed/tensor/_ops/_math_ops.py"


class Storm:
    """Stands between GitHub and the service."""

    def __init__(self, github, monkeypatch):
        self.raging = True
        self._github = github
        self._deliveries, self._requests = random.Random(SEED), random.Random(SEED)
        self.late = []
        self.faults = 0
        monkeypatch.setattr(github, "on_delivery", self._deliver)
        monkeypatch.setattr(github, "next_fault", self._fault)

    def _deliver(self, delivery):
        fate = self._deliveries.choices(["sent", "dropped", "repeated", "late"], [6, 2, 1, 1])[0]
        for _ in range({"sent": 1, "repeated": 2}.get(fate, 0)):
            self._github.deliver(delivery)
        if fate == "late":
            self.late.append(delivery)

    def _fault(self, request_line):
        # A failed fetch starts again from its first request, so git gets fewer faults.
        if not self.raging or self._requests.random() > (0.005 if ".git/" in request_line else 0.06):
            return None
        self.faults += 1
        limit = {"headers": {"retry-after": "1"}, "message": "rate limit"}
        faults = [Fault("", 502), Fault("", 500, after_effect=True), Fault("", None, after_effect=True)]
        return self._requests.choice([*faults * 4, Fault("", 403, **limit), Fault("", 429, **limit)])


def test_every_pr_ends_with_one_comment_and_the_right_check(github, postgres, tmp_path, monkeypatch):
    deeds, storm = random.Random(SEED), Storm(github, monkeypatch)
    shared = {"worker_timeout_seconds": 8, "database_url": postgres.url}
    cache = os.environ["SHARDBOT_CACHE"]  # The real validation is slow on an empty one.
    own = {"sweep_seconds": 2, "commands_per_hour": 1000}
    with contextlib.ExitStack() as stack:
        bot = stack.enter_context(scripted_service(github, tmp_path, "--no-worker", **shared, **own))
        workers = [stack.enter_context(scripted_worker(postgres, tmp_path, **shared, cache=cache)) for _ in range(2)]
        expected, heads, asked = {}, [], []

        def script():
            wrong = deeds.random() < 0.5
            return "failure" if wrong else "success", ["sleep 0.2", *(["wrong amax"] if wrong else [])]

        plan = ["open"] * (PULLS - 2) + ["push"] * 30 + ["command"] * 20 + ["reopen"] * 5 + ["expire"] * 3
        plan += ["kill listener"] * 2 + ["kill worker"] * 3
        deeds.shuffle(plan)
        for deed in ["open", *plan]:
            number = deeds.choice(list(expected) or [None])
            conclusion, lines = script()
            if deed in ("open", "push"):
                number, head = open_pull(github, *lines) if deed == "open" else (number, push(github, number, *lines))
                expected[number] = conclusion
                heads.append(head)
            elif deed == "command":
                text = deeds.choice(["validate", "validate squeeze", "help"])
                asked.append((number, github.comment(number, f"@shardbot {text}")))
            elif deed == "reopen":
                github.close(number)
                github.reopen(number)
            elif deed == "expire":
                github.tokens.clear()
            else:
                victim = bot if deed == "kill listener" else deeds.choice(workers)
                victim.kill()
                victim.start()
            time.sleep(0.2)
        expected[github.open_pull(real_wrong_rule(github))] = "failure"
        for delivery in reversed(storm.late):
            github.deliver(delivery)

        def conclusions():
            return {
                n: [run["conclusion"] for run in github.checks_on(github.pulls[n]["head"]["sha"])] for n in expected
            }

        def done():
            ended = all(runs and all(runs) for runs in conclusions().values())
            return ended and all(bot.replies(*command) for command in asked) and not bot.metric("shardbot_jobs")

        bot.until(done, timeout=1500)
        storm.raging = False
        sweeps = len(github.exchanges)
        bot.until(lambda: sum(e.path.endswith("/pulls") for e in github.exchanges[sweeps:]) >= 2)
        bot.settle()

    assert len(expected) == PULLS
    assert storm.faults > 50
    assert conclusions() == {number: [conclusion] for number, conclusion in expected.items()}
    for number, conclusion in expected.items():
        [comment] = github.bot_comments(number)
        assert ("### ❌ Blocked" if conclusion == "failure" else "### ✅") in comment["body"]
        assert f"Head `{github.pulls[number]['head']['sha'][:7]}`" in comment["body"]
    assert "| Whole | Rank 0 |" in comment["body"]
    assert [len(bot.replies(*command)) for command in asked] == [1] * len(asked)
    assert all(len(runs := github.checks_on(head)) <= 1 and all(run["conclusion"] for run in runs) for head in heads)


def real_wrong_rule(github):
    """With no script in it, so the real review runs."""
    source = (TORCH.parent / REAL).read_text()
    github.set_branch("main", github.commit("main", {REAL: source}))
    return github.commit("main", {REAL: source.replace('aten.amin.default: "min"', 'aten.amin.default: "max"')})
