"""Reading a request's body, within the limits."""

import asyncio
import codecs
from types import TracebackType
from typing import Any

import msgspec
from starlette.types import Receive

from orthostream.data.readers.formats import ARROW, CSV, MEDIA_TYPES, WORKBOOK
from orthostream.errors import InputError, LimitError
from orthostream_server.access import Headers
from orthostream_server.errors import Overloaded, UnsupportedMedia

JSON = "application/json"
MAX_DOCUMENT_BYTES = 4 * 2**20  # a spec, or another body that is not events

_MEDIA_TYPES = {name.encode(): name for name in MEDIA_TYPES} | {
    b"application/vnd.apache.arrow.file": ARROW,
    b"application/vnd.ms-excel": CSV,  # which Windows calls a CSV too; a workbook shows itself
    b"application/vnd.oasis.opendocument.spreadsheet": WORKBOOK,
    b"text/tab-separated-values": CSV,
    **dict.fromkeys([b"application/zip", b"application/gzip", b"application/octet-stream"], CSV),
}
_UNSTATED = (b"", b"application/x-www-form-urlencoded", b"text/plain")  # what curl -d and fetch() send
_THREAD_JOIN_BYTES = 8 * 2**20
_STALLED_SECONDS = 60


def media_type(headers: Headers) -> tuple[str, bool]:
    """The body's format, and whether the request stated it. If not, it is taken to be JSON."""
    given = headers.get(b"content-type", b"")
    if given not in _MEDIA_TYPES:
        given = given.partition(b";")[0].strip().lower()
    if headers.get(b"content-encoding", b"gzip").lower() not in (b"gzip", b"identity"):
        raise UnsupportedMedia("the only Content-Encoding accepted is gzip")
    if given in _MEDIA_TYPES:
        return _MEDIA_TYPES[given], True
    if given in _UNSTATED:
        return JSON, False
    raise UnsupportedMedia(
        f"cannot read {given[:80].decode('latin-1')!r}; set Content-Type to one of {', '.join(MEDIA_TYPES)}"
    )


def parse_json(text: bytes | str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{what} must be a JSON object ({error})") from None


class Bodies:
    """Bounds the memory that all the bodies in progress take together."""

    def __init__(self, max_bytes: int) -> None:
        self.free = max_bytes

    async def document(self, headers: Headers, receive: Receive, what: str) -> Any:
        async with Body(self, headers, receive, MAX_DOCUMENT_BYTES) as body:
            return parse_json(body.removeprefix(codecs.BOM_UTF8), what)


class Body:
    """`async with Body(...) as data` reads it, and counts it against `bodies` until the block ends."""

    __slots__ = ("_bodies", "_limit", "_receive", "_size")

    def __init__(self, bodies: Bodies, headers: Headers, receive: Receive, limit: int) -> None:
        self._bodies, self._receive, self._limit, self._size = bodies, receive, limit, 0
        if int(headers.get(b"content-length", 0)) > limit:
            raise self._too_large()

    async def __aenter__(self) -> bytes:
        try:
            parts = [message := await self._next()]
            while message.get("more_body"):
                async with asyncio.timeout(_STALLED_SECONDS):  # or it would hold its share for good
                    parts.append(message := await self._next())
            if len(parts) == 1:
                return message["body"]
            pieces = [part["body"] for part in parts]
            if self._size < _THREAD_JOIN_BYTES:
                return b"".join(pieces)
            return await asyncio.to_thread(b"".join, pieces)
        except BaseException as error:
            self._bodies.free += self._size
            if isinstance(error, TimeoutError):
                raise InputError(
                    f"no more of the body came for {_STALLED_SECONDS} s; send it again"
                ) from None
            raise

    async def __aexit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._bodies.free += self._size

    async def _next(self) -> Any:
        message = await self._receive()
        if message["type"] != "http.request":
            raise InputError("the connection closed before the end of the body; send it again")
        size = len(message["body"])
        self._size += size
        self._bodies.free -= size
        if self._size > self._limit:
            raise self._too_large()
        if self._bodies.free < 0:
            raise Overloaded("too many large requests are in progress; retry shortly")
        return message

    def _too_large(self) -> LimitError:
        return LimitError(f"the body is over the limit of {self._limit:,} bytes; send less at a time")
