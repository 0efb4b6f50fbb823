"""The embedded store: one SQLite file, which any number of processes on one machine can share."""

import asyncio
import secrets
import sqlite3
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from orthostream_server.errors import LeaseLost, NoSuchStream, StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.store import base
from orthostream_server.store.base import Chunks, Commit, Cursor, Entry, Head, Receipts, Ref

T = TypeVar("T")
Database = sqlite3.Connection

_SCHEMA = Path(__file__).with_name("schema.sql").read_text()
_HEAD = "name, incarnation, created, position, token, saved, trimmed"
_NEXT_CHANGE = "UPDATE clock SET changes = changes + 1 RETURNING changes"
_POLL_SECONDS = 0.01
_SPARE_PAGES = 1024  # 16 MiB, which the next entries are likely to reuse
_ABANDONED_SECONDS = 3600


class _Lane:
    """A connection and the thread that uses it. Each job is one transaction."""

    def __init__(self, path: Path, begin: str, timeout: float) -> None:
        self._path, self._begin, self._timeout = path, begin, timeout
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._database: Database | None = None
        self._failed_at = 0.0

    async def run(self, job: Callable[[Database], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, self._run, job, time.monotonic()
        )

    async def close(self) -> None:
        if self._database:
            await asyncio.wrap_future(self._thread.submit(self._database.close))
        self._thread.shutdown()

    def _run(self, job: Callable[[Database], T], queued: float) -> T:
        if queued < self._failed_at:  # or each job in the queue would wait out a timeout of its own
            raise StoreUnavailable("SQLite is not answering; retry shortly")
        try:
            database = self._database = self._database or self._connect()
            with database:
                database.execute(self._begin)
                return job(database)
        except sqlite3.DatabaseError as error:
            self._failed_at = time.monotonic()
            raise StoreUnavailable(f"SQLite failed ({error}); retry shortly") from error

    def _connect(self) -> Database:
        database = sqlite3.connect(self._path, timeout=self._timeout, isolation_level=None)
        if not database.execute("PRAGMA page_count").fetchone()[0]:
            database.executescript("PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL")
        base.check_format(database.execute("PRAGMA user_version").fetchone()[0])
        database.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
            PRAGMA foreign_keys = ON; PRAGMA secure_delete = OFF; PRAGMA journal_size_limit = 67108864
        """)
        return database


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


def _adopt(database: Database, stream: int, upload: str, count: int) -> None:
    """Make an upload the stream's checkpoint."""
    database.execute("DELETE FROM uploads WHERE stream = ?", (stream,))
    database.execute("UPDATE uploads SET stream = ? WHERE id = ?", (stream, upload))
    if database.execute("SELECT count(*) FROM chunks WHERE upload = ?", (upload,)).fetchone()[0] != count:
        raise StoreUnavailable("a checkpoint took too long to write; retry")


def _shrink_a_little(database: Database) -> bool:
    """Give some free pages back to the file system, and say whether there are more to give."""
    surplus = database.execute("PRAGMA freelist_count").fetchone()[0] - _SPARE_PAGES
    for _ in range(min(surplus, _SPARE_PAGES)):
        database.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return surplus > _SPARE_PAGES


class SqliteStore(base.Store):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        path = settings.data_dir / "orthostream.db"
        self._writer = _Lane(path, "BEGIN IMMEDIATE", settings.store_timeout)
        self._reader = _Lane(path, "BEGIN", settings.store_timeout)
        self._write, self._read = self._writer.run, self._reader.run

    async def open(self) -> None:
        def create_tables(database: Database) -> None:
            if not database.execute("PRAGMA user_version").fetchone()[0]:
                for statement in _SCHEMA.split(";"):
                    database.execute(statement)
                database.execute(f"PRAGMA user_version = {base.STORE_FORMAT}")

        self._settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        await self._write(create_tables)

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()

    async def check(self) -> list[str]:
        await self._read(lambda database: database.execute("SELECT changes FROM clock").fetchone())
        return []

    async def _upload(self, state: Chunks) -> str:
        """Write a checkpoint a chunk at a time, so that other writers never wait long."""
        upload = secrets.token_hex(8)

        def write_chunk(database: Database) -> None:
            if number == 0:
                abandoned = time.time() - _ABANDONED_SECONDS
                database.execute("DELETE FROM uploads WHERE stream IS NULL AND started < ?", (abandoned,))
                database.execute("INSERT INTO uploads VALUES (?, NULL, ?)", (upload, time.time()))
            for index in range(number, min(number + 2, len(state))):
                database.execute("INSERT INTO chunks VALUES (?, ?, ?)", (upload, index, state[index]))

        for number in range(0, len(state), 2):  # noqa: B007
            await self._write(write_chunk)
        return upload

    async def _finish(self, upload: str, job: Callable[[Database], T]) -> T:
        """Run the job that may adopt an upload, and drop the upload if it does not."""
        unused = "DELETE FROM uploads WHERE id = ? AND stream IS NULL"
        try:
            return await self._write(job)
        finally:
            await self._write(lambda database: database.execute(unused, (upload,)).rowcount)

    async def create(self, ref: Ref, created: float, state: Chunks, receipts: Receipts) -> bool:
        def create(database: Database) -> bool:
            if database.execute("SELECT 1 FROM streams WHERE name = ?", (ref.name,)).fetchone():
                return False
            if database.execute("SELECT count(*) FROM streams").fetchone()[0] >= self._settings.max_streams:
                raise base.too_many_streams(self._settings.max_streams)
            start = base.first_cursor(ref)
            (stream,) = database.execute(
                f"INSERT INTO streams ({_HEAD}, saved_token, changed)"
                " VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?) RETURNING id",
                (*ref, created, *start, *start, *database.execute(_NEXT_CHANGE).fetchone()),
            ).fetchone()
            _adopt(database, stream, upload, len(state))
            self._keep_receipts(database, stream, receipts)
            return True

        upload = await self._upload(state)
        return await self._finish(upload, create)

    async def delete(self, ref: Ref) -> None:
        await self._write(lambda db: db.execute("DELETE FROM streams WHERE id = ?", _find(db, ref)).rowcount)
        await self._shrink()

    async def _shrink(self) -> None:
        while await self._write(_shrink_a_little):
            await asyncio.sleep(_POLL_SECONDS)  # lets other processes have the lock

    async def head(self, name: str) -> Head:
        query = f"SELECT {_HEAD} FROM streams WHERE name = ?"
        row = await self._read(lambda database: database.execute(query, (name,)).fetchone())
        if row is None:
            raise NoSuchStream(name)
        return _head(row)

    async def heads(self, note: str = "") -> list[tuple[Head, bytes | None]]:
        query = f"SELECT {_HEAD}, value FROM streams LEFT JOIN notes ON stream = id AND key = ? ORDER BY name"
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
            rows = [(stream, key, digest, expires) for key, digest in receipts.items()]
            database.executemany("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?)", rows)

    async def append(self, ref: Ref, commit: Commit, holder: str = "") -> Entry | dict[bytes, bytes]:
        def append(database: Database) -> Entry | dict[bytes, bytes]:
            stream, position, previous = _find(database, ref, holder, "id, position, token")
            query = "SELECT key, digest FROM receipts WHERE stream = ? AND key = ? AND expires >= ?"
            now = time.time()
            used = dict(row for key in commit.receipts for row in database.execute(query, (stream, key, now)))
            if used:
                return used
            end = Cursor(position + commit.size, commit.token)
            database.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?)", (stream, *end, previous, commit.data))
            database.execute(
                "UPDATE streams SET position = ?, token = ?, changed = ? WHERE id = ?",
                (*end, *database.execute(_NEXT_CHANGE).fetchone(), stream),
            )
            self._keep_receipts(database, stream, commit.receipts)
            return Entry(previous, end, commit.data)

        return await self._write(append)

    async def read(self, ref: Ref, after: int, until: int) -> list[Entry]:
        def read(database: Database) -> list[Any]:
            (stream,) = _find(database, ref)
            query = "SELECT previous, position, token, data FROM log WHERE stream = ? AND position > ? "
            rows = database.execute(query + "AND position <= ? ORDER BY 2", (stream, after, until)).fetchall()
            return rows or database.execute(query + "ORDER BY 2 LIMIT 1", (stream, after)).fetchall()

        return [Entry(row[0], Cursor(row[1], row[2]), row[3]) for row in await self._read(read)]

    async def load(self, ref: Ref) -> tuple[Cursor, list[bytes]]:
        def load(database: Database) -> tuple[Cursor, list[bytes]]:
            stream, *at = _find(database, ref, columns="id, saved, saved_token")
            query = "SELECT data FROM uploads JOIN chunks ON upload = id WHERE stream = ? ORDER BY number"
            return Cursor(*at), [row[0] for row in database.execute(query, (stream,))]

        return await self._read(load)

    async def receipts(self, ref: Ref) -> dict[bytes, bytes]:
        query = "SELECT key, digest FROM receipts WHERE stream = ? AND expires >= ?"
        return await self._read(lambda db: dict(db.execute(query, (*_find(db, ref), time.time()))))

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
                _adopt(database, stream, upload, len(state))
                database.execute("UPDATE streams SET saved = ?, saved_token = ? WHERE id = ?", (*at, stream))

        upload = await self._upload(state)
        await self._finish(upload, save)

    async def trim(self, ref: Ref, holder: str, position: int) -> None:
        def trim(database: Database) -> bool:
            stream, saved, end = _find(database, ref, holder, "id, saved, position")
            limit = min(position, saved)
            database.execute("DELETE FROM log WHERE stream = ? AND position <= ?", (stream, limit))
            database.execute("UPDATE streams SET trimmed = max(trimmed, ?) WHERE id = ?", (limit, stream))
            return limit == end

        if await self._write(trim):  # a stream that is still active will reuse the space
            await self._shrink()
