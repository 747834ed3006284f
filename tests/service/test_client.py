"""The client against the stand-in, with no service around it."""

import time
from dataclasses import replace

import pytest

from shardbot.github.client import Client
from shardbot.github.connection import AppConnection, GitHubError, TokenConnection, rate_limit_seconds
from shardbot.github.mirror import Mirror
from shardbot.github.records import Pull
from shardbot.render.github.display import Annotation, Check
from tests.service.needs import require_npm_package
from tests.standin import Fault, eventually, openapi
from tests.standin.server import Exchange

MARKER = "<!-- shardbot -->"
NOTE = Annotation(path="a.py", line=3, level="failure", title="wrong", message="very")
FAILED = Check(conclusion="failure", title="Blocked", summary="why", annotations=(NOTE,))


@pytest.fixture
def client(github):
    github.faults.clear()
    return Client(AppConnection(github.url, github.app_id, github.private_key, timeout=2), github.repository)


@pytest.fixture
def head(github):
    return github.commit("main", {"a.py": "1"})


@pytest.fixture
def number(github, head):
    return github.open_pull(head)


def bodies(github, number):
    return [comment["body"].removeprefix(f"{MARKER}\n") for comment in github.bot_comments(number)]


@pytest.mark.parametrize(
    "fault",
    [
        Fault("POST .*/comments", 502, after_effect=True),
        Fault("POST .*/comments", None, after_effect=True),
        Fault("POST .*/comments", 503, times=2),
    ],
    ids=["error after effect", "hang-up after effect", "errors without effect"],
)
def test_a_failed_post_leaves_one_comment(github, client, number, fault):
    github.faults.append(fault)
    client.put_comment(number, MARKER, "first")
    assert fault.times == 0
    assert bodies(github, number) == ["first"]


def test_a_post_that_times_out_and_lands_late_is_cleared_away(github, client, number):
    github.faults.append(Fault("POST .*/comments", after_effect=True, delay=4))
    client.put_comment(number, MARKER, "first")
    eventually(lambda: len(bodies(github, number)) == 2)
    client.put_comment(number, MARKER, "second")
    assert bodies(github, number) == ["second"]


def test_our_comment_is_found_past_the_first_page_and_a_copy_by_someone_else_is_left_alone(github, client, number):
    copy = github.comment(number, f"{MARKER}\nforged", by="stranger")
    for _ in range(120):
        github.comment(number, "+1")
    client.put_comment(number, MARKER, "first")
    client.put_comment(number, MARKER, "second")
    assert bodies(github, number) == ["second"]
    assert github.comments[copy]["body"].endswith("forged")


def test_a_retried_check_is_one_check_with_each_annotation_once(github, client, head):
    github.faults += [Fault("POST .*/check-runs", after_effect=True), Fault("PATCH .*/check-runs", after_effect=True)]
    client.put_check(head, "shardbot", FAILED)
    client.put_check(head, "shardbot", replace(FAILED, annotations=(NOTE, replace(NOTE, line=9))))
    [check] = github.checks_on(head)
    assert [note["start_line"] for note in check["annotations"]] == [3, 9]


def test_a_completed_check_cannot_be_reopened_so_a_new_one_is_made_and_the_old_cannot_hide_it(github, client, head):
    passed, running = (Check(conclusion=conclusion, title="t", summary="s") for conclusion in ("success", None))
    [first] = client.put_check(head, "shardbot", passed)
    client.connection.call(github.repository, "PATCH", f"/check-runs/{first.id}", {"status": "in_progress"})
    assert github.check_on(head)["conclusion"] == "success"
    client.put_check(head, "shardbot", running, known=[])  # As after the loss of the database.
    client.put_check(head, "shardbot", FAILED, known=[])
    assert [run["conclusion"] for run in github.checks_on(head)] == ["cancelled", "failure"]
    client.put_check(head, "shardbot", replace(running, advisory=True))
    assert [run["conclusion"] for run in github.checks_on(head)] == ["neutral", "neutral", None]


def test_a_stack_is_read_from_its_commits_past_the_first_page(github, client, tmp_path):
    tip, tree = github.resolve("main"), github.git("rev-parse", "main^{tree}")
    for number in range(1, 104):
        trailer = f"Pull Request resolved: https://github.com/{github.repository}/pull/{number}"
        tip = github.git("commit-tree", tree, f"-p{tip}", "-m", f"See #999\n\n* #998\n\n{trailer}")
    github.set_branch("gh/me/7/orig", tip)
    pull = Pull(
        number=103, state="open", head={"ref": "gh/me/7/head", "sha": tip}, base={"ref": "gh/me/7/base", "sha": tip}
    )
    assert Mirror(tmp_path, client).stack(pull).lower == tuple(range(1, 103))
    assert Mirror(tmp_path, client).stack(pull.model_copy(update={"number": 5})).lower is None


def test_a_workflow_token_publishes_beside_the_app(github, client, head, number):
    workflow = Client(TokenConnection(github.url, github.issue_token()), github.repository)
    for each in (client, workflow, workflow):
        each.put_check(head, "shardbot", FAILED)
        each.put_comment(number, MARKER, "text")
    assert [check["app"]["slug"] for check in github.checks_on(head)] == ["shardbot", "github-actions"]
    assert [c["user"]["login"] for c in github.bot_comments(number)] == ["shardbot[bot]", "github-actions[bot]"]


def test_an_expired_token_is_replaced(github, client, number):
    client.pull(number)
    github.tokens.clear()
    assert client.pull(number).number == number


@pytest.mark.parametrize("status", [403, 429])
def test_a_rate_limit_is_waited_out(github, client, number, status):
    github.faults.append(Fault("GET .*/pulls/", status, headers={"retry-after": "1"}))
    asked = time.monotonic()
    assert client.pull(number).number == number
    assert github.exchanges[-1].at - asked >= 1


@pytest.mark.parametrize(
    ("status", "headers", "message", "seconds"),
    [
        (403, {"retry-after": "7", "x-ratelimit-remaining": "0", "x-ratelimit-reset": "130"}, "", 7),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "130"}, "", 31),
        (403, {"x-ratelimit-remaining": "9"}, "You have exceeded a secondary rate limit", 60),
        (429, {}, "", 60),
        (403, {"x-ratelimit-remaining": "9"}, "Resource not accessible by integration", None),
    ],
)
def test_the_wait_follows_githubs_rules(status, headers, message, seconds):
    assert rate_limit_seconds(status, headers, message, now=100) == seconds


def test_a_refusal_is_not_retried(github, client, number):
    github.faults.append(fault := Fault("GET .*/pulls/", 403, times=5, message="Resource not accessible"))
    with pytest.raises(GitHubError, match="403 Resource not accessible"):
        client.pull(number)
    assert fault.times == 4


def test_a_missing_installation_is_not_taken_for_a_missing_pr(client):
    with pytest.raises(GitHubError, match="not installed on example/other"):
        replace(client, repository="example/other").pull(1)


def test_the_description_refuses_what_github_would():
    require_npm_package(openapi.DESCRIPTION)

    def problems(body, reply=None, path="/repos/a/b/check-runs"):
        return openapi.violations(Exchange("POST", path, {}, body, 201, reply or {}, 0))

    fine = {"name": "n", "head_sha": "a"}
    assert problems(fine) == []
    assert problems({"name": "n"})
    assert problems(fine | {"conclusion": "green"})
    assert problems(fine | {"output": {"title": "t", "summary": "x" * 70_000}})
    assert problems(fine, reply={"invented": 1})
    assert problems(fine, reply={"id": "1"})
    assert problems(fine, path="/repos/a/b/checks")
