"""Puts the parts together as the two kinds of process: the coordinator and a worker."""

import asyncio
import contextlib
import os
import signal
import socket
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import structlog
from aiohttp import web

from shardbot import machine
from shardbot.errors import UsageError
from shardbot.github.connection import AppConnection
from shardbot.service.coordinator import Coordinator
from shardbot.service.database import carry_over, open_database
from shardbot.service.fetch import fetch
from shardbot.service.listener import Listener
from shardbot.service.queues import Queues, start_jobs
from shardbot.service.store import Store
from shardbot.service.timers import every, start_timers
from shardbot.service.update import update
from shardbot.service.worker import Worker
from shardbot.settings import Settings

log = structlog.get_logger()

_COORDINATOR = "coordinator"  # The same after a restart, so DBOS hands back its unfinished jobs.


def run_coordinator(settings: Settings, *, config: Path | None, with_worker: bool) -> None:
    connection = AppConnection(settings.github_url, *settings.app())
    settings.secret()  # A missing setting is named before anything starts.
    with contextlib.ExitStack() as stack:
        stack.enter_context(_state_folder(settings.state_dir))
        engine = open_database(settings.database(), upgrade=True)
        carry_over(settings.sqlite_file, engine)
        coordinator = Coordinator(settings=settings, connection=connection, store=Store(engine), queues=Queues(engine))
        if not with_worker and engine.dialect.name == "sqlite":
            raise UsageError("--no-worker needs database_url to name a PostgreSQL database, which workers can reach")
        device = "auto" if settings.cpu_fallback and not machine.gpus() else settings.device
        worker = stack.enter_context(_worker(_COORDINATOR, device, settings, engine, config)) if with_worker else None
        port = stack.enter_context(_listening(settings.host, settings.port, "port"))
        metrics_port = stack.enter_context(_listening(settings.metrics_host, settings.metrics_port, "metrics_port"))
        jobs: dict[str, Any] = {"update": partial(update, coordinator), "fetch": partial(fetch, coordinator)}
        review = (worker.device, worker.review) if worker else None
        with _then_exit(stack):
            start_jobs(settings.database(), _COORDINATOR, coordinator.queues, **jobs, review=review)
            start_timers(coordinator)
            asyncio.run(_serve(Listener(coordinator), port, metrics_port, worker))


def run_worker(settings: Settings, *, config: Path | None) -> None:
    if not settings.database().startswith("postgresql"):
        raise UsageError("a worker needs SHARDBOT_DATABASE_URL to name the coordinator's PostgreSQL database")
    name = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(
            _worker(name, settings.device, settings, open_database(settings.database(), upgrade=True), config)
        )
        with _then_exit(stack):
            start_jobs(settings.database(), name, worker.queues, review=(worker.device, worker.review))
            asyncio.run(_until_stopped(worker, "worker ready"))


@contextlib.contextmanager
def _worker(name: str, device: str, settings: Settings, engine: sa.Engine, config: Path | None) -> Iterator[Worker]:
    database = Path(engine.url.database or "") if engine.dialect.name == "sqlite" else None
    hidden = [path for path in (settings.private_key_file, settings.state_dir, config, database) if path]
    with machine.claim_gpu(device) as gpu, machine.own_scratch():
        worker = Worker(
            id=name,
            device="cpu" if gpu is None else "cuda",
            host=machine.host(settings, gpu, hidden=hidden),
            settings=settings,
            store=Store(engine),
            queues=Queues(engine),
        )
        worker.heartbeat()  # Before it takes a job, or the coordinator would take that back.
        every(settings.worker_timeout_seconds / 6, worker.heartbeat)
        log.info("worker set up", worker=name, device=worker.device, gpu=gpu, sandbox=settings.sandbox)
        yield worker
        with contextlib.suppress(sa.exc.SQLAlchemyError):
            worker.leave()


@contextlib.contextmanager
def _state_folder(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = machine.try_lock(folder / "coordinator.lock")
    except OSError as error:
        raise UsageError(f"cannot use {folder} as state_dir: {error.strerror}") from error
    if lock is None:
        raise UsageError(f"another `shardbot serve` is using {folder}")
    yield
    lock.release()


def _listening(host: str, port: int, setting: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port} (the setting {setting}): {error.strerror}") from error


async def _serve(listener: Listener, port: socket.socket, metrics_port: socket.socket, worker: Worker | None) -> None:
    async with contextlib.AsyncExitStack() as stack:
        for application, bound in ((listener.application(), port), (listener.metrics_application(), metrics_port)):
            runner = web.AppRunner(application, access_log=None, shutdown_timeout=5)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, bound).start()
        await _until_stopped(worker, "listening", port=port.getsockname()[1])


async def _until_stopped(worker: Worker | None, greeting: str, **facts: object) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    log.info(greeting, **facts)
    await stopped.wait()
    if worker:
        worker.stopping.set()


@contextlib.contextmanager
def _then_exit(held: contextlib.ExitStack) -> Iterator[None]:
    """Exits without waiting for jobs: they are durable, and one may be waiting out an hour's rate limit."""
    status = 1
    try:
        yield
        status = 0
        held.close()
    except Exception:
        log.exception("the service failed")
    finally:
        log.info("stopped")
        os._exit(status)
