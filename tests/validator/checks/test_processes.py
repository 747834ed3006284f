import os
from pathlib import Path

from shardbot_validator.checks.apart import in_a_fork, start_afresh
from shardbot_validator.checks.processes import RankProcesses
from shardbot_validator.server import patience


def die_the_first_time(file):
    if not Path(file).exists():
        Path(file).touch()
        os._exit(1)
    return "answered"


def test_ranks_that_fall_silent_are_asked_again(tmp_path):
    def ask():
        start_afresh()
        with RankProcesses(2, die_the_first_time, lambda answer: False) as ranks:
            return ranks.ask(tmp_path / "died")

    assert in_a_fork(ask, 300) == ["answered", "answered"]


def test_time_spent_waiting_for_a_core_does_not_use_up_a_limit(monkeypatch):
    now = {"clock": 0, "queued": 7}
    monkeypatch.setattr(patience.time, "monotonic", lambda: now["clock"])
    monkeypatch.setattr(patience, "_seconds_queued", lambda pid: now["queued"])
    limit = patience.Patience(30, [1])
    now.update(clock=100, queued=97)
    assert limit.left == 20
