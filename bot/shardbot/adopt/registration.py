"""GitHub's manifest flow: a browser posts the manifest, comes back with a code, and the code buys the App's secrets."""

import html
import json
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, urlsplit

from pydantic import BaseModel, ValidationError

from shardbot.errors import UsageError
from shardbot.github.connection import Connection, GitHubError
from shardbot.settings import Settings

_FLOW_SECONDS = 3600  # As long as GitHub allows.
_FORM = """<h1>Register shardbot on GitHub</h1>
<p>GitHub will show this App, and let you change its name, before it creates anything.</p>
<form method="post" action="{action}"><input type="hidden" name="manifest" value="{manifest}">
<button autofocus>Continue to GitHub</button></form><pre>{manifest}</pre>"""


class App(BaseModel):
    id: int
    html_url: str
    pem: str
    webhook_secret: str


def creation_page(api_url: str, organization: str | None) -> str:
    """Where GitHub, or GitHub Enterprise, takes a manifest."""
    site = re.sub(r"(?<=://)api\.|/api/v3$", "", api_url)
    return site + (f"/organizations/{quote(organization, safe='')}" if organization else "") + "/settings/apps/new"


def code_from_browser(manifest: dict[str, Any], action: str, *, port: int, show: Callable[[str], None]) -> str:
    """Serve the form on loopback, `show` its address, and wait until GitHub sends the browser back."""
    state, code = secrets.token_urlsafe(), Future[str]()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
            if query.get("state") != state:
                self._answer(403, "<p>Use the whole address that <code>shardbot setup</code> printed.</p>")
            elif "code" not in query:
                filled = html.escape(json.dumps(manifest | {"redirect_url": home}, indent=2))
                self._answer(200, _FORM.format(action=html.escape(f"{action}?state={state}"), manifest=filled))
            else:
                self._answer(200, "<h1>Registered</h1><p>Go back to the terminal for the next step.</p>")
                if not code.done():
                    code.set_result(query["code"])

        def _answer(self, status: int, body: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header(
                "Content-Length", str(len(page := f"<!doctype html><title>shardbot</title>{body}".encode()))
            )
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, format: str, *arguments: Any) -> None:
            pass  # The address holds the code.

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise UsageError(f"cannot listen on 127.0.0.1:{port}: {error.strerror}") from error
    home = f"http://127.0.0.1:{server.server_port}/"
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            show(f"{home}?state={state}")
            return code.result(_FLOW_SECONDS)
        except TimeoutError:
            raise UsageError("nobody finished in the browser within an hour; run `shardbot setup` again") from None
        finally:
            server.shutdown()


def redeem(code: str, api_url: str) -> App:
    """`code` may also be the whole address that the browser was sent back to."""
    code = parse_qs(urlsplit(code.strip()).query).get("code", [code.strip()])[0]
    path = f"/app-manifests/{quote(code, safe='')}/conversions"
    try:
        return App.model_validate(Connection(api_url).send("POST", path, authorization=None))
    except GitHubError as error:
        if error.status in (404, 422):
            raise UsageError("GitHub does not know that code: it works once, and for an hour") from error
        raise UsageError(f"{error}; within the hour, run this again with --code {code}") from error
    except ValidationError:  # Its text would show the key.
        raise UsageError(f"{api_url} did not answer with an App: is it the root of GitHub's API?") from None


def key_file(config: Path) -> Path:
    return config.with_suffix(".pem")


def check_can_write(config: Path) -> None:
    """Before registering, because GitHub hands over the key only once."""
    for path in (config, key_file(config)):
        if path.exists():
            raise UsageError(f"{path} exists already; move it away, or name another file with --config")
    try:
        config.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=config.parent).close()
    except OSError as error:
        raise UsageError(f"cannot write to {config.parent}: {error.strerror}") from error


def write_settings(config: Path, app: App, wanted: Settings) -> None:
    values = {
        "format": wanted.format,
        "app_id": app.id,
        "private_key_file": key_file(config).name,
        "webhook_secret": app.webhook_secret,
        "github_url": wanted.github_url,
        "public_url": wanted.public_url,
        "repositories": wanted.repositories,
        "mode": wanted.mode,
    }
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items()]
    header = "# Written by `shardbot setup`. deploy/shardbot.toml explains these settings and the others.\n"
    for path, text in ((key_file(config), app.pem), (config, header + "".join(lines))):
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            file.write(text)
