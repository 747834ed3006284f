"""Decides what a wrong result at head is: new, the base's own, or not confirmed. See "Verdicts" in docs/checks.md."""

from collections.abc import Mapping
from typing import Literal

from shardbot_validator.protocol.results import Answer, CaseResult, Witness

Confirmation = Literal["new", "existing", "unconfirmed", "unanswered"]


def is_the_bases_fault(at_head: CaseResult, at_base: CaseResult | None) -> bool:
    """Only if the base gives the very same wrong result. One that is wrong otherwise could hide a new fault."""
    if at_base is None or at_base.status != "incorrect":
        return False
    return (at_head.rule, at_head.problem, at_head.fingerprint) == (at_base.rule, at_base.problem, at_base.fingerprint)


def only_exposes_a_stale_key(witness: Witness, case_id: str, at_base: Mapping[str, CaseResult]) -> bool:
    """A cache key belongs to the op. A change that lets one more placement through did not make it incomplete."""
    was_right = case_id in at_base and at_base[case_id].is_right
    stale = (own for own in at_base.values() if own.status == "incorrect" and not own.shows_a_rule)
    is_known = witness.is_on_a_warm_cache and any(own.problem == witness.symptom.problem for own in stale)
    return is_known and not was_right


def confirmation(at_head: Answer, at_base: Answer | None, *, base_ran_the_case: bool = True) -> Confirmation:
    """From what real ranks say to one and the same repro. The base is asked only about a mismatch."""
    if at_head == "right":
        return "unconfirmed"
    if at_head != "mismatch" or at_base in ("none", None):
        return "unanswered"
    if (
        at_base == "raises" and not base_ran_the_case
    ):  # It is our harness that raises there, and not DTensor that refuses.
        return "unanswered"
    return "existing" if at_base == "mismatch" else "new"


def blocks(witness: Witness, found: Confirmation) -> bool:
    """A fault blocks if it is new, confirmed on real ranks, DTensor's own, and within a user's reach."""
    return found == "new" and witness.needs is None and witness.excuse is None
