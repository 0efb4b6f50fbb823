"""Routes for sources."""

import asyncio
import secrets
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Path, Query, Request, Response

from orthostream.data.readers.formats import CSV, NDJSON
from orthostream.errors import InputError, SpecError
from orthostream.sources import lines
from orthostream.sources.flat import Named
from orthostream.spec.source import Source
from orthostream_server.api.answers import Error, Json
from orthostream_server.api.bodies import JSON, MAX_DOCUMENT_BYTES, Body, media_type
from orthostream_server.api.events import KEY_PARAMETER, REPLAYED, idempotency_key
from orthostream_server.api.files import FromRow, Sheet
from orthostream_server.api.openapi import documented, json_of, tables
from orthostream_server.api.service import Service, Serving
from orthostream_server.api.shapes import ArchiveInfo, Kept, KeptFile, SourceInfo, SourceList, SourcePositions
from orthostream_server.errors import Conflict, NoSuchSource
from orthostream_server.sources.intake import read_events, read_post, write_key_of
from orthostream_server.sources.log import SourceLog
from orthostream_server.sources.notes import Seen, read_note
from orthostream_server.sources.prints import FilePrints
from orthostream_server.streams.positions import Span
from orthostream_server.streams.replicas import NAME_PATTERN
from orthostream_server.uploads.parts import UnclearFile

_SEEN_SECONDS = 2  # for the worker to count the latest events
_INLINE_BYTES = 64 * 1024
_MAX_SPANS, _MAX_INPUT_LENGTH = 1_000, 400
_INFO = json_of(SourceInfo)
_EXAMPLE = {"metrics": {"revenue": {"event": "Order Completed", "value": "properties.total"}}}
_SPEC = {JSON: {"schema": {"type": "object", "description": "See docs/sources.md"}, "example": _EXAMPLE}}
_EVENTS = [{"userId": "ada", "event": "Order Completed", "properties.total": 40}]
_TAKES_EVENTS = documented({200: json_of(Kept)}, 409, 415, takes=tables(_EVENTS), parameters=[KEY_PARAMETER])

SourceName = Annotated[
    str,
    Path(openapi_examples={"shop": {"value": "shop"}}, json_schema_extra={"pattern": f"^{NAME_PATTERN}$"}),
]

router = APIRouter(prefix="/v1/sources", tags=["sources"])


async def _info(service: Service, log: SourceLog, request: Request, wait: float = 0) -> SourceInfo:
    store, state = service.replicas.store, log.state
    seen = await read_note(store, log.ref, Seen, log.head.end.position, wait)
    if not request.state.grant.admin:  # examples hold users' ids
        for unusable in seen.unusable.values():
            unusable.examples = []
    sizes = sum(file.events for file in state.files), sum(file.size for file in state.files)
    return SourceInfo(
        name=log.name,
        spec=log.source.to_dict(),
        created=log.head.created,
        streams=await service.sources.stream_names(log),
        current=seen.position >= log.head.end.position,
        expired=state.expired,
        removals=len(state.removals),
        archive=ArchiveInfo(
            len(state.files), *sizes, min((file.first for file in state.files), default=None)
        ),
        **{name: value for name, value in msgspec.structs.asdict(seen).items() if name != "position"},
    )


async def _document(service: Service, request: Request, what: str) -> dict[str, Any]:
    fields = await service.bodies.document(dict(request.headers.raw), request.receive, what)
    if not isinstance(fields, dict):
        raise SpecError(f"{what} must be a JSON object")
    return fields


@router.put("/{name}", **documented({201: _INFO, 200: _INFO}, 409, takes=_SPEC))
async def create_source(name: SourceName, request: Request, service: Serving) -> Response:
    """Create a source: 201, or 200 if it exists with the same spec."""
    source = await asyncio.to_thread(Source.parse, await _document(service, request, "a source's spec"))
    log, new = await service.sources.create(name, source)
    return Json(await _info(service, log, request), 201 if new else 200)


@router.get("", **documented({200: json_of(SourceList)}))
async def list_sources(request: Request, service: Serving) -> Response:
    found = []
    for name in await service.sources.names():
        with suppress(NoSuchSource):
            found.append(await _info(service, await service.sources.fresh(name), request))
    return Json(SourceList(found))


@router.get("/{name}", **documented({200: _INFO}))
async def get_source(name: SourceName, request: Request, service: Serving) -> Response:
    """Its spec and streams, the event names, experiments and arms seen, and what was unusable."""
    return Json(await _info(service, await service.sources.fresh(name), request, _SEEN_SECONDS))


@router.patch("/{name}", **documented({200: _INFO}, 409, takes=_SPEC))
async def change_source(name: SourceName, request: Request, service: Serving) -> Response:
    """Replace some fields. Metrics change one by one, and null removes one. The streams follow."""
    log = await service.sources.change(name, await _document(service, request, "a change"))
    return Json(await _info(service, log, request))


@router.delete("/{name}", **documented({204: {}}, 409))
async def delete_source(name: SourceName, service: Serving) -> Response:
    """Delete it and its archive. Its streams must be closed or deleted first."""
    await service.sources.delete(name)
    return Response(status_code=204)


