"""A connection to the SQLite file, and the thread that uses it."""

import asyncio
import fcntl
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

from orthostream_server.errors import StoreUnavailable
from orthostream_server.store.base import check_format

T = TypeVar("T")
Database = sqlite3.Connection

BREATH_SECONDS = 0.003  # between the steps of a long job, so that other processes get the lock
_LOCK_POLL_SECONDS = 0.001


class Lane:
    """Each job is one transaction."""

    def __init__(self, path: Path, timeout: float, *, writes: bool = False) -> None:
        self._path, self._timeout, self._writes = path, timeout, writes
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._database: Database | None = None
        self._failed_at = 0.0

    async def run(self, job: Callable[[Database], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, self._run, job, time.monotonic()
        )

    async def in_steps(self, step: Callable[[Database], bool]) -> None:
        """Run `step` until it says that no more remain."""
        while await self.run(step):
            await asyncio.sleep(BREATH_SECONDS)

    async def empty_journal(self) -> None:
        """Cut the write-ahead log to nothing, or raise if a reader is in the way."""

        def checkpoint(database: Database) -> None:
            database.commit()
            if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise StoreUnavailable("SQLite is being read; retry shortly")

        await self.run(checkpoint)

    async def close(self) -> None:
        if self._database:
            await asyncio.wrap_future(self._thread.submit(self._database.close))
        self._thread.shutdown()

    def _run(self, job: Callable[[Database], T], queued: float) -> T:
        if queued < self._failed_at:  # or each job in the queue would wait out a timeout of its own
            raise StoreUnavailable("SQLite is not answering; retry shortly")
        try:
            with self._sole_writer() if self._writes else nullcontext():
                database = self._database = self._database or self._connect()
                with database:
                    database.execute("BEGIN IMMEDIATE" if self._writes else "BEGIN")
                    return job(database)
        except (sqlite3.DatabaseError, OSError) as error:
            self._failed_at = time.monotonic()
            raise StoreUnavailable(f"SQLite failed ({error}); retry shortly") from error

    @contextmanager
    def _sole_writer(self) -> Iterator[None]:
        """A commit may checkpoint the write-ahead log after it has let go of SQLite's own lock.

        Before SQLite 3.51.3, another process's write at that moment could corrupt the file (the "WAL-reset bug").
        This lock covers the checkpoint too.
        """
        deadline = time.monotonic() + self._timeout
        with self._path.with_suffix(".lock").open("ab", buffering=0) as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise TimeoutError("another process holds the lock") from None
                    time.sleep(_LOCK_POLL_SECONDS)
            yield

    def _connect(self) -> Database:
        database = sqlite3.connect(self._path, timeout=self._timeout, isolation_level=None)
        if not database.execute("PRAGMA page_count").fetchone()[0]:
            database.executescript("PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL")
        check_format(database.execute("PRAGMA user_version").fetchone()[0])
        database.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
            PRAGMA foreign_keys = ON; PRAGMA secure_delete = FAST; PRAGMA journal_size_limit = 67108864
        """)
        return database
