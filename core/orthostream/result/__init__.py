"""What a stream reports. Whatever is unknown is None: never 0, NaN or an interval of no width."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

Interval = list[float]
Scale = Literal["difference", "log"]
Status = Literal["warming_up", "ready", "unreliable"]
Decision = Literal["ship", "roll_back", "no_effect", "keep_running"]
# Where a stream stands, in one word. `ready` is for one that has an estimate, and no verdict to come.
Conclusion = Literal[Status, Decision, "empty", "nothing_counted", "rebuilding", "rolled_back", "undecided"]


class _Report:
    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)


@dataclass
class Problem:
    """What was seen and what to do. A `serious` one makes the result unreliable."""

    code: str
    message: str
    serious: bool = False


@dataclass
class Lift:
    """The effect over the absolute value of the control's mean: 0.25 is +25%."""

    estimate: float
    ci: Interval | None
    cs: Interval | None


@dataclass
class Recent:
    """The effect among the latest `n` observations."""

    n: int
    estimate: float | None
    ci: Interval | None


@dataclass
class Needed:
    """What is still needed for an 80% chance of detecting `effect`."""

    effect: float
    events: int
    seconds: float | None


@dataclass
class Early:
    """The effect over the first `horizon` seconds after exposure, among the `n` units that are past it."""

    horizon: float
    n: int
    estimate: float | None
    cs: Interval | None
    adjusted_cs: Interval | None = None  # holds for all arms, outcomes and horizons at once
    control_mean: float | None = None


@dataclass
class Effect:
    outcome: str
    arm: str | None
    term: str | None
    estimate: float | None = None
    std_error: float | None = None
    ci: Interval | None = None
    cs: Interval | None = None
    p_value: float | None = None
    lift: Lift | None = None
    reason: str | None = None  # why the estimate, its intervals or its lift are missing
    control_mean: float | None = None
    arm_mean: float | None = None
    adjusted_cs: Interval | None = None  # holds for all arms and outcomes at once; verdicts use it
    adjusted_p_value: float | None = None
    unadjusted: float | None = None  # the plain difference in means
    variance_removed: float | None = None
    recent: Recent | None = None
    needed: Needed | None = None
    fixed_p_value: float | None = None  # the classical one, which goes with `ci`
    scale: Scale = "difference"
    n: int = 0  # the observations in this effect
    early: Early | None = None  # while some of the outcome's windows have not ended


@dataclass
class Arm:
    arm: str
    count: int
    allocation: float | None  # the planned share now; 0 once stopped
    means: dict[str, float | None]


@dataclass
class Segment:
    column: str
    level: str
    n: int
    effects: list[Effect]


@dataclass
class Breach:
    arm: str
    outcome: str


@dataclass
class Verdict:
    decision: Decision
    arm: str | None
    message: str
    reason: str
    guardrails_crossed: list[Breach] = field(default_factory=list)


@dataclass
class Targeting:
    """What an `uplift` model has found about who benefits from one arm, on one outcome."""

    outcome: str
    arm: str
    varies: bool  # whether the effect has been shown to differ between people
    share_treated: float | None  # by the policy
    over_everyone: Effect  # the policy's gain against treating everyone
    # Each modifier's share of the variation, largest first; empty unless it `varies`.
    importance: dict[str, float]


@dataclass
class Headline:
    """What to conclude, in the words that every interface shows."""

    standing: Conclusion
    text: str
    details: list[str] = field(default_factory=list)
    effect: Effect | None = None  # the one that leads
    caveat: str | None = None  # what makes the effect causal, where the design does not
    attention: str | None = None  # why someone should look now, if they should


@dataclass
class CapReport:
    outcome: str
    cap: float | None  # None until there are enough values to place a percentile
    changed: int


@dataclass
class Result(_Report):
    n: int
    pending: int
    skipped: int
    status: Status
    problems: list[Problem]
    theta: list[float | None]
    effects: list[Effect]
    model: str
    settled: bool
    verdict: Verdict | None = None  # for randomised `ate` streams that are not unreliable
    arms: list[Arm] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    caps: list[CapReport] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # skips by cause, duplicates, units, clusters
    alpha: float = 0.05
    closed: bool = False
    revision: int = 0  # how many times the spec or the events have been revised
    headline: Headline | None = None
    averages: list[Effect] = field(default_factory=list)  # over everyone, where `effects` are slopes
    base_levels: dict[str, str] = field(default_factory=dict)  # of categorical modifiers
    targeting: list[Targeting] = field(default_factory=list)
    rebuilding: float | None = None  # from 0 to 1, while a stream is counted again from its source

    def __str__(self) -> str:
        """The summary that the command line prints."""
        from orthostream.result.text import describe

        return describe(self)

    def to_frame(self, library: str | None = None) -> Any:
        """The effects, a row each, as a "pandas" or "polars" data frame or a "pyarrow" table.

        The default is the first of these that is installed.
        """
        from orthostream.result.table import to_frame

        return to_frame(self, library)

    def _repr_html_(self) -> str | None:
        """A notebook shows the report, for a result that came with what the report needs."""
        from orthostream.result.page import in_notebook

        return in_notebook(self)


@dataclass
class Overlap:
    arm: str
    clipped_share: float  # of rows, those whose probability of this arm was raised to the floor
    effective_size: float
    histogram: list[int]  # the arm's probability over all rows, in 20 equal bins from 0 to 1


@dataclass
class Balance:
    """The largest standardised difference from the control, over arms and the covariate's levels."""

    covariate: str
    before: float | None
    after: float | None


@dataclass
class NuisanceFit:
    name: str
    learner: str
    held_out_fit: float | None  # the share of a constant's loss removed, on rows not trained on
    trained_on: int
    age: int  # observations since it was fitted


@dataclass
class Confounder:
    """Where the effect could lie if a hidden confounder were as strong as this covariate."""

    covariate: str
    outcome_share: float  # of the outcome's residual variance, as much as the covariate explains
    treatment_share: float
    bounds: Interval | None  # None if it would explain all of the treatment


@dataclass
class EffectHealth:
    outcome: str
    arm: str | None
    term: str | None
    sampling_error: float | None
    bias_correction: float | None  # what was added to the estimate for the nuisances' bias
    bias_allowance: float | None  # std_error² is the sum of these two squares, for `newton`
    robustness_value: float | None  # the share of residual variance that a confounder needs to erase it
    confounders: list[Confounder] = field(default_factory=list)  # the strongest first


@dataclass
class SampleRatio:
    counted: Literal["rows", "units", "clusters"]
    observed: dict[str, int]
    expected: dict[str, float] | None
    log_odds: float
    mismatch: bool


@dataclass
class Diagnostics(_Report):
    n: int
    refits: int
    overlap: list[Overlap]
    balance: list[Balance]
    nuisances: list[NuisanceFit]
    effects: list[EffectHealth]
    sample_ratio: SampleRatio | None


@dataclass
class Path:
    """One effect's values at each of the history's points."""

    outcome: str
    arm: str | None
    term: str | None
    estimate: list[float | None]
    lower: list[float | None]  # the confidence sequence
    upper: list[float | None]


@dataclass
class Mark:
    kind: Literal["refit", "allocation"]
    n: int
    time: float | None
    allocation: dict[str, float] | None = None


@dataclass
class History(_Report):
    n: list[int]
    time: list[float | None]  # seconds since 1970
    effects: list[Path]
    marks: list[Mark]


@dataclass
class Prediction(_Report):
    """The effects at one row of modifiers."""

    effects: list[Effect]
