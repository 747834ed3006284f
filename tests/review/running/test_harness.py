"""Our own failure is never a pass: each stage of the harness is broken in turn, under a PR with a wrong rule."""

import contextlib
from dataclasses import replace

import pytest

from shardbot.options import Options
from shardbot.review import diff, engine
from shardbot.review.planning import subjects
from shardbot.review.running.trees import two_commits
from shardbot.runner.host import Host
from shardbot.runner.server import Server, ServerEnded, TaskFailed
from shardbot.trees.changes import read_change
from shardbot_validator.protocol import tasks
from shardbot_validator.protocol.subjects import SELF_TEST, Workload
from tests.checkout import Checkout
from tests.command import MATH_OPS, RIGHT_AMIN, WRONG_AMIN

OPTIONS = Options(ops=("aten.amin.default",), device="cpu", xfails=False, incorrect_only=True, fail_fast=True)
PROPAGATOR = "torch/distributed/tensor/_sharding_prop.py"


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """The PR also renames and adds to what the harness patches."""
    checkout = Checkout(tmp_path_factory.mktemp("pytorch"))
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    signature = "def _propagate_tensor_meta_non_cached(\n        self, op_schema: OpSchema"
    checkout.edit(PROPAGATOR, signature, f"{signature}, *, note=None")
    call = "out_tensor_meta = self._propagate_tensor_meta_non_cached(op_schema"
    checkout.edit(PROPAGATOR, call, f"{call}, note=[]")
    for path in (checkout.root / "torch").rglob("*.py"):
        path.write_text(path.read_text().replace("op_single_dim_strategy_funcs", "rules_of_one_dim"))
    with two_commits(read_change(checkout.root, "HEAD", None), OPTIONS, Host()) as opened:
        yield opened


@pytest.fixture
def review(trees, monkeypatch):
    monkeypatch.setattr(subjects, "_FUNCTIONAL", Workload(cases=24))
    for tree in trees.each:
        tree.speed_ups, tree.has_passed_its_self_test = True, False
    return lambda host=None, **options: diff._diff(
        contextlib.nullcontext(trees), trees.change, replace(OPTIONS, **options), host or Host()
    )


def is_self_test(task):
    return SELF_TEST in repr(vars(task))


def breaking(monkeypatch, stage, reply, *, in_self_test=False):
    real = Server.run

    def run(server, task, **limits):
        is_broken = isinstance(task, stage) and (in_self_test or not is_self_test(task))
        return reply(lambda: real(server, task, **limits)) if is_broken else real(server, task, **limits)

    monkeypatch.setattr(Server, "run", run)
    if not in_self_test:
        monkeypatch.setattr(engine, "self_test", lambda *_: None)


def raising(error):
    def reply(_):
        raise error

    return reply


def test_unbroken_it_blocks_though_internals_were_renamed_and_says_so_as_soon_as_it_knows(review):
    announced = []
    report = review(Host(found=announced.append))
    assert (report.verdict, announced[0].verdict) == ("fail", "fail")
    assert {found.rule for found in announced[0].findings if found.blocking} <= {
        found.rule for found in report.findings
    }


def lose_every_case(real):
    return [
        replace(own, results=[replace(result, status="no result", compared=False) for result in own.results])
        for own in real()
    ]


@pytest.mark.parametrize(
    ("stage", "reply"),
    [
        (tasks.PlanCases, raising(TaskFailed("KeyError: a bug of ours"))),
        (tasks.Decide, raising(TaskFailed("KeyError: a bug of ours"))),
        (tasks.Check, raising(TaskFailed("timed out at 8 CPU s"))),
        (tasks.Check, raising(ServerEnded("the sandbox stopped it"))),
        (tasks.Check, lambda real: []),
        (tasks.Check, lose_every_case),
        (tasks.WriteUp, raising(TaskFailed("crashed with SIGSEGV"))),
        (tasks.Confirm, raising(TaskFailed("RanksFailed: 2 real ranks did not start over gloo"))),
        (tasks.Confirm, lambda real: ["none" for _ in real()]),
        (tasks.Confirm, lambda real: ["raises" for _ in real()]),
    ],
    ids=[
        "planning",
        "deciding",
        "timeout",
        "server",
        "no reply",
        "inputs",
        "shrinking",
        "gloo",
        "repro dies",
        "repro raises",
    ],
)
def test_a_broken_stage_leaves_the_pr_undecided(review, monkeypatch, tmp_path, stage, reply):
    breaking(monkeypatch, stage, reply)
    report = review(Host(cache=tmp_path) if stage is tasks.PlanCases else None)
    assert report.verdict == "undecided"
    assert report.undecided_because


def call_everything_right(real):
    return [replace(own, results=[replace(result, status="correct") for result in own.results]) for own in real()]


@pytest.mark.parametrize(
    ("stage", "reply", "cause"),
    [
        (tasks.Check, call_everything_right, "a planted wrong rule is not caught"),
        (
            tasks.DigestLoaded,
            lambda real: real() | {MATH_OPS: "another"},
            f"the {MATH_OPS} that it loaded is not its own",
        ),
        (tasks.Confirm, lambda real: ["right" for _ in real()], "real ranks answer right and right"),
    ],
)
def test_a_stage_that_lies_fails_the_self_test(review, monkeypatch, stage, reply, cause):
    breaking(monkeypatch, stage, reply, in_self_test=True)
    report = review()
    assert report.verdict == "undecided"
    assert report.undecided_because.startswith("shardbot needs updating")
    assert cause in report.undecided_because


def test_a_tree_that_cannot_be_asked_for_decisions_has_its_cases_run(review, monkeypatch):
    breaking(monkeypatch, tasks.Decide, raising(TaskFailed("unwrap_to_op_info is gone")), in_self_test=True)
    report = review()
    assert report.verdict == "fail"
    assert any("cannot ask the base or the head for decisions" in note for note in report.notes)
