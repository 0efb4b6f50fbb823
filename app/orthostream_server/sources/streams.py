"""What the API does with a stream that reads a source. It notes what is wanted, and the worker builds that."""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from orthostream.data.changes import Change, read_change
from orthostream.errors import FixedError, SpecError
from orthostream.result import Problem
from orthostream.spec import Outcome
from orthostream.spec.query import QUERY_FIELDS, Query
from orthostream.spec.revision import OUTCOME_READING_FIELDS, check_allocation, reread
from orthostream.stream import Stream
from orthostream_server.errors import NoSuchSource, NoSuchStream, StoreUnavailable
from orthostream_server.sources.catalogue import Sources, expired
from orthostream_server.sources.log import SourceLog, source_head
from orthostream_server.sources.notes import Fed, read_note
from orthostream_server.sources.replay import recipe_of
from orthostream_server.sources.state import Attached
from orthostream_server.store.base import Head
from orthostream_server.streams import catalogue
from orthostream_server.streams.committer import Write, committer
from orthostream_server.streams.limits import check_new
from orthostream_server.streams.origin import EDITS, Origin
from orthostream_server.streams.positions import Span, reached
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import Kind, Progress, Record, origin_change
from orthostream_server.streams.watching import Watching

_CATCHING_UP_SECONDS = 25  # twice this is under a proxy's usual patience
_NO_SOURCE = Problem(
    "no_source",
    "This stream was imported without its source, so it gets no further events, erasures or retractions."
    " To go on, send the events to a source here, and create a new stream on that.",
)


def origin_of(replica: Replica) -> Origin | None:
    return replica.progress.activity.origin


class SourcedStreams:
    def __init__(self, replicas: Replicas, sources: Sources, watching: Watching) -> None:
        self._watching = watching
        self._replicas, self._store, self._sources = replicas, replicas.store, sources

    async def create(self, name: str, fields: Mapping[str, Any]) -> tuple[Replica, bool]:
        """The stream, and whether it is new."""
        if not isinstance(fields["source"], str):
            raise SpecError("spec: source is a source's name; create one with PUT /v1/sources/NAME")
        catalogue.check_name(name)
        source_log = await self._sources.fresh(fields["source"])
        query = await asyncio.to_thread(Query.parse, source_log.source, fields)
        try:
            await self._replicas.head(name)
        except NoSuchStream:
            if query.experiment in source_log.state.expired:
                raise expired("this stream", query.experiment) from None
            # First, so that a stream never exists without its source's knowing.
            await source_log.append([Attached(name)])
        return await catalogue.create(
            self._replicas, name, query.spec, Origin(source_log.ref, query.fields, query.to_dict())
        )

    async def attach(self, replica: Replica) -> None:
        """An imported stream goes on from its source, if that is here."""
        if not (origin := origin_of(replica)):
            return
        if source_log := await self._source(origin):
            await source_log.append([Attached(replica.ref.name)])
        elif origin.closed_at is None and _NO_SOURCE not in origin.problems:
            await _edit(
                replica, replica.progress, [origin_change({"problems": [*origin.problems, _NO_SOURCE]})]
            )

    async def change(self, name: str, asked: object) -> Replica:
        if not isinstance(asked, dict) or not asked:
            raise SpecError('give the fields to change, as in {"exclude": {"context.traits.bot": true}}')
        dates_split = "allocation" in asked and asked.get("at") is None
        latest = (await self._fed(name)).latest if dates_split else None
        while True:
            replica = await self._replicas.fresh(name)
            seen, origin = replica.progress, origin_of(replica)
            assert origin
            if source_log := await self._source(origin):
                records = await asyncio.to_thread(_records, replica, origin, source_log, asked, latest)
            else:
                records = await asyncio.to_thread(_records_without_source, replica, origin, asked)
            if await _edit(replica, seen, records):
                return replica

    async def close(self, name: str, until: float | None) -> Replica:
        """The stream keeps to what its source has acknowledged by now. A rebuild that takes long goes on after."""
        fed = await self._fed(name)
        is_backdated = until is not None and fed.latest is not None and until < fed.latest
        replica, current = await self.caught_up(name, 0 if is_backdated else _CATCHING_UP_SECONDS)
        noted: dict[str, Any] = {"closed_at": fed.position}
        if until is None and (latest := fed.end) is not None:
            until = latest
            if current:
                until, noted["ending"] = await replica.use(lambda state: state.stream.default_ending(latest))
        # Only a rebuild takes back what was counted after `until`.
        backdated = until is not None and fed.latest is not None and until < fed.latest
        end = msgspec.json.encode(until)
        noted |= {"stale": True} if backdated or not current else {}
        while not replica.progress.closed:
            await _edit(replica, replica.progress, [origin_change(noted), (Kind.CLOSE, end)])
        return (await self.caught_up(name, _CATCHING_UP_SECONDS))[0] if backdated else replica

    async def result(self, name: str, wait: float, result: Callable[[float], Awaitable[bytes]]) -> bytes:
        """`result`, given the seconds left, and not `settled` while the stream is behind its source."""
        replica = self._replicas.held(name) or await self._replicas.fresh(name)
        if origin_of(replica) is None:
            return await result(wait)
        start = time.monotonic()
        _, current = await self.caught_up(name, wait)
        encoded = await result(max(start + wait - time.monotonic(), 0))
        return encoded if current else encoded.replace(b'"settled":true', b'"settled":false', 1)

    async def caught_up(self, name: str, seconds: float) -> tuple[Replica, bool]:
        """Wait until the stream has, with hindsight, all that its source held at the call; and say if it has."""
        start, replica = time.monotonic(), await self._replicas.fresh(name)
        head = await self._source_head(replica)
        while head:
            fed = await read_note(self._store, head.ref, Fed)
            replica, waited = await self._replicas.fresh(name), time.monotonic() - start
            origin = origin_of(replica)
            stale = origin and origin.awaits_hindsight and origin.exact < head.end.position
            if not origin or (fed.position >= head.end.position and origin.rebuilding is None and not stale):
                break
            if waited >= seconds or self._watching.draining:
                return replica, False
            if stale and not replica.progress.activity.awaited:
                await committer(replica).submit(Write((Kind.WAITING, b"")))
            await asyncio.sleep(min(0.01 + waited / 20, 0.1, seconds - waited))
        return replica, True

    async def _fed(self, name: str) -> Fed:
        """The worker's note, once it has read all that the stream's source held at the call."""
        if not (head := await self._source_head(await self._replicas.fresh(name))):
            return Fed()
        fed = await read_note(self._store, head.ref, Fed, head.end.position, _CATCHING_UP_SECONDS)
        if fed.position < head.end.position:
            raise StoreUnavailable("this stream is behind its source; check that a worker runs, and retry")
        return fed

    async def _source_head(self, replica: Replica) -> Head | None:
        """None if the source is gone, or the stream was imported from elsewhere."""
        with suppress(NoSuchSource):
            if origin := origin_of(replica):
                head = await source_head(self._store, origin.spec["source"])
                return head if head.ref == origin.source else None
        return None

    async def _source(self, origin: Origin) -> SourceLog | None:
        with suppress(NoSuchSource):
            source_log = await self._sources.fresh(origin.spec["source"])
            return source_log if source_log.ref == origin.source else None
        return None


