"""Routes for whatever watches the server."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from orthostream_server.api.answers import Error, Json
from orthostream_server.api.openapi import TEXT, documented, json_of
from orthostream_server.api.service import Serving
from orthostream_server.api.shapes import Health
from orthostream_server.errors import StoreUnavailable

T = TypeVar("T")

_HEALTHY = {"content": json_of(Health)}

router = APIRouter(tags=["operations"], default_response_class=Response)


@router.get("/healthz", responses={200: _HEALTHY})
async def liveness() -> Response:
    """The process is running."""
    return Json(Health("ok", []))


@router.get("/readyz", responses={200: _HEALTHY, 503: {"content": json_of(Error)}})
async def readiness(service: Serving) -> Response:
    """The store takes durable writes. `warnings` names a shard that does not, or a risk that was accepted."""
    return Json(Health("ready", await service.check_store()))


@router.get("/metrics", **documented({200: {"text/plain": TEXT}}))
async def metrics(service: Serving) -> Response:
    """Prometheus metrics."""
    streams, warnings = await asyncio.gather(
        _unless_down(service.summaries()), _unless_down(service.check_every_shard())
    )
    content = service.metrics.render(streams or [], store_up=streams is not None and warnings is not None)
    return Response(content, media_type=CONTENT_TYPE_LATEST)


async def _unless_down(answer: Awaitable[T]) -> T | None:
    try:
        return await answer
    except StoreUnavailable:
        return None
