"""Routes that read what a stream has estimated."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from orthostream.data.readers import Reader
from orthostream.errors import InputError, LimitError
from orthostream.result import Diagnostics, History, Result
from orthostream.result.page import render
from orthostream.result.spreadsheet import history_csv
from orthostream.spec import nearest
from orthostream_server.api.answers import Json
from orthostream_server.api.bodies import MAX_DOCUMENT_BYTES, Body, media_type
from orthostream_server.api.openapi import TEXT, documented, json_of, tables
from orthostream_server.api.service import Name, Serving
from orthostream_server.api.shapes import Predictions
from orthostream_server.decoding import decode
from orthostream_server.streams.state import State
from orthostream_server.streams.views import view

MAX_PREDICTIONS = 100_000  # rows × outcomes × arms compared

router = APIRouter(prefix="/v1/streams/{name}", tags=["results"])


@router.get("/estimate", **documented({200: json_of(Result)}))
async def get_estimate(
    name: Name,
    request: Request,
    service: Serving,
    wait: Annotated[float | None, Query(ge=0, le=300, description="Seconds to wait for due refits")] = None,
) -> Response:
    """The result. With `wait`, the answer comes once the stream is settled or the time is up."""

    async def result(seconds: float) -> bytes:
        if wait is None:
            return await service.watching.result(name)
        return await service.watching.settled_result(name, seconds, request.is_disconnected)

    return Json(await service.sourced.result(name, wait or 0, result))


@router.get("/live", **documented({200: {"text/event-stream": TEXT}}))
async def get_live(name: Name, service: Serving) -> Response:
    """Server-sent events: the current result, and then each change, up to five a second."""
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        await service.watching.live(name), media_type="text/event-stream", headers=headers
    )


@router.get("/diagnostics", **documented({200: json_of(Diagnostics)}))
async def get_diagnostics(name: Name, service: Serving) -> Response:
    """Overlap, covariate balance, nuisance fit and the sample ratio."""
    replica = await service.replicas.fresh(name)
    return Json(await view(replica, "diagnostics", _render_diagnostics).get())


@router.get("/history", **documented({200: json_of(History) | {"text/csv": TEXT}}))
async def get_history(
    name: Name,
    service: Serving,
    format: Literal["json", "csv"] = "json",
    outcome: Annotated[str, Query(description="Only this outcome's effects")] = "",
) -> Response:
    """Each effect's path inside its confidence sequence, thinned to a bounded number of points."""
    replica = await service.replicas.fresh(name)
    outcomes = [known.name for known in replica.spec.outcomes]
    if outcome and outcome not in outcomes:
        raise InputError(f"there is no outcome {outcome[:256]!r}; {nearest(outcome[:256], outcomes)}")
    content = await view(
        replica, ("history", format, outcome), partial(_render_history, format, outcome)
    ).get()
    if format == "json":
        return Json(content)
    headers = {"Content-Disposition": f'attachment; filename="{name}-history.csv"'}
    return Response(content, media_type="text/csv", headers=headers)


@router.get("/report", **documented({200: {"text/html": TEXT}}))
async def get_report(name: Name, service: Serving) -> Response:
    """The stream as it stands, as one HTML file that opens without a server."""
    replica = await service.replicas.fresh(name)
    content = await replica.use(partial(_render_report, name, replica.now()))
    headers = {"Content-Disposition": f'attachment; filename="{name}.html"'}
    return Response(content, media_type="text/html", headers=headers)


@router.post(
    "/predict", **documented({200: json_of(Predictions)}, 415, takes=tables([{"age": 30}, {"age": 60}]))
)
async def predict(name: Name, request: Request, service: Serving) -> Response:
    """The effects at each row of modifiers. For the models `cate`, `relative_risk` and `uplift`."""
    replica, headers = await service.replicas.fresh(name), dict(request.headers.raw)
    reader, spec = Reader(replica.layout, only_modifiers=True), replica.spec
    if not replica.layout.effect_inputs:
        raise InputError(
            "this stream has no modifiers to predict at; create one with model 'cate' or 'uplift'"
        )
    async with Body(service.bodies, headers, request.receive, MAX_DOCUMENT_BYTES) as body:
        batch = await asyncio.to_thread(decode, reader, body, media_type(headers)[0], MAX_DOCUMENT_BYTES)
    most = MAX_PREDICTIONS // (len(spec.outcomes) * max(len(spec.arms or ()) - 1, 1))
    if len(batch) > most:
        raise LimitError(f"this stream predicts up to {most:,} rows a request; send fewer at a time")
    return Json(
        await replica.use(lambda state: msgspec.json.encode(Predictions(state.stream.predict(batch))))
    )


def _render_diagnostics(state: State) -> bytes:
    return msgspec.json.encode(state.stream.diagnostics())


def _render_history(format: str, outcome: str, state: State) -> bytes:
    history = state.stream.history()
    if outcome:
        history = replace(history, effects=[path for path in history.effects if path.outcome == outcome])
    if format == "json":
        return msgspec.json.encode(history)
    return history_csv(history, state.stream.result()).encode()


def _render_report(name: str, now: float, state: State) -> bytes:
    stream = state.stream
    return render(name, stream.spec, stream.result(), stream.diagnostics(), stream.history(), now).encode()
