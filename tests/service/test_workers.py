"""Conversations on PostgreSQL, with workers as processes of their own."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from dbos import DBOSClient, WorkflowSerializationFormat

from tests.service.pulls import open_pull, scripted_service, scripted_worker

QUICK = {"worker_timeout_seconds": 6}


@pytest.fixture
def start(github, postgres, tmp_path, monkeypatch):
    """Starts the coordinator, or with `worker=ARGUMENTS` a worker. The machine seems to have two GPUs."""
    monkeypatch.setenv("SCRIPTED_GPUS", "0 1")
    monkeypatch.setenv("TMPDIR", tempfile.mkdtemp(dir=tmp_path))
    with contextlib.ExitStack() as stack:

        def start(worker=None, **settings):
            if worker is not None:
                return stack.enter_context(scripted_worker(postgres, tmp_path / "workers", *worker.split(), **QUICK))
            shared = QUICK | {"database_url": postgres.url}
            return stack.enter_context(scripted_service(github, tmp_path, "--no-worker", **shared, **settings))

        yield start


def test_gpu_jobs_wait_for_a_gpu_worker_and_each_device_has_one(github, start):
    bot, _ = start(device="cuda"), start(worker="--device cpu")
    number, head = open_pull(github, "wrong amax")
    bot.until(lambda: bot.metric("shardbot_jobs", queue="cuda"))
    first, second = start(worker="--device cuda"), start(worker="--device cuda")
    assert bot.check(head)["conclusion"] == "failure"
    assert "· cuda ·" in bot.report(number)
    assert ('"gpu": 0' in first.log(), '"gpu": 1' in second.log()) == (True, True)
    with pytest.raises(RuntimeError, match="has a worker already"):
        start(worker="--device cuda:1")


def test_a_dead_gpu_workers_job_falls_back_to_cpu_where_allowed_and_the_comment_says_so(github, start, pause, tmp_path):
    bot, _, gpu = start(cpu_fallback=True), start(worker="--device cpu"), start(worker="--device cuda")
    number, head = open_pull(github, pause.line, "wrong amax")
    assert bot.until(pause.workers) == {gpu.process.pid}
    gpu.kill()
    pause.end()
    assert bot.check(head)["conclusion"] == "failure"
    assert "No GPU worker was up, so this ran on CPU" in bot.report(number)
    gpu.start()
    assert len(list(tmp_path.glob("tmp*/shardbot-worker-*"))) == 2  # The killed one's files are gone.


def test_a_wide_run_is_split_among_workers_and_a_killed_ones_part_is_taken_over(github, start, pause):
    bot, first, second = start(), start(worker="--device cpu"), start(worker="--device cpu")
    number, head = open_pull(github, pause.line, "ops 60", "wrong op1", "wrong op10")
    bot.until(lambda: pause.workers() == {first.process.pid, second.process.pid})
    first.kill()
    pause.end()
    assert bot.check(head)["output"]["title"] == "Blocked: op1 and op10 now give wrong results"
    assert "**Checked:** 61 ops" in bot.report(number)
    assert "taking over" in bot.log()


def test_a_job_that_kills_every_worker_ends_as_not_validated(github, start):
    bot, worker = start(), start(worker="--device cpu")
    number, head = open_pull(github, "die")
    while not any(check["conclusion"] for check in github.checks_on(head)):
        bot.until(lambda: worker.process.poll() or any(check["conclusion"] for check in github.checks_on(head)))
        if worker.process.poll():
            with contextlib.suppress(RuntimeError):  # It may be dead again before it is seen to be ready.
                worker.start()
    assert "Not validated" in bot.report(number)
    assert bot.check(open_pull(github)[1])["conclusion"] == "success"


def test_a_review_waits_for_a_worker_however_long_and_an_advisory_check_does_not_hold_up_the_merge(github, start):
    bot = start(run_timeout_seconds=2, mode="advisory")
    number, head = open_pull(github, "wrong amax")
    bot.until(lambda: github.checks_on(head) and github.merge_bot_would(head) == "merge")
    assert github.check_on(head)["history"] == [None, "neutral"]
    start(worker="--device cpu")
    assert "Would block" in bot.report(number)


def test_with_the_database_down_a_delivery_is_503_and_is_made_up_for(github, postgres, start):
    bot, worker = start(sweep_seconds=1), start(worker="--device cpu")
    postgres.stop()
    number, _ = open_pull(github, "wrong amax")
    assert bot.metric("shardbot_deliveries_total", status="503") == 1
    assert bot.request("/healthz")[0] == 503
    postgres.start()
    bot.until(lambda: github.bot_comments(number))
    assert "Blocked" in bot.report(number)
    assert postgres.password not in bot.log() + worker.log()


class _Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_a_pickle_in_the_database_is_not_loaded_where_the_key_is(github, postgres, start, tmp_path):
    bot = start()
    client = DBOSClient(system_database_url=postgres.url, application_name="shardbot")
    job = {"workflow_name": "fetch", "queue_name": "fetches", "serialization_type": WorkflowSerializationFormat.NATIVE}
    client.enqueue(job, _Touch(tmp_path / "loaded"), 0)
    client.destroy()
    bot.until(lambda: "loads none" in bot.log())
    assert not (tmp_path / "loaded").exists()
