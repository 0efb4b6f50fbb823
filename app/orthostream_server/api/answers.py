"""Responses, and the one place where an error becomes one."""

from collections.abc import Mapping

import msgspec
from fastapi.exceptions import RequestValidationError
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.responses import Response

from orthostream.errors import FixedError, InputError, LimitError
from orthostream_server.errors import ServiceError

EXPECTED_ERRORS = (ServiceError, InputError, RequestValidationError, HTTPException)
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_JSON_HEADERS = [(b"content-type", b"application/json"), (b"x-content-type-options", b"nosniff")]


class Error(msgspec.Struct):
    """`row` counts a body's events from 1. `code` is the HTTP status, which RudderStack's client looks for here."""

    message: str
    row: int | None = None
    column: str | None = None
    code: int = 0


class Json(Response):
    """Takes bytes that are JSON already, or anything that msgspec encodes."""

    def __init__(self, content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        self.status_code, self.background = status, None
        content = replace(content, code=status) if isinstance(content, Error) else content
        self.body = content if isinstance(content, bytes) else msgspec.json.encode(content)
        self.raw_headers = [(b"content-length", b"%d" % len(self.body)), *_JSON_HEADERS]
        if headers:
            self.headers.update(headers)


def refusal(error: Exception) -> Json:
    if isinstance(error, InputError):
        status = 413 if isinstance(error, LimitError) else 409 if isinstance(error, FixedError) else 422
        return Json(Error(_encodable(error), error.row, error.column and _encodable(error.column)), status)
    if isinstance(error, ServiceError):
        return Json(Error(_encodable(error)), error.status, _HEADERS.get(error.status))
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return Json(Error(f"{first['loc'][-1]}: {first['msg']}"), 422)
    if isinstance(error, HTTPException):
        return Json(Error(f"{error.detail}; /docs lists the requests"), error.status_code, error.headers)
    return Json(Error("the server failed; its log has the details"), 500)


def _encodable(text: object) -> str:
    """A message may quote input that holds half a surrogate pair."""
    return str(text).encode(errors="replace").decode()