@router.post("/{name}/events", **_TAKES_EVENTS)
async def post_source_events(
    name: SourceName,
    request: Request,
    service: Serving,
    spans: Annotated[str, Query(include_in_schema=False)] = "[]",
) -> Response:
    """Keep events, nested or flat. A malformed body is refused whole; an unusable event is counted."""
    headers, limit = dict(request.headers.raw), service.settings.max_body_bytes
    format_, key, grant = media_type(headers)[0], idempotency_key(headers), request.state.grant
    batch = key or secrets.token_hex(16).encode()
    async with Body(service.bodies, headers, request.receive, limit if grant else MAX_DOCUMENT_BYTES) as body:
        if grant is None:
            request.state.access.check_write_key(
                name, await asyncio.to_thread(write_key_of, body, MAX_DOCUMENT_BYTES)
            )
        source = None if format_ in (JSON, NDJSON) else (await service.sources.fresh(name)).source
        read = partial(read_post, body, format_, limit, source, batch, key is not None, _spans(spans))
        if len(body) <= _INLINE_BYTES and body.startswith((b"{", b"[")):
            post = read()
        else:
            async with service.sources.decodes:
                post = await asyncio.to_thread(read)
        replayed = await service.sources.add(name, post)
    service.metrics.events.inc(0 if replayed else post.events.count)
    return Json(Kept(post.events.count, batch.decode("latin-1")), headers=REPLAYED if replayed else None)


@router.post("/{name}/v1/batch", **_TAKES_EVENTS)
async def post_source_batch(name: SourceName, request: Request, service: Serving) -> Response:
    """The same, where Segment's and RudderStack's clients send when their `host` is the source's URL."""
    return await post_source_events(name, request, service)


@router.post("/{name}/files", **documented({200: json_of(KeptFile)}, 409, 415, takes=tables(_EVENTS)))
async def post_source_file(
    name: SourceName,
    request: Request,
    service: Serving,
    from_row: FromRow = None,
    skip_matches: Annotated[bool, Query(description="To settle a 409: doubtful events are repeats")] = False,
    sheet: Sheet = None,
) -> Response:
    """Keep the events of a whole file that the source lacks, as `orthostream send` does.

    If it is unclear which those are, the answer is a 409, whose `row` is the likeliest `from_row`.
    """
    headers, limit = dict(request.headers.raw), service.settings.max_body_bytes
    format_, stated = media_type(headers)
    async with Body(service.bodies, headers, request.receive, limit) as body:
        async with service.sources.decodes:
            log, format_ = await service.sources.fresh(name), format_ if stated else CSV
            text, rows = await asyncio.to_thread(read_events, body, format_, limit, log.source, sheet, True)
        text = lines.ended(text)
        try:
            accepted, batch, edited, alike = await service.sources.add_file(
                name, text, from_row, skip_matches
            )
        except UnclearFile as error:
            return Json(Error(str(error), error.first_new), Conflict.status)
    service.metrics.events.inc(accepted)
    return Json(KeptFile(accepted, rows, batch, edited, alike))


@router.post("/{name}/files/compare", include_in_schema=False)
async def compare_source_file(name: SourceName, request: Request, service: Serving) -> Response:
    """How `send` learns which events of a file of any size the source lacks. It changes nothing."""
    headers = dict(request.headers.raw)
    async with Body(service.bodies, headers, request.receive, service.settings.max_body_bytes) as body:
        try:
            file = msgspec.msgpack.decode(body, type=FilePrints)
        except msgspec.DecodeError as error:
            raise InputError(f"the body does not describe a file ({error}); use `orthostream send`") from None
        return Json(await service.sources.compare(name, file))


def _spans(text: str) -> list[Span]:
    try:
        spans = msgspec.json.decode(text, type=list[Span])
    except msgspec.DecodeError as error:
        raise InputError(f"spans is a list of [input, start, end] ({error})") from None
    sizes = (len(span.input) + len(span.note or b"") for span in spans)
    if len(spans) > _MAX_SPANS or max(sizes, default=0) > _MAX_INPUT_LENGTH:
        raise InputError(
            f"give up to {_MAX_SPANS:,} spans, with inputs of up to {_MAX_INPUT_LENGTH} characters"
        )
    if not all(0 <= span.start <= span.end < 2**63 for span in spans):
        raise InputError("a span goes forward, from a start of 0 or more")
    return spans


@router.get("/{name}/positions", **documented({200: json_of(SourcePositions)}))
async def get_source_positions(name: SourceName, service: Serving) -> Response:
    """How far the source has got in each Kafka partition, and what a sender needs to read a file."""
    log = await service.sources.fresh(name)
    fields = log.source.model_dump(mode="json", exclude={"metrics", "retention"})
    return Json(SourcePositions(dict(log.state.positions), fields, Named.of(log.source)._asdict()))


@router.delete("/{name}/units/{id:path}", **documented({202: _INFO}))
async def erase_unit(name: SourceName, id: str, request: Request, service: Serving) -> Response:
    """Erase the events so far of the user who has this id, under all their ids. The streams follow."""
    return Json(await _info(service, await service.sources.erase(name, id), request), 202)


@router.delete("/{name}/batches/{key:path}", **documented({202: _INFO}))
async def retract_batch(name: SourceName, key: str, request: Request, service: Serving) -> Response:
    """Take back the request that had this Idempotency-Key, or was answered with this `batch`."""
    return Json(await _info(service, await service.sources.retract(name, key.encode()), request), 202)
