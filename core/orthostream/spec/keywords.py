"""The spec's fields as keywords of `fit` and `Estimator`, typed so that an editor can offer and check them."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any, Literal, TypedDict

Names = str | Sequence[str]
Duration = float | str
Moment = float | str | date  # written as an event's time may be
Label = str | int | bool


class SpecKeywords(TypedDict, total=False):
    model: str | Any  # a name, or an `orthostream.Loss`
    outcomes: str | Sequence[str | Mapping[str, Any]]
    treatment: Names
    control: Label | None
    arms: Sequence[Label] | None
    allocation: Mapping[Any, float] | None
    propensity: str | None
    covariates: Names
    categorical: Names
    modifiers: Names
    segments: Names
    instrument: str | None
    gradient: Literal["orthogonal", "orthogonalized", "plain", "second_order"] | None
    loss: Literal["doubly_robust", "r"]
    nu: float
    cost: float
    by: float | str | None
    surrogates: Names
    weights: str | None
    optimizer: Literal["newton", "sgd", "averaged", "momentum", "adam"] | Mapping[str, Any]
    learner: Literal["auto", "linear", "trees", "network", "rff"] | Any  # or scikit-learn estimators
    nuisances: Mapping[str, Callable[..., Any]]
    schedule: Literal["interleaved", "fixed", "separate"]
    cluster: str | None
    unit: str | None
    time: str | None
    window: Duration | None
    lateness: Duration | None
    retention: Duration | None
    event_id: str | None
    alpha: float
    seed: int
    planned_size: int
    min_size: int
    min_duration: Duration
    correction: Literal["bonferroni", "none"]


class FitKeywords(SpecKeywords, total=False):
    """With a `source`, the table is a product's whole event stream."""

    source: Mapping[str, Any]
    experiment: Label
    lookback: Duration
    exclude: Mapping[str, Any] | Sequence[Mapping[str, Any]]
