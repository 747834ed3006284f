"""Rewrites a database of format 1 as format 2, within the transaction that opens it.

In format 1 a waiver named an ID, and nothing remembered which commands had found a block. Both are recovered from
the stored reports.
"""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from shardbot.gate.commands import Waive, parse_command
from shardbot.service.tables import checks, pulls, requests, reviews

_COMMAND_FIELDS = ("ops", "dtype", "world_size", "max_samples")


def upgrade_from_1(connection: sa.Connection) -> None:
    for row in connection.execute(sa.select(reviews.c.id, reviews.c.order)).all():
        order = json.loads(row.order)
        order["pull"] = order.pop("subject")
        connection.execute(reviews.update().where(reviews.c.id == row.id).values(order=json.dumps(order).encode()))
    commits = set()
    stored = [(row, json.loads(row.json)) for row in connection.execute(sa.select(pulls.c.key, pulls.c.json))]
    stacked = {
        f"{old['repository']}#{name}" for _, old in stored if old["below"] for name in (old["name"], *old["below"])
    }
    for row, old in stored:
        columns = reviews.c.head, reviews.c.created_at, reviews.c.order, reviews.c.report
        theirs = sa.select(*columns).where(reviews.c.subject == row.key).order_by(reviews.c.created_at)
        done = connection.execute(theirs).all()
        asked = connection.execute(sa.select(requests).where(requests.c.subject == row.key)).all()
        new = old | {
            "memory": _memory(old, done, asked),
            "own": old["standing"],
            "status": old["standing"],
            "may_have_comment": True,
            # Format 1 called an undecided PR clear. An update of each PR in a stack sets that right.
            "settled": old["settled"] and row.key not in stacked,
        }
        values = {"json": json.dumps(new).encode(), "settled": new["settled"]}
        connection.execute(pulls.update().where(pulls.c.key == row.key).values(values))
        commits |= {f"{old['repository']}@{head}" for head in (old["head"], *(it.head for it in done)) if head}
    for commit in commits:  # These have check runs, whose IDs we do not know.
        connection.execute(checks.insert().values(commit=commit, written_at=sa.extract("epoch", sa.func.now())))


def _memory(old: dict[str, Any], done: Sequence[Any], asked: Sequence[Any]) -> dict[str, Any]:
    found = [(review, _blocking(review)) for review in done]
    orders = [json.loads(review.order) for review, findings in found if findings]
    shown = [it for review, findings in found if review.head == old["head"] for it in findings]
    waivers = []
    for name, waiver in old["waivers"].items():
        with_id = [(review, [it for it in findings if it["id"] == name]) for review, findings in found]
        with_id = [(review, findings) for review, findings in with_id if findings]
        given_at = _given_at(name, asked)
        # The maintainer saw the last commit that had the ID before they wrote. Failing that, take the first we have.
        before = [(review, findings) for review, findings in with_id if review.created_at < given_at] or with_id[:1]
        seen = [it for review, findings in before if review.head == before[-1][0].head for it in findings]
        waivers.append(waiver | {"covers": sorted({(it["op"], it["rule"]) for it in seen})})
    return {
        "approved": old["approved"],
        "waivers": waivers,
        "shown": [(it["id"], (it["op"], it["rule"]), 0) for it in shown],
        "rechecks": [{field: it["options"][field] for field in _COMMAND_FIELDS} for it in orders if not it["full"]],
    }


def _blocking(review: Any) -> list[dict[str, Any]]:
    findings = json.loads(zlib.decompress(review.report))["findings"] if review.report else []
    return [finding for finding in findings if finding["blocking"]]


def _given_at(name: str, asked: Sequence[Any]) -> float:
    """The first time, since a later command may have been refused."""
    commands = ((parse_command(json.loads(row.json)["line"]), row.created_at) for row in asked)
    return min((at for it, at in commands if isinstance(it, Waive) and it.finding == name.lower()), default=0)
