"""The service's tables. They share a database, SQLite or PostgreSQL, with DBOS's queues."""

from typing import Any

import sqlalchemy as sa

from shardbot.errors import UsageError

FORMAT = "1"
_SCHEMA_LOCK = 0x5348_4152

_tables = sa.MetaData()
facts = sa.Table(
    "shardbot_facts",
    _tables,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)
subjects = sa.Table(
    "shardbot_subjects",
    _tables,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("head", sa.Text, index=True),
    sa.Column("stacked", sa.Boolean, nullable=False, index=True),
    sa.Column("settled", sa.Boolean, nullable=False, index=True),
    sa.Column("looked_at", sa.Double, nullable=False),
    sa.Column("json", sa.LargeBinary, nullable=False),
)
requests = sa.Table(
    "shardbot_requests",
    _tables,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("subject", sa.Text, nullable=False, index=True),
    sa.Column("user", sa.Text, nullable=False, index=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("over_limit", sa.Boolean, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("answered", sa.Boolean, nullable=False, default=False),
    sa.Column("json", sa.LargeBinary, nullable=False),
)
runs = sa.Table(
    "shardbot_runs",
    _tables,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("token", sa.Text, nullable=False, unique=True),
    sa.Column("subject", sa.Text, nullable=False, index=True),
    sa.Column("head", sa.Text, nullable=False),
    sa.Column("user", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False, index=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("parts", sa.Integer),
    sa.Column("order", sa.LargeBinary, nullable=False),
    sa.Column("build", sa.Text),
    sa.Column("change", sa.LargeBinary),  # Workers share no disk. Dropped when the run ends.
    sa.Column("report", sa.LargeBinary),
)
parts = sa.Table(
    "shardbot_parts",
    _tables,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("index", sa.Integer, primary_key=True),
    sa.Column("device", sa.Text),
    sa.Column("report", sa.LargeBinary, nullable=False),
)
workers = sa.Table(
    "shardbot_workers",
    _tables,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("device", sa.Text, nullable=False),
    sa.Column("seen_at", sa.Double, nullable=False),
)


def open_database(url: str) -> sa.Engine:
    if url.startswith("sqlite"):
        engine = sa.create_engine(url, connect_args={"timeout": 30}, hide_parameters=True)
        sa.event.listen(engine, "connect", _prepare_sqlite)
    else:
        engine = sa.create_engine(url, connect_args={"connect_timeout": 5}, pool_pre_ping=True, hide_parameters=True)
    try:
        with engine.begin() as connection:
            if engine.dialect.name == "postgresql":  # Several machines may start at once.
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            _tables.create_all(connection)
            found = connection.scalar(sa.select(facts.c.value).where(facts.c.name == "format"))
            if found is None:
                connection.execute(facts.insert().values(name="format", value=FORMAT))
    except sa.exc.DBAPIError as error:
        raise UsageError(f"cannot use the database: {str(error.orig).splitlines()[0]}") from error
    if found not in (None, FORMAT):
        raise UsageError(f"the database has format {found}, and this shardbot reads format {FORMAT}")
    return engine


def _prepare_sqlite(connection: Any, record: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")  # Readers then never hold up a delivery.
    connection.execute("PRAGMA foreign_keys=ON")
