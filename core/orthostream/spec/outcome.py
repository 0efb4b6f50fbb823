"""An outcome: what to measure, over which window, and how much of an effect matters."""

import math
from contextlib import suppress
from numbers import Real
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orthostream.spec.durations import seconds
from orthostream.spec.fields import Name, Strict


class Cap(Strict):
    """A limit on an outcome's size: a fixed `value`, or a `percentile` of its non-zero values."""

    value: float | None = Field(None, gt=0)
    percentile: float | None = Field(None, ge=50, lt=100)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.value is None) == (self.percentile is None):
            raise ValueError("give either value or percentile")
        return self


def _as_cap(cap: Any) -> Any:
    if not isinstance(cap, int | float):
        return cap
    if 0 < cap < 1:
        raise ValueError(f'{cap} is ambiguous; write {{"percentile": {100 * cap:g}}} or {{"value": {cap}}}')
    return {"value": cap}


def _as_window(window: Any) -> Any:
    ends = [seconds(end) for end in (window if isinstance(window, list | tuple) else [0, window])]
    if len(ends) != 2 or not all(map(_is_size, ends)) or ends[0] >= ends[1]:
        raise ValueError('give a duration such as "14d", or a start and a later end such as ["7d", "8d"]')
    return ends if ends[0] else ends[1]


def as_size(size: Any) -> Any:
    is_relative = isinstance(size, str) and size.rstrip().endswith("%")
    with suppress(ValueError):
        size = float(size.rstrip().removesuffix("%")) if isinstance(size, str) else size
    if not _is_size(size):
        raise ValueError('give a number that is 0 or more, or a share of the control\'s mean such as "2%"')
    return f"{size:.12g}%" if is_relative else size


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0.0 <= float(value) < math.inf


Window = Annotated[
    float | list[float], BeforeValidator(_as_window, json_schema_input_type=float | str | list[float | str])
]
Size = Annotated[float | str, BeforeValidator(as_size)]  # of an effect: in the outcome's units, or "2%"


def absolute(size: float | str | None, control_mean: float | None) -> float | None:
    """A size in the outcome's units, if that is known."""
    if not isinstance(size, str):
        return size
    return None if control_mean is None else float(size.removesuffix("%")) / 100 * abs(control_mean)


class Outcome(Strict):
    name: Name
    column: Name | None = None
    numerator: Name | None = None
    denominator: Name | None = None
    role: Literal["goal", "guardrail", "secondary"] = "goal"
    direction: Literal["up", "down"] = Field("up", description="Which way is better")
    margin: Size | None = Field(None, description="The largest effect that does not matter")
    detect: Size | None = Field(None, description="The effect to plan for; the margin by default")
    cap: Annotated[Cap | None, BeforeValidator(_as_cap)] = None
    aggregate: Literal["sum", "count", "max", "mean", "any", "min"] = "sum"
    quantile: float | None = Field(None, gt=0, lt=1, description="The effect on this quantile, such as 0.95")
    window: Window | None = Field(None, description="Its own: a duration, or [from, to] after exposure")

    @model_validator(mode="after")
    def _column_or_ratio(self) -> Self:
        if (self.numerator is None) != (self.denominator is None) or (self.numerator and self.column):
            raise ValueError("give either column, or both numerator and denominator")
        if self.quantile and (self.numerator or self.cap or self.aggregate not in ("sum", "mean")):
            raise ValueError("a quantile is of single values, so it takes no ratio, cap or aggregate")
        if absolute(self.detect, 1) == 0:
            raise ValueError("detect must be above 0")
        return self

    @property
    def columns(self) -> list[str]:
        if self.numerator and self.denominator:
            return [self.numerator, self.denominator]
        return [self.column or self.name]
