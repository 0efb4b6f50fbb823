"""Serves the dashboard's files. They hold no data, so they need no key."""

import zlib
from pathlib import PurePosixPath

from fastapi import APIRouter, HTTPException, Request, Response

from orthostream_server.dashboard.assets import assets

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # check the ETag on each load, so that an upgrade never mixes versions
}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def index(request: Request) -> Response:
    return await static_file("index.html", request)


@router.get("/static/{path:path}")
async def static_file(path: str, request: Request) -> Response:
    content = assets().get(path)
    if content is None:
        raise HTTPException(404, "the dashboard has no such file")
    headers = _HEADERS | {"ETag": f'"{zlib.crc32(content):08x}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    media_type = _MEDIA_TYPES.get(PurePosixPath(path).suffix, "text/plain")
    return Response(content, media_type=media_type, headers=headers)
