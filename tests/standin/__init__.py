"""A stateful stand-in for GitHub on loopback: the REST API that the bot uses, git over HTTP, and signed deliveries.

    with StandIn(repository_folder) as github:
        number = github.open_pull(github.commit("main", {"torch/distributed/tensor/a.py": "..."}))

`state.py` is what GitHub knows and what people do to it, `api.py` answers requests, and `server.py` adds
authentication, faults and git. For more routes, pass `routes=[web.post(...)]`: a handler finds the stand-in at
`request.app[GITHUB]`, and `@needs(...)` says who may call it.
"""

import time

from tests.standin.api import GITHUB, needs
from tests.standin.server import Fault, StandIn

__all__ = ["GITHUB", "Fault", "StandIn", "eventually", "needs"]


def eventually(condition, *, timeout=120):
    """The first true value of `condition()`."""
    started = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - started) > timeout:
            raise TimeoutError(f"still not so after {timeout} s")
        time.sleep(min(0.1 + waited / 20, 1))
    return value
