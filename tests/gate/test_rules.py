"""The gate's functions, on values."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardbot.actions.stored import MAX_CHARACTERS, Record, pack_to_fit, unpack
from shardbot.gate.commands import Request, Validate
from shardbot.gate.commits import Commits
from shardbot.gate.decision import Memory, PullState, abandoned, decide, remember
from shardbot.gate.policy import Policy
from shardbot.gate.requests import Refusal, follow
from shardbot.gate.results import Result, incomplete
from shardbot.gate.stacks import Below
from shardbot.gate.waivers import Fault, Waiver
from shardbot.reports import verdict
from shardbot_validator.protocol.report import Effort, Report, Run
from shardbot_validator.protocol.report.findings import Finding, OpResult, SourceLine

COMMITS = Commits(base="a", head="b", trunk="a")
BLOCKING = Policy(advisory=False, undecided="action_required")
FULL, NARROW = Validate(), Validate(ops=("prod",))


def result(*wrong, command=FULL, checked=("amin", "prod"), cut_short=False, running=False):
    findings = [Finding(id="1", op=op, kind="incorrect", rule="R", change="new", blocking=True) for op in wrong]
    ops = [OpResult(op=op) for op in checked]
    report = Report(verdict="fail" if wrong else "pass", run=Run(command="diff"), ops=ops, findings=findings)
    return Result(
        command=command, report=incomplete(report, "late") if cut_short or running else report, running=running
    )


def pull(*results, waived=(), rechecks=(), **facts):
    waivers = tuple(Waiver(by="m", reason="r", covers=(Fault(op, "R"),)) for op in waived)
    facts = {"commits": COMMITS, "touches_dtensor": True, "author_can_write": True} | facts
    return PullState(results=results, memory=Memory(waivers=waivers, rechecks=rechecks), **facts)


STATUSES = {
    "a rerun that checked the op clears it": (pull(result("amin"), result()), "clear"),
    "one that did not check it does not": (pull(result("amin"), result(checked=["prod"])), "blocked"),
    "nor one that was cut short": (pull(result("amin"), result(cut_short=True)), "blocked"),
    "a rerun that was cut short adds its fault": (pull(result(), result("amin", cut_short=True)), "blocked"),
    "a rerun is waited for": (pull(result(), result(running=True)), "pending"),
    "unless it has found a fault": (pull(result(), result("amin", running=True)), "blocked"),
    "which is not waived": (pull(result("amin", running=True), waived=["amin"]), "pending"),
    "a waived command is no full review": (
        pull(result("prod", command=NARROW), waived=["prod"], draft=True),
        "undecided",
    ),
    "a recheck that is due is waited for": (pull(result(), rechecks=(NARROW,)), "pending"),
    "unless nothing will start it": (pull(result(), rechecks=(NARROW,), unattended=True), "undecided"),
    "one that was cut short": (pull(result(), result(command=NARROW, cut_short=True), rechecks=(NARROW,)), "undecided"),
    "one that passed": (pull(result(), result(command=NARROW), rechecks=(NARROW,)), "clear"),
}


@pytest.mark.parametrize(("state", "status"), STATUSES.values(), ids=STATUSES)
def test_the_results_at_one_commit_add_up(state, status):
    assert decide(state, BLOCKING).status == status


def test_a_recheck_need_not_execute_what_the_pr_changes():
    recheck = result(command=NARROW)
    unreached = replace(recheck.report, effort=Effort(changed_lines=1), unreached_lines=[SourceLine("a.py", 1)])
    state = pull(result(), replace(recheck, report=verdict.decide(unreached)), rechecks=(NARROW,))
    assert decide(state, BLOCKING).status == "clear"


def test_what_was_not_validated_can_be_made_to_block():
    states = (
        pull(draft=True),
        pull(author_can_write=False),
        pull(commits=None),
        pull(result(), below=Below(undecided=(1,))),
    )
    decisions = [abandoned(BLOCKING), *(decide(state, BLOCKING) for state in states)]
    assert {decision.conclusion for decision in decisions} == {"action_required"}


def test_a_waiver_of_what_was_found_after_it_was_written_is_refused():
    state = pull(result("amin"))
    state = replace(state, memory=remember(state, now=100))
    request = Request(id="1", user="m", line="waive 1 why", written_at=99)
    assert follow(request, state, BLOCKING, can_write=True, is_author=False) == (Refusal("found since"), state.memory)


OPS = st.lists(st.sampled_from(["amin", "prod"]), unique=True)
RESULTS = st.builds(
    lambda wrong, **rest: result(*wrong, **rest),
    OPS,
    command=st.sampled_from([FULL, NARROW]),
    cut_short=st.booleans(),
    running=st.booleans(),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(RESULTS, max_size=4), OPS)
def test_no_history_is_green_without_a_complete_review_or_with_a_fault_that_a_command_found(results, waived):
    state = pull(*results, waived=waived)
    state = replace(state, memory=remember(state, now=0))
    decision = decide(state, BLOCKING)
    if any(f.op not in waived for it in results if it.command == NARROW for f in it.report.findings):
        assert decision.conclusion == "failure"
    if decision.conclusion == "success":
        assert any(it.command == FULL and it.is_complete for it in results)
    if decision.conclusion == "failure":
        assert any(f.op not in waived for it in results for f in it.report.findings)
    assert decide(state, Policy()).conclusion in ("success", "neutral", None)


@pytest.mark.parametrize(("faults", "status"), [(3, "clear"), (5000, "undecided")])
def test_a_report_too_large_for_a_check_is_shortened_and_never_into_a_pass(faults, status):
    noise = random.Random(0)
    whole = result(*(noise.randbytes(20).hex() for _ in range(faults)))
    old = Finding(id="2", op="mm", kind="incorrect", rule="R", change="existing", repro=noise.randbytes(99_999).hex())
    whole = replace(whole, report=replace(whole.report, findings=[old, *whole.report.findings]))
    text = pack_to_fit(Record(state=pull(whole)))
    [kept] = unpack(Record, text).state.results
    assert len(text) <= MAX_CHARACTERS
    assert decide(pull(kept), BLOCKING).status == "blocked"
    assert decide(pull(kept, waived=[finding.op for finding in kept.report.findings]), BLOCKING).status == status
