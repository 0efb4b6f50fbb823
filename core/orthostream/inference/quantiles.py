"""The effect on a quantile. Its intervals invert those of the two distribution functions, so they need no density.

At the true quantiles, the control's and the arm's empirical distribution functions are jointly normal about the
level. An interval is the range of the effect over an ellipse of such levels, which stays right where values are tied.
Where they are finely spaced, it is read from smoothed quantiles at a few points of the ellipse.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import numpy as np

from orthostream.inference.accumulators import Accumulator, Estimation
from orthostream.inference.delta_method import DeltaMethod, Estimate
from orthostream.inference.outcome_counts import INFORMATIVE
from orthostream.inference.quantile_sums import OVERALL, QuantileSums, Side
from orthostream.inference.support import Shortfall, too_few_clusters
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.numerics.histogram import Distribution
from orthostream.optim.sums import ScoreSums

_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
_CIRCLE = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])
_FINE_TIE, _FINE_GAP = 0.9, 1.2  # standard errors; values that are coarser are not smoothed
# Where both quantiles lie at the edge of a tie, the ellipse alone covers 93.8% in place of 95%.
_FOR_EDGES = 1.05
_MOST_LAG = 0.25  # of the share of values beyond the quantile
_FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "control": lambda control, arm: control,
    "arm": lambda control, arm: arm,
    "effect": lambda control, arm: arm - control,
    "lift": lambda control, arm: (arm - control) / np.where(control == 0, np.nan, np.abs(control)),
}


@dataclass
class QuantileEffect:
    """Pairs are the control's and the arm's."""

    distributions: list[Distribution]
    levels: Array  # the quantile's level, moved by any adjustment for covariates
    covariance: Array  # of the distribution functions there

    def __post_init__(self) -> None:
        self._centre = self._quantiles(self.levels)
        self._errors = np.sqrt(np.diag(self.covariance))
        correlation = np.clip(self.covariance[0, 1] / (self._errors.prod() or 1), -1, 1)
        second = correlation * _CIRCLE[0] + np.sqrt(1 - correlation**2) * _CIRCLE[1]
        self._ellipse = self._errors[:, None] * [_CIRCLE[0], second]
        self._extremes: dict[str, tuple[Array, Array]] = {}
        self._resolution = max(map(Distribution.resolution, self.distributions, self.levels))

    def is_bounded(self, multiplier: float) -> bool:
        """Whether there are enough values beyond the quantile for an interval this wide to end among them."""
        return bool(np.all(multiplier * self._errors < np.minimum(self.levels, 1 - self.levels)))

    def value(self, name: str) -> float:
        return float(_FUNCTIONS[name](*self._centre))

    def interval(self, name: str, multiplier: float) -> tuple[float, float]:
        """It is never narrower than the histograms can resolve."""
        if name not in self._extremes:
            self._extremes[name] = self._find_extremes(name)
        points, weights = self._extremes[name]
        reach = multiplier * self._errors
        grains = np.array(list(map(Distribution.grain, self.distributions, self.levels, reach))).T
        # In the function's standard errors.
        tie, gap = (grains * weights / np.maximum(self._errors, 1e-12)).max(axis=1)
        if tie <= _FINE_TIE and gap <= _FINE_GAP:
            # Smoothing a tie moves the function by up to that much, which a wider ellipse allows for.
            values = self._smooth(name, multiplier * (1 + tie**2 / 5) * points)
        else:
            moves = _FOR_EDGES * multiplier * self._ellipse
            values = _FUNCTIONS[name](*self._quantiles(self.levels[:, None] + moves))
        centre, least = (
            self.value(name),
            self._resolution / (abs(self.value("control")) or 1 if name == "lift" else 1),
        )
        return float(np.minimum(values.min(), centre - least)), float(
            np.maximum(values.max(), centre + least)
        )

    def _find_extremes(self, name: str) -> tuple[Array, Array]:
        """The points of the ellipse at which a function has its ends, and each side's weight in its error.

        A sample's quantiles are jagged, so their range over every point would be too wide. The ends are where the
        function's slopes put them or, if one side's values have a gap, where that side goes farthest.
        """
        steps = np.diag(2 * self._errors)
        slopes = self._smooth(name, steps) - self._smooth(name, -steps)
        scaled = self._ellipse / np.maximum(self._errors, 1e-12)[:, None]
        points = self._ellipse[:, np.r_[(slopes @ scaled).argmax(), scaled.argmax(axis=1)]]
        size = math.hypot(*slopes)
        return np.hstack([points, -points]), np.abs(slopes) / size if size > 0 else np.full(2, np.inf)

    def _smooth(self, name: str, moves: Array) -> Array:
        levels = self.levels[:, None] + moves
        return _FUNCTIONS[name](*map(Distribution.smooth_quantile, self.distributions, levels))

    def _quantiles(self, levels: Array) -> list[Array]:
        return [own.quantile(level) for own, level in zip(self.distributions, levels, strict=True)]


class WithQuantiles(DeltaMethod):
    """An accumulator, solved, in which the blocks of quantile outcomes are read from their histograms."""

    def __init__(
        self,
        model: Model,
        estimation: Estimation,
        accumulator: Accumulator,
        quantiles: QuantileSums,
        widest: Array | float,
        key: str = OVERALL,
        sums: ScoreSums | None = None,
    ) -> None:
        """`widest` is each block's largest multiplier. Segments are not adjusted, as no threshold is theirs."""
        super().__init__(model, estimation, accumulator, sums=sums)
        self._effects: dict[int, QuantileEffect | None] = {}
        comparisons = model.layout.arms - 1
        plain = estimation.unadjusted or estimation.overall.sums
        plain_means, plain_covariances = _mean_scores(plain)
        means, covariances = _mean_scores(self._sums)
        self._widest = np.broadcast_to(widest, len(means))
        inflation = np.broadcast_to(self._inflation, (len(means), 1))
        for outcome, level in self.model.spec.quantiles.items():
            for block in range(outcome * comparisons, (outcome + 1) * comparisons):
                sides = quantiles.sides.get(key, {}).get(block)
                self._effects[block] = None
                if sides and all(side.sums[0] for side in sides):
                    distributions = [side.histogram.distribution() for side in sides]
                    adjusts = key == OVERALL and all(map(partial(_kept_up, level), sides, distributions))
                    covariance = (covariances if adjusts else plain_covariances)[block]
                    ratios = _design_effects(covariance, quantiles.sides[OVERALL][block]) * inflation[block]
                    moves = (means - plain_means)[block] if adjusts else np.zeros(2)
                    self._effects[block] = _effect(sides, distributions, level, moves, ratios)

    def estimate(self, name: str) -> Estimate:
        estimate = super().estimate(name)
        if "denominator" in name:
            return estimate
        one_look = NormalDist().inv_cdf(1 - self.model.spec.alpha / 2)
        estimate.error = estimate.error.copy()
        for block, effect in self._effects.items():
            value, error = math.nan, math.nan
            if effect:
                value = effect.value(name)
                if effect.is_bounded(self._widest[block]):
                    low, high = effect.interval(name, one_look)
                    error, estimate.inverted[block] = (
                        (high - low) / (2 * one_look),
                        partial(effect.interval, name),
                    )
            estimate.value[block], estimate.error[block], estimate.sampling[block] = value, error, error
        return estimate

    def effects(self) -> tuple[Estimate, Array]:
        (effect, shortfalls), own = super().effects(), self.estimate("effect")
        counts = self.model.by_block(self._accumulator.outcome_counts.sizes.min(axis=1), np.min).ravel()
        few_clusters = np.broadcast_to(
            too_few_clusters(self.model, self._coordinates, self._accumulator), (len(counts), 1, 1)
        )
        for block in self._effects:
            shortfalls[block] = Shortfall.TOO_FEW_CLUSTERS if few_clusters[block] else Shortfall.NONE
            if counts[block] < INFORMATIVE or math.isnan(own.error[block]):
                shortfalls[block] = Shortfall.TOO_FEW_BEYOND
            effect.error[block] = own.error[block] if shortfalls[block] == Shortfall.NONE else math.nan
        return effect, shortfalls


