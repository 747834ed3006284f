"""Opens the database, creating it or bringing an older format up to date."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
import structlog

from shardbot.errors import UsageError
from shardbot.service.tables import facts, metadata, pulls, reviews, workers
from shardbot.service.upgrade import UPGRADES, unsettle

log = structlog.get_logger()

FORMAT = "3"
_SCHEMA_LOCK = 0x5348_4152


def open_database(url: str, *, upgrade: bool = False) -> sa.Engine:
    """Without `upgrade`, older rows are left as they are, because an older service may still be using them."""
    if url.startswith("sqlite"):
        engine = sa.create_engine(url, connect_args={"timeout": 30}, hide_parameters=True)
        sa.event.listen(engine, "connect", _prepare_sqlite)
    else:
        engine = sa.create_engine(url, connect_args={"connect_timeout": 5}, pool_pre_ping=True, hide_parameters=True)
    try:
        with engine.begin() as connection:
            if engine.dialect.name == "postgresql":  # Several machines may start at once.
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            metadata.create_all(connection)
            found = connection.scalar(sa.select(facts.c.value).where(facts.c.name == "format"))
            if found is None:
                connection.execute(facts.insert().values(name="format", value=FORMAT))
            elif found in UPGRADES and upgrade:
                for start in range(int(found), int(FORMAT)):
                    UPGRADES[str(start)](connection)
                connection.execute(facts.update().where(facts.c.name == "format").values(value=FORMAT))
    except sa.exc.DBAPIError as error:
        raise UsageError(f"cannot use the database: {str(error.orig).splitlines()[0]}") from error
    if found not in (None, *UPGRADES, FORMAT):
        raise UsageError(f"the database has format {found}, and this shardbot reads format {FORMAT}")
    return engine


def carry_over(file: Path, engine: sa.Engine) -> None:
    """Move what the SQLite `file` holds into a database that no coordinator has used yet.

    The queued jobs stay behind. Each PR with a review under way is marked for an update, which queues that again.
    """
    if engine.dialect.name == "sqlite" or not file.exists():
        return
    with engine.begin() as target:
        if target.scalar(sa.select(sa.func.count()).select_from(pulls)):
            log.warning("this SQLite file is not used, since the database has PRs of its own", file=str(file))
            return
        old = open_database(f"sqlite:///{file}", upgrade=True)
        with old.connect() as source:
            for table in {*metadata.sorted_tables} - {workers}:
                target.execute(table.delete())
                for rows in source.execute(sa.select(table)).mappings().partitions(100):
                    target.execute(table.insert(), list(map(dict, rows)))
        old.dispose()
        unsettle(target, target.scalars(sa.select(reviews.c.subject).where(reviews.c.state == "active")).all())
    file.rename(file.with_suffix(".moved"))  # Or a later return to SQLite would take up this old state.
    log.info("the state was moved from SQLite", file=str(file))


def _prepare_sqlite(connection: Any, record: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")  # Readers then never hold up a delivery.
    connection.execute("PRAGMA foreign_keys=ON")
