"""What the bot may ask of a tree, and the type of each reply. Standard library only: both sides import it."""

from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Task(Generic[Reply]):
    """Its fields are the keyword arguments of its handler. The bot validates the reply against `Reply`."""

    handler: ClassVar[str]
    """`module:function`, below `shardbot_validator`. A name, so that the bot never imports torch."""
    in_server: ClassVar[bool] = False
    """Runs in the server itself and not in a fork, so that later forks inherit what it loads."""
