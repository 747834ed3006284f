"""Every private name of torch that the validator touches, so that a PR which moves one is noticed in one place."""

import pkgutil
from typing import Any

from shardbot_validator.protocol.tasks import Explained


class Moved(Explained):
    """The tree lacks a private name that shardbot relies on. That is for shardbot to mend, not for the PR."""

    kind = "moved"


def private(name: str) -> Any:
    """The object called `module:attribute`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise Moved(f"{name.replace(':', '.')} is gone") from error


def attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise Moved(f"{type(owner).__name__}.{name} is gone") from error
