"""The queue of writes to one stream. Concurrent requests share a commit, and are answered once it is durable."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from orthostream.errors import LimitError
from orthostream_server.errors import Overloaded
from orthostream_server.streams.limits import Events, StreamLimits
from orthostream_server.streams.positions import Span, advanced, reached
from orthostream_server.streams.replica import SMALL_BYTES, Replica
from orthostream_server.streams.sharing import Batcher
from orthostream_server.streams.state import Progress, Record, positioned
from orthostream_server.streams.views import result_view

COMMIT_BYTES = 16 * 2**20  # a larger request has a commit to itself
_WATCHED_SECONDS = 2
_BULK_SECONDS = 1


class Write(NamedTuple):
    record: Record
    key: bytes = b""  # a digest of the idempotency key
    digest: bytes = b""  # of the request
    events: Events | None = None  # those in the record, if the limits apply to them


class Written(NamedTuple):
    progress: Progress
    earlier: bytes | None  # the digest of the request that used the key first, if this one did not


class Committer:
    def __init__(self, replica: Replica) -> None:
        self.limits: StreamLimits | None = None  # set before any write with `events`
        self.decoding = asyncio.Lock()  # one body at a time, so that a stream cannot take every thread
        self._batcher = Batcher(self._admit, COMMIT_BYTES)
        self.submit = self._batcher.submit
        self._replica = replica
        self._bulk_until = 0.0
        self._acknowledged = 0
        self._advancing = asyncio.Lock()

    @property
    def queued_bytes(self) -> int:
        return self._batcher.queued

    async def advance(
        self, spans: Sequence[Span], records: Sequence[Record], events: Events | None = None
    ) -> bool:
        """Commit records that cover the spans. False, with nothing changed, if the stream is somewhere else.

        Of two processes that commit one span at one moment, both may hear True. It applies once.
        """
        replica = self._replica
        async with self._advancing:
            await replica.refresh()
            if advanced(replica.progress.positions, spans) is None:
                return False
            record = positioned(spans, records)
            await self.submit(Write(record, events=events), len(record[1]))
            if replica.progress.cursor.position < replica.appended:
                await replica.refresh()
            return all(reached(replica.progress.positions, span.input) >= span.end for span in spans)

    def recent_result(self) -> bytes | None:
        """During a backfill, a result that holds every write acknowledged here, with no need to wait."""
        latest = result_view(self._replica).latest
        if time.monotonic() < self._bulk_until and latest and latest[0].position >= self._acknowledged:
            return latest[1]
        return None

    async def _admit(self, writes: list[Write]) -> Sequence[Written | Exception]:
        """Judged here, in the order of the log, so that concurrent requests cannot pass a limit together."""
        try:
            if self.limits and (requests := [write.events for write in writes if write.events]):
                await self.limits.check(requests)
        except (Overloaded, LimitError) as refusal:
            if len(writes) == 1:
                return [refusal]
            return [answer for write in writes for answer in await self._admit([write])]
        return await self._commit(writes)

    async def _commit(self, writes: list[Write]) -> list[Written]:
        replica = self._replica
        used: dict[bytes, bytes] = {}
        while True:
            records: list[Record] = []
            earlier: list[bytes | None] = []
            receipts: dict[bytes, bytes] = {}
            for record, key, digest, _ in writes:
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
