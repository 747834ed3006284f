"""How fast `shardbot serve` stores deliveries while it validates a PR: `python -m benchmarks.deliveries`.

Signed `pull_request` deliveries, of the size that GitHub sends, go to the listener 20 at a time. They are spread
over 50 other open PRs, so each is a job that is really worked off. All traffic stays on loopback.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import sqlalchemy as sa

from shardbot.runner.sandbox import Sandbox
from shardbot.settings import Settings
from tests.checkout import Checkout
from tests.service.needs import Postgres
from tests.standin import StandIn
from tests.standin.service import Service
from tests.standin.state import Delivery

AT_A_TIME = 20
BATCH = 1000
PULLS = 50
CORE = "torch/distributed/tensor/_sharding_prop.py"


async def send(github, deliveries):
    """The status and the seconds of each."""
    waiting, results = iter(deliveries), []

    async def sender(session):
        for delivery in waiting:
            body, headers = github.signed(delivery)
            started = time.perf_counter()
            async with session.post(github.webhook_url, data=body, headers=headers) as response:
                await response.read()
            results.append((response.status, time.perf_counter() - started))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*(sender(session) for _ in range(AT_A_TIME)))
    return results


def count_stored(database):
    engine = sa.create_engine(database)
    table = "workflow_status" if engine.dialect.name == "sqlite" else "dbos.workflow_status"
    with engine.connect() as connection:
        return connection.scalar(sa.text(f"SELECT count(*) FROM {table} WHERE workflow_uuid LIKE '%-benchmark-%'"))


def measure(github, bot, checkout, count):
    for index in range(PULLS):
        github.open_pull(github.commit("main", {"README.md": str(index)}))
    payloads = [delivery.payload | {"padding": "x" * 25_000} for delivery in github.deliveries]
    bot.settle()
    # An edit to the core affects every op, so the validation outlasts the benchmark.
    source = (checkout.root / CORE).read_text()
    github.open_pull(github.commit("main", {CORE: f"{source}\nShardingPropagator.benchmark = True\n"}))
    bot.until(lambda: "review started" in bot.log())

    print("| Deliveries | Answered 202 | Median | 99th percentile | Slowest | A second | Memory | Validating |")
    print("|--:|--:|--:|--:|--:|--:|--:|:--|")
    for first in range(0, count, BATCH):
        batch = [Delivery("pull_request", payloads[n % PULLS], f"benchmark-{n}") for n in range(first, first + BATCH)]
        started = time.perf_counter()
        statuses, seconds = zip(*asyncio.run(send(github, batch)), strict=True)
        rate = BATCH / (time.perf_counter() - started)
        times = statistics.median(seconds), statistics.quantiles(seconds, n=100)[98], max(seconds)
        memory = psutil.Process(bot.process.pid).memory_info().rss >> 20
        cells = [f"{first + BATCH:,}", f"{statuses.count(202):,}", *(f"{s * 1000:.0f} ms" for s in times)]
        validating = "no" if "run ended" in bot.log() else "yes"
        print("|", " | ".join([*cells, f"{rate:.0f}", f"{memory} MiB", validating]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, choices=range(BATCH, 100_001, BATCH), metavar="N")
    parser.add_argument("--postgres", action="store_true", help="start a PostgreSQL server in place of SQLite")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardbot-benchmark-")))
        database = stack.enter_context(Postgres()).url if arguments.postgres else f"sqlite:///{folder}/jobs.sqlite"
        checkout = Checkout(folder / "pytorch")
        github = stack.enter_context(StandIn(checkout.root))
        sandbox = "off" if Sandbox().problem() else "on"
        bot = stack.enter_context(Service(github, folder / "bot", database_url=database, sandbox=sandbox))
        measure(github, bot, checkout, arguments.count)
        stored = count_stored(Settings(database_url=database).database())
    print(f"\n{stored:,} of {arguments.count:,} are in the database.")
    raise SystemExit(stored != arguments.count)


if __name__ == "__main__":
    main()
