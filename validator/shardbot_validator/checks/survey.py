"""Checks one op on one tree: every case, then the oracle."""

import time
from collections import defaultdict
from typing import Any

from shardbot_validator import coverage
from shardbot_validator.cases.calls import Call, overload
from shardbot_validator.cases.plan import TraceBudget, cases_for
from shardbot_validator.cases.reference import reference
from shardbot_validator.cases.selection import Selector
from shardbot_validator.checks.oracle import missing_rules
from shardbot_validator.checks.simulation import Simulator
from shardbot_validator.registry import is_composite, needs_cuda, rule_kinds
from shardbot_validator.results import CaseResult, Survey
from shardbot_validator.scope import Scope
from shardbot_validator.server import leave_breadcrumb

ORACLE = "oracle"


def survey(op: str, recorded: list[dict[str, Any]], scope: dict[str, Any], crashing: list[str]) -> Survey:
    """`crashing` holds the breadcrumbs of earlier attempts that died: calls to leave out, or the oracle."""
    within, target = Scope(**scope), overload(op)
    if within.device != "cuda" and needs_cuda(target):
        return Survey(no_cases="needs CUDA")
    selector = Selector(target, within, crashing)
    chosen = selector.choose([Call.from_json(call) for call in recorded])
    if not chosen:
        reason = (
            f"the plain op rejects every call tried: {selector.last_error}" if selector.last_error else "no samples"
        )
        return Survey(no_cases=reason[:200])
    coverage.reset()
    simulator = Simulator(within.device, collectives=within.profile != "pytorch")
    budget, is_traced = TraceBudget(), target not in rule_kinds() and not is_composite(target)
    results, unruled = [], defaultdict(list)
    for entry in chosen:
        breadcrumb = f"dtensor {entry.program.call.key}"
        leave_breadcrumb(breadcrumb)
        cases = [] if breadcrumb in crashing else cases_for(entry, within)
        for case in budget.affordable(cases) if is_traced else cases:
            try:
                reference(case.program, within.device)
            except Exception:  # A producer's result lies outside the op's domain, or a view cannot be written.
                continue
            outcome = simulator.run(case)
            wrong = outcome.status == "incorrect"
            is_plain = case.program is entry.program
            results.append(
                CaseResult(
                    id=case.id,
                    status=outcome.status,
                    inputs=outcome.inputs,
                    outputs=outcome.outputs,
                    compared=outcome.compared,
                    problem=outcome.problem,
                    needs=outcome.needs,
                    size=case.size,
                    case=case.to_json() if wrong else None,
                )
            )
            has_no_rule = outcome.status == "communicates" or outcome.problem.startswith("NotImplementedError")
            if has_no_rule and is_plain and case.mesh == (within.world_size or 2,):
                unruled[tuple(outcome.inputs)].append(entry.program)
    missing = {}
    if not within.incorrect_only and ORACLE not in crashing:
        leave_breadcrumb(ORACLE)
        missing = missing_rules([entry.program for entry in chosen], unruled, within.world_size or 2, within.device)
    return Survey(
        results=results,
        missing={", ".join(choice): outputs for choice, outputs in missing.items()},
        seconds=round(time.process_time(), 2),
        executed=coverage.executed(),
    )
