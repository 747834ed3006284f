"""Shrinks a case while the same rule fails in the same way."""

import itertools
import re

from shardbot_validator.cases.programs import Case
from shardbot_validator.checks.judging import Judgement, judge
from shardbot_validator.checks.ranks import Ranks


def _is_the_same_fault(found: Judgement, so_far: Judgement) -> bool:
    """It may shed what it needed, or its excuse, and never gain one."""
    problems = {re.sub(r"\d+", "", own.problem) for own in (found, so_far)}  # An error may name sizes.
    same = (found.status, found.rule) == (so_far.status, so_far.rule) and len(problems) == 1
    return same and found.needs in (None, so_far.needs) and found.excuse in (None, so_far.excuse)


def shrink(case: Case, judgement: Judgement, ranks: Ranks, tries: int) -> tuple[Case, Judgement]:
    failed = 0  # Steps that failed once seldom work later, so each pass starts after them.
    while tries > 0:
        for make in itertools.islice(case.simpler(ranks.device), failed, None):
            candidate = make()
            tries -= bool(candidate)
            if candidate and _is_the_same_fault(found := judge(candidate, ranks), judgement):
                case, judgement, failed = candidate, found, max(0, failed - 2)
                break
            failed += 1
            if tries <= 0:
                break
        else:
            break
    return case, judgement
