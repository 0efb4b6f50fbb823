"""Routes that take files, each row of which counts once."""

import asyncio
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from orthostream.data.readers.formats import CSV
from orthostream.errors import InputError
from orthostream_server.api.answers import Error, Json
from orthostream_server.api.bodies import Body, media_type
from orthostream_server.api.openapi import EVENT_EXAMPLES, documented, json_of, tables
from orthostream_server.api.service import Name, Serving
from orthostream_server.api.shapes import AcceptedFile, FileParts
from orthostream_server.errors import Conflict
from orthostream_server.streams import files
from orthostream_server.uploads.bundle import unbundle
from orthostream_server.uploads.parts import Part, UnclearFile

FileNames = Annotated[tuple[str, ...], Query(description="The file's name, for messages; or each file's")]
FileSizes = Annotated[
    tuple[int, ...], Query(description="Each file's bytes, if the body holds several in a row")
]
FromRow = Annotated[int | None, Query(ge=1, description="The first new row, to settle a 409")]
Sheet = Annotated[str | None, Query(description="A workbook's sheet")]

_DOCUMENTED = documented({200: json_of(AcceptedFile)}, 409, 415, takes=tables(EVENT_EXAMPLES))

router = APIRouter(prefix="/v1/streams/{name}/files", tags=["events"])


@router.post("", **_DOCUMENTED)
async def post_file(
    name: Name,
    request: Request,
    service: Serving,
    file: FileNames = (),
    size: FileSizes = (),
    from_row: FromRow = None,
    sheet: Sheet = None,
) -> Response:
    """Add the rows of a whole file that the stream lacks. The body shows its own format.

    A file that seems to be an earlier one, edited, gets a 409, whose `row` is the likeliest `from_row`.
    """
    replica, headers = await service.replicas.fresh(name), dict(request.headers.raw)
    format_, stated = media_type(headers)
    async with Body(service.bodies, headers, request.receive, service.settings.max_body_bytes) as body:
        try:
            accepted, rows = await files.add_files(
                service.ingest,
                replica,
                unbundle(body, file, size),
                format_ if stated else CSV,
                from_row,
                sheet,
            )
        except UnclearFile as error:
            return Json(Error(str(error), error.first_new), Conflict.status)
    service.metrics.events.inc(accepted)
    return Json(AcceptedFile(accepted, rows))


@router.get("", **documented({200: json_of(FileParts)}))
async def get_files(name: Name, service: Serving) -> Response:
    """What the stream remembers of its files: a part for each time that one added rows."""
    positions = (await service.replicas.fresh(name)).progress.positions
    return Json(await asyncio.to_thread(lambda: msgspec.json.encode(FileParts(files.known_parts(positions)))))


@router.post("/rows", include_in_schema=False)
async def post_file_rows(
    name: Name, part: str, start: Annotated[int, Query(ge=0)], request: Request, service: Serving
) -> Response:
    """How `send` sends a file of any size, once it has worked out the parts from `get_files`."""
    try:
        described = msgspec.json.decode(part, type=Part)
    except msgspec.DecodeError as error:
        raise InputError(f"part is not a file's part ({error}); use `orthostream send`") from None
    replica, headers = await service.replicas.fresh(name), dict(request.headers.raw)
    async with Body(service.bodies, headers, request.receive, service.settings.max_body_bytes) as body:
        accepted = await files.add_rows(
            service.ingest, replica, body, media_type(headers)[0], described, start
        )
    if accepted is None:
        raise Conflict("the stream is somewhere else in this file; ask again which rows it has")
    service.metrics.events.inc(accepted)
    return Json(AcceptedFile(accepted, described.rows))
