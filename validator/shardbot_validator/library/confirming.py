"""Confirms a fault from a user's own process, in forks of it."""

from dataclasses import replace

from shardbot_validator.checks.apart import in_a_fork
from shardbot_validator.checks.confirmation import confirm
from shardbot_validator.library.excerpt import with_own_rule
from shardbot_validator.protocol.confirming import try_each_form
from shardbot_validator.protocol.results import Answer, Witness


def confirmed_form(forms: list[Witness], op: str, seconds: int) -> Witness | None:
    """The first that real ranks show, with the user's rule in its repro. Raises ForkFailed."""

    def ask(witnesses: list[Witness]) -> list[Answer]:
        return in_a_fork(lambda: confirm([(own.case, own.symptom) for own in witnesses]), seconds)

    [tried] = try_each_form([forms], ask, until="mismatch")
    return next((replace(own, repro=with_own_rule(own.repro, op)) for own, said in tried if said == "mismatch"), None)
