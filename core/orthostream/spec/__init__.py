"""The spec: what to estimate, from which columns. One shape serves the library, the command line and HTTP."""

import math
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from orthostream.errors import SpecError
from orthostream.spec.durations import Seconds
from orthostream.spec.fields import MAX_LABEL_LENGTH, Label, Name, Names, Strict, as_list, nearest
from orthostream.spec.labels import label_key
from orthostream.spec.models import MODELS, Declaration, declaration_of, models_with
from orthostream.spec.optimizer import Optimizer
from orthostream.spec.outcome import Outcome, absolute, as_size

__all__ = [
    "MAX_LABEL_LENGTH",
    "Label",
    "Name",
    "Names",
    "Optimizer",
    "Outcome",
    "Spec",
    "Strict",
    "absolute",
    "as_list",
    "as_size",
    "nearest",
]

MAX_ARMS = 20
MAX_OUTCOMES = 50
MAX_COVARIATES = 2_000


def _as_shift(by: Any) -> Any:
    is_relative = isinstance(by, str) and by.rstrip().endswith("%")
    with suppress(ValueError):
        by = float(by.rstrip().removesuffix("%")) if isinstance(by, str) else by
    if isinstance(by, bool) or not isinstance(by, Real) or not 0 < abs(float(by)) < 1e100:
        raise ValueError('give a number other than 0, or a share of each treatment such as "5%"')
    if is_relative and float(by) <= -100:
        raise ValueError("a share must be above -100%")
    return f"{by:.12g}%" if is_relative else by


