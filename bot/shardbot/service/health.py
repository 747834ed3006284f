"""Whether a delivery could be stored now. Reading proves nothing: a locked file and a full disk both allow it."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from shardbot.service.store import Store

_PATIENCE_SECONDS = 4
_DELIVERY_BYTES = 128 << 10  # More than all the pages that storing a delivery writes.


class Health:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._probing = ThreadPoolExecutor(1, "health")
        self._in_doubt = False

    def delivery_failed(self) -> None:
        self._in_doubt = True

    async def can_store(self) -> bool:
        # A nearly full disk still takes a small write, so after a failure only a large one counts.
        probe = secrets.token_hex(_DELIVERY_BYTES // 2 if self._in_doubt else 8)
        try:
            written = asyncio.get_running_loop().run_in_executor(self._probing, self._store.set_fact, "health", probe)
            await asyncio.wait_for(written, _PATIENCE_SECONDS)
        except (sa.exc.SQLAlchemyError, TimeoutError):
            self._in_doubt = True
        else:
            self._in_doubt = False
        return not self._in_doubt
