"""The REST API, with GitHub's paging and limits. A reply holds only the fields that the stand-in models."""

import uuid

from aiohttp import web

from tests.standin.state import user

GITHUB = web.AppKey("github", object)
LOGIN = web.RequestKey("login", str)
REPO = "/repos/{owner}/{repo}"
routes = web.RouteTableDef()


def needs(access):
    """`app` for the App's own signed token, or a permission such as `checks:write`. Without this, anyone may call."""

    def mark(handler):
        handler.needs = access
        return handler

    return mark


def refusal(status, message, headers=None):
    return web.json_response({"message": message}, status=status, headers=headers)


def _found(value):
    if value is None:
        raise web.HTTPNotFound
    return value


def _by_id(request, table):
    return _found(table.get(int(request.match_info["id"])))


def _page(request, items):
    size = min(int(request.query.get("per_page", 30)), 100)
    start = (int(request.query.get("page", 1)) - 1) * size
    return list(items)[start : start + size]


@routes.get("/app")
@needs("app")
async def get_app(request):
    github = request.app[GITHUB]
    about = {"id": github.app_id, "slug": github.slug, "name": github.slug}
    return web.json_response(about | {"permissions": github.app_permissions, "events": github.app_events})


@routes.get(REPO + "/installation")
@needs("app")
async def get_installation(request):
    github = request.app[GITHUB]
    return web.json_response({"id": 1, "permissions": github.app_permissions, "events": github.app_events})


@routes.post("/app/installations/{id}/access_tokens")
@needs("app")
async def create_token(request):
    github = request.app[GITHUB]
    asked = (await request.json() if request.body_exists else {}).get("permissions", github.app_permissions)
    if any(github.app_permissions.get(name) not in (level, "write") for name, level in asked.items()):
        return refusal(422, "The permissions requested are not granted to this installation.")
    token = github.issue_token(f"{github.slug}[bot]", asked, token=f"ghs_{uuid.uuid4().hex}")
    return web.json_response({"token": token, "expires_at": github.now(hours=1), "permissions": asked}, status=201)


@routes.get(REPO)
@needs("metadata:read")
async def get_repository(request):
    return web.json_response(request.app[GITHUB].about())


@routes.get(REPO + "/collaborators/{login}/permission")
@needs("metadata:read")
async def get_permission(request):
    login = request.match_info["login"]
    role = request.app[GITHUB].permissions.get(login, "read")
    permission = {"maintain": "write", "triage": "read"}.get(role, role)
    return web.json_response({"permission": permission, "role_name": role, "user": user(login)})


@routes.get(REPO + "/pulls")
@needs("pull_requests:read")
async def list_pulls(request):
    state = request.query.get("state", "open")
    pulls = [pull for pull in list(request.app[GITHUB].pulls.values()) if state in ("all", pull["state"])]
    order = "updated_at" if request.query.get("sort") == "updated" else "number"
    pulls.sort(key=lambda pull: pull[order], reverse=request.query.get("direction", "desc") == "desc")
    return web.json_response(_page(request, pulls))


@routes.get(REPO + "/pulls/{id}")
@needs("pull_requests:read")
async def get_pull(request):
    return web.json_response(_by_id(request, request.app[GITHUB].pulls))


@routes.get(REPO + "/compare/{commits:.+}")
@needs("contents:read")
async def compare(request):
    github = request.app[GITHUB]
    names = request.match_info["commits"].split("...")
    base, head = (_found(github.resolve(name)) for name in names)
    if not (merge_base := github.merge_base(base, head)):
        return refusal(404, "No common ancestor between {} and {}.".format(*names))
    files = []
    for letter, *names in github.changes(merge_base, head):
        status = {"A": "added", "D": "removed", "R": "renamed"}.get(letter[0], "modified")
        files.append({"filename": names[-1], "status": status} | ({"previous_filename": names[0]} if names[1:] else {}))
    commits = [{"sha": sha, "commit": {"message": message}} for sha, message in github.log(head, since=base)[::-1]]
    listed = {"commits": _page(request, commits), "total_commits": len(commits), "files": files[:300]}
    return web.json_response({"merge_base_commit": {"sha": merge_base}} | listed)


