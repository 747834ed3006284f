"""The HTTP side: verify, store, answer. It never waits for GitHub, and never blocks its event loop."""

import asyncio
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import sqlalchemy as sa
import structlog
from aiohttp import web

from shardbot.github.events import Malformed, PullEvent, Request, is_signed, read_event
from shardbot.render.page import render_page
from shardbot.service import metrics
from shardbot.service.coordinator import Coordinator
from shardbot.service.decisions import gate_report
from shardbot.service.queues import DEVICES
from shardbot.service.records import subject_key

log = structlog.get_logger()

MAX_BODY_BYTES = 25 << 20  # GitHub sends nothing larger.
_STORE_SECONDS = 8  # GitHub waits for 10.
_PAGE_HEADERS = {
    # The page shows a stranger's text, so it gets no origin and no network, and its address is not passed on.
    "Content-Security-Policy": "sandbox allow-scripts allow-downloads; default-src 'none'; "
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:",
    "Referrer-Policy": "no-referrer",
    "X-Robots-Tag": "noindex",
    "X-Content-Type-Options": "nosniff",
}


class Listener:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._secret = coordinator.settings.secret()
        # Threads of their own, so that drawing pages cannot hold deliveries up.
        self._storing = ThreadPoolExecutor(2, "deliveries")

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, handler_args={"auto_decompress": False})
        app.router.add_post("/webhook", self._webhook)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/reports/{token:[0-9a-f]+}", self._report)
        return app

    async def _webhook(self, request: web.Request) -> web.Response:
        with metrics.DELIVERY_SECONDS.time():
            status, text = await self._receive(request)
        metrics.DELIVERIES.labels(status).inc()
        return web.Response(status=status, text=f"{text}\n")

    async def _receive(self, request: web.Request) -> tuple[int, str]:
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return 413, f"the body is over {MAX_BODY_BYTES >> 20} MiB"
        if not is_signed(body, request.headers.get("X-Hub-Signature-256", ""), secret=self._secret):
            return 401, "the signature does not match the webhook secret"
        kind, delivery = (request.headers.get(f"X-GitHub-{name}", "") for name in ("Event", "Delivery"))
        if not kind or not re.fullmatch("[!-~]{1,100}", delivery):
            return 400, "X-GitHub-Event or X-GitHub-Delivery is missing"
        try:
            stored = asyncio.get_running_loop().run_in_executor(self._storing, self._store, kind, delivery, body)
            return 202, await asyncio.wait_for(stored, _STORE_SECONDS)
        except Malformed as error:
            log.warning("delivery malformed", delivery=delivery, error=str(error))
            return 400, f"malformed: {error}"
        except (sa.exc.SQLAlchemyError, TimeoutError) as error:
            log.error("delivery not stored", delivery=delivery, error=repr(error))
            return 503, "not stored: the database is unavailable"

    def _store(self, kind: str, delivery: str, body: bytes) -> str:
        settings, queues = self._coordinator.settings, self._coordinator.queues
        event = read_event(kind, body, name=settings.name)
        if event is None:
            return "nothing to do"
        if event.repository not in settings.repositories:
            log.warning("delivery ignored: the setting `repositories` does not list it", repository=event.repository)
            return "ignored: this repository is not served"
        if isinstance(event, PullEvent):
            queues.look(event, key=delivery, asked_at=time.time())
        else:
            for subject in self._coordinator.store.subjects_at(event.repository, event.head):
                rerun = Request(id=f"{delivery}-{subject.name}", user=event.user, line="validate")
                queues.look(PullEvent(repository=event.repository, subject=subject.name, requests=(rerun,)))
        return "stored"

    async def _health(self, request: web.Request) -> web.Response:
        try:
            await asyncio.to_thread(self._coordinator.store.fact, "format")
        except sa.exc.SQLAlchemyError:
            return web.Response(status=503, text="the database is unavailable\n")
        return web.Response(text="ok\n")

    async def _metrics(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._update_gauges)
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(), headers=headers)

    def _update_gauges(self) -> None:
        try:
            lengths, workers = self._coordinator.queues.lengths(), Counter(self._coordinator.live_workers().values())
        except sa.exc.SQLAlchemyError:  # The counters matter most just then.
            metrics.JOBS.clear()
            metrics.WORKERS.clear()
            return
        for queue, length in lengths.items():
            metrics.JOBS.labels(queue).set(length)
        for device in DEVICES:
            metrics.WORKERS.labels(device).set(workers[device])

    async def _report(self, request: web.Request) -> web.Response:
        page = await asyncio.to_thread(self._page, request.match_info["token"])
        if page is None:
            raise web.HTTPNotFound(text="There is no such report. Old reports are not kept.\n")
        return web.Response(text=page, content_type="text/html", headers=_PAGE_HEADERS)

    def _page(self, token: str) -> str | None:
        store = self._coordinator.store
        run = store.run_by_token(token)
        if run is None or run.report is None:
            return None
        runs = store.runs_at(subject_key(run.order.repository, run.order.subject), run.order.commits)
        found = gate_report(runs, xfails_block=run.order.options.xfails_block)
        subject = store.subject(run.order.repository, run.order.subject)
        context = self._coordinator.settings.gate().context(run.report, waivers=subject.waivers if subject else None)
        # The check's page also shows the blocks that commands added.
        return render_page(found[1] if found and found[0].id == run.id else run.report, context)
