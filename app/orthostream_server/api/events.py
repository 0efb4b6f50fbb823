"""Routes that take events."""

from fastapi import APIRouter, Request, Response
from starlette.types import Receive

from orthostream.errors import InputError, LimitError
from orthostream_server.access import Headers
from orthostream_server.api.answers import Json
from orthostream_server.api.bodies import Body, media_type
from orthostream_server.api.openapi import EVENT_EXAMPLES, documented, json_of, tables
from orthostream_server.api.service import Name, Service, Serving
from orthostream_server.api.shapes import Accepted
from orthostream_server.streams.state import Kind

MAX_KEY_BYTES = 1024
REPLAYED = {"Idempotent-Replayed": "true"}
KEY_PARAMETER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Makes a retry safe: the same key and body are counted once",
    "schema": {"type": "string", "minLength": 1, "maxLength": MAX_KEY_BYTES},
}
_DOCUMENTED = documented(
    {200: json_of(Accepted)}, 409, 415, takes=tables(EVENT_EXAMPLES), parameters=[KEY_PARAMETER]
)

router = APIRouter(prefix="/v1/streams/{name}", tags=["events"])


def idempotency_key(headers: Headers) -> bytes | None:
    key = headers.get(b"idempotency-key")
    if key is not None and not 0 < len(key) <= MAX_KEY_BYTES:
        raise InputError(f"an Idempotency-Key has 1 to {MAX_KEY_BYTES} characters; a UUID does well")
    return key


async def take_events(service: Service, name: str, kind: Kind, headers: Headers, receive: Receive) -> Json:
    format_, stated = media_type(headers)
    key = idempotency_key(headers)
    async with Body(service.bodies, headers, receive, service.settings.max_body_bytes) as body:
        try:
            count, (progress, earlier) = await service.ingest.add_events(name, kind, body, format_, key)
        except InputError as error:
            if stated or isinstance(error, LimitError) or body.lstrip().startswith((b"{", b"[")):
                raise
            raise InputError(
                "the body is not JSON, and no Content-Type says what it is; for a CSV file, use"
                " curl -H 'Content-Type: text/csv' --data-binary @FILE"
            ) from None
    answer = Accepted(count, progress.n, progress.pending, progress.theta)
    if earlier:
        return Json(answer, headers=REPLAYED)
    service.metrics.events.inc(count)
    return Json(answer)


@router.post("/events", **_DOCUMENTED)
async def post_events(name: Name, request: Request, service: Serving) -> Response:
    """Add events, all or none. The answer comes once they are durable. Any format may be gzipped."""
    return await take_events(service, name, Kind.EVENTS, dict(request.scope["headers"]), request.receive)


@router.post("/nuisance-events", **_DOCUMENTED)
async def post_nuisance_events(name: Name, request: Request, service: Serving) -> Response:
    """Add events that only train the nuisances, for a stream whose `schedule` is `separate` or `fixed`."""
    return await take_events(
        service, name, Kind.NUISANCE_EVENTS, dict(request.scope["headers"]), request.receive
    )
