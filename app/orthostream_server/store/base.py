"""What every store offers. It holds bytes, and knows nothing of what they mean.

A stream is a checkpoint and the log of entries since. Appending is the only way to change it, so writers
never conflict. Any method may raise `StoreUnavailable`. Those that take a `Ref` raise `NoSuchStream` once
that incarnation is deleted, and those that take a `holder` raise `LeaseLost` once another has the lease.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from typing import NamedTuple

from orthostream.errors import FormatError, LimitError

STORE_FORMAT = 1
CHUNK_BYTES = 4 * 2**20
RECEIPTS_A_PAGE = 2000
# Redis packs small entries together, and a trimmed one's bytes stay until its pack goes. One this large packs alone.
BARRIER_BYTES = 8192
ENTRY_OVERHEAD = 256  # what an entry costs beyond its data, to keep and to replay

Chunks = Sequence[bytes | memoryview]
Receipts = Mapping[bytes, bytes]  # a digest of each idempotency key, and of the request that used it


class Ref(NamedTuple):
    name: str
    incarnation: str  # differs when a stream is deleted and created again


class Cursor(NamedTuple):
    """The end of an entry. A failover can reuse a position, but never a token."""

    position: int  # counts bytes, so that the distance between two positions is a size
    token: str


class Entry(NamedTuple):
    previous: str  # the token of the entry before
    end: Cursor
    data: bytes


class Commit(NamedTuple):
    """One append. Sent twice, it is applied once; a writer numbers its commits to a stream in order."""

    writer: str
    sequence: int
    data: bytes
    receipts: Receipts

    @property
    def token(self) -> str:
        return f"{self.writer}.{self.sequence}"

    @property
    def size(self) -> int:
        return len(self.data) + ENTRY_OVERHEAD


class Head(NamedTuple):
    ref: Ref
    created: float
    end: Cursor
    saved: int  # the checkpoint's position
    trimmed: int  # entries up to here are gone

    @property
    def reachable(self) -> bool:
        return self.end.position > 0


def out_of_reach(name: str) -> Head:
    """Stands in a list for a stream whose shard is down."""
    return Head(Ref(name, ""), 0, Cursor(0, ""), 0, 0)


def first_cursor(ref: Ref) -> Cursor:
    """Where a new log starts: past `trimmed`, so that a worker visits the stream once."""
    return Cursor(1, ref.incarnation)


def in_chunks(data: bytes | memoryview) -> Chunks:
    return [memoryview(data)[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]


def check_format(found: int) -> None:
    if found > STORE_FORMAT:
        raise FormatError(f"the store has format {found}, newer than {STORE_FORMAT}; upgrade Orthostream")


def too_many_streams(limit: int) -> LimitError:
    return LimitError(f"there are already {limit:,} streams; delete one or raise ORTHOSTREAM_MAX_STREAMS")


class Store(ABC):
    @abstractmethod
    async def open(self) -> None:
        """Raises `InputError` for a store that must not be used."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def check(self, everywhere: bool = False) -> list[str]:
        """Try a durable write, and return warnings. Unless `everywhere`, one shard that takes it is enough."""

    def now(self) -> float:
        """Seconds since 1970, by a clock that all the store's processes share."""
        return time.time()

    @abstractmethod
    async def create(self, ref: Ref, created: float, state: Chunks, receipts: Iterable[Receipts]) -> bool:
        """False if the name is taken. The receipts come a page at a time."""

    @abstractmethod
    async def delete(self, ref: Ref) -> None: ...

    @abstractmethod
    async def head(self, name: str) -> Head:
        """Raises `NoSuchStream`."""

    @abstractmethod
    async def heads(self, note: str = "") -> list[tuple[Head, bytes | None]]:
        """Every stream in order of name, each with one of its notes. Some may not be `reachable`."""

    @abstractmethod
    async def append(self, ref: Ref, commit: Commit, holder: str = "") -> Entry | dict[bytes, bytes]:
        """The durable entry; or, with nothing written, the stored receipts for keys already used."""

    @abstractmethod
    async def read(self, ref: Ref, after: int, until: int) -> list[Entry]:
        """The remaining entries that end in (after, until], or else the next one if there is any."""

    @abstractmethod
    async def load(self, ref: Ref) -> tuple[Cursor, list[bytes]]:
        """The checkpoint."""

    @abstractmethod
    def receipts(self, ref: Ref) -> AsyncIterator[Receipts]:
        """A page at a time."""

    @abstractmethod
    async def has_receipt(self, ref: Ref, key: bytes) -> bool: ...

    @abstractmethod
    async def note(self, ref: Ref, key: str) -> bytes | None: ...

    @abstractmethod
    def changes(self) -> AsyncGenerator[set[str], None]:
        """Names of streams as they are created or appended to. A hint: some may be missed.

        An empty set marks the start of listening, and each restart.
        """

    @abstractmethod
    async def lease(self, ref: Ref, holder: str, seconds: float) -> float:
        """Take or renew the lease and return 0, or return the seconds left to its holder."""

    @abstractmethod
    async def set_note(self, ref: Ref, holder: str, key: str, value: bytes) -> None: ...

    @abstractmethod
    async def save(self, ref: Ref, holder: str, at: Cursor, state: Chunks) -> None:
        """Replace the checkpoint, all at once, if `at` is later in this log."""

    @abstractmethod
    async def trim(self, ref: Ref, holder: str, position: int) -> None:
        """Drop the entries up to `position`, but none past the checkpoint."""

    @abstractmethod
    async def scrub(self) -> None:
        """Clear what has been trimmed or replaced out of the store's own files, up to a barrier entry."""
