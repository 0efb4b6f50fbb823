"""The answers that belong to HTTP alone. The rest are the library's."""

from typing import Any

from msgspec import Struct

from orthostream.result import Effect, Prediction, Verdict


class Accepted(Struct):
    """The events are durable. The other fields describe the stream just after them."""

    accepted: int
    n: int
    pending: int
    theta: list[float | None]


class StreamInfo(Struct):
    """Times are in seconds. `worker_lag` is how long a due refit has waited.

    `gaps` has, for each import, the times of its export's last event and of the import.
    """

    name: str
    spec: dict[str, Any]
    created: float
    event_rate: float
    last_event_age: float | None
    worker_lag: float
    last_event: float | None
    gaps: list[list[float]]


class StreamLine(Struct):
    """`status` is the result's, or else "broken", "stalled" or "unavailable"."""

    name: str
    model: str | None
    status: str
    n: int | None
    pending: int | None
    leading: Effect | None
    verdict: Verdict | None
    event_rate: float
    last_event_age: float | None


class StreamList(Struct):
    streams: list[StreamLine]


class Predictions(Struct):
    predictions: list[Prediction]


class Health(Struct):
    status: str
    warnings: list[str]
