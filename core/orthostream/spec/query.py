"""What a stream asks of its source: one experiment, some metrics, and the events to leave out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError

from orthostream.errors import SpecError
from orthostream.spec import MAX_OUTCOMES, Label, Outcome, Spec, Strict, nearest
from orthostream.spec.durations import Seconds
from orthostream.spec.filters import Condition, Filter, check_path, conditions
from orthostream.spec.models import MODELS, declaration_of
from orthostream.spec.source import Metric, Series, Source, amended, refusal

QUERY_FIELDS = ("source", "experiment", "lookback", "exclude")
_BEFORE = " before exposure"


def _as_filters(value: Any) -> Any:
    return [where for where in (value if isinstance(value, list) else [value]) if where != {}]


class _SourceFields(Strict):
    experiment: Label
    lookback: Seconds = Field(14 * 86_400, ge=0)
    exclude: Annotated[list[Filter], BeforeValidator(_as_filters)] = Field([], max_length=20)


class Measure(NamedTuple):
    """How a column of the stream's rows is filled from a unit's events."""

    metric: str
    steps: tuple[Series, ...]
    aggregate: str  # `first` is 1 at the moment when the steps are first completed
    opens: float = 0  # the seconds after exposure from which steps count


@dataclass(frozen=True)
class Query:
    """Build one with `Query.parse`. `spec` is the ordinary spec that the projected rows go to."""

    spec: Spec
    experiment: str
    lookback: float
    exclude: tuple[tuple[Condition, ...], ...]  # an event that matches any of these is left out
    outcomes: tuple[Measure, ...]  # one for each of the layout's outcome columns
    before: dict[str, Measure]  # by covariate
    fields: dict[str, Any]  # as given, less what the source's metrics say anyway

    @classmethod
    def parse(cls, source: Source, fields: Mapping[str, Any]) -> "Query":
        try:
            return cls._parse(source, {name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise refusal("spec", error) from None
        except SpecError:
            raise
        except ValueError as error:
            raise SpecError(f"spec: {error}") from None

    @classmethod
    def _parse(cls, source: Source, fields: dict[str, Any]) -> "Query":
        asked = dict(fields)
        given = {name: fields.pop(name) for name in QUERY_FIELDS if name in fields}
        given.pop("source", None)
        if "experiment" not in given:
            raise ValueError(f"give experiment, the value of {source.exposure.experiment} in its exposures")
        selection = _SourceFields.model_validate(given)
        own = {"unit": source.unit[0], "time": source.time, "event_id": None}
        for name, value in own.items():
            if fields.get(name, value) != value:
                raise ValueError(f"{name} is set on the source; remove it here")
        used = declaration_of(str(fields.get("model", "ate"))).fields
        metrics = [_metric(source, outcome, used) for outcome in _outcomes(source, fields)]
        outcomes = [_outcome(source, metric) for metric in metrics]
        covariates = fields.get("covariates", [])
        covariates = [covariates] if isinstance(covariates, str) else covariates
        before = _before(source, metrics) if selection.lookback and "covariates" in used else {}
        if isinstance(covariates, list | tuple):
            covariates = [*(name for name in covariates if not str(name).endswith(_BEFORE)), *before]
        spec = Spec.parse(
            {
                "treatment": source.exposure.arm,
                **fields,
                **own,
                "outcomes": outcomes,
                "covariates": covariates,
            }
        )
        if spec.schedule != "interleaved":
            raise ValueError("a stream with a source learns from its own events; remove schedule")
        measures = [
            _measure(part, outcome, spec)
            for metric, outcome in zip(metrics, spec.outcomes, strict=True)
            for part in source.parts(metric)
        ]
        exclude = tuple(map(conditions, selection.exclude))
        asked = {name: value for name, value in asked.items() if name not in own}
        asked["outcomes"] = [_overrides(source, outcome, used) for outcome in _outcomes(source, asked)]
        if asked.get("treatment") == source.exposure.arm:
            del asked["treatment"]
        query = cls(spec, selection.experiment, selection.lookback, exclude, tuple(measures), before, asked)
        for path in query.attributes:
            check_path(path)
        return query

    def to_dict(self) -> dict[str, Any]:
        """Every field, in a form that `parse` takes back."""
        spec = self.spec.to_dict()
        spec["covariates"] = [name for name in spec["covariates"] if name not in self.before]
        spec["outcomes"] = [
            own | full for own, full in zip(self.fields["outcomes"], spec["outcomes"], strict=True)
        ]
        selection = {"experiment": self.experiment, "lookback": self.lookback}
        return {name: self.fields[name] for name in QUERY_FIELDS if name in self.fields} | selection | spec

    @property
    def attributes(self) -> list[str]:
        """The fields that are read from an exposure."""
        spec = self.spec
        named = [*spec.treatments, *spec.covariates, *spec.modifiers, *spec.segments]
        named += filter(None, [spec.instrument, spec.propensity, spec.cluster, spec.weights])
        return [name for name in dict.fromkeys(named) if name not in self.before]


def _outcomes(source: Source, fields: Mapping[str, Any]) -> list[Any]:
    outcomes = fields.get("outcomes")
    outcomes = [outcomes] if isinstance(outcomes, str) else outcomes
    if not isinstance(outcomes, list | tuple) or not 0 < len(outcomes) <= MAX_OUTCOMES:
        raise ValueError(f"outcomes: list 1 to {MAX_OUTCOMES} of the metrics: {', '.join(source.metrics)}")
    return [{"name": outcome} if isinstance(outcome, str) else outcome for outcome in outcomes]


def _metric(source: Source, outcome: Any, used: frozenset[str]) -> Metric:
    """A source's metric, with the fields that the stream gives in place of its own."""
    if not isinstance(outcome, Mapping) or not isinstance(outcome.get("name"), str):
        raise ValueError('outcomes: each is a metric\'s name, or an object such as {"name": "revenue"}')
    change = dict(outcome)
    name = str(change.pop("column", None) or change["name"])
    defined = source.metrics[name].given_fields if name in source.metrics else {}
    # A metric is shared, so its direction or role must not stop a model that has no use for them.
    unused = {field for model in MODELS.values() for field in model.fields} - used - {"numerator"}
    defined = {field: value for field, value in defined.items() if field not in unused}
    restated = all(change.get(field) in (None, defined.get(field)) for field in ("numerator", "denominator"))
    fields = defined | change if restated and "numerator" in change else amended(defined, change)
    if not defined and not any(map(fields.get, ("event", "steps", "numerator"))):
        mend = nearest(name, source.metrics) if source.metrics else "define it in the source's metrics"
        raise ValueError(f"outcomes: the source has no metric {name!r}; {mend}")
    try:
        return Metric.model_validate(fields)
    except ValidationError as error:
        raise refusal(f"spec: outcome {change['name']!r}", error) from None


