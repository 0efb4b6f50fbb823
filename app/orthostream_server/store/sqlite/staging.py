"""Checkpoints and large commits are staged a chunk at a time, so that other writers never wait long.

One short transaction then keeps the whole upload, or else it is dropped.
"""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from orthostream_server.errors import StoreUnavailable
from orthostream_server.store.base import Chunks
from orthostream_server.store.sqlite import upkeep
from orthostream_server.store.sqlite.lane import BREATH_SECONDS, Database, Lane

CHUNKS_AT_ONCE = 2  # a checkpoint's first chunk is only its short header


class StagedUpload(NamedTuple):
    id: str
    chunks: int

    def keep(self, database: Database) -> None:
        database.execute("UPDATE uploads SET started = ? WHERE id = ?", (math.inf, self.id))
        (found,) = database.execute("SELECT count(*) FROM chunks WHERE upload = ?", (self.id,)).fetchone()
        if found != self.chunks:
            raise StoreUnavailable("a large write took too long; retry")

    def keep_as_checkpoint(self, database: Database, stream: int) -> None:
        database.execute("UPDATE uploads SET stream = NULL, started = 0 WHERE stream = ?", (stream,))
        database.execute("UPDATE uploads SET stream = ? WHERE id = ?", (stream, self.id))
        self.keep(database)


@asynccontextmanager
async def staged(writer: Lane, chunks: Chunks) -> AsyncIterator[StagedUpload]:
    """Write the chunks, and drop them afterwards unless a transaction in the block has kept them."""
    upload = secrets.token_hex(8)

    def write(numbers: range, database: Database) -> None:
        if not numbers.start:
            database.execute("INSERT INTO uploads VALUES (?, NULL, ?)", (upload, time.time()))
        database.executemany("INSERT INTO chunks VALUES (?, ?, ?)", [(upload, n, chunks[n]) for n in numbers])

    def drop(database: Database) -> bool:
        database.execute("UPDATE uploads SET started = 0 WHERE id = ? AND started < ?", (upload, math.inf))
        return upkeep.drop_uploads(database)

    await writer.run(partial(write, range(min(len(chunks), CHUNKS_AT_ONCE))))
    for number in range(CHUNKS_AT_ONCE, len(chunks)):
        await asyncio.sleep(BREATH_SECONDS)
        await writer.run(partial(write, range(number, number + 1)))
    try:
        yield StagedUpload(upload, len(chunks))
    finally:
        with suppress(StoreUnavailable):  # it goes once it counts as abandoned
            await writer.in_steps(drop)


def joined(database: Database, upload: str) -> bytes:
    rows = database.execute("SELECT data FROM chunks WHERE upload = ? ORDER BY number", (upload,))
    return b"".join([row[0] for row in rows])
