"""A source's spec: where a product's events keep their ids, times and exposures, and what its metrics are."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from orthostream.errors import SpecError
from orthostream.spec import Name, Names, Outcome, Strict, as_list, nearest
from orthostream.spec.durations import Seconds
from orthostream.spec.filters import Condition, Filter, Path, conditions

MAX_METRICS = 500
_DEFINITIONS = ("event", "steps", "numerator")


class Series(NamedTuple):
    """The events that a metric or a funnel's step counts, and the field with their value."""

    events: tuple[str, ...]
    where: tuple[Condition, ...]
    value: str | None = None


def _as_step(step: Any) -> Any:
    return {"event": step} if isinstance(step, str | list) else step


class FunnelStep(Strict):
    event: Names = Field(min_length=1, max_length=100)
    where: Filter = Field({})


class Metric(Outcome):
    """Events with a value or a count, a funnel, or a ratio of two other metrics."""

    event: Names = Field([], max_length=100)
    where: Filter = Field({})
    value: Path | None = None
    steps: list[Annotated[FunnelStep, BeforeValidator(_as_step)]] = Field([], max_length=20)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.column:
            raise ValueError("a metric has no column; name its event, and the field with its value as value")
        if sum(map(self.given, _DEFINITIONS)) != 1:
            raise ValueError("give one of event, steps, or numerator and denominator")
        if self.value and not self.event:
            raise ValueError("value goes with event")
        if self.numerator and (self.where or self.given("aggregate")):
            raise ValueError("a ratio takes where and aggregate from its two metrics; give them there")
        if self.steps and self.aggregate not in ("sum", "any"):
            raise ValueError("a funnel is 1 for a unit that completes it; remove aggregate")
        if not self.value and (self.aggregate in ("mean", "min", "max") or self.quantile):
            raise ValueError("give value, the field that holds the number")
        return self

    @property
    def series(self) -> tuple[Series, ...]:
        """One for each step. A ratio has none of its own."""
        where = conditions(self.where)
        if self.event:
            return (Series(tuple(self.event), where, self.value),)
        return tuple(Series(tuple(step.event), where + conditions(step.where)) for step in self.steps)

    @property
    def given_fields(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True, exclude={"name"})


class Exposure(Strict):
    event: Name = "Experiment Viewed"
    experiment: Path = "properties.experiment_id"
    arm: Path = "properties.variation_id"


def _named(metrics: Any) -> Any:
    if not isinstance(metrics, Mapping):
        return metrics
    return {
        name: {**fields, "name": name} if isinstance(fields, Mapping) else fields
        for name, fields in metrics.items()
    }


class Source(Strict):
    """Build one with `Source.parse`. The defaults are Segment's convention."""

    unit: Annotated[list[Path], BeforeValidator(as_list)] = Field(
        ["userId", "anonymousId"], min_length=1, max_length=5
    )
    time: Path = "timestamp"
    event: Path = "event"
    event_id: Path = "messageId"
    exposure: Exposure = Field(default_factory=lambda: Exposure.model_validate({}))
    retention: Seconds = Field(90 * 86_400, gt=0, description="Seconds for which an event is kept")
    metrics: Annotated[dict[Name, Metric], BeforeValidator(_named)] = Field({}, max_length=MAX_METRICS)

    @classmethod
    def parse(cls, fields: object) -> "Source":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise refusal("source", error) from None

    def to_dict(self) -> dict[str, Any]:
        metrics = {name: metric.given_fields for name, metric in self.metrics.items()}
        return self.model_dump(mode="json", exclude={"metrics"}) | {"metrics": metrics}

    def changed(self, change: Mapping[str, Any]) -> "Source":
        """With some fields replaced. Metrics change one by one, and null removes one."""
        fields = self.to_dict()
        for name in ("exposure", "metrics"):
            if not isinstance(change.get(name, {}), Mapping):
                raise SpecError(f"source: {name} must be an object")
        metrics = fields["metrics"]
        for name, metric in change.get("metrics", {}).items():
            if metric is None:
                metrics.pop(name, None)
            else:
                metrics[name] = (
                    amended(metrics.get(name, {}), metric) if isinstance(metric, Mapping) else metric
                )
        exposure = fields["exposure"] | dict(change.get("exposure", {}))
        return Source.parse({**fields, **change, "exposure": exposure, "metrics": metrics})

    def parts(self, metric: Metric) -> list[Metric]:
        """What a ratio divides, or else the metric itself."""
        if not metric.numerator:
            return [metric]
        for name in metric.columns:
            if name not in self.metrics:
                raise ValueError(f"{metric.name}: there is no metric {name!r}; {nearest(name, self.metrics)}")
            part = self.metrics[name]
            if part.numerator or part.aggregate not in ("sum", "count", "any") or part.quantile:
                raise ValueError(f"{metric.name}: a ratio divides totals, and {name!r} is not one")
        return [self.metrics[name] for name in metric.columns]

    @property
    def ids(self) -> list[str]:
        """The fields that name a user. Segment's `alias` call gives the earlier id as `previousId`."""
        return self.unit if self.given("unit") else [*self.unit, "previousId"]

    @property
    def names(self) -> list[str]:
        """The fields that name an event, in order of preference. Segment's `page` call has only a type."""
        return [self.event] if self.given("event") else [self.event, "type"]

    @property
    def times(self) -> list[str]:
        """The fields that date an event, in order of preference."""
        return [self.time] if self.given("time") else [self.time, "originalTimestamp"]

    @model_validator(mode="after")
    def _check_ratios(self) -> Self:
        for metric in self.metrics.values():
            self.parts(metric)
        return self


def amended(metric: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """A metric's fields after a change, which replaces them all if it says what to count."""
    return dict(change) if any(change.get(name) for name in _DEFINITIONS) else {**metric, **change}


def refusal(what: str, error: ValidationError) -> SpecError:
    first = error.errors()[0]
    place = ".".join(str(part) for part in first["loc"])
    reason = first["msg"].removeprefix("Value error, ")
    return SpecError(f"{what}: {place}: {reason}" if place else f"{what}: {reason}")