def _as_named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Spec(Strict):
    """Build one with `Spec.parse`. Afterwards `arms`, if there are any, starts with the control."""

    model: Name = "ate"
    outcomes: Annotated[list[Annotated[Outcome, BeforeValidator(_as_named)]], BeforeValidator(as_list)] = (
        Field(min_length=1, max_length=MAX_OUTCOMES)
    )
    treatment: Name | Annotated[list[Name], Field(min_length=1, max_length=50)]
    control: Label | None = None
    arms: list[Label] | None = Field(None, min_length=2, max_length=MAX_ARMS)
    allocation: dict[Label, float] | None = Field(None, max_length=MAX_ARMS)
    propensity: Name | None = None
    covariates: Names = Field([], max_length=MAX_COVARIATES)
    categorical: Names = Field([], max_length=MAX_COVARIATES)
    modifiers: Names = Field([], max_length=50)
    segments: Names = Field([], max_length=10)
    instrument: Name | None = Field(None, description="the name of a column")
    gradient: Literal["orthogonal", "orthogonalized", "plain", "second_order"] | None = None
    loss: Literal["doubly_robust", "r"] = "doubly_robust"
    nu: float = Field(1, ge=0.01, le=1e6, description="ν, as a multiple of the residual variance")
    cost: float = Field(0, ge=-1e100, le=1e100, description="Of treating one unit, in the outcome's units")
    by: Annotated[float | str, BeforeValidator(_as_shift)] | None = Field(
        None, description='how far to move the treatment, as in 0.5 or "5%"'
    )
    surrogates: Names = Field([], max_length=200, description="the columns that foretell the outcome")
    weights: Name | None = Field(None, description="A column of sampling weights")
    optimizer: Annotated[Optimizer, BeforeValidator(_as_named)] = Field(
        default_factory=lambda: Optimizer.model_validate({})
    )
    learner: Literal["auto", "linear", "trees", "network", "rff"] = "auto"
    schedule: Literal["interleaved", "fixed", "separate"] = "interleaved"
    cluster: Name | None = None
    unit: Name | None = None
    time: Name | None = None
    window: Seconds | None = Field(None, gt=0, description="Seconds after exposure in which outcomes count")
    lateness: Seconds | None = Field(
        None, ge=0, description="Seconds by which events may arrive out of order"
    )
    retention: Seconds | None = Field(None, gt=0, description="Seconds for which closed units are remembered")
    event_id: Name | None = None
    alpha: float = Field(0.05, ge=1e-9, le=0.5)
    seed: int = Field(0, ge=0, lt=2**63)
    planned_size: int = Field(5_000, ge=1, le=10**12)
    min_size: int = Field(0, ge=0, le=10**12, description="No verdict before this many observations")
    min_duration: Seconds = Field(0, ge=0, description="No verdict before this many seconds")
    correction: Literal["bonferroni", "none"] = "bonferroni"

    @classmethod
    def parse(cls, fields: object) -> "Spec":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(str(part) for part in first["loc"])
            reason = first["msg"].removeprefix("Value error, ")
            raise SpecError(f"spec: {place}: {reason}" if place else f"spec: {reason}") from None

    def to_dict(self) -> dict[str, Any]:
        """Every field, so that a stored spec does not change its meaning when a default does."""
        return self.model_dump(mode="json", exclude_none=True)

    @property
    def declaration(self) -> Declaration:
        return declaration_of(self.model)

    @property
    def quantiles(self) -> dict[int, float]:
        """The level of each outcome that is a quantile, by its place."""
        return {at: outcome.quantile for at, outcome in enumerate(self.outcomes) if outcome.quantile}

    @property
    def randomised(self) -> bool:
        return self.allocation is not None or self.propensity is not None

    @property
    def has_verdict(self) -> bool:
        return self.randomised and "role" in self.declaration.fields

    @property
    def takes_taught_rows(self) -> bool:
        return self.schedule != "interleaved" or bool(self.surrogates)

    @property
    def treatments(self) -> list[str]:
        return [self.treatment] if isinstance(self.treatment, str) else self.treatment

    @property
    def arm_column(self) -> str | None:
        """The column that `arms` describes, if any."""
        if self.arms is None:
            return None
        return self.instrument if self.declaration.arms_in == "instrument" else self.treatments[0]

    def window_of(self, outcome: Outcome) -> tuple[float, float]:
        """The seconds after exposure from which and to which the outcome's events count."""
        if isinstance(outcome.window, list):
            return outcome.window[0], outcome.window[1]
        return 0.0, outcome.window or self.window or math.inf

    def shares(self, allocation: object) -> list[float]:
        """An allocation as one share per arm. An arm that it leaves out is stopped."""
        if not isinstance(allocation, Mapping) or self.arms is None:
            raise SpecError('an allocation maps arms to shares, as in {"A": 0.5, "B": 0.5}')
        shares = dict.fromkeys(map(label_key, self.arms), 0.0)
        for arm, share in allocation.items():
            if label_key(arm) not in shares:
                raise SpecError(f"allocation: unknown arm {arm!r}; the arms are {', '.join(self.arms)}")
            if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
                raise SpecError(f"allocation: the share of {arm!r} must be a number from 0 to 1")
            shares[label_key(arm)] = float(share)
        total = sum(shares.values())
        if not math.isclose(total, 1, abs_tol=0.011):  # lets thirds be written as 0.33
            raise SpecError(f"allocation: the shares add up to {total:g}; make them add up to 1")
        return [share / total for share in shares.values()]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.surrogates:  # taught rows have no arm, so the nuisances can only learn from the events
            self.schedule = "interleaved"
        self._check_model()
        self._settle_arms()
        self._check_columns()
        self._check_units()
        return self

    def _check_model(self) -> None:
        declared, model = self.declaration, f"model {self.model!r}"
        for name in sorted({name for other in MODELS.values() for name in other.fields} - declared.fields):
            if name in Spec.model_fields and self.given(name):
                raise ValueError(f"{model} does not use {name}; remove it or change the model")
            for outcome in self.outcomes if name in Outcome.model_fields else []:
                if outcome.given(name):
                    users = " or ".join(map(repr, models_with(name)))
                    raise ValueError(f"outcome {outcome.name!r}: only model {users} uses {name}")
        if self.quantiles and self.covariates and not self.randomised:
            raise ValueError(
                "a quantile is adjusted only in an experiment; give allocation, or drop covariates"
            )
        for name in declared.required:
            if not self.given(name):
                raise ValueError(f"{model} needs {name}, {Spec.model_fields[name].description}")
        if self.gradient not in (None, *declared.gradients):
            raise ValueError(
                f"the loss of {self.model!r} is not {self.gradient}; use gradient 'orthogonalized'"
            )
        if declared.learns_effects and not (self.modifiers or self.covariates):
            raise ValueError(f"{model} needs covariates or modifiers, for the effect to vary with")
        if self.surrogates and self.unit:
            raise ValueError(f"{model} takes a row for each unit; roll the events up, and remove unit")
        if len(self.treatments) > 1 and not declared.several_treatments:
            raise ValueError(f"{model} takes one treatment column; plm takes several")

    def _settle_arms(self) -> None:
        labelled = self.control is not None or self.arms is not None
        if self.declaration.arms_in is None and not labelled:
            return
        if len(self.treatments) > 1 or not self.declaration.labels:
            raise ValueError("control and arms do not apply to numeric treatments; remove them")
        arms = self.arms or list(self.allocation or ["0", "1"])
        keys = [label_key(arm) for arm in arms]
        listed = ", ".join(map(repr, arms))
        if len(set(keys)) < max(len(keys), 2):
            raise ValueError(f"there must be two or more different arms, not {listed}")
        if self.control is None and set(keys) != {"0", "1"}:
            raise ValueError(f"say which arm is the control: set control to one of {listed}")
        control = label_key(self.control or "0")
        if control not in keys:
            mend = f"one of {listed}" if self.arms or self.allocation else "listed: give arms or allocation"
            raise ValueError(f"control {self.control!r} must be {mend}")
        if self.declaration.two_arms and len(arms) > 2:
            raise ValueError(f"model {self.model!r} takes two arms, not {listed}")
        self.control = arms[keys.index(control)]
        self.arms = [self.control, *(arm for arm in arms if arm != self.control)]
        if self.allocation is not None:
            self.shares(self.allocation)

    def _check_columns(self) -> None:
        names = [outcome.name for outcome in self.outcomes]
        for field in ("treatments", "covariates", "modifiers", "segments", "surrogates"):
            _refuse_repeats(field, getattr(self, field))
        _refuse_repeats("outcomes", names)
        roles = {
            "an outcome": {column for outcome in self.outcomes for column in outcome.columns},
            "the treatment": set(self.treatments),
            "the instrument": {self.instrument or ""} - {""},
            "a surrogate": set(self.surrogates),
            "a covariate, modifier or segment": {*self.covariates, *self.modifiers, *self.segments},
        }
        seen: dict[str, str] = {}
        for role, columns in roles.items():
            for column in sorted(columns):
                if seen.setdefault(column, role) != role:
                    raise ValueError(f"column {column!r} is both {seen[column]} and {role}; keep one")
        if seen.get(self.weights or "") in ("an outcome", "the treatment"):
            raise ValueError(
                f"column {self.weights!r} is both {seen[self.weights or '']} and the weights; keep one"
            )
        for column in self.categorical:
            if column not in roles["a covariate, modifier or segment"]:
                raise ValueError(f"categorical names {column!r}; add it to covariates or modifiers too")

    def _check_units(self) -> None:
        for name in ("window", "lateness", "retention"):
            if self.given(name) and not (self.unit and self.time):
                raise ValueError(f"{name} needs both unit and time; name those columns")
        if any(outcome.window for outcome in self.outcomes) and not (self.unit and self.time):
            raise ValueError("an outcome's window needs both unit and time; name those columns")
        if self.unit is None and any(outcome.given("aggregate") for outcome in self.outcomes):
            raise ValueError("aggregate needs unit, the column to aggregate by")


def _refuse_repeats(field: str, names: list[str]) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"{field} lists {repeated!r} twice; remove one")
