"""Reads and writes the service's tables. Every write may be repeated without harm."""

import time
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter
from sqlalchemy.dialects import postgresql, sqlite

from shardbot.builds.settings import BuildChoice
from shardbot.errors import UsageError
from shardbot.gate.commands import Request
from shardbot.gate.commits import Commits
from shardbot.github.records import CheckRun
from shardbot.reports.as_json import dump_report, load_report
from shardbot.service.records import CommitCheck, Device, OpenRequest, Order, Review, TrackedPull, pull_key
from shardbot.service.tables import checks, facts, parts, progress, pulls, requests, reviews, workers
from shardbot.trees.changes import Change
from shardbot_validator.protocol.report import Report

KEEP_SECONDS = 30 * 86400
KEEP_REPORT_BYTES = 1 << 30
_KEEP_CHECK_SECONDS = 365 * 86400
_KEEP_WORKER_SECONDS = 7 * 86400

_PULL = TypeAdapter(TrackedPull)
_REQUEST = TypeAdapter(Request)
_CHECK_RUNS = TypeAdapter(list[CheckRun])
_ORDER = TypeAdapter(Order)
_NOW = sa.cast(sa.extract("epoch", sa.func.now()), sa.Double)  # The one clock that all machines share.
_SAVE_PULL = pulls.update().where(pulls.c.key == sa.bindparam("wanted"))
_REVIEW = sa.select(*(column for column in reviews.c if column is not reviews.c.change)).order_by(reviews.c.created_at)


