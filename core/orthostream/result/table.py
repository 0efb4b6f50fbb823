"""A result's effects as a table."""

from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from orthostream.errors import InputError
from orthostream.result import Effect, Result

_LIBRARIES = ["pandas", "polars", "pyarrow"]
_TEXT = {"outcome", "arm", "term", "scale", "status", "reason"}


def to_frame(result: Result, library: str | None) -> Any:
    library = library or next(filter(find_spec, _LIBRARIES))
    if library not in _LIBRARIES:
        raise InputError(f"to_frame: unknown library {library!r}; choose from {', '.join(_LIBRARIES)}")
    rows = [_row(effect, result) for effect in result.effects]
    # A column that is empty today keeps the type that it will have tomorrow.
    types = {name: pa.string() if name in _TEXT else pa.float64() for name in rows[0]}
    table = pa.Table.from_pylist(rows, pa.schema(types))
    if library == "polars":
        import polars

        return polars.from_arrow(table)
    return table.to_pandas() if library == "pandas" else table


def _row(effect: Effect, result: Result) -> dict[str, Any]:
    lift = effect.lift
    return {
        "outcome": effect.outcome,
        "arm": effect.arm,
        "term": effect.term,
        "estimate": effect.estimate,
        "std_error": effect.std_error,
        **_ends("cs", effect.cs),
        "p_value": effect.p_value,
        **_ends("ci", effect.ci),
        "fixed_p_value": effect.fixed_p_value,
        "lift": lift.estimate if lift else None,
        **_ends("lift_cs", lift.cs if lift else None),
        "control_mean": effect.control_mean,
        "arm_mean": effect.arm_mean,
        "scale": effect.scale,
        "status": result.status,  # so that figures which are unreliable never travel without saying so
        "reason": effect.reason,
    }


def _ends(name: str, interval: list[float] | None) -> dict[str, float | None]:
    lower, upper = interval or (None, None)
    return {f"{name}_lower": lower, f"{name}_upper": upper}
