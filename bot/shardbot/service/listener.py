"""The HTTP side: verify, store, answer. It never waits for GitHub, and never blocks its event loop."""

import asyncio
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import sqlalchemy as sa
import structlog
from aiohttp import web

from shardbot.gate.commands import Request
from shardbot.gate.decision import Memory
from shardbot.gate.results import combine
from shardbot.github.events import Malformed, PullEvent, is_signed, read_event
from shardbot.render.github.display import comment_context
from shardbot.render.page.document import render_page
from shardbot.service import metrics
from shardbot.service.coordinator import Coordinator
from shardbot.service.health import Health
from shardbot.service.queues import DEVICES, Update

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
        self._health = Health(coordinator.store)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, handler_args={"auto_decompress": False})
        app.router.add_post("/webhook", self._webhook)
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/reports/{token:[0-9a-f]+}", self._report)
        return app

    def metrics_application(self) -> web.Application:
        """For a port of its own, since a tunnel passes on every path of the other."""
        app = web.Application()
        app.router.add_get("/metrics", self._metrics)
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
            self._health.delivery_failed()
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
            queues.update(Update(event=event), key=delivery)
        else:
            for pull in self._coordinator.store.pulls_at(event.repository, event.head):
                rerun = Request(id=f"{delivery}-{pull.name}", user=event.user, line="validate")
                queues.update(Update(event=PullEvent(repository=event.repository, name=pull.name, requests=(rerun,))))
        return "stored"

    async def _healthz(self, request: web.Request) -> web.Response:
        if await self._health.can_store():
            return web.Response(text="ok\n")
        return web.Response(status=503, text="the database is unavailable\n")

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
        coordinator, store = self._coordinator, self._coordinator.store
        review = store.review_by_token(token)
        if review is None or (report := coordinator.result(review).report) is None:
            return None
        order = review.order
        pull = store.pull(order.repository, order.pull)
        memory = pull.memory if pull else Memory()
        if pull and pull.commits == order.commits and order.command.is_full:
            # The page that the check leads to also shows the blocks that other reviews added.
            combined = combine(
                list(map(coordinator.result, store.reviews_at(pull.key, order.commits))), memory.rechecks
            )
            report = combined.report if combined and combined.report and combined.id == review.id else report
        return render_page(report, comment_context(coordinator.settings.policy(), memory.waivers, None))
