"""Which rules a change sets out to edit, so that its author hears of the old faults that remain in those."""

from shardbot.review.change.affected_ops import Affected
from shardbot_validator.protocol.names import family

_MOST_FAMILIES_OF_A_NARROW_EDIT = 4


def edited_rules(affected: Affected) -> set[str]:
    """An edit to a helper counts for its users only if they are few: one that hundreds share is aimed at none."""
    users = affected.changed.keys() - affected.by_tables
    return affected.own | (users if len(set(map(family, users))) <= _MOST_FAMILIES_OF_A_NARROW_EDIT else set())
