"""Effects, lifts and ratios as functions of θ, with the sandwich covariance and the delta method."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from orthostream.inference.accumulators import Accumulator, Estimation
from orthostream.inference.allowance import Evidence
from orthostream.inference.support import Shortfall, coefficient_shortfalls, inflation, lowest
from orthostream.models.arms import ArmModel
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.optim import sandwich
from orthostream.optim.sums import ScoreSums

_FEWEST_FOR_A_SLOPE = 10
_CLEAR_OF_ZERO = 3.0  # standard errors; a divisor nearer to 0 than this is not divided by
_LARGEST_STATISTIC = 40.0
_FARTHEST = 5.0  # from the solution, in one event's standard deviations, that an optimizer may be
# On a log scale: this far from its anchor a coefficient's linearised score is too rough for an interval,
# and this far for an estimate.
_ROUGH_SHIFT, _WILD_SHIFT = 0.3, 3.0


@dataclass
class Quantity:
    """Functions of θ, as blocks × quantities, with their gradients in the block's θ."""

    value: Array
    gradient: Array

    def __sub__(self, other: "Quantity") -> "Quantity":
        return Quantity(self.value - other.value, self.gradient - other.gradient)

    def __truediv__(self, other: "Quantity") -> "Quantity":
        ratio = self.value / other.value
        return Quantity(ratio, (self.gradient - ratio[..., None] * other.gradient) / other.value[..., None])

    def __abs__(self) -> "Quantity":
        return Quantity(np.abs(self.value), np.sign(self.value)[..., None] * self.gradient)


@dataclass
class Estimate:
    """Flat arrays in the order of the model's names. NaN is unknown."""

    value: Array
    sampling: Array
    correction: Array  # included in the value
    allowance: Array
    error: Array
    # For any that have their own interval: its ends at a given multiplier of the standard error.
    inverted: dict[int, Callable[[float], tuple[float, float]]] = field(default_factory=dict)

    def bounds(self, multiplier: float | Array) -> Array:
        """The lower ends and the upper ends, NaN where there is no interval."""
        bounds = self.value + np.outer([-1, 1], self.error * multiplier)
        for at, interval in self._with_intervals():
            bounds[:, at] = interval(float(np.broadcast_to(multiplier, len(self.value))[at]))
        return bounds

    def statistics(self) -> Array:
        """The multiplier at which each interval reaches 0."""
        statistics = np.abs(self.value / self.error)
        for at, interval in self._with_intervals():
            clear, reaching = 0.0, _LARGEST_STATISTIC
            for _ in range(18):
                middle = (clear + reaching) / 2
                clear, reaching = (middle, reaching) if math.prod(interval(middle)) > 0 else (clear, middle)
            statistics[at] = clear
        return statistics

    def _with_intervals(self) -> list[tuple[int, Callable[[float], tuple[float, float]]]]:
        return [(at, interval) for at, interval in self.inverted.items() if not np.isnan(self.error[at])]


