"""Spans of time, as seconds or as text such as "14d"."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"\s*(-?\d*\.?\d+(?:e[+-]?\d+)?)\s*([smhdw]?)\s*", re.ASCII)


def seconds(duration: Any) -> Any:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, str):
        return duration
    # A capital M is left out, since it could be a month.
    match = _DURATION.fullmatch(duration if "M" in duration else duration.lower())
    if not match:
        raise ValueError(f'{duration!r} is not a duration; give seconds, or "90s", "30m", "6h" or "14d"')
    return float(match[1]) * _SECONDS_IN[match[2]]


Seconds = Annotated[float, BeforeValidator(seconds, json_schema_input_type=float | str)]


def in_words(duration: float) -> str:
    units = (86_400, "day"), (3_600, "hour"), (60, "minute")
    size, unit = next(((s, u) for s, u in units if duration >= 2 * s or duration == s), (1, "second"))
    count = duration / size
    return f"{count:{'.3g' if count < 999 else ',.0f'}} {unit}{'' if duration == size else 's'}"


def as_date(time: float) -> str:
    """Seconds since 1970, for a message."""
    try:
        return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC"
    except (ValueError, OverflowError, OSError):
        return f"{time:g}"
