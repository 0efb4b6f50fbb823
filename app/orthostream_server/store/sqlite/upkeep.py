"""Clearing up, in steps. The file has one writer at a time, so each step is short and says whether more remain."""

import time

from orthostream_server.store.base import RECEIPTS_A_PAGE
from orthostream_server.store.sqlite.lane import Database

# Starts the name of a stream that is being imported or deleted. From its `expires` on, it may be purged.
HIDDEN = "/"
_LOG_BYTES_A_STEP = 8 * 2**20
_SPARE_PAGES = 1024  # 16 MiB, which the next entries are likely to reuse
_PAGES_A_STEP = 256


def drop_entries(database: Database, stream: int, until: int) -> bool:
    """Of the log, those that end at `until` or before."""
    (first,) = database.execute("SELECT min(position) FROM log WHERE stream = ?", (stream,)).fetchone()
    limit = until if first is None else min(until, first + _LOG_BYTES_A_STEP)
    database.execute("DELETE FROM log WHERE stream = ? AND position <= ?", (stream, limit))
    database.execute("UPDATE streams SET trimmed = max(trimmed, ?) WHERE id = ?", (limit, stream))
    return limit < until


def purge(database: Database) -> bool:
    """Hidden streams, and then the space that they took."""
    query = f"SELECT id, position FROM streams WHERE name GLOB '{HIDDEN}*' AND expires < ? LIMIT 1"
    if not (found := database.execute(query, (time.time(),)).fetchone()):
        return shrink(database)
    stream, end = found
    receipts = (
        "DELETE FROM receipts WHERE stream = ?1 AND key IN"
        f" (SELECT key FROM receipts WHERE stream = ?1 LIMIT {RECEIPTS_A_PAGE})"
    )
    chunks = (
        "DELETE FROM chunks WHERE rowid IN"
        " (SELECT chunks.rowid FROM uploads JOIN chunks ON upload = id WHERE stream = ? LIMIT 2)"
    )
    dropped = any(database.execute(statement, (stream,)).rowcount for statement in (receipts, chunks))
    if not dropped and not drop_entries(database, stream, end):
        database.execute("DELETE FROM streams WHERE id = ?", (stream,))
    return True


def shrink(database: Database, spare: int = _SPARE_PAGES) -> bool:
    """Give free pages back to the file system."""
    surplus = database.execute("PRAGMA freelist_count").fetchone()[0] - spare
    for _ in range(min(surplus, _PAGES_A_STEP)):
        database.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return surplus > _PAGES_A_STEP