class DeltaMethod:
    """An accumulator, solved. `sums` may be another one over the same rows."""

    def __init__(
        self,
        model: Model,
        estimation: Estimation,
        accumulator: Accumulator,
        bias: Evidence | None = None,
        sums: ScoreSums | None = None,
    ) -> None:
        self.model, self._coordinates, self._accumulator, self._bias = (
            model,
            estimation.coordinates,
            accumulator,
            bias,
        )
        self._sums = sums or accumulator.sums
        self._shift, self._inverse, self._identified = self._sums.solution()
        self._known = self._identified & self._observed()
        if model.bound < np.inf:
            self._known &= np.abs(self._shift) < _WILD_SHIFT
        self._solved = estimation.anchor + self._shift
        descent = estimation.descent if self._sums is estimation.overall.sums else None
        self._shown = descent.estimate(model.spec.optimizer) if descent else None

    def values(self) -> Array:
        """The effects, without the checks that their intervals need."""
        return np.where(self.unclear_denominator, np.nan, self.estimate("effect").value)

    def effects(self) -> tuple[Estimate, Array]:
        """The effects, and for each the `Shortfall` that denies it an interval."""
        effect = self.estimate("effect")
        effect.value = np.where(self.unclear_denominator, np.nan, effect.value)
        return self._checked(effect, self._quantities[0]["effect"], self.unclear_denominator)

    def effects_at(self, design: Array) -> tuple[Estimate, Array]:
        """The same, for each block at each column of `design`."""
        gradient = np.broadcast_to(design.T, (len(self._solved), *design.T.shape))
        solved = Quantity(self._solved[:, 0] @ design, gradient)
        shown = solved.value if self._shown is None else self._shown[:, 0] @ design
        return self._checked(self._estimate(solved, shown), solved, False)

    def estimate(self, name: str) -> Estimate:
        solved, shown = self._quantities
        return self._estimate(solved[name], shown[name].value)

    @property
    def pull(self) -> Array:
        """How a block's summed scores move each of its effects."""
        with np.errstate(all="ignore"):
            return sandwich.influence(self._quantities[0]["effect"].gradient, self._inverse)

    def clear_of_zero(self, name: str) -> Array:
        estimate = self.estimate(name)
        return np.abs(estimate.value) > _CLEAR_OF_ZERO * estimate.error

    @cached_property
    def unclear_denominator(self) -> Array | bool:
        if not isinstance(self.model, AverageEffect) or not self.model.is_ratio.any():
            return False
        clear = self.clear_of_zero("control denominator") & self.clear_of_zero("arm denominator")
        return ~clear & np.repeat(self.model.is_ratio, self.model.layout.arms - 1)

    def _observed(self) -> Array:
        """Whether the arms involved have any rows. The nuisances alone would give a number anyway."""
        sizes = self._accumulator.outcome_counts.sizes
        if not isinstance(self.model, ArmModel):
            return self._accumulator.rows_by_block(self.model)[:, None, None] >= _FEWEST_FOR_A_SLOPE
        control, arm = (self.model.by_block(sizes[:, side] > 0, np.all) for side in (0, 1))
        if not self.model.compares_means:
            return control & arm
        return np.hstack([control, arm] * (self._shift.shape[1] // 2))

    @cached_property
    def _inflation(self) -> Array:
        return inflation(self.model, self._coordinates, self._accumulator)

    def _sampling(self, pull: Array) -> Array:
        return np.sqrt(sandwich.variance(pull, self._sums) * self._inflation)

    @cached_property
    def _extrapolated(self) -> Evidence | None:
        if self._bias is None:
            return None
        pull = self.pull
        if not isinstance(self.model, AverageEffect):
            # θ's own coordinates do not depend on a column's origin, as an intercept does.
            blocks, _, terms = self._solved.shape
            pull = sandwich.influence(np.broadcast_to(np.eye(terms), (blocks, terms, terms)), self._inverse)
        return self._bias.extrapolated(pull, self._sampling(pull))

    def _estimate(self, solved: Quantity, shown: Array) -> Estimate:
        blocks = len(self._solved)
        with np.errstate(all="ignore"):
            pull = sandwich.influence(solved.gradient, self._inverse)
            sampling = self._sampling(pull)
            correction = allowance = np.zeros_like(sampling)
            if self._extrapolated is not None:
                correction, allowance = self._extrapolated.answer(pull, sampling)
            distance = shown - solved.value
            if self._bias is not None and self._bias.of_index:  # the taught rows are a sample too
                shown, sampling = (
                    shown + self._bias.of_index[0],
                    np.sqrt(sampling**2 + self._bias.of_index[1]),
                )
            # An optimizer's distance from the solution is an error of its estimate like any other.
            error = np.sqrt(sampling**2 + allowance**2 + distance**2)
        known = np.isfinite(shown) & ((solved.gradient == 0) | self._known.reshape(blocks, 1, -1)).all(
            axis=-1
        )
        arrays = np.where(known, shown + correction, np.nan), sampling, correction, allowance, error
        value, sampling, correction, allowance, error = (array.ravel() for array in arrays)
        return Estimate(value, sampling, correction, allowance, error)

    def _checked(self, estimate: Estimate, solved: Quantity, unclear: Array | bool) -> tuple[Estimate, Array]:
        shortfalls = coefficient_shortfalls(
            self.model, self._coordinates, self._accumulator, self._identified
        )
        shortfalls = lowest(
            shortfalls, {Shortfall.FEW_TARGETED: self.model.lacks_rows(self._solved, self._sums.count)}
        )
        if self.model.bound < np.inf:
            shortfalls = lowest(shortfalls, {Shortfall.AWAITING_REFIT: np.abs(self._shift) > _ROUGH_SHIFT})
        shortfalls = (
            np.where(solved.gradient == 0, Shortfall.NONE, shortfalls.reshape(len(shortfalls), 1, -1))
            .min(axis=-1)
            .ravel()
        )
        one_event = estimate.sampling * np.sqrt(self._sums.count)
        unconverged = (
            np.abs(estimate.value - estimate.correction - solved.value.ravel()) > _FARTHEST * one_event
        )
        failed = (
            np.isnan(estimate.value)
            | ~np.isfinite(estimate.error)
            | (unconverged & (self._shown is not None))
        )
        shortfalls = lowest(shortfalls, {Shortfall.ZERO_DENOMINATOR: unclear, Shortfall.DIVERGED: failed})
        shortfalls = np.where(
            (shortfalls == Shortfall.NONE) & (estimate.sampling == 0), Shortfall.NO_VARIATION, shortfalls
        )
        estimate.error = np.where(shortfalls == Shortfall.NONE, estimate.error, np.nan)
        return estimate, shortfalls

    @cached_property
    def _quantities(self) -> tuple[dict[str, Quantity], dict[str, Quantity]]:
        """At the solution, and at the θ that is shown."""
        with np.errstate(all="ignore"):
            solved = self._at(self._solved)
            return solved, solved if self._shown is None else self._at(self._shown)

    def _at(self, theta: Array) -> dict[str, Quantity]:
        blocks, r, _ = theta.shape
        if not isinstance(self.model, AverageEffect):
            matrix = self.model.to_effects(self._coordinates)
            return {
                "effect": Quantity(theta[:, 0] @ matrix.T, np.broadcast_to(matrix, (blocks, *matrix.shape)))
            }
        means = [Quantity(theta[:, e], np.eye(r)[[e] * blocks, None]) for e in range(r)]
        quantities = {"control": means[0], "arm": means[1]}
        for role, denominator in zip(("control", "arm"), means[2:], strict=False):
            ratio = np.repeat(self.model.is_ratio, self.model.layout.arms - 1)[:, None]
            divisor = Quantity(np.where(ratio, denominator.value, 1), denominator.gradient * ratio[..., None])
            quantities |= {role: quantities[role] / divisor, f"{role} denominator": divisor}
        effect = quantities["arm"] - quantities["control"]
        return quantities | {"effect": effect, "lift": effect / abs(quantities["control"])}
