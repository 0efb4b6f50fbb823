"""When the data cannot support an interval, and why."""

from enum import IntEnum, auto

import numpy as np

from orthostream.data.observations import Coordinates
from orthostream.inference.accumulators import Accumulator
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.numerics.matrices import diagonals

FEWEST_CLUSTERS = 30
_FEWEST_CLUSTERS_PER_ARM = 10
_FEWEST_EFFECTIVE_CLUSTERS, _FEWEST_EFFECTIVE_ROWS = 5, 10


class Shortfall(IntEnum):
    """Where several apply, the lowest is reported."""

    NO_VARIATION = auto()
    TOO_FEW_EVENTS = auto()
    TOO_FEW_BEYOND = auto()
    NO_CURVATURE = auto()
    NOT_IDENTIFIED = auto()
    ZERO_DENOMINATOR = auto()
    AWAITING_REFIT = auto()
    DIVERGED = auto()
    TOO_FEW_CLUSTERS = auto()
    FEW_DECIDE = auto()
    FEW_TARGETED = auto()
    PLAIN_GRADIENT = auto()
    NONE = auto()


def lowest(shortfalls: Array, causes: dict[Shortfall, Array | bool]) -> Array:
    for shortfall, applies in causes.items():
        shortfalls = np.minimum(shortfalls, np.where(applies, shortfall, Shortfall.NONE))
    return shortfalls


def coefficient_shortfalls(
    model: Model, coordinates: Coordinates, accumulator: Accumulator, identified: Array
) -> Array:
    """For each of θ's coefficients, the first reason to doubt it."""
    outcome_counts, sums = accumulator.outcome_counts, accumulator.sums
    causes: dict[Shortfall, Array | bool] = {
        Shortfall.NO_VARIATION: model.by_block(outcome_counts.constant(), np.all),
        Shortfall.TOO_FEW_EVENTS: ~model.by_block(outcome_counts.supports(), np.all)
        | _thin_levels(model, coordinates, accumulator),
        Shortfall.NO_CURVATURE: (diagonals(sums.jacobian) == 0) & (sums.gradient != 0) & (not model.linear),
        Shortfall.NOT_IDENTIFIED: ~identified,
        Shortfall.PLAIN_GRADIENT: model.spec.gradient == "plain",
    }
    if model.spec.cluster is not None:
        causes[Shortfall.TOO_FEW_CLUSTERS] = too_few_clusters(model, coordinates, accumulator)
    else:
        causes[Shortfall.FEW_DECIDE] = (
            effective_size(model, coordinates, accumulator) < _FEWEST_EFFECTIVE_ROWS
        )
    return lowest(np.full(sums.gradient.shape, Shortfall.NONE), causes)


def too_few_clusters(model: Model, coordinates: Coordinates, accumulator: Accumulator) -> Array:
    """Per block, or for all alike."""
    if model.spec.cluster is None:
        return np.zeros((1, 1, 1), bool)
    few = (
        accumulator.sums.cluster_count < FEWEST_CLUSTERS
        or accumulator.fewest_clusters() < _FEWEST_CLUSTERS_PER_ARM
    )
    return few | (effective_size(model, coordinates, accumulator) < _FEWEST_EFFECTIVE_CLUSTERS)


def inflation(model: Model, coordinates: Coordinates, accumulator: Accumulator) -> Array:
    """Per block, the factor by which the sandwich would be too small."""
    factor = (
        model.by_block(accumulator.outcome_counts.inflation(), np.max)
        if model.spec.randomised
        else np.ones((1, 1, 1))
    )
    if model.spec.cluster is not None:
        # Its small-sample bias and a t's heavier tails, which both grow as clusters differ in size.
        equal = 1 / max(accumulator.fewest_clusters(), 1)
        factor = factor * (
            1
            + 3 * equal
            + 5 * np.maximum(1 / np.maximum(effective_size(model, coordinates, accumulator), 1) - equal, 0)
        )
    return factor[:, 0]


def effective_size(model: Model, coordinates: Coordinates, accumulator: Accumulator) -> Array:
    """Per block, how many equal rows or clusters its least supported coefficient rests on.

    A row that decides a coefficient has no residual, so the sandwich cannot see its noise. Levels have their
    own counts, and an instrument its own test.
    """
    if model.spec.instrument:
        return np.full((1, 1, 1), np.inf)
    sizes = accumulator.sums.effective_sizes()
    least = sizes[..., : sizes.shape[-1] - len(coordinates.contrasts)].min(axis=(1, 2), keepdims=True)
    return least / 2 if model.spec.cluster and model.pools_arms else least


def _thin_levels(model: Model, coordinates: Coordinates, accumulator: Accumulator) -> Array:
    """A level's coefficient needs support at that level and at its baseline; the intercept, at every baseline."""
    thin = np.zeros(accumulator.sums.gradient.shape, bool)
    by_level = {
        level: ~model.by_block(c.supports(), np.all)[..., 0]
        for level, c in zip(coordinates.levels, accumulator.levels, strict=False)
    }
    baselines = {column: by_level[column, code] for column, code in reversed(by_level)}
    for at, level in enumerate(coordinates.contrasts, start=-len(coordinates.contrasts)):
        thin[..., at] = by_level[level] | baselines[level[0]]
    for baseline in baselines.values():
        thin[..., 0] |= baseline
    return thin
