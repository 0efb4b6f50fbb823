"""Users' writes. Concurrent requests to one stream share a commit, and are answered once it is durable."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_128

from orthostream.data.layout import Batch
from orthostream.errors import InputError, LimitError
from orthostream_server.decoding import decode_packed
from orthostream_server.errors import Conflict, NoSuchStream
from orthostream_server.settings import Settings
from orthostream_server.streams.backpressure import await_room, is_crowded
from orthostream_server.streams.positions import Span, advanced, reached
from orthostream_server.streams.replica import SMALL_BYTES, Replica
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.sharing import Batcher
from orthostream_server.streams.state import Kind, Progress, Record, positioned
from orthostream_server.streams.views import result_view

T = TypeVar("T")

_COMMIT_BYTES = 16 * 2**20  # a larger request has a commit to itself
_INLINE_DECODE_BYTES = 16 * 1024
_CONCURRENT_DECODES = 2
_WATCHED_SECONDS = 2
_BULK_SECONDS = 1
_PLAIN_JSON = (b"{", b"[")
_HASHES: dict[str, Callable[[bytes], Any]] = {"xxh3": xxh3_128, "sha256": hashlib.sha256}


class Write(NamedTuple):
    record: Record
    key: bytes = b""  # a digest of the idempotency key
    digest: bytes = b""  # of the request


class Written(NamedTuple):
    progress: Progress
    earlier: bytes | None  # the digest of the request that used the key first, if this one did not


class Committer:
    """The queue of writes to one replica."""

    def __init__(self, replica: Replica) -> None:
        self.submit = Batcher(self._commit, _COMMIT_BYTES).submit
        self._replica = replica
        self._bulk_until = 0.0
        self._acknowledged = 0
        self._advancing = asyncio.Lock()

    async def advance(self, spans: Sequence[Span], records: Sequence[Record]) -> bool:
        """Commit records that cover the spans. False, with nothing changed, if the stream is somewhere else.

        Of two processes that commit one span at one moment, both may hear True. It applies once.
        """
        replica = self._replica
        async with self._advancing:
            await replica.refresh()
            if advanced(replica.progress.positions, spans) is None:
                return False
            record = positioned(spans, records)
            await self.submit(Write(record), len(record[1]))
            if replica.progress.cursor.position < replica.appended:
                await replica.refresh()
            return all(reached(replica.progress.positions, span.input) >= span.end for span in spans)

    def recent_result(self) -> bytes | None:
        """During a backfill, a result that holds every write acknowledged here, with no need to wait."""
        latest = result_view(self._replica).latest
        if time.monotonic() < self._bulk_until and latest and latest[0].position >= self._acknowledged:
            return latest[1]
        return None

    async def _commit(self, writes: list[Write]) -> list[Written]:
        replica = self._replica
        used: dict[bytes, bytes] = {}
        while True:
            records: list[Record] = []
            earlier: list[bytes | None] = []
            receipts: dict[bytes, bytes] = {}
            for record, key, digest in writes:
                earlier.append((used.get(key) or receipts.get(key)) if key else None)
                if earlier[-1] is None:
                    records.append(record)
                    if key:
                        receipts[key] = digest
            if not records:
                await replica.refresh()
                break
            if not (in_the_way := await replica.append(records, receipts)):
                break
            used |= in_the_way

        progress, now = replica.progress, time.monotonic()
        if sum(len(payload) for _, payload in records) > SMALL_BYTES:
            self._bulk_until = now + _BULK_SECONDS
        if now < self._bulk_until and now - result_view(replica).asked < _WATCHED_SECONDS:
            with suppress(Exception):  # the writes are durable; a reader will meet the error itself
                await result_view(replica).get()
        self._acknowledged = max(progress.cursor.position, replica.appended)
        return [Written(progress, digest) for digest in earlier]


def committer(replica: Replica) -> Committer:
    if Committer not in replica.attached:
        replica.attached[Committer] = Committer(replica)
    return replica.attached[Committer]


def _key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:16]


def _request_digest(replica: Replica, kind: Kind, body: bytes) -> bytes:
    return bytes([kind]) + _HASHES[replica.progress.activity.request_hash](body).digest()[:11]


class Ingest:
    def __init__(self, replicas: Replicas, settings: Settings) -> None:
        self._replicas, self._settings = replicas, settings
        self._decodes = asyncio.Semaphore(_CONCURRENT_DECODES)
        self.limit = settings.max_body_bytes

    async def decoded(self, job: Callable[[], T]) -> T:
        """Read a body in a thread. Few run at once, as each may take several times the limit."""
        async with self._decodes:
            return await asyncio.to_thread(job)

    async def add_spans(self, replica: Replica, spans: Sequence[Span], batches: Sequence[Batch]) -> bool:
        """Add events that cover the spans. False, with nothing added, if the stream is somewhere else."""
        self._check_size(sum(batch.values.nbytes for batch in batches), sum(map(len, batches)))
        if is_crowded(replica, Kind.EVENTS, self._settings):
            await await_room(replica, Kind.EVENTS, self._settings)
        return await committer(replica).advance(spans, [(Kind.EVENTS, batch.to_bytes()) for batch in batches])

    async def add_events(
        self, name: str, kind: Kind, body: bytes, media_type: str, key: bytes | None
    ) -> tuple[int, Written]:
        """The number of events in the body, and what became of them."""
        if replica := self._replicas.held(name):
            try:
                return await self._add_events(replica, kind, body, media_type, key)
            except (NoSuchStream, InputError, Conflict):
                # The refusal stands unless the stream has been created again, perhaps with another spec.
                if (await self._replicas.fresh(name)).ref == replica.ref:
                    raise
        return await self._add_events(await self._replicas.fresh(name), kind, body, media_type, key)

    async def change(self, name: str, record: Callable[[Replica], Record]) -> Replica:
        """Append a record, which `record` first checks against the stream's spec."""
        replica = await self._replicas.fresh(name)
        await committer(replica).submit(Write(record(replica)))
        return replica

    async def _add_events(
        self, replica: Replica, kind: Kind, body: bytes, media_type: str, key: bytes | None
    ) -> tuple[int, Written]:
        if kind is Kind.NUISANCE_EVENTS and replica.spec.schedule == "interleaved":
            raise Conflict("this stream learns from its own events; create one with schedule 'separate'")
        if is_crowded(replica, kind, self._settings) and not await self._is_used(replica, key):
            await await_room(replica, kind, self._settings)
        # A small body that is not plain JSON may be compressed, and so may not be small at all.
        if len(body) <= _INLINE_DECODE_BYTES and body.startswith(_PLAIN_JSON):
            count, write = self._decode(replica, kind, body, media_type, key)
        else:
            if replica.progress.backlog:
                # A refit may be in, and its rows can step while these are written. The commit meets any error.
                replica.refresh().add_done_callback(asyncio.Future.exception)
            count, write = await self.decoded(lambda: self._decode(replica, kind, body, media_type, key))
        if not count:
            await replica.refresh()
            return 0, Written(replica.progress, None)
        written = await committer(replica).submit(write, len(write.record[1]))
        if written.earlier not in (None, write.digest):
            raise Conflict(
                "this Idempotency-Key was used with another body, whose events are stored; a retry must send"
                " the same bytes, and only new events take a new key"
            )
        return count, written

    async def _is_used(self, replica: Replica, key: bytes | None) -> bool:
        """A request with a used key adds nothing, so it needs no room."""
        return key is not None and await self._replicas.store.has_receipt(replica.ref, _key_digest(key))

    def _decode(
        self, replica: Replica, kind: Kind, body: bytes, media_type: str, key: bytes | None
    ) -> tuple[int, Write]:
        packed, count = decode_packed(replica.reader, body, media_type, self.limit)
        self._check_size(len(packed), count)
        if key is None:
            return count, Write((kind, packed))
        return count, Write((kind, packed), _key_digest(key), _request_digest(replica, kind, body))

    def _check_size(self, size: int, count: int) -> None:
        if size > self.limit:
            raise LimitError(
                f"these {count:,} events take more than {self.limit:,} bytes; send fewer at a time"
            )
