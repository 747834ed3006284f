"""The second half of `suggest`: tries the strategies, and again without each rule that fails, until they pass."""

from dataclasses import dataclass, field

from shardbot.options import Options
from shardbot.runner.host import Host
from shardbot.suggest.finding import find_strategies
from shardbot.suggest.judging import after
from shardbot.suggest.scratch import check
from shardbot.suggest.strategy import Refusal, Strategy
from shardbot.trees.changes import Change
from shardbot_validator.protocol.report import Report

_TRIES = 4


@dataclass
class Suggested:
    strategies: list[Strategy] = field(default_factory=list)
    """Each has passed just as it is."""
    refusals: list[Refusal] = field(default_factory=list)
    xfails: Report | None = None
    """Of the run that had all the strategies for torch's own ops, and the checkout's tests."""


def _try(pending: list[Strategy], checkout: Change | None, options: Options, host: Host, so_far: Suggested) -> None:
    # The xfail edits must be those of the final strategies together. Without them, one that has passed is done.
    keeps_together = bool(checkout and options.xfails and pending and pending[0].form != "register_sharding")
    for tries_left in reversed(range(_TRIES)):
        if not pending:
            return
        report = check(checkout, pending, options, host)
        outcomes = {strategy.op: after(report, strategy) for strategy in pending}
        so_far.refusals += [outcome for outcome in outcomes.values() if isinstance(outcome, Refusal)]
        left = {op: outcome for op, outcome in outcomes.items() if isinstance(outcome, Strategy)}
        passed = [own.op for own in pending if own.op in left and left[own.op].rules == own.rules]
        if keeps_together and len(passed) == len(pending):
            so_far.xfails = report
        elif keeps_together and tries_left:
            pending = [own if own.op in passed else left[own.op] for own in pending if own.op in left]
            continue
        so_far.strategies += [left.pop(op) for op in passed]
        pending = list(left.values())
    why = f"its strategy still failed after {_TRIES} tries"
    so_far.refusals += [Refusal(op=own.op, why=why, remarks=own.remarks) for own in pending]


def suggest_strategies(checkout: Change | None, options: Options, host: Host) -> Suggested:
    """Raises UsageError, Cancelled, and TaskFailed if the tree does not import."""
    found = find_strategies(checkout, options, host)
    suggested = Suggested(refusals=[own for own in found if isinstance(own, Refusal)])
    for of_a_library in (False, True):
        alike = [
            own for own in found if isinstance(own, Strategy) and (own.form == "register_sharding") == of_a_library
        ]
        _try(alike, checkout, options, host, suggested)
    return suggested
