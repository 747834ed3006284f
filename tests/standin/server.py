"""Serves the stand-in from a thread: authentication, planned faults, git over HTTP, and a log of every exchange."""

import asyncio
import base64
import functools
import json
import os
import re
import threading
import time
from dataclasses import dataclass, field

import jwt
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.standin import api
from tests.standin.api import GITHUB, LOGIN, refusal
from tests.standin.state import State

PERMISSIONS = {"checks": "write", "pull_requests": "write", "issues": "read", "contents": "read", "metadata": "read"}


@dataclass
class Fault:
    """What happens to the next `times` requests whose `VERB /path` matches `pattern`."""

    pattern: str
    status: int | None = 502
    """None to hang up without an answer."""
    times: float = 1
    after_effect: bool = False
    delay: float = 0
    message: str = "Server Error"
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Exchange:
    verb: str
    path: str
    query: dict
    body: object
    status: int
    reply: object
    at: float


@functools.cache
def _app_key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


class StandIn(State):
    def __init__(self, folder, *, repository="example/pytorch", routes=()):
        super().__init__(folder, repository)
        self.app_id = 7
        self.slug = "shardbot"
        self.app_permissions = dict(PERMISSIONS)
        self.app_events = ["pull_request", "issue_comment"]
        encoding = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        self.private_key = _app_key().private_bytes(*encoding, serialization.NoEncryption()).decode()
        self.tokens = {}
        self.faults = []
        self.exchanges = []
        """Every API request that reached its handler."""
        self._routes = [*routes, *api.routes, web.route("*", f"/{repository}.git/{{path:.+}}", self._serve_git)]
        for setting in ("uploadpack.allowFilter", "uploadpack.allowAnySHA1InWant"):
            self.git("config", setting, "true")

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        app = web.Application(middlewares=[self._fail, self._log, self._authenticate], client_max_size=1 << 24)
        app[GITHUB] = self
        app.add_routes(self._routes)
        self._runner = web.AppRunner(app, shutdown_timeout=1)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def issue_token(self, login="github-actions[bot]", permissions=PERMISSIONS, *, token="ghs_workflow"):
        self.tokens[token] = login, permissions
        return token

    def settings(self):
        """The environment that points the bot here."""
        return {
            "SHARDBOT_GITHUB_URL": self.url,
            "SHARDBOT_APP_ID": str(self.app_id),
            "SHARDBOT_PRIVATE_KEY": self.private_key,
            "SHARDBOT_WEBHOOK_SECRET": self.webhook_secret,
            "SHARDBOT_REPOSITORIES": self.repository,
        }

    def next_fault(self, request_line):
        for fault in list(self.faults):
            if fault.times > 0 and re.search(fault.pattern, request_line):
                fault.times -= 1
                return fault
        return None

    @web.middleware
    async def _fail(self, request, handler):
        await request.read()
        fault = self.next_fault(f"{request.method} {request.path}")
        if fault is None:
            return await handler(request)
        await asyncio.sleep(fault.delay)
        if fault.after_effect:
            await handler(request)
        if fault.status is None and request.transport:
            request.transport.abort()
        return refusal(fault.status or 500, fault.message, fault.headers)

    @web.middleware
    async def _log(self, request, handler):
        try:
            response = await handler(request)
        except web.HTTPNotFound:
            response = refusal(404, "Not Found")
        if request.path.startswith(("/repos/", "/app")):
            body, reply = (json.loads(text or "null") for text in (await request.text(), response.text))
            asked = request.method, request.path, dict(request.query), body
            self.exchanges.append(Exchange(*asked, response.status, reply, time.monotonic()))
        return response

    @web.middleware
    async def _authenticate(self, request, handler):
        access = getattr(request.match_info.handler, "needs", None)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if access == "app":
            if not self._is_signed_by_app(token):
                return refusal(401, "A JSON web token could not be decoded")
        elif access:
            token = base64.b64decode(token).decode().partition(":")[2] if scheme == "Basic" else token
            if token not in self.tokens:
                return refusal(401, "Bad credentials")
            request[LOGIN], granted = self.tokens[token]
            name, level = access.split(":")
            if name != "metadata" and granted.get(name) not in (level, "write"):
                return refusal(403, "Resource not accessible by integration")
        if "owner" in request.match_info and "{owner}/{repo}".format(**request.match_info) != self.repository:
            raise web.HTTPNotFound
        return await handler(request)

    def _is_signed_by_app(self, token):
        try:
            claims = jwt.decode(token, _app_key().public_key(), ["RS256"], options={"require": ["exp", "iat"]})
        except jwt.InvalidTokenError:
            return False
        return str(claims.get("iss")) == str(self.app_id) and claims["exp"] <= time.time() + 600

    @api.needs("contents:read")
    async def _serve_git(self, request):
        body = await request.read()
        env = os.environ | {
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "PATH_INFO": f"/{request.match_info['path']}",
            "QUERY_STRING": request.query_string,
            "REQUEST_METHOD": request.method,
            "CONTENT_TYPE": request.content_type,
            "CONTENT_LENGTH": str(len(body)),
        }
        pipe = asyncio.subprocess.PIPE
        backend = await asyncio.create_subprocess_exec(
            "git", "http-backend", env=env, stdin=pipe, stdout=pipe, stderr=pipe
        )
        head, _, content = (await backend.communicate(body))[0].partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return web.Response(body=content, status=int(headers.pop("Status", "200")[:3]), headers=headers)
