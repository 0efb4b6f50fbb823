"""Routes that say what a file holds and what a stream would make of it. They store nothing."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from orthostream.data.readers.completion import complete, draft_rules
from orthostream.data.readers.files import read_file
from orthostream.data.readers.formats import CSV
from orthostream.data.readers.reader import Reader
from orthostream.errors import SpecError
from orthostream.stream import Stream
from orthostream_server.api.answers import Json
from orthostream_server.api.bodies import Body, media_type, parse_json
from orthostream_server.api.files import FileNames, FileSizes, Sheet
from orthostream_server.api.openapi import EVENT_EXAMPLES, PARTIAL_SPEC, documented, json_of, tables
from orthostream_server.api.service import Serving
from orthostream_server.api.shapes import Limits
from orthostream_server.decoding import open_body
from orthostream_server.uploads.bundle import merged, unbundle
from orthostream_server.uploads.columns import FileSketch, sketch
from orthostream_server.uploads.preview import FilePreview, preview

router = APIRouter(prefix="/v1", tags=["previews"])


@router.get("/limits", **documented({200: json_of(Limits)}))
async def get_limits(service: Serving) -> Response:
    """The largest body that a request may have."""
    return Json(Limits(service.settings.max_body_bytes))


@router.post("/previews/columns", **documented({200: json_of(FileSketch)}, 415, takes=tables(EVENT_EXAMPLES)))
async def preview_columns(request: Request, service: Serving, sheet: Sheet = None) -> Response:
    """A file's columns, each with its kind and, if it has few, its values."""
    async with _body(request, service) as body:
        format_ = _format(request)
        return Json(
            await service.ingest.decoded(lambda most: sketch(open_body(body, format_, None, most, sheet)))
        )


@router.post("/previews/stream", **documented({200: json_of(FilePreview)}, 415, takes=tables(EVENT_EXAMPLES)))
async def preview_stream(
    spec: Annotated[str, Query(openapi_examples={"checkout": {"value": PARTIAL_SPEC}})],
    request: Request,
    service: Serving,
    sheet: Sheet = None,
    file: FileNames = (),
    size: FileSizes = (),
) -> Response:
    """The spec as the first file completes it, with the arms, counts and problems of all the files together."""
    fields, format_ = parse_json(spec, "spec"), _format(request)
    if not isinstance(fields, dict):
        raise SpecError("spec must be a JSON object")

    def work(most: int) -> FilePreview:
        draft, (first, *others) = draft_rules(fields), unbundle(body, file, size)
        with first.named_in_errors():
            frame = open_body(first.body, format_, draft, first.limit(most), sheet)
            stream = Stream(complete(fields, draft, frame), history=False)
            reader, grouped = Reader(stream.layout), stream.spec.unit or stream.spec.cluster
            whole = None if grouped else open_body(first.body, format_, None, first.limit(most), sheet)
            batches = [read_file(reader, frame)]
        for other in others:
            with other.named_in_errors():
                frame = open_body(other.body, format_, reader.rules, other.limit(most), sheet)
                batches.append(read_file(reader, frame))
        return preview(stream, merged(stream.layout, batches) if others else batches[0], whole)

    async with _body(request, service) as body:
        return Json(await service.ingest.decoded(work))


def _body(request: Request, service: Serving) -> Body:
    return Body(service.bodies, dict(request.headers.raw), request.receive, service.settings.max_body_bytes)


def _format(request: Request) -> str:
    format_, stated = media_type(dict(request.headers.raw))
    return format_ if stated else CSV