def _mean_scores(sums: ScoreSums) -> tuple[Array, Array]:
    """Per block, the control's and the arm's, less the anchor; and their covariance."""
    shift, inverse, _ = sums.solution()
    by_mean = inverse[:, :2, 0, 0]
    return shift[:, :2, 0], sums.score_squares()[:, :2, :2] * by_mean[:, None] * by_mean[:, :, None]


def _kept_up(level: float, side: Side, distribution: Distribution) -> bool:
    """Whether the thresholds lay near the quantile. Under a trend they lag, and say little of adjustment there."""
    share_below_less_level = side.sums[2] / distribution.weight
    return bool(abs(share_below_less_level) < _MOST_LAG * min(level, 1 - level))


def _design_effects(covariance: Array, sides: list[Side]) -> Array:
    """The mean scores' covariance, with any covariates and clusters, over what it would be without them."""
    variances = np.array([side.score_variance() for side in sides])
    if not np.all(variances > 1e-12 / np.array([side.sums[0] for side in sides])):
        return np.eye(2)
    return covariance / np.sqrt(np.outer(variances, variances))


def _effect(
    sides: list[Side], distributions: list[Distribution], level: float, moves: Array, design_effects: Array
) -> QuantileEffect:
    """`moves` are what adjustment does to the mean scores. The distribution functions move with them."""
    values_per_row = np.array(
        [own.weight / side.sums[1] for own, side in zip(distributions, sides, strict=True)]
    )
    errors = np.sqrt([max(own.variance(level), 0) for own in distributions])
    return QuantileEffect(
        distributions, level - moves / values_per_row, design_effects * np.outer(errors, errors)
    )
