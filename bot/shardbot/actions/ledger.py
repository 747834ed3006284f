"""Where Actions keeps what the service has in its database: one record for each PR, in a check run of its own.

These runs hang on the repository's first commit. That is a place which the workflow's token may write, which every
job can find, and which no push, lock or deleted comment takes away.
"""

import functools

from shardbot.actions.stored import Record, pack_to_fit, unpack
from shardbot.github.client import Client
from shardbot.github.records import CheckText


class Overtaken(Exception):
    """Another workflow run has changed the record since it was read."""


class Ledger:
    def __init__(self, client: Client, bot_name: str) -> None:
        self._client = client
        self._bot_name = bot_name

    @functools.cached_property
    def _commit(self) -> str:
        return self._client.first_commit()

    def _title(self, name: str) -> str:
        return f"{self._bot_name} record {name}"

    def _note(self, name: str) -> CheckText | None:
        return self._client.check(self._commit, self._title(name))

    def read(self, name: str) -> Record | None:
        note = self._note(name)
        return unpack(Record, note.text) if note else None

    def replace(self, name: str, old: Record | None, new: Record) -> bool:
        """Whether that made a difference.

        GitHub has no locks. The record is read once more just before it is written, and whoever has written it waits
        a moment and looks again: see `update.py`.
        """
        text = pack_to_fit(new)
        if old and text == pack_to_fit(old):
            return False
        note = self._note(name)
        if (unpack(Record, note.text) if note else None) != old:
            raise Overtaken
        self._client.put_note(self._commit, self._title(name), text, over=note)
        return True
