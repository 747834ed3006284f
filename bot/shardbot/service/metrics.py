"""What `/metrics` shows, besides the process's own figures."""

import time

from prometheus_client import Counter, Gauge, Histogram

DELIVERIES = Counter("shardbot_deliveries", "Deliveries, by the status of the answer", ["status"])
DELIVERY_SECONDS = Histogram("shardbot_delivery_seconds", "Time to answer a delivery")
UPDATES_FAILED = Counter("shardbot_looks_failed", "Updates of a PR that GitHub refused, or that ran out of retries")
RUNS = Counter("shardbot_runs", "Finished runs, by verdict", ["verdict"])
RUN_SECONDS = Histogram("shardbot_run_seconds", "Time from asking for a run to its end", buckets=(30, 120, 600, 3600))
JOBS = Gauge("shardbot_jobs", "Jobs waiting or running, by queue", ["queue"])
WORKERS = Gauge("shardbot_workers", "Workers that are up, by device", ["device"])


def count_review(verdict: str, *, started_at: float) -> None:
    RUNS.labels(verdict).inc()
    RUN_SECONDS.observe(max(time.time() - started_at, 0))
