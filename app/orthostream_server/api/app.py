"""The routes, put together."""

from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response

from orthostream_server.access import Access
from orthostream_server.api import events, files, health, openapi, previews, results, sources, streams
from orthostream_server.api.answers import EXPECTED_ERRORS, refusal
from orthostream_server.api.gate import Gate
from orthostream_server.api.service import Service
from orthostream_server.dashboard.routes import router as dashboard

_DESCRIPTION = (
    "Causal effects from a live stream. To try it, create the stream `checkout` with the example spec,"
    " post the example events, and get its estimate."
)


async def _refuse(request: Request, error: Exception) -> Response:
    return refusal(error)


def make_app(service: Service, access: Access) -> Gate:
    app = FastAPI(
        title="Orthostream",
        version=version("orthostream"),
        description=_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys((*EXPECTED_ERRORS, Exception), _refuse),
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.openapi = cache(partial(openapi.describe, app))  # type: ignore[method-assign]
    routers = (
        streams.router,
        sources.router,
        events.router,
        files.router,
        results.router,
        health.router,
        openapi.router,
    )
    for router in (*routers, previews.router, dashboard):
        app.include_router(router)
    return Gate(app, service, access)
