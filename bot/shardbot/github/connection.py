"""Requests to GitHub through PyGithub, as an App or with a token. tenacity owns every retry."""

import functools
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar, cast

import requests
import structlog
import tenacity
from github import Auth, Github, GithubException

log = structlog.get_logger()

T = TypeVar("T")

ATTEMPTS = 6
_REUSE_SECONDS = 60
_RENEW_SECONDS_EARLY = 15 * 60  # A token handed to git must outlast the fetch.


class GitHubError(Exception):
    """GitHub refused a request, and would refuse it again."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(GitHubError):
    """A request failed for now, and may have taken effect."""


class NotFound(Unavailable):
    """GitHub also answers 404 for what is new, or when it is in trouble. So one 404 alone settles nothing."""


def rate_limit_seconds(status: int, headers: Mapping[str, str], message: str, *, now: float) -> float | None:
    """How long a reply tells us to keep quiet; None if it is not a rate limit."""
    if status not in (403, 429):
        return None
    if headers.get("retry-after", "").isdigit():
        return min(int(headers["retry-after"]), 3600)
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdigit():
        return min(max(int(headers["x-ratelimit-reset"]) - now, 0) + 1, 3600)
    return 60 if status == 429 or "rate limit" in message.lower() else None


retried = tenacity.retry(
    retry=tenacity.retry_if_exception_type(Unavailable),
    wait=tenacity.wait_exponential(multiplier=0.25) + tenacity.wait_random(0, 0.25),
    stop=tenacity.stop_after_attempt(ATTEMPTS),
    before_sleep=lambda state: log.warning("retrying", error=str(state.outcome and state.outcome.exception())),
    reraise=True,
)
"""For whole operations: one that creates something starts by looking for it."""


class Connection:
    """Single attempts at requests, for any number of threads. A subclass says who is asking."""

    def __init__(self, url: str, *, timeout: int = 20) -> None:
        self._url = url
        self._timeout = timeout
        self._local = threading.local()  # PyGithub's clients are not thread-safe.
        self._quiet_until = 0.0
        self._recent: dict[Hashable, tuple[float, Any]] = {}
        self.answered_at = 0.0
        """The time of GitHub's latest answer, by its own clock: ours may be wrong, or step back."""

    def reusing(self, key: Hashable, ask: Callable[[], T]) -> T:
        """A true answer from the last minute, or else a new one. A stack's PRs all ask the same things."""
        asked, answer = self._recent.get(key, (0, None))
        if not answer or time.monotonic() - asked > _REUSE_SECONDS:
            self._recent[key] = _, answer = time.monotonic(), ask()
        return cast(T, answer)

    def token(self, repository: str) -> str:
        raise NotImplementedError

    def forget_token(self, repository: str) -> bool:
        """Whether another token can be had."""
        return False

    def login(self) -> str:
        """The author of the bot's comments."""
        raise NotImplementedError

    def call(self, repository: str, verb: str, path: str, body: object = None, **query: Any) -> Any:
        return self.call_for_headers(repository, verb, path, body, **query)[1]

    def call_for_headers(
        self, repository: str, verb: str, path: str, body: object = None, **query: Any
    ) -> tuple[Mapping[str, str], Any]:
        token = self.token(repository)
        try:
            return self._exchange(verb, f"/repos/{repository}{path}", body, f"token {token}", query)
        except GitHubError as error:
            if error.status == 401 and self.forget_token(repository):
                raise Unavailable(str(error), 401) from error
            raise

    def send(self, verb: str, path: str, body: object = None, *, authorization: str | None) -> Any:
        return self._exchange(verb, path, body, authorization, None)[1]

    def _exchange(
        self, verb: str, path: str, body: object, authorization: str | None, query: Any
    ) -> tuple[Mapping[str, str], Any]:
        self.wait_for_rate_limit()
        if not hasattr(self._local, "client"):
            unpaced: dict[str, Any] = {"seconds_between_requests": None, "seconds_between_writes": None}
            self._local.client = Github(base_url=self._url, retry=None, timeout=self._timeout, **unpaced)
        headers = {"Accept": "application/vnd.github+json"} | (
            {"Authorization": authorization} if authorization else {}
        )
        try:
            about, answer = self._local.client.requester.requestJsonAndCheck(verb, path, query, headers, body)
        except (requests.RequestException, ValueError) as error:  # ValueError: JSON that was cut short.
            raise Unavailable(f"{verb} {path}: no answer from {self._url} ({type(error).__name__})") from error
        except GithubException as error:
            said = str(error.data.get("message", "")) if isinstance(error.data, dict) else ""
            pause = rate_limit_seconds(error.status, error.headers or {}, said, now=time.time())
            if pause is not None:
                self._quiet_until = max(self._quiet_until, time.monotonic() + pause)
            kind = Unavailable if pause is not None or error.status >= 500 else GitHubError
            kind = NotFound if error.status == 404 else kind
            raise kind(f"{verb} {path}: GitHub answered {error.status} {said[:200]}", error.status) from error
        self.answered_at = parsedate_to_datetime(about["date"]).timestamp() if "date" in about else time.time()
        return about, answer

    def wait_for_rate_limit(self) -> None:
        while (seconds := self._quiet_until - time.monotonic()) > 0:
            time.sleep(seconds)


class TokenConnection(Connection):
    """With one fixed token, such as a workflow's `GITHUB_TOKEN`."""

    def __init__(self, url: str, token: str, *, login: str = "github-actions[bot]", timeout: int = 20) -> None:
        super().__init__(url, timeout=timeout)
        self._token = token
        self._login = login

    def token(self, repository: str) -> str:
        return self._token

    def login(self) -> str:
        return self._login


class AppConnection(Connection):
    """As a GitHub App, with an installation token for each repository that is good for that one alone."""

    def __init__(self, url: str, app_id: int, private_key: str, *, timeout: int = 20) -> None:
        super().__init__(url, timeout=timeout)
        self._auth = Auth.AppAuth(app_id, private_key)
        self._tokens: dict[str, tuple[str, float]] = {}

    def as_app(self, verb: str, path: str, body: object = None) -> Any:
        self.wait_for_rate_limit()  # First, because the signed token lasts only minutes.
        return self.send(verb, path, body, authorization=f"Bearer {self._auth.token}")

    def token(self, repository: str) -> str:
        token, expires = self._tokens.get(repository, ("", 0))
        if expires - time.time() < _RENEW_SECONDS_EARLY:
            try:
                installation = self.as_app("GET", f"/repos/{repository}/installation")
            except GitHubError as error:
                if error.status == 404:  # Not the 404 of whatever the caller is asking for.
                    raise GitHubError(f"the App is not installed on {repository}") from error
                raise
            scope = {"repositories": [repository.partition("/")[2]], "permissions": installation["permissions"]}
            granted = self.as_app("POST", f"/app/installations/{installation['id']}/access_tokens", scope)
            token = granted["token"]
            self._tokens[repository] = token, datetime.fromisoformat(granted["expires_at"]).timestamp()
        return token

    def forget_token(self, repository: str) -> bool:
        self._tokens.pop(repository, None)
        return True

    def login(self) -> str:
        return f"{self._slug}[bot]"

    @functools.cached_property
    def _slug(self) -> str:
        return str(self.as_app("GET", "/app")["slug"])