async def _edit(replica: Replica, seen: Progress, records: list[Record]) -> bool:
    """Whether the records applied, which they do unless the stream has been changed or rebuilt since it was `seen`."""
    edits, mark = reached(seen.positions, EDITS), secrets.token_bytes(8)
    sent = await committer(replica).advance([Span(EDITS, edits, edits + 1, mark)], records)
    return sent and replica.progress.positions[EDITS].note == mark


def _records(
    replica: Replica, origin: Origin, source_log: SourceLog, asked: dict[str, Any], latest: float | None
) -> list[Record]:
    if asked.get("source", source_log.name) != source_log.name:
        raise SpecError("a stream keeps its source; create a new stream to read another")
    split = {field: asked[field] for field in ("allocation", "at") if field in asked}
    fields = {field: value for field, value in (origin.fields | asked).items() if field not in split}
    fields |= {"allocation": origin.fields.get("allocation")}
    query = Query.parse(source_log.source, fields)
    for _, shares in origin.allocations:  # a rebuild declares them again
        try:
            check_allocation(query.spec, shares)
        except SpecError as error:
            raise SpecError(f"an earlier split would no longer fit ({error}); create a new stream") from None
    change = read_change(query.spec, replica.progress.closed, split) if split else Change(None, None, {})
    wanted: dict[str, Any] = {"fields": query.fields, "spec": query.to_dict()}
    if recipe_of(source_log.source, query) != origin.recipe:
        if query.experiment in source_log.state.expired:
            raise expired("this change", query.experiment)
        check_new(Stream(query.spec), fed=True)
        wanted["rebuilding"] = 0
    elif query.spec != replica.spec:
        change = change._replace(fields=query.spec.to_dict())
    if change.allocation is not None:
        if change.at is None:  # a time that a rebuild can use too
            change = change._replace(at=None if latest is None else math.nextafter(latest, math.inf))
        elif not origin.frozen:
            wanted["stale"] = True  # it may apply to events that the stream has had
        wanted["allocations"] = [*origin.allocations, (change.at, change.allocation)]
    applies = (change.allocation is not None or change.fields) and query.spec.arms == replica.spec.arms
    return [origin_change(wanted), *([(Kind.CHANGE, msgspec.json.encode(change))] if applies else [])]


def _records_without_source(replica: Replica, origin: Origin, asked: dict[str, Any]) -> list[Record]:
    """With its source deleted or left behind, only the reading can change."""
    if fixed := [field for field in asked if field in (*QUERY_FIELDS, "allocation", "at")]:
        raise FixedError(f"this stream's source is gone, so {fixed[0]} cannot change; create a new stream")
    fields = dict(asked)
    if isinstance(outcomes := asked.get("outcomes"), list):
        fields["outcomes"] = [_completed(outcome, origin) for outcome in outcomes]
    spec = reread(replica.spec, fields).to_dict()
    shown = origin.spec | {field: spec.get(field) for field in fields}
    shown["outcomes"] = [
        {field: value for field, value in old.items() if field not in OUTCOME_READING_FIELDS} | new
        for old, new in zip(origin.spec["outcomes"], spec["outcomes"], strict=False)
    ]
    change = msgspec.json.encode(Change(None, None, fields))
    return [origin_change({"spec": shown}), (Kind.CHANGE, change)]


def _completed(outcome: Any, origin: Origin) -> Any:
    """What an outcome leaves unsaid stays as it is, since its metric can no longer be looked up."""
    outcome = {"name": outcome} if isinstance(outcome, str) else outcome
    for old in origin.spec["outcomes"]:
        if isinstance(outcome, dict) and outcome.get("name") == old["name"]:
            return {
                field: value
                for field, value in (old | outcome).items()
                if value is not None and (field in Outcome.model_fields or value != old.get(field))
            }
    return outcome
