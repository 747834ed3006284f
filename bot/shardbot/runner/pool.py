"""Runs one function over many items on `host.jobs` threads, with progress."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from shardbot.runner.host import Host

Item = TypeVar("Item")
Result = TypeVar("Result")


def each_done(
    function: Callable[[Item], Result], items: Sequence[Item], stage: str, host: Host
) -> Generator[tuple[Item, Result], None, None]:
    """Starts the items in order and yields them as they end. Closing it early drops those not yet started."""
    pool = ThreadPoolExecutor(host.jobs)
    try:
        futures = {pool.submit(function, item): item for item in items}
        host.progress(stage, 0, len(items))
        for done, future in enumerate(as_completed(futures), 1):
            host.progress(stage, done, len(items))
            yield futures.pop(future), future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
