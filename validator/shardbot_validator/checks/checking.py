"""Runs planned cases on one tree."""

import os

from shardbot_validator.cases import planning
from shardbot_validator.cases.programs import Case
from shardbot_validator.checks.judging import Judgement, judge
from shardbot_validator.checks.ranks import ranks_for
from shardbot_validator.checks.trace_budget import affordable
from shardbot_validator.protocol.results import CaseResult, Cases, Checked
from shardbot_validator.protocol.scope import Scope
from shardbot_validator.server import marks
from shardbot_validator.server.crashes import may_try


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def _result(name: str, case: Case, judgement: Judgement, watched: list[str]) -> CaseResult:
    ran = judgement.ran
    return CaseResult(
        id=name,
        status=judgement.status,
        inputs=ran.labels,
        outputs=judgement.outputs,
        compared=judgement.compared,
        problem=judgement.problem,
        error=judgement.error,
        fingerprint=judgement.fingerprint,
        needs=judgement.needs,
        excuse=judgement.excuse,
        size=case.size,
        rarity=case.rarity,
        shows_a_rule=case.shows_a_rule,
        position=case.position,
        collectives=ran.collectives,
        frame=ran.failure.frame if ran.failure else None,
        watched=[index for index, mark in enumerate(watched) if mark in ran.executed],
    )


def _check(cases: Cases, scope: Scope, watched: list[str], speed_ups: bool) -> Checked:
    started, results, executed = _cpu_seconds(), [], set[str]()
    loaded = dict(zip(planning.load(cases), cases.cases, strict=True))
    with ranks_for(cases, speed_ups=speed_ups, collectives=scope.profile.runs_collectives) as ranks:
        for case in affordable(cases.subject, loaded):
            stored = loaded[case]
            if not may_try(f"{cases.subject} {stored.get('program', stored['id'])}"):
                results.append(
                    CaseResult(id=stored["id"], status="crashes", inputs=case.labels, problem="it crashes the process")
                )
                continue
            judgement = judge(case, ranks)
            results.append(_result(stored["id"], case, judgement, watched))
            executed |= judgement.ran.executed
    seconds = round(_cpu_seconds() - started, 2)
    return Checked(results=results, executed=marks.lines_of(executed), seconds=seconds)


def check(batch: list[Cases], scope: Scope, watched: list[str], speed_ups: bool) -> list[Checked]:
    watched_marks = list(map(marks.mark_of, watched))
    return [_check(cases, scope, watched_marks, speed_ups) for cases in batch]
