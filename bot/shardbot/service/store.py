"""Reads and writes the service's tables. Every write may be repeated without harm."""

import time
import zlib
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter
from sqlalchemy.dialects import postgresql, sqlite

from shardbot.builds.settings import BuildChoice
from shardbot.errors import UsageError
from shardbot.gate.commits import Commits
from shardbot.github.events import Request
from shardbot.review.reports import dump_report, load_report
from shardbot.service.database import facts, parts, requests, runs, subjects, workers
from shardbot.service.records import Device, OpenRequest, Order, Run, Subject, subject_key
from shardbot.trees.changes import Change
from shardbot_validator.report import Report

KEEP_SECONDS = 30 * 86400
KEEP_REPORT_BYTES = 1 << 30
_KEEP_WORKER_SECONDS = 7 * 86400

_SUBJECT = TypeAdapter(Subject)
_REQUEST = TypeAdapter(Request)
_ORDER = TypeAdapter(Order)
_NOW = sa.cast(sa.extract("epoch", sa.func.now()), sa.Double)  # The one clock that all machines share.
_RUN = sa.select(*(column for column in runs.c if column is not runs.c.change)).order_by(runs.c.created_at)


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

    def _subjects(self, *where: sa.ColumnElement[bool]) -> list[Subject]:
        return [_SUBJECT.validate_json(row.json) for row in self._read(sa.select(subjects.c.json).where(*where))]

    def subject(self, repository: str, name: str | int) -> Subject | None:
        return next(iter(self._subjects(subjects.c.key == subject_key(repository, name))), None)

    def subjects_at(self, repository: str, head: str) -> list[Subject]:
        return [subject for subject in self._subjects(subjects.c.head == head) if subject.repository == repository]

    def subjects_above(self, lower: Subject) -> list[Subject]:
        stacked = self._subjects(subjects.c.stacked)
        return [s for s in stacked if s.repository == lower.repository and lower.number in s.below]

    def unsettled_subjects(self) -> list[Subject]:
        return self._subjects(~subjects.c.settled)

    def save_subject(self, subject: Subject) -> None:
        columns = {"head": subject.head, "stacked": bool(subject.below), "settled": subject.settled}
        content = {"looked_at": subject.looked_at or time.time(), "json": _SUBJECT.dump_json(subject)}
        self._insert(subjects, overwrite=True, key=subject.key, **columns, **content)

    def add_request(self, subject: Subject, request: Request, *, per_hour: int) -> None:
        """The first request over the user's limit is kept, to say so. Later ones are dropped."""
        recent = requests.c.user == request.user, requests.c.created_at > time.time() - 3600
        count = self._value(sa.select(sa.func.count()).select_from(requests).where(*recent))
        if count <= per_hour:
            columns = {"subject": subject.key, "user": request.user, "created_at": time.time()}
            content = {"over_limit": count == per_hour, "json": _REQUEST.dump_json(request)}
            self._insert(requests, overwrite=False, id=request.id, **columns, **content)

    def open_requests(self, subject: Subject) -> list[OpenRequest]:
        unanswered = sa.select(requests).where(requests.c.subject == subject.key, ~requests.c.answered)
        return [
            OpenRequest(request=_REQUEST.validate_json(row.json), over_limit=row.over_limit, run_id=row.run_id)
            for row in self._read(unanswered.order_by(requests.c.created_at))
        ]

    def await_run(self, request: Request, run_id: str) -> None:
        self._write(requests.update().where(requests.c.id == request.id).values(run_id=run_id))

    def close_request(self, request: Request) -> None:
        self._write(requests.update().where(requests.c.id == request.id).values(answered=True))

    def _runs(self, *where: sa.ColumnElement[bool]) -> list[Run]:
        return [
            Run(
                id=row.id,
                token=row.token,
                user=row.user,
                order=(order := _ORDER.validate_json(row.order)),
                state=row.state,
                parts=row.parts,
                report=_unpacked(row.report, order) if row.report else None,
                created_at=row.created_at,
            )
            for row in self._read(_RUN.where(*where))
        ]

    def run(self, run_id: str) -> Run | None:
        return next(iter(self._runs(runs.c.id == run_id)), None)

    def run_by_token(self, token: str) -> Run | None:
        return next(iter(self._runs(runs.c.token == token)), None)

    def runs_at(self, key: str, commits: Commits) -> list[Run]:
        """Oldest first, without those that were stopped."""
        found = self._runs(runs.c.subject == key, runs.c.head == commits.head, runs.c.state != "stopped")
        return [run for run in found if run.order.commits.base == commits.base]

    def active_runs(self, key: str | None = None) -> list[Run]:
        return self._runs(runs.c.state == "active", *([runs.c.subject == key] if key else []))

    def is_active(self, run_id: str) -> bool:
        return bool(self._value(sa.select(runs.c.state).where(runs.c.id == run_id)) == "active")

    def add_run(self, run: Run) -> None:
        order = run.order
        columns = {"subject": subject_key(order.repository, order.subject), "head": order.commits.head}
        about = {"token": run.token, "user": run.user, "state": run.state, "created_at": run.created_at}
        self._insert(runs, overwrite=False, id=run.id, order=_ORDER.dump_json(order), **columns, **about)

    def set_sources(self, run_id: str, change: Change, build: BuildChoice) -> None:
        sources = {"change": change.pack(), "build": build.model_dump_json()}
        self._write(runs.update().where(runs.c.id == run_id, runs.c.state == "active").values(sources))

    def sources(self, run_id: str) -> tuple[Change, BuildChoice] | None:
        """None once the run has ended."""
        for row in self._read(
            sa.select(runs.c.change, runs.c.build).where(runs.c.id == run_id, runs.c.state == "active")
        ):
            return Change.unpack(row.change), BuildChoice.model_validate_json(row.build)
        return None

    def split_run(self, run_id: str, count: int) -> int:
        """The number of parts: `count`, unless it was decided before."""
        self._write(runs.update().where(runs.c.id == run_id, runs.c.parts.is_(None)).values(parts=count))
        return int(self._value(sa.select(runs.c.parts).where(runs.c.id == run_id)) or count)

    def add_part(self, run_id: str, index: int, report: Report, device: Device | None) -> None:
        """The first report of a part stands."""
        self._insert(parts, overwrite=False, run_id=run_id, index=index, device=device, report=_packed(report))

    def parts(self, run: Run) -> list[tuple[Report, Device | None]]:
        rows = self._read(sa.select(parts).where(parts.c.run_id == run.id).order_by(parts.c.index))
        return [(_unpacked(row.report, run.order), row.device) for row in rows]

    def end_run(self, run_id: str, report: Report | None) -> None:
        """With no report, the run is stopped."""
        outcome = {"state": "done", "report": _packed(report)} if report else {"state": "stopped"}
        self._write(
            runs.update().where(runs.c.id == run_id, runs.c.state == "active").values(change=None, **outcome),
            parts.delete().where(parts.c.run_id == run_id),
        )

    def heartbeat(self, worker_id: str, device: Device, *, leaving: bool = False) -> None:
        seen_at = _NOW - 86400 if leaving else _NOW
        self._insert(workers, overwrite=True, id=worker_id, device=device, seen_at=seen_at)

    def workers(self, *, within: float = _KEEP_WORKER_SECONDS) -> dict[str, Device]:
        """The workers that were heard from within so many seconds."""
        return {row.id: row.device for row in self._read(sa.select(workers).where(workers.c.seen_at >= _NOW - within))}

    def prune(self, *, seconds: float = KEEP_SECONDS, report_bytes: int = KEEP_REPORT_BYTES) -> None:
        """Forget what is old, and the oldest reports beyond the limit. An open PR keeps its waivers."""
        old = time.time() - seconds
        newer_bytes = sa.func.sum(sa.func.length(runs.c.report)).over(order_by=runs.c.created_at.desc())
        sizes = sa.select(runs.c.id, newer_bytes.label("bytes")).subquery()
        surplus = runs.c.id.in_(sa.select(sizes.c.id).where(sizes.c.bytes > report_bytes))
        self._write(
            runs.delete().where(runs.c.state != "active", (runs.c.created_at < old) | surplus),
            parts.delete().where(parts.c.run_id.not_in(sa.select(runs.c.id).where(runs.c.state == "active"))),
            requests.delete().where(requests.c.created_at < old),
            subjects.delete().where(subjects.c.head.is_(None), subjects.c.looked_at < old),
            workers.delete().where(workers.c.seen_at < _NOW - _KEEP_WORKER_SECONDS),
        )


def _packed(report: Report) -> bytes:
    return zlib.compress(dump_report(report).encode())


def _unpacked(packed: bytes, order: Order) -> Report:
    try:
        return load_report(zlib.decompress(packed))
    except (UsageError, zlib.error) as error:
        return order.commits.not_validated(f"The worker's answer is {error}")
