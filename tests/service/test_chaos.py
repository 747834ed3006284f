"""Fifty PRs through everything at once, on PostgreSQL with two workers. The seed fixes the deeds, not their timing."""

import contextlib
import os
import random
import time

from tests.checkout import TORCH
from tests.service.pulls import open_pull, open_stack, push, scripted_service, scripted_worker
from tests.standin import Fault

PULLS = 50
STACKS = 4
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
        self.git_down_until = 0
        monkeypatch.setattr(github, "on_delivery", self._deliver)
        monkeypatch.setattr(github, "next_fault", self._fault)

    def _deliver(self, delivery):
        fate = self._deliveries.choices(["sent", "dropped", "repeated", "late"], [6, 2, 1, 1])[0]
        for _ in range({"sent": 1, "repeated": 2}.get(fate, 0)):
            self._github.deliver(delivery)
        if fate == "late":
            self.late.append(delivery)

    def _fault(self, request_line):
        if ".git/" in request_line and time.monotonic() < self.git_down_until:
            return Fault("", 503)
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
        wrong, below, heads, asked = {}, {}, [], []

        def script(number):
            wrong[number] = deeds.random() < 0.5
            return ["sleep 0.2", *(["wrong amax"] if wrong[number] else [])]

        plan = ["open"] * (PULLS - 4 - 2 * STACKS) + ["stack"] * STACKS + ["push"] * 30 + ["command"] * 20
        plan += ["reopen"] * 5 + ["expire"] * 3 + ["git outage"] * 2 + ["waive"] * 8
        plan += ["kill listener", "restart listener", "kill worker", "kill worker", "restart worker", "restart worker"]
        deeds.shuffle(plan)
        waived = set()
        for deed in ["open", *plan]:
            number = deeds.choice([it for it in wrong if it not in waived and it not in below] or [None])
            if deed == "open":
                heads.append(open_pull(github, *script(len(github.pulls) + 1))[1])
            elif deed == "stack":
                upper = len(github.pulls) + 2
                below[upper], head = open_stack(github, script(upper - 1), {"README.md": str(upper)})
                wrong[upper] = False
                heads.append(head)
            elif deed == "push":
                heads.append(push(github, number, *script(number)))
            elif deed == "command":
                text = deeds.choice(["validate", "validate squeeze", "help"])
                asked.append((number, github.comment(number, f"@shardbot {text}")))
            elif deed == "waive":  # As a maintainer would: only what they can see blocking.
                for number in [it for it in wrong if wrong[it] and it not in waived and shows_block(github, it)][:1]:
                    asked.append((number, github.comment(number, "@shardbot waive id-amax on purpose")))
                    waived.add(number)
            elif deed == "reopen":
                github.close(number)
                github.reopen(number)
            elif deed == "expire":
                github.tokens.clear()
            elif deed == "git outage":
                storm.git_down_until = time.monotonic() + 8
            else:
                victim = bot if deed.endswith("listener") else deeds.choice(workers)
                victim.kill() if deed.startswith("kill") else victim.stop()
                victim.start()
            time.sleep(0.2)
        # However slow the machine, one waiver is given, and holds a PR above it up no longer.
        upper = len(github.pulls) + 2
        below[upper], _ = open_stack(github, ["wrong amax"], {"README.md": "last"})
        wrong |= {upper: False, below[upper]: True}
        bot.until(lambda: shows_block(github, below[upper]), timeout=1500)
        asked.append((below[upper], github.comment(below[upper], "@shardbot waive id-amax on purpose")))
        waived.add(below[upper])
        wrong[real := github.open_pull(real_wrong_rule(github))] = True
        blocked = {number for number in wrong if wrong[number]} - waived
        expected = {n: "failure" if {n, below.get(n)} & blocked else "success" for n in wrong}
        for delivery in reversed(storm.late):
            github.deliver(delivery)

        def conclusions():
            checks = {n: github.checks_on(github.pulls[n]["head"]["sha"]) for n in expected}
            return {n: [run["conclusion"] for run in runs[-1:]] for n, runs in checks.items()}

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
        head = github.pulls[number]["head"]["sha"]
        assert github.merge_bot_would(head) == ("refuse" if conclusion == "failure" else "merge")
        comments = [comment["body"] for comment in github.bot_comments(number)]
        assert len(comments) == 1 or (number in below and conclusion == "success" and not comments)
        assert all(("Blocked" in comment) == (conclusion == "failure") for comment in comments)
        assert number in below or head[:7] in comments[0]
    assert "MISMATCH" in github.bot_comments(real)[0]["body"]
    assert [len(bot.replies(*command)) for command in asked] == [1] * len(asked)
    assert all(run["conclusion"] for head in heads for run in github.checks_on(head))


def shows_block(github, number):
    head = github.pulls[number]["head"]["sha"]
    return any("Blocked" in it["body"] and head[:7] in it["body"] for it in github.bot_comments(number))


def real_wrong_rule(github):
    """With no script in it, so the real review runs."""
    source = (TORCH.parent / REAL).read_text()
    github.set_branch("main", github.commit("main", {REAL: source}))
    return github.commit("main", {REAL: source.replace('aten.amin.default: "min"', 'aten.amin.default: "max"')})
