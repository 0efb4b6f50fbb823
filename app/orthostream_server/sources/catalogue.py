"""What the API does with sources: creating, changing and deleting them, adding events and removing them."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from orthostream.errors import InputError, SpecError
from orthostream.sources import lines, values
from orthostream.spec.query import Query
from orthostream.spec.source import Source
from orthostream_server.errors import (
    BrokenStream,
    Conflict,
    NoSuchBatch,
    NoSuchSource,
    NoSuchStream,
    StoreUnavailable,
)
from orthostream_server.settings import Settings
from orthostream_server.sources.archive import Archive
from orthostream_server.sources.copies import Fate, Flags
from orthostream_server.sources.files import Comparison, compared, to_send, turn_span
from orthostream_server.sources.intake import Intake, Post
from orthostream_server.sources.log import SourceLog, packed, source_head
from orthostream_server.sources.notes import Fed, read_note
from orthostream_server.sources.prints import FilePrints
from orthostream_server.sources.replay import recipe_of
from orthostream_server.sources.state import Configured, Removal, SourceRecord, SourceState, batch_of
from orthostream_server.sources.stretch import posted
from orthostream_server.store.base import Ref, first_cursor
from orthostream_server.streams.origin import SOURCE_PREFIX, Origin, is_source
from orthostream_server.streams.positions import advanced, has_covered
from orthostream_server.streams.replicas import Replicas, is_name

T = TypeVar("T")

_MARKING_SECONDS = 2  # for the worker to mark the streams that a change will rebuild

log = logging.getLogger(__name__)


def expired(stream: str, experiment: str) -> Conflict:
    return Conflict(
        f"{stream} would need exposures of {experiment!r} that have passed the source's retention and are gone;"
        " raise the retention before a longer test, or use `fit` on an export of your own"
    )


class Sources:
    def __init__(self, replicas: Replicas, settings: Settings) -> None:
        self._replicas, self._store, self._settings = replicas, replicas.store, settings
        self._intakes: dict[str, Intake] = {}
        self.decodes = asyncio.Semaphore(2)  # large bodies that are read at once

    async def names(self) -> list[str]:
        heads = await self._store.heads()
        return [head.ref.name.removeprefix(SOURCE_PREFIX) for head, _ in heads if is_source(head.ref.name)]

    async def fresh(self, name: str) -> SourceLog:
        """Its state holds everything acknowledged, by any process, before this call."""
        source_log = (await self._intake(name)).log
        await source_log.refresh()
        return source_log

    async def _intake(self, name: str) -> Intake:
        head = await source_head(self._store, name)
        if name not in self._intakes or self._intakes[name].log.ref != head.ref:
            self._intakes[name] = Intake(self._store, SourceLog(self._store, head), self._settings)
        return self._intakes[name]

    async def create(self, name: str, source: Source) -> tuple[SourceLog, bool]:
        """The source, and whether it is new."""
        if not is_name(name):
            raise InputError(
                "a source's name is up to 128 ASCII letters, digits, '_', '-' and '.'; choose another"
            )
        while True:
            with suppress(NoSuchSource):
                source_log = await self.fresh(name)
                if source_log.source != source:
                    raise Conflict(f"source {name!r} exists with another spec; change it with PATCH")
                return source_log, False
            ref = Ref(SOURCE_PREFIX + name, secrets.token_hex(8))
            await self._with_archive(ref, Archive.create)
            state = SourceState(packed(source), first_cursor(ref))
            if await self._store.create(ref, self._store.now(), [state.to_bytes()], ()):
                log.info("created a source", extra={"source": name})
                return await self.fresh(name), True
            await self._with_archive(ref, Archive.destroy)

    async def change(self, name: str, change: Mapping[str, Any]) -> SourceLog:
        while True:
            source_log = await self.fresh(name)
            state, source = source_log.state, await asyncio.to_thread(source_log.source.changed, change)
            for stream, origin in (await self.streams(source_log)).items():
                try:
                    query = Query.parse(source, origin.fields)
                except SpecError as error:
                    raise Conflict(
                        f"stream {stream!r} would no longer fit ({error}); change it first"
                    ) from None
                rebuilds = recipe_of(source, query) != origin.recipe
                if rebuilds and query.experiment in state.expired and origin.closed_at is None:
                    raise expired(f"stream {stream!r}", query.experiment)
            await self._append(source_log, Configured(state.version, packed(source)))
            if source_log.source == source:
                return source_log

    async def delete(self, name: str) -> None:
        source_log = await self.fresh(name)
        streams = await self.streams(source_log)
        if running := [stream for stream, origin in streams.items() if origin.closed_at is None]:
            raise Conflict(f"stream {running[0]!r} reads this source; close or delete its streams first")
        with suppress(NoSuchStream):
            await self._store.delete(source_log.ref)
        self._intakes.pop(name, None)
        await self._with_archive(source_log.ref, Archive.destroy)
        log.info("deleted a source", extra={"source": name})

    async def stream_names(self, source_log: SourceLog) -> list[str]:
        """Without loading them."""
        names = sorted(source_log.state.streams)
        heads = await asyncio.gather(*map(self._store.head, names), return_exceptions=True)
        return [name for name, head in zip(names, heads, strict=True) if not isinstance(head, NoSuchStream)]

    async def streams(self, source_log: SourceLog) -> dict[str, Origin]:
        """Those that read it."""
        found = {}
        for name in sorted(source_log.state.streams):
            with suppress(NoSuchStream, BrokenStream):
                origin = (await self._replicas.fresh(name)).progress.activity.origin
                if origin and origin.source == source_log.ref:
                    found[name] = origin
        return found

    async def add(self, name: str, post: Post) -> bool:
        """Whether the request's key was used before."""
        if spans := post.events.spans:
            source_log = await self.fresh(name)
            if advanced(source_log.state.positions, spans) is not None:
                await (await self._intake(name)).add(post)
                await source_log.refresh()
            if not all(has_covered(source_log.state.positions, span) for span in spans):
                raise Conflict("the source is somewhere else in this input; ask again for its positions")
            return False
        if intake := self._intakes.get(name):
            with suppress(NoSuchSource, NoSuchStream):  # but there may be a new one of that name
                return await intake.add(post)
        return await (await self._intake(name)).add(post)

    async def compare(self, name: str, file: FilePrints) -> Comparison:
        async with self.decodes:
            return await compared(self._store, self._settings, await self.fresh(name), file)

    async def add_file(
        self, name: str, text: bytes, from_row: int | None, skip_matches: bool
    ) -> tuple[int, str, bool, int]:
        """Add the JSON Lines that it lacks.

        Gives their number and batch, whether others were edited, and how many have twins.
        """
        file = await asyncio.to_thread(FilePrints.of, text, (await self.fresh(name)).source)

        def post_of(found: Comparison, send: Flags) -> Post:
            new, batch = lines.chosen(text, send), batch_of(found.batch.encode())
            return Post(
                posted(batch, new[:-1], int(send.sum()), [turn_span(found.turn, found.batch, new)]), None
            )

        while True:
            found = await self.compare(name, file)
            fates = np.frombuffer(found.fates, np.uint8)
            send = to_send(fates, from_row, skip_matches)
            post = await asyncio.to_thread(post_of, found, send)
            with suppress(Conflict):  # another file came first
                if post.events.count:
                    await self.add(name, post)
                return (
                    post.events.count,
                    found.batch,
                    Fate.EDITED in fates,
                    int((fates[send] == Fate.ALIKE).sum()),
                )

    async def erase(self, name: str, user: str) -> SourceLog:
        key = float((await asyncio.to_thread(values.keys, pa.array([user])))[0])
        if math.isnan(key):
            raise InputError(f"{user!r} is not an id; give one that the user's events carry")
        return await self._append(await self.fresh(name), Removal(user=key))

    async def retract(self, name: str, key: bytes) -> SourceLog:
        batch = batch_of(key)
        source_log = await self.fresh(name)
        # A receipt lasts a day, and a request without a key has none.
        if not (
            await self._store.has_receipt(source_log.ref, bytes.fromhex(batch))
            or await self._holds(source_log, batch)
        ):
            raise NoSuchBatch(f"source {name!r} keeps no events sent with this key; check the key")
        return await self._append(source_log, Removal(batch=batch))

    async def _holds(self, source_log: SourceLog, batch: str) -> bool:
        logged, reader = set[str](), SourceLog(self._store, source_log.head)
        await reader.refresh(
            lambda arrival: logged.update(p.batch for p in arrival.posts) if arrival else None
        )
        return batch in logged or await self._with_archive(
            reader.ref, lambda archive: archive.holds_batch(reader.state.files, batch)
        )

    async def _append(self, source_log: SourceLog, record: SourceRecord) -> SourceLog:
        end = await source_log.append([record])
        if source_log.state.streams:
            await read_note(self._store, source_log.ref, Fed, end.position, _MARKING_SECONDS)
        await source_log.refresh()
        return source_log

    async def _with_archive(self, ref: Ref, job: Callable[[Archive], T]) -> T:
        try:
            return await asyncio.to_thread(lambda: job(Archive(self._settings, ref)))
        except OSError as error:
            log.warning("cannot reach the archive: %s", error)
            raise StoreUnavailable("the archive cannot be reached; check ORTHOSTREAM_ARCHIVE_URL") from None
