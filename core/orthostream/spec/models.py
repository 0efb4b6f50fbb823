"""What each model declares about itself. The spec, the checks, the command line and the dashboard read this.

To add a model, write its class in `models/` and its declaration here.
"""

import math
from dataclasses import dataclass
from typing import Literal

OutcomeKind = Literal["number", "nonnegative", "fraction"]
Scale = Literal["difference", "log"]
_RANGES = {"number": (-math.inf, math.inf), "nonnegative": (0, math.inf), "fraction": (0, 1)}

# Groups of the fields that only some models use.
ADJUSTMENT = frozenset({"covariates", "learner", "weights"})
EXPERIMENT = ADJUSTMENT | {"allocation", "propensity"}
VERDICT = frozenset({"segments", "min_size", "min_duration", "correction"})
OUTCOME_ROLES = frozenset({"numerator", "role", "direction", "margin", "detect", "quantile"})

UNCONFOUNDED = "This is causal if the covariates hold every common cause of treatment and outcome."
EXCLUSION = "This is causal if the instrument acts on the outcome through the treatment alone."

SURROGACY = (
    "This is causal if there is no hidden confounder, and the treatment acts through the surrogates alone."
)


@dataclass(frozen=True, kw_only=True)
class Declaration:
    title: str
    # Its class, as "module:name". It is imported on first use, so that reading a spec does not load numba.
    implementation: str = ""
    by_gradient: tuple[tuple[str, str], ...] = ()  # the gradients that have another class
    fields: frozenset[str] = ADJUSTMENT  # of the spec and its outcomes; it refuses those of other models
    required: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ("orthogonalized", "plain")  # the choices, if `gradient` is among its fields
    arms_in: Literal["treatment", "instrument"] | None = None  # the column whose arms it compares
    labels: bool = True  # whether a treatment may be given as arms' labels, and not only as a number
    two_arms: bool = False
    several_treatments: bool = False
    modifier_terms: bool = False  # whether each modifier, or each of its levels, has a coefficient
    learns_effects: bool = (
        False  # whether a learner takes the modifiers, by default the covariates, gaps and all
    )
    outcome: OutcomeKind = "number"
    ratio: str | None = None  # what its effect is the logarithm of, if anything
    assumption: str | None = UNCONFOUNDED  # what makes its effect causal
    # An effect in words. The subject is an arm, or one more unit of a numeric treatment.
    claim: str = "{subject} {raises} {outcome} by {size}{versus}."

    @property
    def scale(self) -> Scale:
        return "log" if self.ratio else "difference"

    @property
    def outcome_range(self) -> tuple[float, float]:
        return _RANGES[self.outcome]


MODELS: dict[str, Declaration] = {
    "ate": Declaration(
        title="Average effect",
        implementation="orthostream.models.averages:AverageEffect",
        fields=EXPERIMENT | VERDICT | OUTCOME_ROLES,
        arms_in="treatment",
    ),
    "att": Declaration(
        title="Effect on the treated",
        implementation="orthostream.models.averages:EffectOnTreated",
        fields=ADJUSTMENT | {"allocation"},
        arms_in="treatment",
        claim="Among those who got {cause}, it {raises} {outcome} by {size}.",
    ),
    "ato": Declaration(
        title="Effect where arms overlap",
        implementation="orthostream.models.overlap:OverlapEffect",
        fields=ADJUSTMENT | {"allocation"},
        arms_in="treatment",
        claim="Among those who could have had either arm, {cause} {raises} {outcome} by {size}.",
    ),
    "cate": Declaration(
        title="Effect that varies",
        implementation="orthostream.models.conditional:ConditionalEffect",
        fields=EXPERIMENT | {"modifiers", "loss"},
        modifier_terms=True,
        arms_in="treatment",
    ),
    "uplift": Declaration(
        title="Who benefits",
        implementation="orthostream.models.uplift:Uplift",
        fields=EXPERIMENT | {"modifiers", "cost", "direction"},
        learns_effects=True,
        arms_in="treatment",
    ),
    "surrogate": Declaration(
        title="Effect through surrogates",
        implementation="orthostream.models.difference:MeanDifference",
        fields=EXPERIMENT | {"surrogates"},
        required=("surrogates",),
        arms_in="treatment",
        assumption=SURROGACY,
    ),
    "relative_risk": Declaration(
        title="Relative risk",
        implementation="orthostream.models.conditional:RelativeRisk",
        fields=EXPERIMENT | {"modifiers"},
        modifier_terms=True,
        arms_in="treatment",
        outcome="nonnegative",
        ratio="Risk ratio",
        claim="{subject} multiplies {outcome} by {size}{versus}.",
    ),
    "plm": Declaration(
        title="Partially linear",
        implementation="orthostream.models.partially_linear:PartialledOut",
        fields=ADJUSTMENT | {"gradient"},
        gradients=("orthogonal", "orthogonalized", "plain", "second_order"),
        by_gradient=(
            ("orthogonalized", "orthostream.models.partially_linear:LeastSquares"),
            ("plain", "orthostream.models.partially_linear:LeastSquares"),
            ("second_order", "orthostream.models.second_order:SecondOrder"),
        ),
        several_treatments=True,
    ),
    "logistic_plm": Declaration(
        title="Logistic partially linear",
        implementation="orthostream.models.partially_linear:Logistic",
        fields=ADJUSTMENT | {"gradient"},
        several_treatments=True,
        outcome="fraction",
        ratio="Odds ratio",
        claim="{subject} multiplies the odds of {outcome} by {size}{versus}.",
    ),
    "iv": Declaration(
        title="Instrumental variable",
        implementation="orthostream.models.instruments:PartiallyLinearInstrument",
        fields=ADJUSTMENT | {"instrument"},
        required=("instrument",),
        two_arms=True,
        assumption=EXCLUSION,
    ),
    "late": Declaration(
        title="Effect on compliers",
        implementation="orthostream.models.instruments:LocalAverageEffect",
        fields=EXPERIMENT | {"instrument"},
        required=("instrument",),
        arms_in="instrument",
        two_arms=True,
        assumption=EXCLUSION,
        claim="Among those moved by {instrument}, {cause} {raises} {outcome} by {size}.",
    ),
    "average_derivative": Declaration(
        title="Average derivative",
        implementation="orthostream.models.derivative:AverageDerivative",
        labels=False,
    ),
    "shift": Declaration(
        title="Shifted treatment",
        implementation="orthostream.models.shift:Shift",
        fields=ADJUSTMENT | {"by"},
        required=("by",),
        labels=False,
        claim="Moving {cause} by {spec.by} {raises} {outcome} by {size}.",
    ),
    "robust_regression": Declaration(
        title="Robust regression",
        implementation="orthostream.models.robust:RobustRegression",
        fields=frozenset({"gradient", "nu"}),
        several_treatments=True,
        assumption=None,
        claim="One more unit of {cause} goes with {size} {more} {outcome}.",
    ),
}

# Any other name is a loss that the user wrote.
OWN_LOSS = Declaration(
    title="Own loss",
    fields=ADJUSTMENT | {"gradient", "modifiers"},
    several_treatments=True,
    claim="The coefficient of {cause} for {outcome} is {value}.",
)


def declaration_of(model: str) -> Declaration:
    return MODELS.get(model, OWN_LOSS)


def models_with(field: str) -> list[str]:
    return [name for name, declaration in MODELS.items() if field in declaration.fields]
