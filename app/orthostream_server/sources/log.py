"""One process's hold on a source's log, which the store keeps like a stream's."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from orthostream.spec.source import Source
from orthostream_server.errors import NoSuchSource, NoSuchStream, StoreUnavailable
from orthostream_server.sources.state import Posted, SourceRecord, SourceState
from orthostream_server.store.base import Commit, Cursor, Entry, Head, Receipts, Ref, Store
from orthostream_server.streams.origin import SOURCE_PREFIX
from orthostream_server.streams.replicas import is_name

_READ_BYTES = 4 * 2**20


class Arrival(NamedTuple):
    """An entry of the log, folded."""

    end: Cursor
    time: float
    posts: list[Posted]
    state: SourceState


class Writer:
    """Numbers one process's commits to one log, and sends them one at a time."""

    def __init__(self, store: Store, ref: Ref) -> None:
        self.ref = ref
        self._store, self._name, self._sequence = store, secrets.token_hex(8), 0
        self._turn = asyncio.Lock()

    async def append(
        self, records: Sequence[object], receipts: Receipts | None = None, holder: str = ""
    ) -> Entry | dict[bytes, bytes]:
        async with self._turn:
            self._sequence += 1
            data = msgspec.msgpack.encode((self._store.now(), records))
            return await self._store.append(
                self.ref, Commit(self._name, self._sequence, data, receipts or {}), holder
            )


async def source_head(store: Store, name: str) -> Head:
    try:
        if is_name(name):
            return await store.head(SOURCE_PREFIX + name)
    except NoSuchStream:
        pass
    raise NoSuchSource(name)


def packed(source: Source) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(source.to_dict()))


@lru_cache(64)
def _parsed(spec: bytes) -> Source:
    return Source.parse(msgspec.msgpack.decode(spec))


class SourceLog:
    """Usable once `refresh` has returned."""

    state: SourceState

    def __init__(self, store: Store, head: Head) -> None:
        self.head, self.ref = head, head.ref
        self.name = head.ref.name.removeprefix(SOURCE_PREFIX)
        self.writer = Writer(store, head.ref)
        self.cursor: Cursor | None = None
        self._store = store
        self._following = asyncio.Lock()

    @property
    def source(self) -> Source:
        return _parsed(bytes(self.state.spec))

    async def append(self, records: Sequence[SourceRecord], holder: str = "") -> Cursor:
        entry = await self.writer.append(records, holder=holder)
        assert isinstance(entry, Entry)
        return entry.end

    async def refresh(self, arrived: Callable[[Arrival | None], object] = lambda _: None) -> None:
        """Fold all that was durable before the call. `arrived` gets each entry, and None for a new start."""
        async with self._following:
            head = await source_head(self._store, self.name)
            if head.ref != self.ref:
                raise NoSuchSource(self.name)
            self.head, loaded = head, None
            while self.cursor != head.end:
                entries = []
                if self.cursor and self.cursor.position < head.end.position:
                    until = min(head.end.position, self.cursor.position + _READ_BYTES)
                    entries = await self._store.read(self.ref, self.cursor.position, until)
                if self.cursor and entries and entries[0].previous == self.cursor.token:
                    for entry in entries:
                        self.state, time, posts = self.state.after(entry)
                        self.cursor = entry.end
                        arrived(Arrival(entry.end, time, posts, self.state))
                    continue
                # The entries are trimmed, or a failover or a restore has taken back some that were read.
                at, chunks = await self._store.load(self.ref)
                if at == loaded:
                    raise StoreUnavailable(f"the log of the source {self.name!r} has a gap; retry")
                self.state, self.cursor, loaded = SourceState.from_bytes(b"".join(chunks)), at, at
                arrived(None)
                if at.position > head.end.position:
                    return
