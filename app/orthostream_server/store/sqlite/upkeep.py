"""Clearing up, in steps. The file has one writer at a time, so each step is short and says whether more remain."""

import time

from orthostream_server.store.base import RECEIPTS_A_PAGE
from orthostream_server.store.sqlite.lane import Database

# Starts the name of a stream that is being imported or deleted. From its `expires` on, it may be purged.
HIDDEN = "/"
ABANDONED_SECONDS = 3600
_CHUNKS_A_STEP = 3
_LOG_BYTES_A_STEP = 8 * 2**20
_SPARE_PAGES = 1024  # 16 MiB, which the next entries are likely to reuse
_PAGES_A_STEP = 256


def drop_entries(database: Database, stream: int, until: int) -> bool:
    """Of the log, those that end at `until` or before."""
    (first,) = database.execute("SELECT min(position) FROM log WHERE stream = ?", (stream,)).fetchone()
    limit = until if first is None else min(until, first + _LOG_BYTES_A_STEP)
    entries = "FROM log WHERE stream = ? AND position <= ?"
    uploaded = f"SELECT data {entries} AND typeof(data) = 'text'"
    database.execute(f"UPDATE uploads SET started = 0 WHERE id IN ({uploaded})", (stream, limit))
    database.execute(f"DELETE {entries}", (stream, limit))
    database.execute("UPDATE streams SET trimmed = max(trimmed, ?) WHERE id = ?", (limit, stream))
    return limit < until


def drop_uploads(database: Database) -> bool:
    """Those that nothing keeps any more, or that their writer abandoned."""
    query = "SELECT id FROM uploads WHERE stream IS NULL AND started < ? LIMIT 1"
    if not (found := database.execute(query, (time.time() - ABANDONED_SECONDS,)).fetchone()):
        return False
    some = f"SELECT rowid FROM chunks WHERE upload = ? LIMIT {_CHUNKS_A_STEP}"
    if database.execute(f"DELETE FROM chunks WHERE rowid IN ({some})", found).rowcount == _CHUNKS_A_STEP:
        return True
    database.execute("DELETE FROM uploads WHERE id = ?", found)
    return bool(database.execute(query, (time.time() - ABANDONED_SECONDS,)).fetchone())


def purge(database: Database) -> bool:
    """Hidden streams, and then the space that they took."""
    query = f"SELECT id, position FROM streams WHERE name GLOB '{HIDDEN}*' AND expires < ? LIMIT 1"
    if not (found := database.execute(query, (time.time(),)).fetchone()):
        return drop_uploads(database) or shrink(database)
    stream, end = found
    receipts = (
        "DELETE FROM receipts WHERE stream = ?1 AND key IN"
        f" (SELECT key FROM receipts WHERE stream = ?1 LIMIT {RECEIPTS_A_PAGE})"
    )
    if not database.execute(receipts, (stream,)).rowcount and not drop_entries(database, stream, end):
        database.execute("UPDATE uploads SET stream = NULL, started = 0 WHERE stream = ?", (stream,))
        database.execute("DELETE FROM streams WHERE id = ?", (stream,))
    return True


def shrink(database: Database, spare: int = _SPARE_PAGES) -> bool:
    """Give free pages back to the file system."""
    surplus = database.execute("PRAGMA freelist_count").fetchone()[0] - spare
    for _ in range(min(surplus, _PAGES_A_STEP)):
        database.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return surplus > _PAGES_A_STEP
