"""What a user may ask of a test that is under way, checked in the same words for the library and the service."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from orthostream.data.readers import cells
from orthostream.errors import FixedError, SpecError
from orthostream.spec import Spec
from orthostream.spec.revision import check_allocation, reread


class Change(NamedTuple):
    allocation: dict[str, float] | None
    at: float | None  # when the allocation began, by event time
    fields: dict[str, Any]  # of the spec


def read_change(spec: Spec, closed: bool, asked: object) -> Change:
    if not isinstance(asked, Mapping) or not asked:
        raise SpecError(
            'give the fields to change, as in {"allocation": {"A": 0.1, "B": 0.9}} or {"min_size": 1000}'
        )
    fields = {name: value for name, value in asked.items() if name not in ("allocation", "at")}
    at = event_time(spec, "at", asked.get("at"))
    if "allocation" not in asked:
        if at is not None:
            raise SpecError("at says when an allocation began; give the allocation too")
        reread(spec, fields)
        return Change(None, None, fields)
    shares = check_allocation(spec, asked["allocation"])
    if closed:
        raise FixedError("this test is closed, so its split cannot change; create a new stream")
    reread(spec, fields)
    return Change(dict(zip(spec.arms or [], shares, strict=True)), at, fields)


def event_time(spec: Spec, name: str, value: object) -> float | None:
    """A moment on the events' own clock, written as their times may be."""
    if value is None:
        return None
    if spec.time is None:
        raise SpecError(f"{name} is an event time, and this spec has no time column; leave it out")
    try:
        seconds = cells.lone_time(value)
    except cells.BadCell as error:
        raise SpecError(f"{name}: {error}") from None
    if math.isnan(seconds):
        raise SpecError(f"{name}: give a time, as in 2025-03-01T09:30:00Z, or leave it out")
    return seconds
