"""Effects, lifts and ratios as functions of θ, with the sandwich covariance and the delta method."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from orthostream.arrays import Array
from orthostream.inference.allowance import Bias, answer_bias
from orthostream.inference.census import INFORMATIVE, Census
from orthostream.models.arms import ArmModel
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model
from orthostream.optim.tally import Tally
from orthostream.progress import Account, Progress

FEWEST_CLUSTERS = 30
_FEWEST_CLUSTERS_PER_ARM = 10
_FEWEST_FOR_A_SLOPE = 10
_CLEAR_OF_ZERO = 3.0  # standard errors; a divisor nearer to 0 than this is not divided by


class Gap(IntEnum):
    """Why an effect has no interval."""

    NONE = 0
    TOO_FEW_EVENTS = 1
    NO_VARIATION = 2
    TOO_FEW_CLUSTERS = 3
    ZERO_DENOMINATOR = 4
    NOT_IDENTIFIED = 5
    DIVERGED = 6
    PLAIN_GRADIENT = 7
    AWAITING_REFIT = 8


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


class Reading:
    """A tally, solved."""

    def __init__(
        self,
        model: Model,
        progress: Progress,
        tally: Tally,
        census: Census | None = None,
        bias: Bias | None = None,
    ) -> None:
        self.model, self.frame, self.tally = model, progress.frame, tally
        shift, self._inverse, self.identified = tally.solution()
        walked = tally.walked()
        self._bias = bias
        known = self.identified & _observed(
            model, (census or progress.overall.census).sizes, self.identified.shape
        )
        self._solved = np.where(known[..., None], progress.anchor + shift, np.nan)
        self._shown = self._solved if walked is None else self._solved + (walked - shift)
        self._computed: dict[int, dict[str, Quantity]] = {}
        self.inflation = 1.0

    def values(self) -> Array:
        """The effects, without the checks that their intervals need."""
        return np.where(self.unclear_denominator(), np.nan, self.estimate("effect").value)

    def unclear_denominator(self) -> Array:
        if not isinstance(self.model, AverageEffect) or not self.model.is_ratio.any():
            return np.zeros(1, bool)
        unclear = np.isnan(self.estimate("control denominator", clear=True).value)
        unclear |= np.isnan(self.estimate("arm denominator", clear=True).value)
        return unclear & np.repeat(self.model.is_ratio, self.model.layout.arms - 1)

    def estimate(self, name: str, clear: bool = False) -> Estimate:
        """With `clear`, a value that cannot be told from 0 is NaN."""
        estimate = self.of(lambda theta: self._quantities(theta)[name])
        if clear:
            estimate.value = np.where(
                np.abs(estimate.value) > _CLEAR_OF_ZERO * estimate.error, estimate.value, np.nan
            )
        return estimate

    def of(self, quantity: Callable[[Array], Quantity]) -> Estimate:
        blocks, r, q = self._solved.shape
        with np.errstate(all="ignore"):
            solved = quantity(self._solved)
            value = solved.value if self._shown is self._solved else quantity(self._shown).value
            # How each event's score moves the quantity: its gradient times J⁻¹.
            pull = (solved.gradient.reshape(blocks, -1, r, 1, q) @ self._inverse[:, None]).reshape(
                blocks, -1, r * q
            )
            variance = (pull @ self.tally.moments * pull).sum(axis=-1)
            rounding = 1e-11 * (pull**2 * np.diagonal(self.tally.moments, 0, 1, 2)[:, None]).sum(axis=-1)
            sampling = np.sqrt(np.where(variance > rounding, variance * self.inflation, 0))
            correction = allowance = np.zeros_like(sampling)
            if self._bias is not None:
                clustered = self.model.spec.cluster is not None
                correction, allowance = answer_bias(self._bias, pull, sampling, clustered)
            # An optimizer's distance from the solution is an error of its estimate like any other.
            error = np.sqrt(sampling**2 + allowance**2 + (value - solved.value) ** 2)
        value = np.where(np.isfinite(value), value + correction, np.nan)
        return Estimate(value.ravel(), sampling.ravel(), correction.ravel(), allowance.ravel(), error.ravel())

    def _quantities(self, theta: Array) -> dict[str, Quantity]:
        if id(theta) not in self._computed:
            self._computed[id(theta)] = self._compute(theta)
        return self._computed[id(theta)]

    def _compute(self, theta: Array) -> dict[str, Quantity]:
        blocks, r, _ = theta.shape
        if not isinstance(self.model, AverageEffect):
            matrix = self.model.to_effects(self.frame)
            return {
                "effect": Quantity(theta[:, 0] @ matrix.T, np.broadcast_to(matrix, (blocks, *matrix.shape)))
            }
        means = [Quantity(theta[:, e], np.broadcast_to(np.eye(r)[e], (blocks, 1, r))) for e in range(r)]
        quantities = {"control": means[0], "arm": means[1]}
        for role, denominator in zip(("control", "arm"), means[2:], strict=False):
            ratio = np.repeat(self.model.is_ratio, self.model.layout.arms - 1)[:, None]
            divisor = Quantity(np.where(ratio, denominator.value, 1), denominator.gradient * ratio[..., None])
            quantities |= {role: quantities[role] / divisor, f"{role} denominator": divisor}
        effect = quantities["arm"] - quantities["control"]
        return quantities | {"effect": effect, "lift": effect / abs(quantities["control"])}


def _observed(model: Model, sizes: Array, shape: tuple[int, ...]) -> Array:
    """Blocks × equations: whether the arms involved have any rows. A model alone would give a number anyway."""
    if not isinstance(model, ArmModel):
        return np.array([sizes.sum() >= _FEWEST_FOR_A_SLOPE])
    if sizes.all():
        return np.ones(1, bool)
    pairs = np.stack([np.broadcast_to(sizes[0], len(sizes) - 1), sizes[1:]], axis=1) > 0
    return np.resize(np.tile(pairs, shape[1] // 2) if model.compares_means else pairs.all(axis=1), shape)


def read(
    model: Model, progress: Progress, account: Account, bias: Bias | None
) -> tuple[Reading, Estimate, Array]:
    """An account's effects, and for each the `Gap` that denies it an interval."""
    reading = Reading(model, progress, account.tally, account.census, bias)
    layout, census = model.layout, account.census
    enough_clusters = True
    if layout.cluster is not None:
        fewest = int(account.clusters_per_arm()[census.sizes > 0].min(initial=account.tally.clusters.size))
        enough_clusters = (
            account.tally.clusters.size >= FEWEST_CLUSTERS and fewest >= _FEWEST_CLUSTERS_PER_ARM
        )
        reading.inflation = 1 + 3 / max(
            fewest, 1
        )  # the sandwich's small-sample bias, and a t's heavier tails
    effect = reading.estimate("effect")
    top = layout.outcome_columns[:, 0]

    def per_effect(by_arm_and_outcome: Array) -> Array:
        flat = by_arm_and_outcome.T.ravel()
        return np.repeat(flat, len(effect.value) // len(flat))

    varying, large = census.informative()[:, top] > 0, census.sizes[:, None] >= INFORMATIVE
    constant = ~varying & large
    unclear = reading.unclear_denominator()
    identified = np.repeat(reading.identified.all(axis=1), len(effect.value) // len(reading.identified))
    supported = census.supports()
    # Numeric treatments are counted after the outcomes, and must have varied enough too.
    supported = supported[:, top] & supported[:, layout.outcome_columns.max() + 1 :].all()
    if not isinstance(model, ArmModel):
        supported, constant = supported.min(axis=0)[None], constant.min(axis=0)[None]
    causes: dict[Gap, Array | bool] = {
        Gap.NO_VARIATION: per_effect(constant[1:] & constant[:1] if len(constant) > 1 else constant),
        Gap.TOO_FEW_EVENTS: ~per_effect(supported),
        Gap.NOT_IDENTIFIED: ~identified,
        Gap.ZERO_DENOMINATOR: unclear,
        Gap.DIVERGED: np.isnan(effect.value) | ~np.isfinite(effect.error),
        Gap.TOO_FEW_CLUSTERS: not enough_clusters,
        Gap.PLAIN_GRADIENT: model.spec.gradient == "plain",
    }
    gaps = np.where(effect.sampling > 0, Gap.NONE, Gap.NO_VARIATION)
    for gap, applies in reversed(causes.items()):
        gaps = np.where(applies, gap, gaps)
    effect.value = np.where(unclear, np.nan, effect.value)
    effect.error = np.where(gaps == Gap.NONE, effect.error, np.nan)
    return reading, effect, gaps
