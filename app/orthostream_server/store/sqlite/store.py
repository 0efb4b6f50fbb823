"""The SQLite store."""

import asyncio
import math
import secrets
import sqlite3
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from orthostream.errors import InputError
from orthostream_server.errors import LeaseLost, NoSuchStream, StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.store import base
from orthostream_server.store.base import Chunks, Commit, Cursor, Entry, Head, Receipts, Ref
from orthostream_server.store.sqlite import staging, upkeep
from orthostream_server.store.sqlite.lane import BREATH_SECONDS, Database, Lane
from orthostream_server.store.sqlite.staging import StagedUpload, staged

T = TypeVar("T")

_SCHEMA = Path(__file__).with_name("schema.sql").read_text()
_OLDEST_SQLITE = (3, 35)  # the first with RETURNING
_HEAD = "name, incarnation, created, position, token, saved, trimmed"
_VISIBLE = f"name NOT GLOB '{upkeep.HIDDEN}*'"
_NEXT_CHANGE = "UPDATE clock SET changes = changes + 1 RETURNING changes"
_POLL_SECONDS = 0.01
_PURGE_PATIENCE = 1  # seconds for which a delete waits for its space to be freed
_TRIAL_BYTES = 32 * 1024


def _head(row: Any) -> Head:
    return Head(Ref(row[0], row[1]), row[2], Cursor(row[3], row[4]), row[5], row[6])


def _find(database: Database, ref: Ref, holder: str = "", columns: str = "id") -> Any:
    query = f"SELECT holder, {columns} FROM streams WHERE name = ? AND incarnation = ?"
    row = database.execute(query, ref).fetchone()
    if row is None:
        raise NoSuchStream(ref.name)
    if holder and row[0] != holder:
        raise LeaseLost
    return row[1:]


