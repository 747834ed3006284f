"""Proves the harness on a tree before its answers are believed: a PR may move what shardbot relies on."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from shardbot.options import Options
from shardbot.review.running.trees import Trees, one_tree
from shardbot.runner.host import Host
from shardbot.runner.server import ServerEnded, TaskFailed
from shardbot.runner.validator import NEEDS_UPDATING, NeedsUpdating, Validator
from shardbot_validator.protocol.checked_code import DTENSOR
from shardbot_validator.protocol.results import Cases
from shardbot_validator.protocol.scope import Device, Scope
from shardbot_validator.protocol.tasks import Check, Confirm, Decide, DigestLoaded, PlanSelfTest, ProveBasics, WriteUp

_SMALLEST_SHARE_KEPT = 0.5


def _problem_with_cases(validator: Validator, cases: Cases) -> str | None:
    device = cases.device
    [checked] = validator.run(Check([cases], Scope(), [], validator.speed_ups), device)
    right, wrong = checked.results
    if right.status != "correct" or not right.compared:
        return f"a right rule does not pass ({right.problem or right.status})"
    if wrong.status != "incorrect":
        return f"a planted wrong rule is not caught ({wrong.problem or wrong.status})"
    [forms] = validator.run(WriteUp([(cases.only(cases.cases[1:]), 0)], validator.speed_ups), device)
    if not forms:
        return "a planted wrong rule does not recur"
    faults = [(forms[0].case, forms[0].symptom), (cases.only(cases.cases[:1]), forms[0].symptom)]
    if (answers := validator.run(Confirm(faults), device)) != ["mismatch", "right"]:
        return f"real ranks answer {' and '.join(answers)} to a planted wrong rule and a right one"
    return None


def _problem_with_files(validator: Validator) -> str | None:
    tree = validator.tree
    loaded = validator.run(DigestLoaded(sorted({*tree.build.checked_code, *tree.files})))
    if not any(path.startswith(DTENSOR) for path in loaded):
        return "it cannot tell which files DTensor came from"
    for path, loaded_digest in loaded.items():
        if (own := tree.read(path)) is None or hashlib.sha256(own).hexdigest() != loaded_digest:
            return f"the {path} that it loaded is not its own"
    return None


def _problem(validator: Validator, device: Device) -> str | None:
    try:
        validator.run(ProveBasics())
        cases = validator.run(PlanSelfTest())
        return _problem_with_cases(validator, replace(cases, device=device))
    except ServerEnded:
        raise
    except TaskFailed as failure:
        return str(failure)


def _can_decide(validator: Validator) -> bool:
    try:
        [decided] = validator.run(Decide([validator.run(PlanSelfTest())], [], validator.speed_ups, False))
    except ServerEnded:
        raise
    except TaskFailed:
        return False
    return len({own.kernels and own.digest for own in decided.by_case.values()} - {""}) == 2


def _problem_on(validator: Validator, device: Device) -> str | None:
    """Where only the speed-ups do not fit, it turns them off."""
    validator.start(device).result()
    if _problem(validator, device) is None:
        return None
    validator.speed_ups = False
    return _problem(validator, device)


def _test(validator: Validator, *, on_a_gpu: bool) -> str | None:
    fails = f"{NEEDS_UPDATING}: the self-test fails on {validator.name}"
    if problem := _problem_with_files(validator):  # Then not even a confirmed fault could be called new.
        raise NeedsUpdating(f"{fails}: {problem}")
    if problem := _problem_on(validator, "cpu") or (_problem_on(validator, "cuda") if on_a_gpu else None):
        return f"{fails}: {problem}"
    validator.can_decide, validator.has_passed_its_self_test = _can_decide(validator), True
    return None


def _moved_table(trees: Trees) -> str | None:
    if trees.base is None:
        return None
    before, after = (sum(bool(rule.kind) for rule in own.registry.rules.values()) for own in trees.each)
    if after < before * _SMALLEST_SHARE_KEPT:
        return f"{NEEDS_UPDATING}: it finds {after} rules at the head and {before} at the base, so a table has moved"
    return None


def self_test(trees: Trees) -> str | None:
    """Why the started trees cannot be trusted, or None. Raises NeedsUpdating for one that loaded the wrong files."""

    def problem(validator: Validator) -> str | None:
        is_due = validator.is_started and not validator.has_passed_its_self_test
        return _test(validator, on_a_gpu=bool(trees.head.gpu)) if is_due else None

    with ThreadPoolExecutor(2) as both:
        problems = list(both.map(problem, reversed(trees.each)))
    return next(filter(None, problems), None) or _moved_table(trees)


def prove_harness(options: Options, host: Host) -> str | None:
    """The self-test on the installed torch, and on the GPU too if `options` allow one."""
    with one_tree(None, options, host) as trees:
        try:
            return self_test(trees)
        except TaskFailed as failure:
            return str(failure)