class Store:
    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine

    def _read(self, query: sa.Executable) -> Sequence[Any]:
        with self.engine.connect() as connection:
            return connection.execute(query).all()

    def _value(self, query: sa.Executable) -> Any:
        return next((row[0] for row in self._read(query)), None)

    def _write(self, *statements: sa.Executable) -> None:
        with self.engine.begin() as connection:
            for statement in statements:
                connection.execute(statement)

    def _insert(self, table: sa.Table, *, overwrite: bool, **values: Any) -> None:
        insert = (sqlite if self.engine.dialect.name == "sqlite" else postgresql).insert(table).values(values)
        key = list(table.primary_key)
        self._write(
            insert.on_conflict_do_update(index_elements=key, set_=values)
            if overwrite
            else insert.on_conflict_do_nothing(index_elements=key)
        )

    def fact(self, name: str) -> str | None:
        value: str | None = self._value(sa.select(facts.c.value).where(facts.c.name == name))
        return value

    def set_fact(self, name: str, value: str) -> None:
        self._insert(facts, overwrite=True, name=name, value=value)

    def _pulls(self, *where: sa.ColumnElement[bool]) -> list[TrackedPull]:
        return [_PULL.validate_json(row.json) for row in self._read(sa.select(pulls.c.json).where(*where))]

    def pull(self, repository: str, name: str | int) -> TrackedPull | None:
        return next(iter(self._pulls(pulls.c.key == pull_key(repository, name))), None)

    def pulls_at(self, repository: str, head: str) -> list[TrackedPull]:
        return [pull for pull in self._pulls(pulls.c.head == head) if pull.repository == repository]

    def twins(self, pull: TrackedPull, head: str | None) -> list[TrackedPull]:
        """The other open PRs at that commit. They all share its one check."""
        return [twin for twin in self.pulls_at(pull.repository, head) if twin.name != pull.name] if head else []

    def pulls_numbered(self, repository: str, numbers: Collection[int]) -> dict[int, TrackedPull]:
        found = self._pulls(pulls.c.key.in_([pull_key(repository, number) for number in numbers])) if numbers else []
        return {int(pull.name): pull for pull in found}

    def pulls_above(self, lower: TrackedPull) -> list[TrackedPull]:
        stacked = self._pulls(pulls.c.stacked)
        return [it for it in stacked if it.repository == lower.repository and lower.number in (it.lower or ())]

    def unsettled_pulls(self) -> list[TrackedPull]:
        """Without those that GitHub has not shown us for a month, as when it has removed one."""
        return self._pulls(~pulls.c.settled, pulls.c.looked_at > time.time() - KEEP_SECONDS)

    def save_pull(self, pull: TrackedPull, *, looked: bool = True) -> None:
        values: dict[str, object] = {
            "head": pull.head,
            "stacked": bool(pull.lower),
            "settled": pull.settled,
            "json": _PULL.dump_json(pull),
        }
        values |= {"looked_at": time.time()} if looked else {}
        with self.engine.begin() as connection:  # Only its own updates write a PR, and they run one at a time.
            if not connection.execute(_SAVE_PULL, values | {"wanted": pull.key}).rowcount:
                connection.execute(pulls.insert(), values | {"key": pull.key})

    def commit_check(self, commit: str) -> CommitCheck:
        for row in self._read(sa.select(checks).where(checks.c.commit == commit)):
            runs = _CHECK_RUNS.validate_json(row.runs) if row.runs else None
            return CommitCheck(runs=runs, by=row.writer or "", shown=row.shown or "")
        return CommitCheck(runs=[])

    def set_commit_check(self, commit: str, check: CommitCheck) -> None:
        runs = None if check.runs is None else _CHECK_RUNS.dump_json(check.runs)
        content = {"runs": runs, "writer": check.by, "shown": check.shown}
        self._insert(checks, overwrite=True, commit=commit, written_at=time.time(), **content)

    def add_request(self, pull: TrackedPull, request: Request, *, per_hour: int) -> None:
        """The first request over the user's limit is kept, to say so. Later ones are dropped."""
        recent = requests.c.user == request.user, requests.c.created_at > time.time() - 3600
        count = self._value(sa.select(sa.func.count()).select_from(requests).where(*recent))
        if count <= per_hour:
            columns = {"subject": pull.key, "user": request.user, "created_at": time.time()}
            content = {"over_limit": count == per_hour, "json": _REQUEST.dump_json(request)}
            self._insert(requests, overwrite=False, id=request.id, **columns, **content)

    def open_requests(self, pull: TrackedPull) -> list[OpenRequest]:
        unanswered = sa.select(requests).where(requests.c.subject == pull.key, ~requests.c.answered)
        return [
            OpenRequest(request=_REQUEST.validate_json(row.json), over_limit=row.over_limit)
            for row in self._read(unanswered.order_by(requests.c.created_at))
        ]

    def close_request(self, request: Request) -> None:
        self._write(requests.update().where(requests.c.id == request.id).values(answered=True))

    def _reviews(self, *where: sa.ColumnElement[bool]) -> list[Review]:
        return [
            Review(
                id=row.id,
                token=row.token,
                user=row.user,
                order=(order := _ORDER.validate_json(row.order)),
                state=row.state,
                parts=row.parts,
                report=_unpacked(row.report, order) if row.report else None,
                created_at=row.created_at,
            )
            for row in self._read(_REVIEW.where(*where))
        ]

    def review(self, review_id: str) -> Review | None:
        return next(iter(self._reviews(reviews.c.id == review_id)), None)

    def review_by_token(self, token: str) -> Review | None:
        return next(iter(self._reviews(reviews.c.token == token)), None)

    def reviews_at(self, key: str, commits: Commits) -> list[Review]:
        """Oldest first, without those that were stopped."""
        found = self._reviews(reviews.c.subject == key, reviews.c.head == commits.head, reviews.c.state != "stopped")
        return [review for review in found if commits.compare_alike(review.order.commits)]

    def active_reviews(self, key: str | None = None) -> list[Review]:
        return self._reviews(reviews.c.state == "active", *([reviews.c.subject == key] if key else []))

    def latest_review_time(self, key: str) -> float:
        return float(self._value(sa.select(sa.func.max(reviews.c.created_at)).where(reviews.c.subject == key)) or 0)

    def is_active(self, review_id: str) -> bool:
        return bool(self._value(sa.select(reviews.c.state).where(reviews.c.id == review_id)) == "active")

    def add_review(self, review: Review) -> None:
        order = review.order
        columns = {"subject": pull_key(order.repository, order.pull), "head": order.commits.head}
        about = {"token": review.token, "user": review.user, "state": review.state, "created_at": review.created_at}
        self._insert(reviews, overwrite=False, id=review.id, order=_ORDER.dump_json(order), **columns, **about)

    def set_sources(self, review_id: str, change: Change, build: BuildChoice) -> None:
        sources = {"change": change.pack(), "build": build.model_dump_json()}
        self._write(reviews.update().where(reviews.c.id == review_id, reviews.c.state == "active").values(sources))

    def sources(self, review_id: str) -> tuple[Change, BuildChoice] | None:
        """None once the review has ended."""
        for row in self._read(
            sa.select(reviews.c.change, reviews.c.build).where(reviews.c.id == review_id, reviews.c.state == "active")
        ):
            return Change.unpack(row.change), BuildChoice.model_validate_json(row.build)
        return None

    def split_review(self, review_id: str, count: int) -> int:
        """The number of parts: `count`, unless it was decided before."""
        self._write(reviews.update().where(reviews.c.id == review_id, reviews.c.parts.is_(None)).values(parts=count))
        return int(self._value(sa.select(reviews.c.parts).where(reviews.c.id == review_id)) or count)

    def add_part(self, review_id: str, index: int, report: Report, device: Device | None) -> None:
        """The first report of a part stands."""
        self._insert(parts, overwrite=False, run_id=review_id, index=index, device=device, report=_packed(report))

    def parts(self, review: Review) -> dict[int, tuple[Report, Device | None]]:
        rows = self._read(sa.select(parts).where(parts.c.run_id == review.id).order_by(parts.c.index))
        return {row.index: (_unpacked(row.report, review.order), row.device) for row in rows}

    def count_start(self, review_id: str, index: int) -> int:
        """How often the part has now been started since it last came to an orderly end."""
        this = progress.c.run_id == review_id, progress.c.index == index
        starts = int(self._value(sa.select(progress.c.starts).where(*this)) or 0) + 1
        self._insert(progress, overwrite=True, run_id=review_id, index=index, starts=starts)
        return starts

    def forget_starts(self, review_id: str, index: int) -> None:
        self._write(progress.update().where(progress.c.run_id == review_id, progress.c.index == index).values(starts=0))

    def set_progress(self, review_id: str, index: int, report: Report) -> None:
        self._insert(progress, overwrite=True, run_id=review_id, index=index, report=_packed(report))

    def progress(self, review: Review) -> dict[int, Report]:
        """What the parts under way have confirmed."""
        rows = self._read(sa.select(progress).where(progress.c.run_id == review.id, progress.c.report.is_not(None)))
        return {row.index: _unpacked(row.report, review.order) for row in rows}

    def end_review(self, review_id: str, report: Report | None) -> None:
        """With no report, the review is stopped."""
        outcome = {"state": "done", "report": _packed(report)} if report else {"state": "stopped"}
        self._write(
            reviews.update()
            .where(reviews.c.id == review_id, reviews.c.state == "active")
            .values(change=None, **outcome),
            parts.delete().where(parts.c.run_id == review_id),
            progress.delete().where(progress.c.run_id == review_id),
        )

    def heartbeat(self, worker_id: str, device: Device, *, leaving: bool = False) -> None:
        seen_at = _NOW - 86400 if leaving else _NOW
        self._insert(workers, overwrite=True, id=worker_id, device=device, seen_at=seen_at)

    def workers(self, *, within: float = _KEEP_WORKER_SECONDS) -> dict[str, Device]:
        """The workers that were heard from within so many seconds."""
        recent = workers.c.seen_at.between(_NOW - within, _NOW + within)  # The clock may have stepped back.
        return {row.id: row.device for row in self._read(sa.select(workers).where(recent))}

    def prune(self, *, seconds: float = KEEP_SECONDS, report_bytes: int = KEEP_REPORT_BYTES) -> None:
        """Forget what is old, and the oldest reports beyond the limit. An open PR keeps its waivers."""
        old = time.time() - seconds
        newer_bytes = sa.func.sum(sa.func.length(reviews.c.report)).over(order_by=reviews.c.created_at.desc())
        sizes = sa.select(reviews.c.id, newer_bytes.label("bytes")).subquery()
        surplus = reviews.c.id.in_(sa.select(sizes.c.id).where(sizes.c.bytes > report_bytes))
        active = sa.select(reviews.c.id).where(reviews.c.state == "active")
        self._write(
            reviews.delete().where(reviews.c.state != "active", (reviews.c.created_at < old) | surplus),
            parts.delete().where(parts.c.run_id.not_in(active)),
            progress.delete().where(progress.c.run_id.not_in(active)),
            checks.delete().where(checks.c.written_at < time.time() - _KEEP_CHECK_SECONDS),
            requests.delete().where(requests.c.created_at < old),
            pulls.delete().where(pulls.c.head.is_(None), pulls.c.looked_at < old),
            workers.delete().where(workers.c.seen_at < _NOW - _KEEP_WORKER_SECONDS),
        )


def _packed(report: Report) -> bytes:
    return zlib.compress(dump_report(report).encode())


def _unpacked(packed: bytes, order: Order) -> Report:
    try:
        return load_report(zlib.decompress(packed))
    except (UsageError, zlib.error) as error:
        return order.commits.not_validated(f"The worker's answer is {error}")