def _overrides(source: Source, outcome: Mapping[str, Any], used: frozenset[str]) -> dict[str, Any]:
    """A spec that was read back and sent again has every field, and must still follow its source's metrics."""
    names = {field: outcome[field] for field in ("name", "column") if outcome.get(field)}
    if (
        names.get("column", names["name"]) not in source.metrics
        or outcome.get("event")
        or outcome.get("steps")
    ):
        return dict(outcome)
    plain = Outcome.model_validate(_outcome(source, _metric(source, names, used))).model_dump(mode="json")
    if any(outcome.get(field) not in (None, plain[field]) for field in ("numerator", "denominator")):
        return dict(outcome)
    return names | {
        field: value for field, value in outcome.items() if field not in plain or value != plain[field]
    }


def _outcome(source: Source, metric: Metric) -> dict[str, Any]:
    fields = metric.model_dump(mode="json", exclude_unset=True, include=set(Outcome.model_fields))
    if metric.steps:
        fields["aggregate"] = "any"
    windows = [part.window for part in source.parts(metric)]
    if "window" not in fields and any(windows):
        if windows[0] != windows[-1]:
            raise ValueError(f"the two metrics of {metric.name!r} have different windows; give it its own")
        fields["window"] = windows[0]
    return fields


def _measure(part: Metric, outcome: Outcome, spec: Spec) -> Measure:
    # Both columns of a ratio are summed, so an `any` there must be 1 only once.
    if not (part.steps or (outcome.numerator and part.aggregate == "any")):
        return Measure(part.name, part.series, part.aggregate)
    return Measure(part.name, part.series, "first", spec.window_of(outcome)[0])


def _before(source: Source, metrics: list[Metric]) -> dict[str, Measure]:
    """Each metric's value in the lookback. With no events it is 0, so an average comes with their count."""
    before = {}
    for part in (part for metric in metrics for part in source.parts(metric)):
        aggregate: str = "mean" if part.quantile else part.aggregate
        aggregate = "first" if part.steps or aggregate == "any" else aggregate
        before[part.name + _BEFORE] = Measure(part.name, part.series, aggregate)
        if aggregate in ("mean", "min", "max"):
            before[f"count of {part.name}{_BEFORE}"] = Measure(part.name, part.series, "count")
    return before
