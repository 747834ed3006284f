"""Rewrites a database of an older format as the next, within the transaction that opens it."""

import json
import time
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from shardbot.gate.commands import Waive, parse_command
from shardbot.gate.waivers import with_finding
from shardbot.service.records import TrackedPull, pull_key
from shardbot.service.tables import checks, pulls, requests, reviews

_PULL = TypeAdapter(TrackedPull)
_COMMAND_FIELDS = ("ops", "dtype", "world_size", "max_samples")


def _from_2(connection: sa.Connection) -> None:
    """In format 2 a stack came from a description, a waiver had no ID, and each PR had its own note of its check."""
    columns = {column["name"] for column in sa.inspect(connection).get_columns(checks.name)}
    for name in {"writer", "shown"} - columns:
        connection.execute(sa.text(f"ALTER TABLE {checks.name} ADD COLUMN {name} TEXT"))
    stored = {row.key: json.loads(row.json) for row in connection.execute(sa.select(pulls.c.key, pulls.c.json))}
    heads = Counter(old["head"] for old in stored.values())
    in_doubt = set(connection.scalars(sa.select(requests.c.subject).where(~requests.c.answered)))
    for key, old in stored.items():
        lower, left = old.pop("below")[::-1], [old["open_check"]] if old["open_check"] else []
        pull = _PULL.validate_python(old | {"lower": lower, "left": left})
        waivers = tuple(with_finding(waiver, pull.memory.shown) for waiver in pull.memory.waivers)
        pull.memory = replace(pull.memory, waivers=waivers)
        connection.execute(pulls.update().where(pulls.c.key == key).values(json=_PULL.dump_json(pull)))
        # Its check may rest on a stack that was misread, on one 404, or on a twin.
        if pull.head and (lower or not pull.commits or pull.commits.trunk != pull.commits.base or heads[pull.head] > 1):
            in_doubt |= {key, *(pull_key(pull.repository, number) for number in lower)}
    unsettle(connection, in_doubt)


def unsettle(connection: sa.Connection, keys: Collection[str]) -> None:
    """The next sweep updates these PRs."""
    for row in connection.execute(sa.select(pulls.c.key, pulls.c.json).where(pulls.c.key.in_(keys))).all():
        content = _PULL.dump_json(replace(_PULL.validate_json(row.json), settled=False))
        values = {"json": content, "settled": False, "looked_at": time.time()}
        connection.execute(pulls.update().where(pulls.c.key == row.key).values(values))


def _from_1(connection: sa.Connection) -> None:
    """In format 1 a waiver named only an ID, and nothing said which commands had found a block. The reports tell."""
    for row in connection.execute(sa.select(reviews.c.id, reviews.c.order)).all():
        order = json.loads(row.order)
        order["pull"] = order.pop("subject")
        connection.execute(reviews.update().where(reviews.c.id == row.id).values(order=json.dumps(order).encode()))
    commits = set()
    for row in connection.execute(sa.select(pulls.c.key, pulls.c.json)).all():
        old = json.loads(row.json)
        columns = reviews.c.head, reviews.c.created_at, reviews.c.order, reviews.c.report
        theirs = sa.select(*columns).where(reviews.c.subject == row.key).order_by(reviews.c.created_at)
        done = connection.execute(theirs).all()
        asked = connection.execute(sa.select(requests).where(requests.c.subject == row.key)).all()
        new = old | {
            "memory": _memory(old, done, asked),
            "own": old["standing"],
            "status": old["standing"],
            "may_have_comment": True,
        }
        connection.execute(pulls.update().where(pulls.c.key == row.key).values(json=json.dumps(new).encode()))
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
        waivers.append(waiver | {"finding": name.lower(), "covers": sorted({(it["op"], it["rule"]) for it in seen})})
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


UPGRADES = {"1": _from_1, "2": _from_2}
"""By the format that each starts from."""
