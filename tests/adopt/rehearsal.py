"""A GitHub on loopback to try `shardbot setup`, `doctor` and `serve` against: `python -m tests.adopt.rehearsal`.

Once `serve` answers, it opens a PR with a wrong sharding rule, and prints the comment and the check that it gets.
"""

import contextlib
import json
import tempfile
import urllib.request
import uuid

from aiohttp import web

from tests.checkout import Checkout
from tests.standin import GITHUB, StandIn, eventually
from tests.standin.service import free_port

RULES = "torch/distributed/tensor/_ops/_math_ops.py"
WRONG_RULE = ('aten.amin.default: "min"', 'aten.amin.default: "max"')


def manifest_routes(manifests):
    """GitHub's side of the manifest flow, which agrees at once. `manifests` gets each one, under its code."""

    async def create(request):
        manifests[code := uuid.uuid4().hex] = manifest = json.loads((await request.post())["manifest"])
        raise web.HTTPFound(f"{manifest['redirect_url']}?code={code}&state={request.query['state']}")

    async def convert(request):
        github, manifest = request.app[GITHUB], manifests.pop(request.match_info["code"], None)
        if manifest is None:
            raise web.HTTPNotFound
        github.app_permissions, github.app_events = manifest["default_permissions"], manifest["default_events"]
        github.webhook_url = manifest["hook_attributes"]["url"]
        app = {"id": github.app_id, "html_url": f"{github.url}/apps/{github.slug}", "pem": github.private_key}
        return web.json_response(app | {"webhook_secret": github.webhook_secret}, status=201)

    async def install(request):
        return web.Response(text="The stand-in has installed the App.")

    return [
        web.post("/organizations/example/settings/apps/new", create),
        web.post("/app-manifests/{code}/conversions", convert),
        web.get("/apps/shardbot/installations/new", install),
    ]


def open_wrong_pull(github, **options):
    """The PR's number and its head."""
    head = github.commit("main", {RULES: github.git("show", f"main:{RULES}").replace(*WRONG_RULE) + "\n"})
    return github.open_pull(head, **options), head


def _serves(github):
    with contextlib.suppress(OSError):
        return github.webhook_url and urllib.request.urlopen(github.webhook_url.replace("/webhook", "/healthz")).read()
    return None


def main():
    with tempfile.TemporaryDirectory() as folder, StandIn(Checkout(folder).root, routes=manifest_routes({})) as github:
        port = free_port()
        print("A stand-in for GitHub is running. In another terminal, in this folder, run:\n")
        print(f"export SHARDBOT_PORT={port} SHARDBOT_STATE_DIR={folder}/state SHARDBOT_CONFIG={folder}/shardbot.toml")
        print(f"export SHARDBOT_METRICS_PORT={free_port()}")
        print(f"shardbot setup --config $SHARDBOT_CONFIG --github-url {github.url} \\")
        print(f"    --repository {github.repository} --public-url http://127.0.0.1:{port}")
        print("shardbot doctor\nshardbot serve\n", flush=True)
        eventually(lambda: _serves(github), timeout=3600)
        number, head = open_wrong_pull(github)
        print(f"shardbot is serving. Opened PR #{number}, in which amin reduces with max.\n", flush=True)
        [check] = eventually(lambda: [run for run in github.checks_on(head) if run["conclusion"]], timeout=3600)
        print(*(comment["body"] for comment in github.bot_comments(number)))
        print(f"Check: {check['conclusion']}, {check['output']['title']}\nDetails: {check.get('details_url')}")


if __name__ == "__main__":
    main()
