"""The stand-in's own handlers and state, called in this thread, with commits kept in memory."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from urllib.parse import unquote

import requests
from aiohttp import web
from github import GithubException

from tests.standin import api
from tests.standin.state import State

_ROUTES = [
    (
        route.method,
        re.compile(re.sub(r"{(\w+)(?::(.*?))?}", lambda m: f"(?P<{m[1]}>{m[2] or '[^/]+'})", route.path)),
        route.handler,
    )
    for route in api.routes
]


@dataclass(frozen=True)
class Commit:
    age: int
    files: dict
    message: str
    ancestors: frozenset


class _Request(dict):
    """As much of aiohttp's as the handlers use."""

    def __init__(self, github, match, query, body):
        super().__init__({api.LOGIN: github.login})
        self.app, self.match_info, self._body = {api.GITHUB: github}, match.groupdict(), body
        self.query = {name: str(value) for name, value in (query or {}).items()}

    async def json(self):
        return json.loads(json.dumps(self._body))


class GitHubInMemory(State):
    def __init__(self, login):
        super().__init__("", "example/pytorch")
        self.url, self.login, self.requester = "http://github.invalid", login, self
        self.commits, self.refs, self.faults, self.requests = {}, {}, [], 0
        self.clock = datetime.now(UTC)
        self.before_request = lambda verb: None
        self.set_branch("main", self.commit(self.commit(None, {}), {"README.md": ""}))

    def time(self):
        return self.clock

    def tick(self):
        self.clock += timedelta(seconds=10)

    def commit(self, parent, files, *, message=None, merging=None):
        parents = [self.commits[self.resolve(it)] for it in (parent, merging) if it]
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = {
            path: text for path, text in ((parents[0].files if parent else {}) | files).items() if text is not None
        }
        ancestors = frozenset([sha]).union(*(it.ancestors for it in parents))
        self.commits[sha] = Commit(len(self.commits), files, message or "", ancestors)
        return sha

    def resolve(self, name):
        return name if name in self.commits else self.refs.get(f"refs/heads/{name}")

    def set_ref(self, ref, commit):
        self.refs[ref] = self.resolve(commit)

    def branches(self):
        return self.refs

    def _newest_first(self, commits):
        return sorted(commits, key=lambda sha: -self.commits[sha].age)

    def merge_base(self, first, second):
        return next(iter(self._newest_first(self.commits[first].ancestors & self.commits[second].ancestors)), None)

    def log(self, head, *, since=None):
        listed = self.commits[self.resolve(head)].ancestors - (self.commits[since].ancestors if since else set())
        return [(sha, self.commits[sha].message) for sha in self._newest_first(listed)]

    def changes(self, base, head):
        old, new = self.commits[base].files, self.commits[head].files
        return [("M", path) for path in sorted(old | new) if old.get(path) != new.get(path)]

    def requestJsonAndCheck(self, verb, path, query, headers, body):
        """In place of PyGithub's."""
        self.before_request(verb)
        self.requests += 1
        fault = next((it for it in self.faults if it.times and re.search(it.pattern, f"{verb} {path}")), None)
        if fault is None:
            return self._answer(verb, path, query, body)
        fault.times -= 1
        if fault.after_effect:
            self._answer(verb, path, query, body)
        raise (
            GithubException(fault.status, {"message": fault.message}, {}) if fault.status else requests.ConnectionError
        )

    def _answer(self, verb, path, query, body):
        path = unquote(path)
        match, handler = next(
            (m, it) for method, pattern, it in _ROUTES if method == verb and (m := pattern.fullmatch(path))
        )
        try:
            handler(_Request(self, match, query, body)).send(None)  # No handler waits for anything.
        except StopIteration as done:
            response = done.value
        except web.HTTPNotFound:
            response = api.refusal(404, "Not Found")
        answer = json.loads(response.text or "null")
        if response.status >= 400:
            raise GithubException(response.status, answer, {})
        return {"date": format_datetime(self.clock), "link": response.headers.get("Link", "")}, answer
