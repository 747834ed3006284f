"""The service's tables. They share a database, SQLite or PostgreSQL, with DBOS's queues.

The stored names are older than the code's: a `subject` is a PR's key, and a `run` is a review.
"""

import sqlalchemy as sa

metadata = sa.MetaData()
facts = sa.Table(
    "shardbot_facts",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)
pulls = sa.Table(
    "shardbot_subjects",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("head", sa.Text, index=True),
    sa.Column("stacked", sa.Boolean, nullable=False, index=True),
    sa.Column("settled", sa.Boolean, nullable=False, index=True),
    sa.Column("looked_at", sa.Double, nullable=False),
    sa.Column("json", sa.LargeBinary, nullable=False),
)
requests = sa.Table(
    "shardbot_requests",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("subject", sa.Text, nullable=False, index=True),
    sa.Column("user", sa.Text, nullable=False, index=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("over_limit", sa.Boolean, nullable=False),
    sa.Column("answered", sa.Boolean, nullable=False, default=False),
    sa.Column("json", sa.LargeBinary, nullable=False),
)
reviews = sa.Table(
    "shardbot_runs",
    metadata,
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
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("index", sa.Integer, primary_key=True),
    sa.Column("device", sa.Text),
    sa.Column("report", sa.LargeBinary, nullable=False),
)
progress = sa.Table(
    "shardbot_progress",
    metadata,
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("index", sa.Integer, primary_key=True),
    sa.Column("starts", sa.Integer, nullable=False, default=0),  # In a row, with no orderly end: crashes.
    sa.Column("report", sa.LargeBinary),
)
checks = sa.Table(
    "shardbot_checks",
    metadata,
    sa.Column("commit", sa.Text, primary_key=True),
    sa.Column("runs", sa.LargeBinary),  # Null where we have written, and do not know the outcome.
    sa.Column("writer", sa.Text),
    sa.Column("shown", sa.Text),
    sa.Column("written_at", sa.Double, nullable=False),
)
workers = sa.Table(
    "shardbot_workers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("device", sa.Text, nullable=False),
    sa.Column("seen_at", sa.Double, nullable=False),
)
