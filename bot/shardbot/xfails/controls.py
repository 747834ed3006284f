"""Runs one test of each class that ought to pass, to prove that the class works here and to see what it does.

Any exception satisfies an xfail, so in a class that cannot run here every marked test would seem to hold.
"""

from collections.abc import Collection
from dataclasses import dataclass

from shardbot.runner.pool import each_done
from shardbot.xfails.suite import Suite
from shardbot_validator.protocol.xfails import Listing, Result

MOST_TRIES = 3


@dataclass(frozen=True)
class Control:
    test: str
    op: str
    result: Result

    @property
    def shows_its_class_broken(self) -> bool:
        return self.result.status in ("failed", "unfinished")


def control_candidates(listing: Listing, family: str) -> list[str]:
    """Unmarked tests of simple ops that have a strategy."""
    with_strategy = set(listing.ops_with_strategy)
    simple = [
        name
        for name, test in listing.tests.items()
        if test.family == family and test.simple and test.mark is None
        if not with_strategy or f"aten.{test.op}.default" in with_strategy
    ]
    return sorted(simple)[:MOST_TRIES]


def run_controls(suite: Suite, families: Collection[str]) -> dict[str, Control]:
    """For each family that has candidates, the first that passes, or else the last."""
    listing = suite.listing()

    def control_of(family: str) -> Control | None:
        control = None
        for name in control_candidates(listing, family):
            control = Control(name, listing.tests[name].op, suite.run(name, traced=True))
            if control.result.status == "passed":
                break
        return control

    done = each_done(control_of, sorted(families), "Trying each test class", suite.host)
    return {family: control for family, control in done if control}
