import contextlib
import json
import resource
import sqlite3

import pytest

from shardbot.github.events import is_signed
from shardbot.service.logs import blank_out
from tests.service.pulls import open_pull, scripted_service
from tests.standin.state import Delivery

PULL = {"action": "opened", "repository": {"full_name": "example/pytorch"}, "pull_request": {"number": 1}}


@pytest.fixture(scope="module", autouse=True)
def _the_pr_exists(github):
    github.open_pull(github.commit("main", {"README.md": "new"}))


def post(bot, body, event="pull_request", **headers):
    body, signed = bot.github.signed(
        Delivery(event, {}), body if isinstance(body, bytes) else json.dumps(body).encode()
    )
    return bot.request("/webhook", body, signed | {name.replace("_", "-"): value for name, value in headers.items()})[0]


def test_the_signature_matches_githubs_published_example():
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    assert is_signed(b"Hello, World!", signature, secret="It's a Secret to Everybody")


@pytest.mark.parametrize("signature", ["", "sha256=" + "0" * 64, "sha256=é"])
def test_a_bad_signature_is_401_whatever_the_body(bot, signature):
    assert post(bot, PULL, X_Hub_Signature_256=signature) == 401
    assert post(bot, b"{", X_Hub_Signature_256=signature) == 401


MALFORMED = {
    "empty": b"",
    "cut short": b'{"action": ',
    "not UTF-8": b'{"action": "\xff"}',
    "a form": b"payload=%7B%7D",
    "a list": [],
    "no fields": {},
    "no PR": PULL | {"pull_request": None},
    "a number that is text": PULL | {"pull_request": {"number": "../1"}},
    "a number too large": PULL | {"pull_request": {"number": 1 << 80}},
    "too deep": b'{"a":' * 100_000 + b"1" + b"}" * 100_000,
    "too deep in a field that is not read": json.dumps(PULL)[:-1].encode()
    + b',"a":'
    + b"[" * 9999
    + b"]" * 9999
    + b"}",
}


@pytest.mark.parametrize("body", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_body_is_400(bot, body):
    assert post(bot, body) == 400


def test_a_delivery_needs_its_headers(bot):
    assert post(bot, PULL, X_GitHub_Delivery="") == 400
    assert post(bot, PULL, event="") == 400


def test_a_body_is_taken_up_to_githubs_limit(bot):
    assert post(bot, PULL | {"padding": "x" * (24 << 20)}) == 202
    assert post(bot, PULL | {"padding": "x" * (25 << 20)}) == 413


def test_other_events_and_repositories_are_accepted_and_ignored(github, bot):
    bot.settle()
    since = len(github.exchanges)
    assert post(bot, {"zen": "hello"}, event="ping") == 202
    assert post(bot, PULL | {"action": "labeled"}) == 202
    assert post(bot, PULL | {"repository": {"full_name": "example/other"}}) == 202
    bot.settle()
    assert github.exchanges[since:] == []


def test_health_and_metrics(github, bot):
    bot.check(open_pull(github, "wrong amax")[1])
    assert bot.request("/healthz")[:2] == (200, "ok\n")
    assert bot.request("/metrics")[0] == 404  # They have a port of their own.
    assert bot.metric("shardbot_deliveries_total", status="202") >= 1
    assert bot.metric("shardbot_runs_total", verdict="fail") >= 1
    assert bot.metric("shardbot_workers", device="cpu") == 1


def test_health_fails_while_the_database_is_locked(bot):
    with contextlib.closing(sqlite3.connect(bot.folder / "state/jobs.sqlite", timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert bot.request("/healthz")[0] == 503
    bot.until(lambda: bot.request("/healthz")[0] == 200)


def test_health_fails_while_the_disk_is_full(github, tmp_path, monkeypatch):
    monkeypatch.setattr(github, "webhook_url", None)
    with scripted_service(github, tmp_path) as bot:
        usual = resource.prlimit(bot.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(bot.process.pid, resource.RLIMIT_FSIZE, (1, usual[1]))
        assert (post(bot, PULL), bot.request("/healthz")[0]) == (503, 503)
        resource.prlimit(bot.process.pid, resource.RLIMIT_FSIZE, usual)
        assert (bot.request("/healthz")[0], post(bot, PULL)) == (200, 202)


def test_logs_are_json_and_neither_they_nor_the_disk_hold_a_secret(github, bot):
    number, _ = open_pull(github)
    bot.ask(number, f"@shardbot pasted {github.webhook_secret} {next(iter(github.tokens))}")
    bot.settle()
    entries = [json.loads(line) for line in bot.log().splitlines()]
    assert "pasted [secret] [secret]" in [entry.get("line") for entry in entries]
    git_files = b"".join(path.read_bytes() for path in bot.folder.rglob("config"))
    assert b"origin" in git_files
    assert b"Authorization" not in git_files
    for secret in (github.webhook_secret, github.private_key.splitlines()[1], *github.tokens):
        assert secret not in bot.log()


def test_signed_tokens_and_git_credentials_are_blanked_out():
    assert blank_out("Bearer eyJa.eyJb.c-d, Basic eC1hY2Nlc3MtdG9rZW46eA==", [""]) == "Bearer [secret], Basic [secret]"
