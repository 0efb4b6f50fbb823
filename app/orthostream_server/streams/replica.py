"""One process's copy of one stream, kept in step with the store's log."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from orthostream.data.readers import Reader
from orthostream.errors import FormatError
from orthostream_server.errors import BrokenStream, NoSuchStream, StoreUnavailable
from orthostream_server.store.base import Chunks, Commit, Cursor, Entry, Head, Receipts, Store
from orthostream_server.streams.sharing import Shared
from orthostream_server.streams.state import YOUNG_STREAM, Kind, Progress, Record, State, encode_entry

T = TypeVar("T")

SMALL_BYTES = 64 * 1024  # up to here, work costs the event loop less than handing it to a thread
_LIGHT_SECONDS = 0.005
_READ_BYTES = 4 * 2**20
_BROKEN_SECONDS = 5  # between attempts to load a stream that failed

log = logging.getLogger(__name__)


class Replica:
    """Usable once `refresh` has returned."""

    progress: Progress
    reader: Reader

    def __init__(self, store: Store, head: Head, resized: Callable[["Replica"], None]) -> None:
        self.head = head  # as last seen
        self.ref = head.ref
        self.refresh = Shared(self._refresh)  # fold everything that was durable before the call
        self.used = time.monotonic()
        self.appended = 0  # where this copy's last write ends
        self.attached: dict[Any, Any] = {}  # what other modules keep for as long as this copy lives
        self._store, self._resized = store, resized
        self._state: State | None = None
        self._following = asyncio.Lock()  # held from reading entries until they are folded
        self._using = asyncio.Lock()  # held while the state is read or changed
        self._writer, self._sequence = secrets.token_hex(8), 0
        self._appending = False
        self._fold_seconds = math.inf  # what the last one cost; the first may have kernels to load
        self._broken: tuple[float, str] = (0, "")

    @property
    def loaded(self) -> bool:
        return self._state is not None

    @property
    def busy(self) -> bool:
        return self._appending or self.refresh.busy or self._following.locked() or self._using.locked()

    def now(self) -> float:
        """By the store's clock, which the times in the log follow."""
        return self._store.now()

    def unload(self) -> None:
        """Free the state now, not at some later garbage collection. Further use loads it again."""
        if not self.busy:
            self._state = None

    async def use(self, job: Callable[[State], T]) -> T:
        """Read the state in a thread. Nothing changes it meanwhile, even if the caller is cancelled."""

        async def locked() -> T:
            while True:
                async with self._using:
                    if self._state:
                        return await asyncio.to_thread(job, self._state)
                await self.refresh()

        return await asyncio.shield(locked())

    async def append(self, records: Sequence[Record], receipts: Receipts, holder: str = "") -> Receipts:
        """Make the records durable and fold up to them; or write nothing and return the receipts in the way.

        Calls must not overlap.
        """
        encode = partial(encode_entry, self.now(), records)
        large = sum(len(payload) for _, payload in records) > _READ_BYTES
        data = await asyncio.to_thread(encode) if large else encode()
        known = self.progress.cursor
        self._sequence += 1
        commit = Commit(self._writer, self._sequence, data, receipts)
        self._appending = True
        try:
            entry = await self._store.append(self.ref, commit, holder)
        finally:
            self._appending = False
        if not isinstance(entry, Entry):
            return entry
        self.appended = entry.end.position
        light = commit.size <= SMALL_BYTES and all(kind is Kind.EVENTS for kind, _ in records)
        light &= self._fold_seconds < _LIGHT_SECONDS and self.progress.n >= YOUNG_STREAM
        # The records are durable whatever happens now, and a refusal would invite their sender to retry.
        with suppress(StoreUnavailable):
            async with self._following:
                await self._reach(Cursor(entry.end.position - commit.size, entry.previous), known)
                if self.progress.cursor.token == entry.previous:
                    await self._fold([entry], light)
        return {}

    async def _refresh(self) -> None:
        known = self.progress.cursor if self.loaded else None
        head = await self._store.head(self.ref.name)
        if head.ref != self.ref:
            raise NoSuchStream(self.ref.name)
        self.head = head
        if not self.loaded or head.end != self.progress.cursor:
            async with self._following:
                await self._reach(head.end, known)

    async def _reach(self, target: Cursor, known: Cursor | None) -> None:
        """Fold up to `target`. `known` is where this copy stood before the store named it."""
        # After a failover or a restore, the store may have lost entries that were folded here.
        if not self.loaded or (known and target.position <= known.position and target != known):
            await self._load()
        stuck_at = None
        while (cursor := self.progress.cursor).position < target.position:
            until = min(target.position, cursor.position + _READ_BYTES)
            entries = await self._store.read(self.ref, cursor.position, until)
            if entries and entries[0].previous == cursor.token:
                await self._fold(entries, light=False)
            elif cursor == stuck_at:
                raise StoreUnavailable(f"the log of {self.ref.name!r} has a gap; retry, or restore a backup")
            else:  # trimmed, or no longer the log that this copy followed
                stuck_at = cursor
                await self._load()

    async def _load(self) -> None:
        if time.monotonic() < self._broken[0]:
            raise BrokenStream(self._broken[1])
        cursor, chunks = await self._store.load(self.ref)
        async with self._using:
            try:
                state, progress = await asyncio.to_thread(_loaded, chunks, cursor)
                self.reader = Reader(state.stream.layout)
                self.spec, self.layout = state.stream.spec, state.stream.layout
                self._state, self.progress = state, progress
            except Exception as error:
                raise self._break(error) from None
        self._resized(self)

    async def _fold(self, entries: list[Entry], light: bool) -> None:
        async with self._using:
            assert self._state is not None
            try:
                fold = partial(_timed_fold, self._state, entries)
                self.progress, self._fold_seconds = fold() if light else await asyncio.to_thread(fold)
                self.spec, self.layout = self._state.stream.spec, self._state.stream.layout
            except Exception as error:
                raise self._break(error) from None
        self._resized(self)

    def _break(self, error: Exception) -> BrokenStream:
        log.error("cannot use a stream", exc_info=error, extra={"stream": self.ref.name})
        cause = error if isinstance(error, FormatError) else "see the server's log, or delete it"
        self._state = None
        self._broken = (time.monotonic() + _BROKEN_SECONDS, f"stream {self.ref.name!r} is broken: {cause}")
        return BrokenStream(self._broken[1])


def _loaded(chunks: Chunks, cursor: Cursor) -> tuple[State, Progress]:
    state = State.from_chunks(chunks, cursor)
    return state, state.progress()


def _timed_fold(state: State, entries: list[Entry]) -> tuple[Progress, float]:
    start = time.thread_time()
    state.fold(entries)
    return state.progress(), time.thread_time() - start