class SqliteStore(base.Store):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        path = settings.data_dir / "orthostream.db"
        self._writer = Lane(path, settings.store_timeout, writes=True)
        self._reader = Lane(path, settings.store_timeout)
        self._bulk_reader = Lane(path, settings.store_timeout)  # so that small reads never wait for large
        self._write, self._read = self._writer.run, self._reader.run
        self._purging: set[asyncio.Task[None]] = set()
        self._refused_bytes = 0  # the size of a commit that failed, until a trial write of that size succeeds

    async def open(self) -> None:
        def create_tables(database: Database) -> None:
            if not database.execute("PRAGMA user_version").fetchone()[0]:
                for statement in _SCHEMA.split(";"):
                    database.execute(statement)
                database.execute(f"PRAGMA user_version = {base.STORE_FORMAT}")

        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise InputError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and 3.35 or later is needed;"
                " use a newer Python, or give --redis-url"
            )
        self._settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        await self._write(create_tables)
        self._purge()  # what a process that died left unfinished

    async def close(self) -> None:
        for task in self._purging:
            task.cancel()
        for lane in (self._reader, self._bulk_reader, self._writer):
            await lane.close()

    async def check(self, everywhere: bool = False) -> list[str]:
        # A full disk may still have room for a small write, in pages that the file already has.
        async with staged(self._writer, [bytes(max(self._refused_bytes, _TRIAL_BYTES))]):
            self._refused_bytes = 0
        return []

    def _purge(self) -> asyncio.Task[None]:
        async def purge() -> None:
            with suppress(StoreUnavailable):  # the next delete, or the next start, carries on
                await self._writer.in_steps(upkeep.purge)

        self._purging.add(task := asyncio.create_task(purge()))
        task.add_done_callback(self._purging.discard)
        return task

    async def create(self, ref: Ref, created: float, state: Chunks, receipts: Iterable[Receipts]) -> bool:
        hidden, start = Ref(upkeep.HIDDEN + secrets.token_hex(8), ref.incarnation), base.first_cursor(ref)

        def begin(database: Database) -> None:
            (stream,) = database.execute(
                f"INSERT INTO streams ({_HEAD}, saved_token, changed, expires)"
                " VALUES (?, ?, ?, ?, ?, ?, 0, ?, 0, ?) RETURNING id",
                (*hidden, created, *start, *start, time.time() + upkeep.ABANDONED_SECONDS),
            ).fetchone()
            upload.keep_as_checkpoint(database, stream)

        def add(page: Receipts, database: Database) -> None:
            self._keep_receipts(database, _find(database, hidden)[0], page)

        def reveal(database: Database) -> bool:
            if database.execute("SELECT 1 FROM streams WHERE name = ?", (ref.name,)).fetchone():
                return False
            (count,) = database.execute(f"SELECT count(*) FROM streams WHERE {_VISIBLE}").fetchone()
            if count >= self._settings.max_streams:
                raise base.too_many_streams(self._settings.max_streams)
            database.execute(
                "UPDATE streams SET name = ?, changed = ?, expires = 0 WHERE id = ?",
                (ref.name, *database.execute(_NEXT_CHANGE).fetchone(), *_find(database, hidden)),
            )
            return True

        async with staged(self._writer, state) as upload:
            await self._write(begin)
        made = False
        try:
            for page in receipts:
                await self._write(partial(add, page))
                await asyncio.sleep(BREATH_SECONDS)
            made = await self._write(reveal)
        finally:
            if not made:
                await self.delete(hidden)
        return made

    async def delete(self, ref: Ref) -> None:
        hide = "UPDATE streams SET name = ?, expires = 0, changed = 0 WHERE id = ?"
        hidden = upkeep.HIDDEN + secrets.token_hex(8)
        await self._write(lambda database: database.execute(hide, (hidden, *_find(database, ref))).rowcount)
        await asyncio.wait([self._purge()], timeout=_PURGE_PATIENCE)

    async def head(self, name: str) -> Head:
        query = f"SELECT {_HEAD} FROM streams WHERE name = ?"
        row = await self._read(lambda database: database.execute(query, (name,)).fetchone())
        if row is None:
            raise NoSuchStream(name)
        return _head(row)

    async def heads(self, note: str = "") -> list[tuple[Head, bytes | None]]:
        noted = "streams LEFT JOIN notes ON stream = id AND key = ?"
        query = f"SELECT {_HEAD}, value FROM {noted} WHERE {_VISIBLE} ORDER BY name"
        rows = await self._read(lambda database: database.execute(query, (note,)).fetchall())
        return [(_head(row), row[-1]) for row in rows]

    def _keep_receipts(self, database: Database, stream: int, receipts: Receipts) -> None:
        if receipts:
            now = time.time()
            # Each new receipt clears a few expired ones, so no commit has a day's worth to clear.
            database.execute(
                "DELETE FROM receipts WHERE (stream, key) IN"
                " (SELECT stream, key FROM receipts WHERE expires < ? LIMIT ?)",
                (now, 4 * len(receipts)),
            )
            expires = int(now + self._settings.idempotency_seconds) + 1
            # Many rows to a statement, since each statement waits its turn for the interpreter.
            pairs = iter(receipts.items())
            while page := list(islice(pairs, base.RECEIPTS_A_PAGE)):
                rows = f"SELECT ?, column1, column2, ? FROM (VALUES {','.join(['(?, ?)'] * len(page))})"
                database.execute(f"INSERT OR REPLACE INTO receipts {rows}", [stream, expires, *chain(*page)])

    async def append(self, ref: Ref, commit: Commit, holder: str = "") -> Entry | dict[bytes, bytes]:
        def append(database: Database, upload: StagedUpload | None = None) -> Entry | dict[bytes, bytes]:
            stream, position, previous = _find(database, ref, holder, "id, position, token")
            query = "SELECT key, digest FROM receipts WHERE stream = ? AND key = ? AND expires >= ?"
            now = time.time()
            used = dict(row for key in commit.receipts for row in database.execute(query, (stream, key, now)))
            if used:
                return used
            end = Cursor(position + commit.size, commit.token)
            if upload:
                upload.keep(database)
            logged = upload.id if upload else commit.data
            database.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?)", (stream, *end, previous, logged))
            database.execute(
                "UPDATE streams SET position = ?, token = ?, changed = ? WHERE id = ?",
                (*end, *database.execute(_NEXT_CHANGE).fetchone(), stream),
            )
            self._keep_receipts(database, stream, commit.receipts)
            return Entry(previous, end, commit.data)

        data = memoryview(commit.data)
        pieces = [data[at : at + base.CHUNK_BYTES] for at in range(0, len(data), base.CHUNK_BYTES)]
        try:
            if len(pieces) <= staging.CHUNKS_AT_ONCE:
                return await self._write(append)
            async with staged(self._writer, pieces) as upload:
                return await self._write(partial(append, upload=upload))
        except StoreUnavailable:
            self._refused_bytes = min(max(self._refused_bytes, commit.size), base.CHUNK_BYTES)
            raise

    async def read(self, ref: Ref, after: int, until: int) -> list[Entry]:
        def read(most: float, database: Database) -> list[Any] | None:
            (stream,) = _find(database, ref)
            later = "FROM log WHERE stream = ? AND position > ?"
            (first,) = database.execute(f"SELECT min(position) {later}", (stream, after)).fetchone()
            if (end := max(until, first or 0)) - after > most:
                return None
            query = f"SELECT previous, position, token, data {later} AND position <= ? ORDER BY position"
            rows = database.execute(query, (stream, after, end)).fetchall()
            return [
                (*row[:3], staging.joined(database, row[3])) if isinstance(row[3], str) else row
                for row in rows
            ]

        return [Entry(row[0], Cursor(row[1], row[2]), row[3]) for row in await self._read_by_size(read)]

    async def _read_by_size(self, job: Callable[[float, Database], T | None]) -> T:
        """The job gives None if it would read more bytes than it is allowed."""
        found = await self._read(partial(job, 2 * base.CHUNK_BYTES))
        if found is None:
            found = await self._bulk_reader.run(partial(job, math.inf))
        assert found is not None
        return found

    async def load(self, ref: Ref) -> tuple[Cursor, list[bytes]]:
        def load(most: float, database: Database) -> tuple[Cursor, list[bytes]] | None:
            stream, *at = _find(database, ref, columns="id, saved, saved_token")
            chunks = "FROM uploads JOIN chunks ON upload = id WHERE stream = ?"
            if (
                database.execute(f"SELECT count(*) {chunks}", (stream,)).fetchone()[0] * base.CHUNK_BYTES
                > most
            ):
                return None
            rows = database.execute(f"SELECT data {chunks} ORDER BY number", (stream,))
            return Cursor(*at), [row[0] for row in rows]

        return await self._read_by_size(load)

    async def receipts(self, ref: Ref) -> AsyncIterator[Receipts]:
        def read_page(database: Database) -> dict[bytes, bytes]:
            query = (
                "SELECT key, digest FROM receipts WHERE stream = ? AND key > ? AND expires >= ? ORDER BY key"
            )
            values = (*_find(database, ref), after, time.time())
            return dict(database.execute(f"{query} LIMIT {base.RECEIPTS_A_PAGE}", values))

        after = b""
        while page := await self._bulk_reader.run(read_page):
            yield page
            after = next(reversed(page))

    async def has_receipt(self, ref: Ref, key: bytes) -> bool:
        query = "SELECT 1 FROM receipts WHERE stream = ? AND key = ? AND expires >= ?"
        return bool(
            await self._read(lambda db: db.execute(query, (*_find(db, ref), key, time.time())).fetchone())
        )

    async def note(self, ref: Ref, key: str) -> bytes | None:
        query = "SELECT value FROM notes WHERE stream = ? AND key = ?"
        row = await self._read(lambda db: db.execute(query, (*_find(db, ref), key)).fetchone())
        return row[0] if row else None

    async def changes(self) -> AsyncGenerator[set[str], None]:
        def changed(database: Database) -> list[Any]:
            return database.execute("SELECT name, changed FROM streams WHERE changed > ?", (seen,)).fetchall()

        (seen,) = await self._read(lambda database: database.execute("SELECT changes FROM clock").fetchone())
        yield set()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if rows := await self._read(changed):
                seen = max(row[1] for row in rows)
                yield {row[0] for row in rows}

    async def lease(self, ref: Ref, holder: str, seconds: float) -> float:
        def lease(database: Database) -> float:
            stream, current, expires = _find(database, ref, columns="id, holder, expires")
            now = time.time()
            if current != holder and expires > now:
                return expires - now
            query = "UPDATE streams SET holder = ?, expires = ? WHERE id = ?"
            database.execute(query, (holder, now + seconds, stream))
            return 0

        return await self._write(lease)

    async def set_note(self, ref: Ref, holder: str, key: str, value: bytes) -> None:
        query = "INSERT OR REPLACE INTO notes VALUES (?, ?, ?)"
        await self._write(lambda db: db.execute(query, (*_find(db, ref, holder), key, value)).rowcount)

    async def save(self, ref: Ref, holder: str, at: Cursor, state: Chunks) -> None:
        def save(database: Database) -> None:
            stream, saved = _find(database, ref, holder, "id, saved")
            query = "SELECT 1 FROM log WHERE stream = ? AND position = ? AND token = ?"
            if at.position > saved and database.execute(query, (stream, *at)).fetchone():
                upload.keep_as_checkpoint(database, stream)
                database.execute("UPDATE streams SET saved = ?, saved_token = ? WHERE id = ?", (*at, stream))

        async with staged(self._writer, state) as upload:
            await self._write(save)

    async def trim(self, ref: Ref, holder: str, position: int) -> None:
        emptied = False

        def trim(database: Database) -> bool:
            nonlocal emptied
            stream, saved, end = _find(database, ref, holder, "id, saved, position")
            emptied = min(position, saved) == end
            return upkeep.drop_entries(database, stream, min(position, saved)) or upkeep.drop_uploads(
                database
            )

        await self._writer.in_steps(trim)
        if emptied:  # a stream that is still active will reuse the space
            await self._writer.in_steps(upkeep.shrink)

    async def scrub(self) -> None:
        await self._writer.in_steps(upkeep.drop_uploads)
        await self._writer.in_steps(lambda database: upkeep.shrink(database, spare=0))
        await self._writer.empty_journal()
