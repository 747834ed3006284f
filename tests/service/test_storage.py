"""What is kept on disk stays bounded."""

import time
from datetime import timedelta

import pytest

from shardbot.errors import UsageError
from shardbot.gate.commits import Commits
from shardbot.github.client import Client
from shardbot.github.connection import TokenConnection
from shardbot.github.mirror import Mirror
from shardbot.options import Options
from shardbot.service.database import open_database
from shardbot.service.queues import Queues
from shardbot.service.records import Order, Review, TrackedPull
from shardbot.service.store import Store
from shardbot.service.tables import pulls
from tests.service.pulls import RULES, commit, open_pull
from tests.standin import Fault


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/jobs.sqlite"


def test_old_and_surplus_reports_go_and_what_is_in_use_stays(url):
    store, commits = Store(open_database(url)), Commits(base="a", head="b", trunk="a")
    order = Order(repository="a/b", pull="1", commits=commits, options=Options())
    for name, days in {"active": 40, "old": 40, "older of two": 2, "newest": 1}.items():
        store.add_review(Review(id=name, token=name, user="u", order=order, created_at=time.time() - days * 86400))
        if name != "active":
            store.end_review(name, commits.not_validated("why"))
    store.save_pull(TrackedPull(repository="a/b", name="1", head="b"))
    store.save_pull(TrackedPull(repository="a/b", name="2", head=None))
    with store.engine.begin() as connection:
        connection.execute(pulls.update().values(looked_at=1))

    store.prune()
    assert [run.id for run in store.reviews_at("a/b#1", commits)] == ["active", "older of two", "newest"]
    assert [bool(store.pull("a/b", number)) for number in (1, 2)] == [True, False]
    store.prune(report_bytes=400)
    assert [run.id for run in store.reviews_at("a/b#1", commits)] == ["active", "newest"]


def test_finished_jobs_are_forgotten(github, bot):
    bot.check(open_pull(github)[1])
    engine = open_database(f"sqlite:///{bot.folder}/state/jobs.sqlite")

    def jobs():
        with engine.connect() as connection:
            return connection.exec_driver_sql("SELECT count(*) FROM workflow_status").scalar()

    Queues(engine).prune()
    assert jobs() > 0
    Queues(engine).prune(timedelta(0))
    assert jobs() == 0


def test_a_database_of_another_format_is_refused(url):
    Store(open_database(url)).set_fact("format", "4")
    with pytest.raises(UsageError, match="has format 4"):
        open_database(url)


def test_the_mirror_fetches_only_what_is_read_and_starts_afresh_over_its_limit(github, tmp_path):
    base = github.commit("main", {"aten/huge.cpp": "never needed"})
    first, second = (Commits(base=base, head=commit(github, word, parent=base), trunk=base) for word in ("a", "b"))
    mirror = Mirror(tmp_path, Client(TokenConnection(github.url, github.issue_token()), github.repository), 1)

    def objects():
        return github.git("-C", tmp_path, "cat-file", "--batch-all-objects", "--batch-check")

    assert mirror.read(first).head[RULES].startswith(b"a\n")
    assert first.head in objects()
    assert github.git("rev-parse", f"{base}:aten/huge.cpp") not in objects()
    assert mirror.read(second).head[RULES].startswith(b"b\n")
    assert first.head not in objects()


@pytest.mark.parametrize("listed", [True, False], ids=["unfetched", "unread, where GitHub gives no size"])
def test_sources_over_the_limit_are_refused(github, tmp_path, monkeypatch, listed):
    base, head = github.git("rev-parse", "main"), commit(github, "#" * 300_000)
    client = Client(TokenConnection(github.url, github.issue_token()), github.repository)
    github.faults += [] if listed else [Fault("/git/trees/", 404)]
    monkeypatch.setattr("shardbot.github.mirror.read_change", None)
    with pytest.raises(UsageError, match="come to more than"):
        Mirror(tmp_path, client, max_sources_bytes=200_000).read(Commits(base=base, head=head, trunk=base))
    fetched = github.git("-C", tmp_path, "cat-file", "--batch-all-objects", "--batch-check")
    assert (github.git("rev-parse", f"{head}:{RULES}") in fetched) != listed
