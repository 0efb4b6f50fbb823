"""Every request passes here first, for access and metrics."""

import logging
import time
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orthostream_server.access import Access
from orthostream_server.api.answers import EXPECTED_ERRORS, refusal
from orthostream_server.api.events import post_events
from orthostream_server.api.results import get_estimate
from orthostream_server.api.service import Service
from orthostream_server.errors import StoreUnavailable

_STREAMS = "/v1/streams/"
_COMPLAINT_SECONDS = 5
# Going through FastAPI triples the processor time of these two, so their declared endpoints are called from here.
_BUSIEST: dict[tuple[str, str | None], Callable[[str, Request, Service], Awaitable[Response]]] = {
    ("POST", "events"): post_events,
    ("GET", "estimate"): get_estimate,
}

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, app: ASGIApp, service: Service, access: Access) -> None:
        self._app, self._service, self._access = app, service, access
        self._verbose = log.isEnabledFor(logging.DEBUG)
        self._next_complaint = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
        name, action = "", None
        if path.startswith(_STREAMS):
            name, _, action = path[len(_STREAMS) :].partition("/")
        route, response = "other", None
        try:
            scope["state"] = {"access": self._access, "grant": self._access.check(method, path, headers)}
            if (endpoint := _BUSIEST.get((method, action))) and not scope["query_string"]:
                route = endpoint.__name__
                response = await endpoint(name, Request(scope, receive), self._service)
        except Exception as error:
            response = refusal(error)
            self._log(error)
        if response is None:
            status = await self._route(scope, receive, send)
            route = getattr(scope.get("route"), "name", route)
        else:
            status = response.status_code
            await response(scope, receive, send)
        seconds = time.perf_counter() - start
        self._service.metrics.count_request(route, status, seconds)
        if self._verbose:
            log.debug("request", extra={"method": method, "path": path, "status": status, "seconds": seconds})

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> int:
        status = 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception as error:  # which FastAPI has answered, with `refusal`
            self._log(error)
        return status

    def _log(self, error: Exception) -> None:
        if not isinstance(error, EXPECTED_ERRORS):
            log.error("a request failed", exc_info=error)
        elif isinstance(error, StoreUnavailable) and time.monotonic() > self._next_complaint:
            self._next_complaint = time.monotonic() + _COMPLAINT_SECONDS
            log.warning("%s", error)