@routes.get(REPO + "/commits")
@needs("contents:read")
async def list_commits(request):
    github, size = request.app[GITHUB], int(request.query.get("per_page", 30))
    commits = [{"sha": sha} for sha, _ in github.log(request.query.get("sha", "main"))]
    address, last = f"{github.url}/repositories/1/commits?per_page={size}", -(-len(commits) // size)
    links = {"Link": f'<{address}&page=2>; rel="next", <{address}&page={last}>; rel="last"'} if last > 1 else {}
    return web.json_response(_page(request, commits), headers=links)


@routes.get(REPO + "/git/trees/{sha}")
@needs("contents:read")
async def get_tree(request):
    depth = ["-r"] if "recursive" in request.query else []
    listed = _found(request.app[GITHUB].git("ls-tree", "-z", "--long", *depth, request.match_info["sha"]))
    entries = [(about.split()[3], path) for about, path in (it.split("\t", 1) for it in listed.split("\0") if it)]
    tree = [{"path": path} | ({"size": int(size)} if size.isdecimal() else {}) for size, path in entries]
    return web.json_response({"tree": tree, "truncated": False})


@routes.get(REPO + "/git/matching-refs/{prefix:.+}")
@needs("contents:read")
async def list_refs(request):
    refs = [{"ref": ref, "object": {"sha": sha}} for ref, sha in request.app[GITHUB].branches().items()]
    return web.json_response([ref for ref in refs if ref["ref"].startswith(f"refs/{request.match_info['prefix']}")])


@routes.get(REPO + "/issues/comments")
@needs("issues:read")
async def list_all_comments(request):
    comments = list(request.app[GITHUB].comments.values())
    return web.json_response(_page(request, (c for c in comments if c["updated_at"] >= request.query.get("since", ""))))


@routes.get(REPO + r"/issues/{id:\d+}/comments")
@needs("pull_requests:read")
async def list_comments(request):
    return web.json_response(_page(request, request.app[GITHUB].comments_on(request.match_info["id"])))


@routes.post(REPO + r"/issues/{id:\d+}/comments")
@needs("pull_requests:write")
async def create_comment(request):
    github, body = request.app[GITHUB], (await request.json())["body"]
    number = _by_id(request, github.pulls)["number"]
    if number in github.locked:
        return refusal(403, "Unable to create comment because issue is locked.")
    if len(body) > 65536:
        return refusal(422, "Body is too long (maximum is 65536 characters)")
    return web.json_response(github.comments[github.comment(number, body, by=request[LOGIN])], status=201)


@routes.patch(REPO + "/issues/comments/{id}")
@needs("pull_requests:write")
async def edit_comment(request):
    comment, body = _by_id(request, request.app[GITHUB].comments), (await request.json())["body"]
    if len(body) > 65536:
        return refusal(422, "Body is too long (maximum is 65536 characters)")
    comment.update(body=body, updated_at=request.app[GITHUB].now())
    return web.json_response(comment)


@routes.delete(REPO + "/issues/comments/{id}")
@needs("pull_requests:write")
async def delete_comment(request):
    comments = request.app[GITHUB].comments
    del comments[_by_id(request, comments)["id"]]
    return web.Response(status=204)


@routes.post(REPO + "/issues/comments/{id}/reactions")
@needs("pull_requests:write")
async def react(request):
    github, content = request.app[GITHUB], (await request.json())["content"]
    reactions = github.reactions.setdefault(_by_id(request, github.comments)["id"], set())
    status = 200 if content in reactions else 201
    reactions.add(content)
    return web.json_response({"id": next(github.ids), "content": content}, status=status)


def _shown(run):
    return {name: value for name, value in run.items() if name not in ("annotations", "history")}


def _write_check(run, fields, *, status):
    output = dict(fields.pop("output", {}))
    if len(output.get("summary", "").encode()) > 65535:
        return refusal(422, "summary exceeds a maximum bytesize of 65535")
    if len(output.get("text", "")) > 65535:
        return refusal(422, "Only 65535 characters are allowed")
    if run["status"] == "completed" and not fields.get("conclusion"):  # GitHub accepts this, and does not reopen it.
        fields |= {"status": "completed", "conclusion": run["conclusion"]}
    run["annotations"] += output.pop("annotations", [])
    concluded = {"status": "completed"} if fields.get("conclusion") else {"conclusion": None}
    output = run["output"] | output | {"annotations_count": len(run["annotations"])}
    run.update(fields | concluded | {"output": output})
    run["history"].append(run["conclusion"])
    return web.json_response(_shown(run), status=status)


@routes.post(REPO + "/check-runs")
@needs("checks:write")
async def create_check(request):
    github, fields = request.app[GITHUB], await request.json()
    if not github.resolve(fields["head_sha"]):
        return refusal(422, f"No commit found for SHA: {fields['head_sha']}")
    app = {"slug": request[LOGIN].removesuffix("[bot]")}
    run = {"id": next(github.ids), "status": "queued", "app": app, "output": {}, "annotations": [], "history": []}
    response = _write_check(run, fields, status=201)
    if response.status == 201:
        github.check_runs[run["id"]] = run
    return response


@routes.patch(REPO + "/check-runs/{id}")
@needs("checks:write")
async def update_check(request):
    run = _by_id(request, request.app[GITHUB].check_runs)
    if f"{run['app']['slug']}[bot]" != request[LOGIN]:
        return refusal(403, "Invalid app_id: a check run can only be modified by the App that created it.")
    fields = await request.json()
    if request.app[GITHUB].refuses_conclusions and run["app"]["slug"] == "github-actions" and "status" in fields:
        return refusal(403, "Check run status and conclusions can only be updated internally by GitHub Actions.")
    return _write_check(run, fields, status=200)


@routes.post(REPO + "/statuses/{sha}")
@needs("statuses:write")
async def create_status(request):
    github, fields = request.app[GITHUB], await request.json()
    if len(fields["description"]) > 140:
        return refusal(422, "description is too long (maximum is 140 characters)")
    github.statuses.setdefault(request.match_info["sha"], {})[fields["context"]] = fields["state"]
    return web.json_response(fields, status=201)


@routes.get(REPO + "/check-runs/{id}/annotations")
@needs("checks:read")
async def list_annotations(request):
    return web.json_response(_page(request, _by_id(request, request.app[GITHUB].check_runs)["annotations"]))


@routes.get(REPO + "/commits/{sha}/check-runs")
@needs("checks:read")
async def list_checks(request):
    runs = request.app[GITHUB].checks_on(request.match_info["sha"])
    runs = [_shown(run) for run in runs if request.query.get("check_name", run["name"]) == run["name"]]
    return web.json_response({"total_count": len(runs), "check_runs": _page(request, runs[::-1])})
