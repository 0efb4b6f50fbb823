"""Users' writes: decoded, checked and handed to the stream's committer."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from xxhash import xxh3_128

from orthostream.data.layout import Batch
from orthostream.errors import InputError, LimitError
from orthostream_server.decoding import decode_packed
from orthostream_server.errors import Conflict, NoSuchStream, Overloaded
from orthostream_server.settings import Settings
from orthostream_server.streams.backpressure import await_room, is_crowded
from orthostream_server.streams.committer import COMMIT_BYTES, Committer, Write, Written, committer
from orthostream_server.streams.limits import Events, limits_of
from orthostream_server.streams.positions import Span
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import Kind, Record

T = TypeVar("T")

_INLINE_DECODE_BYTES = 16 * 1024
_CONCURRENT_DECODES = 4
_PLAIN_JSON = (b"{", b"[")
_HASHES: dict[str, Callable[[bytes], Any]] = {"xxh3": xxh3_128, "sha256": hashlib.sha256}


def _key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:16]


def _request_digest(replica: Replica, kind: Kind, body: bytes) -> bytes:
    return bytes([kind]) + _HASHES[replica.progress.activity.request_hash](body).digest()[:11]


class Ingest:
    def __init__(self, replicas: Replicas, settings: Settings) -> None:
        self._replicas, self._settings = replicas, settings
        self._decodes = asyncio.Semaphore(_CONCURRENT_DECODES)
        self._large_decode = asyncio.Lock()
        self.limit = settings.max_body_bytes

    async def decoded(self, job: Callable[[int], T]) -> T:
        """Read a body in a thread. `job` takes the most that it may unpack to, and raises `LimitError` past that."""
        async with AsyncExitStack() as turn:
            return await self._decoded(job, turn)

    async def _decoded(self, job: Callable[[int], T], turn: AsyncExitStack) -> T:
        """Only reading a body tells its size. Large ones then take turns, until `turn` ends, and the rest pass them."""
        if self.limit > COMMIT_BYTES:
            with suppress(LimitError):
                async with self._decodes:
                    return await asyncio.to_thread(job, COMMIT_BYTES)
        await turn.enter_async_context(self._large_decode)
        return await asyncio.to_thread(job, self.limit)

    async def add_spans(self, replica: Replica, spans: Sequence[Span], batches: Sequence[Batch]) -> bool:
        """Add events that cover the spans. False, with nothing added, if the stream is somewhere else."""
        refuse_if_sourced(replica)
        _check_size(sum(batch.values.nbytes for batch in batches), sum(map(len, batches)), self.limit)
        if is_crowded(replica, Kind.EVENTS, self._settings):
            await await_room(replica, Kind.EVENTS, self._settings)
        packed = [batch.to_bytes() for batch in batches]
        records = [(Kind.EVENTS, part) for part in packed]
        return await self._committer(replica).advance(spans, records, Events(Kind.EVENTS, packed))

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
        refuse_if_sourced(replica)
        if kind is Kind.NUISANCE_EVENTS and not replica.spec.takes_taught_rows:
            raise Conflict("this stream learns from its own events; create one with schedule 'separate'")
        decode, arrived = partial(_decode, replica, kind, body, media_type, key), time.monotonic()
        # A small body that is not plain JSON may be compressed, and so may not be small at all.
        if len(body) <= _INLINE_DECODE_BYTES and body.startswith(_PLAIN_JSON):
            await self._await_room(replica, kind, key, arrived)
            count, write = decode(self.limit)
            return count, await self._commit(replica, count, write)
        async with AsyncExitStack() as turn:
            await turn.enter_async_context((own := committer(replica)).decoding)
            await self._await_room(replica, kind, key, arrived)
            if replica.progress.backlog:
                # A refit may be in, and its rows can step while these are written. The commit meets any error.
                replica.refresh().add_done_callback(asyncio.Future.exception)
            count, write = await self._decoded(decode, turn)
            # The next body may be read during this one's commit, unless they would pile up in memory.
            if own.queued_bytes + len(write.record[1]) <= COMMIT_BYTES:
                await turn.aclose()
            return count, await self._commit(replica, count, write)

    async def _commit(self, replica: Replica, count: int, write: Write) -> Written:
        if not count:
            await replica.refresh()
            return Written(replica.progress, None)
        own = self._committer(replica)
        try:
            written = await own.submit(write, len(write.record[1]))
        except (Overloaded, LimitError):
            if not await self._is_used(replica, write.key):
                raise
            written = await own.submit(write._replace(events=None), len(write.record[1]))
        if written.earlier not in (None, write.digest):
            raise Conflict(
                "this Idempotency-Key was used with another body, whose events are stored; a retry must send"
                " the same bytes, and only new events take a new key"
            )
        return written

    def _committer(self, replica: Replica) -> Committer:
        own = committer(replica)
        own.limits = limits_of(replica, self._settings)
        return own

    async def _await_room(self, replica: Replica, kind: Kind, key: bytes | None, since: float) -> None:
        crowded = is_crowded(replica, kind, self._settings)
        if crowded and not await self._is_used(replica, _key_digest(key) if key else b""):
            await await_room(replica, kind, self._settings, since)

    async def _is_used(self, replica: Replica, key_digest: bytes) -> bool:
        """A request with a used key adds nothing, so it needs no room."""
        return bool(key_digest) and await self._replicas.store.has_receipt(replica.ref, key_digest)


def _decode(
    replica: Replica, kind: Kind, body: bytes, media_type: str, key: bytes | None, limit: int
) -> tuple[int, Write]:
    packed, count = decode_packed(replica.reader, body, media_type, limit)
    _check_size(len(packed), count, limit)
    receipt = (b"", b"") if key is None else (_key_digest(key), _request_digest(replica, kind, body))
    return count, Write((kind, packed), *receipt, Events(kind, [packed]))


def refuse_if_sourced(replica: Replica) -> None:
    if origin := replica.progress.activity.origin:
        raise Conflict(
            f"this stream reads a source; send its events to /v1/sources/{origin.spec['source']}/events"
        )


def _check_size(size: int, count: int, limit: int) -> None:
    if size > limit:
        raise LimitError(f"these {count:,} events take more than {limit:,} bytes; send fewer at a time")
