"""Routes that create, list, change and move streams."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from orthostream.data.changes import event_time, read_change
from orthostream.errors import SpecError
from orthostream.spec import Spec
from orthostream_server.api.answers import Json
from orthostream_server.api.bodies import JSON, Body, media_type, parse_json
from orthostream_server.api.openapi import (
    BINARY,
    EVENT_EXAMPLES,
    PARTIAL_SPEC,
    SPEC_EXAMPLE,
    documented,
    json_of,
    tables,
)
from orthostream_server.api.service import Name, Serving
from orthostream_server.api.shapes import StreamInfo, StreamLine, StreamList
from orthostream_server.decoding import infer_spec
from orthostream_server.sources.streams import origin_of
from orthostream_server.streams import catalogue
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.state import Kind, Record

_INFO = json_of(StreamInfo)
_FILE = {"application/octet-stream": BINARY}
_CHANGE = {
    "schema": {
        "type": "object",
        "description": "A new `allocation`, with the event time `at` which it began; or other fields of the spec",
        "properties": {
            "allocation": {"type": "object", "additionalProperties": {"type": "number"}},
            "at": {"type": ["string", "number"]},
        },
    },
    "example": {"allocation": {"A": 0.1, "B": 0.9}},
}

router = APIRouter(prefix="/v1", tags=["streams"])


def _info(replica: Replica, status: int = 200) -> Json:
    activity, now = replica.progress.activity, replica.now()
    timing = (activity.event_rate(now), activity.last_event_age(now), activity.worker_lag(now))
    identity = replica.ref.name, catalogue.shown_spec(replica), replica.head.created
    old_spec = replica.spec.to_dict() if activity.origin and activity.origin.rebuilding is not None else None
    return Json(StreamInfo(*identity, *timing, activity.last_event, activity.archived, old_spec), status)


@router.put("/streams/{name}", **documented({201: _INFO, 200: _INFO}, 409, takes=json_of(Spec, SPEC_EXAMPLE)))
async def create_stream(name: Name, request: Request, service: Serving) -> Response:
    """Create a stream: 201, or 200 if it exists with the same spec."""
    fields = await service.bodies.document(dict(request.headers.raw), request.receive, "a spec")
    if isinstance(fields, dict) and fields.get("source") is not None:
        replica, new = await service.sourced.create(name, fields)
    else:
        replica, new = await catalogue.create(
            service.replicas, name, await asyncio.to_thread(Spec.parse, fields)
        )
    return _info(replica, 201 if new else 200)


@router.get("/streams", **documented({200: json_of(StreamList)}))
async def list_streams(request: Request, service: Serving) -> Response:
    lines = []
    for head, summary in await service.summaries():
        if not request.state.grant.reads(head.ref.name):
            continue
        activity, now = summary.activity, service.replicas.store.now()
        line = StreamLine(
            name=head.ref.name,
            model=summary.model,
            status=summary.status,
            n=summary.n,
            pending=summary.pending,
            leading=summary.leading,
            verdict=summary.verdict,
            event_rate=activity.event_rate(now),
            last_event_age=activity.last_event_age(now),
            standing=summary.standing,
            attention=None if activity.archived else summary.attention,
            leading_title=summary.leading_title,
            closed=summary.closed,
            archived=activity.archived,
        )
        lines.append(line)
    return Json(StreamList(lines))


@router.get("/streams/{name}", **documented({200: _INFO}))
async def get_stream(name: Name, service: Serving) -> Response:
    """The stream's spec, with its first allocation. The result's `arms` have the one in force."""
    return _info(await service.replicas.fresh(name))


@router.patch("/streams/{name}", **documented({200: _INFO}, 409, takes={JSON: _CHANGE}))
async def change_stream(name: Name, request: Request, service: Serving) -> Response:
    """Declare a split, in which an arm that is left out is stopped; or change roles, margins and minimums.

    On a stream with a source any other field can change too, and the stream is rebuilt.
    """
    asked = await service.bodies.document(dict(request.headers.raw), request.receive, "a change")
    if origin_of(await service.replicas.fresh(name)):
        return _info(await service.sourced.change(name, asked))

    def record(replica: Replica) -> Record:
        return Kind.CHANGE, msgspec.json.encode(read_change(replica.spec, replica.progress.closed, asked))

    return _info(await service.ingest.change(name, record))


@router.post("/streams/{name}/close", **documented({200: _INFO}))
async def close_stream(name: Name, service: Serving, until: str | None = None) -> Response:
    """End the test for good. Its log is complete up to the event time `until`, by default its latest event."""
    if origin_of(replica := await service.replicas.fresh(name)):
        return _info(await service.sourced.close(name, event_time(replica.spec, "until", until)))

    def record(replica: Replica) -> Record:
        return Kind.CLOSE, msgspec.json.encode(event_time(replica.spec, "until", until))

    return _info(await service.ingest.change(name, record))


@router.put("/streams/{name}/archive", **documented({200: _INFO}))
async def archive_stream(name: Name, service: Serving) -> Response:
    """Put the stream away in the dashboard's list. Nothing else about it changes."""
    return _info(await service.ingest.change(name, lambda _: (Kind.ARCHIVE, b"true")))


@router.delete("/streams/{name}/archive", **documented({200: _INFO}))
async def unarchive_stream(name: Name, service: Serving) -> Response:
    return _info(await service.ingest.change(name, lambda _: (Kind.ARCHIVE, b"false")))


@router.delete("/streams/{name}", **documented({204: {}}))
async def delete_stream(name: Name, service: Serving) -> Response:
    await catalogue.delete(service.replicas, name)
    return Response(status_code=204)


@router.get("/streams/{name}/export", **documented({200: _FILE}))
async def export_stream(name: Name, service: Serving) -> Response:
    """The whole stream as one file, with its idempotency receipts."""
    chunks = await catalogue.export(service.replicas, name)

    async def content() -> AsyncIterator[bytes]:
        for chunk in chunks:
            yield bytes(chunk)

    headers = {
        "Content-Length": str(sum(map(len, chunks))),
        "Content-Disposition": f'attachment; filename="{name}.orthostream"',
    }
    return StreamingResponse(content(), media_type=next(iter(_FILE)), headers=headers)


@router.post("/streams/{name}/import", **documented({201: _INFO}, 409, takes=_FILE))
async def import_stream(name: Name, request: Request, service: Serving) -> Response:
    """Create a stream from an export."""
    limit = service.settings.max_import_bytes
    async with Body(service.bodies, dict(request.headers.raw), request.receive, limit) as body:
        replica = await catalogue.restore(service.replicas, name, body)
    await service.sourced.attach(replica)
    return _info(replica, 201)


@router.post("/specs/infer", **documented({200: json_of(Spec)}, 415, takes=tables(EVENT_EXAMPLES)))
async def complete_spec(
    spec: Annotated[str, Query(openapi_examples={"checkout": {"value": PARTIAL_SPEC}})],
    request: Request,
    service: Serving,
) -> Response:
    """Complete a spec's `arms` and `categorical` from a file. Nothing is stored."""
    fields, headers = parse_json(spec, "spec"), dict(request.headers.raw)
    if not isinstance(fields, dict):
        raise SpecError("spec must be a JSON object")
    format_, limit = media_type(headers)[0], service.settings.max_body_bytes
    async with Body(service.bodies, headers, request.receive, limit) as body:
        return Json((await asyncio.to_thread(infer_spec, body, format_, fields, limit)).to_dict())
