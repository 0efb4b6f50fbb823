"""Routes for whatever watches the server."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from orthostream_server.api.answers import Error, Json
from orthostream_server.api.openapi import TEXT, documented, json_of
from orthostream_server.api.service import Serving
from orthostream_server.api.shapes import Health
from orthostream_server.errors import StoreUnavailable

_HEALTHY = {"content": json_of(Health)}

router = APIRouter(tags=["operations"], default_response_class=Response)


@router.get("/healthz", responses={200: _HEALTHY})
async def liveness() -> Response:
    """The process is running."""
    return Json(Health("ok", []))


@router.get("/readyz", responses={200: _HEALTHY, 503: {"content": json_of(Error)}})
async def readiness(service: Serving) -> Response:
    """The store answers. `warnings` says if it could lose acknowledged events."""
    return Json(Health("ready", await service.check_store()))


@router.get("/metrics", **documented({200: {"text/plain": TEXT}}))
async def metrics(service: Serving) -> Response:
    """Prometheus metrics."""
    try:
        streams = await service.summaries()
    except StoreUnavailable:
        streams = None
    return Response(service.metrics.render(streams), media_type=CONTENT_TYPE_LATEST)
