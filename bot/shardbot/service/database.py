"""Opens the database, creating it or bringing an older format up to date."""

from typing import Any

import sqlalchemy as sa

from shardbot.errors import UsageError
from shardbot.service.tables import facts, metadata
from shardbot.service.upgrade import upgrade_from_1

FORMAT = "2"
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
            elif found == "1" and upgrade:
                upgrade_from_1(connection)
                connection.execute(facts.update().where(facts.c.name == "format").values(value=FORMAT))
    except sa.exc.DBAPIError as error:
        raise UsageError(f"cannot use the database: {str(error.orig).splitlines()[0]}") from error
    if found not in (None, "1", FORMAT):
        raise UsageError(f"the database has format {found}, and this shardbot reads format {FORMAT}")
    return engine


def _prepare_sqlite(connection: Any, record: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")  # Readers then never hold up a delivery.
    connection.execute("PRAGMA foreign_keys=ON")
