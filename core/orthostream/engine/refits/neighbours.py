"""Which rows are alike in the ways that matter to the fitted nuisances."""

from dataclasses import dataclass

import numpy as np

from orthostream.engine.reservoir import SHORT_STREAM
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Predictor
from orthostream.numerics.arrays import Array, kernel

_REACHES = 8, 24  # neighbours on each side, in the two kinds of neighbourhood
_PROBED_FEATURES, _PROBED_ROWS, _PROBE_STEP = 32, 128, 0.7
_TELLING_PRIOR = 15  # rows' worth of shrinkage
_ROUNDING = 1e-13  # what a running sum may leave of a window with no neighbour in it


@kernel()
def _neighbour_means(
    order: Array, reach: int, cell: Array, cluster: Array, weight: Array, values: Array, means: Array
) -> None:
    """Add, for each row, the mean of `values` over the rows beside it in `order` that share its cell but no cluster.

    Without clusters, `cluster` is empty.
    """
    cell, weight, count = cell[order], weight[order], len(order)
    cluster = cluster[order] if len(cluster) else cluster
    weights, totals = np.zeros(count + 1), np.zeros(count + 1)  # running sums, so a window costs two look-ups
    for target in range(len(values)):
        weighted = values[target][order] * weight
        for place in range(count):
            weights[place + 1] = weights[place] + weight[place]
            totals[place + 1] = totals[place] + weighted[place]
        low = high = 0
        for place in range(count):
            low = max(low, place - reach) if cell[low] == cell[place] else place
            while high < min(place + reach + 1, count) and cell[high] == cell[place]:
                high += 1
            total, mass = totals[high] - totals[low], weights[high] - weights[low]
            for other in range(low, high) if len(cluster) else range(place, place + 1):
                if other == place or cluster[other] == cluster[place]:
                    total, mass = total - weighted[other], mass - weight[other]
            if mass > _ROUNDING * weights[high]:
                means[target, order[place]] += total / mass


@dataclass
class Neighbourhood:
    """Rows are put into cells, in one or more ways, and sorted within each by their `height`."""

    partitions: list[Array]
    height: Array  # between −1/3 and 1/3
    reach: int
    paired: float = 1.0  # the share of rows that have any neighbour

    def means(self, values: list[Array], weights: list[Array], cluster: Array) -> list[Array]:
        """For each array of `values`, each row's neighbours' mean."""
        totals = [np.zeros_like(each) for each in values]
        for cell in self.partitions:
            order = _ranking(cell, self.height)
            for total, each, weight in zip(totals, values, weights, strict=True):
                _neighbour_means(order, self.reach, cell, cluster, weight, each, total)
        return [total / len(self.partitions) for total in totals]


def _ranking(cell: Array, height: Array) -> Array:
    """`argsort(cell + height)`, several times faster: each row's number rides in its key's last bits."""
    place_bits = len(cell).bit_length()
    scale = 2.0 ** min(62 - place_bits - int(cell.max()).bit_length(), 40)
    keys = ((cell + 0.5 + height) * scale).astype(np.int64) << place_bits | np.arange(len(cell))
    keys.sort()
    return keys & (2**place_bits - 1)


def neighbourhoods(
    predictors: list[Predictor], features: Features, outcome: Array, treatment: Array
) -> tuple[Neighbourhood, Neighbourhood]:
    """By the covariates, and by the predicted `treatment`. Both then follow the predicted `outcome`."""
    x, count = features.matrix, len(outcome)
    splits = _splits(predictors, features, outcome)
    height = _height(outcome, x, [feature for feature in range(len(x)) if feature not in splits])
    by_treatment = Neighbourhood(
        [_quantile_bins(treatment, 1 + int(count**0.5 / 24), 0)], height, _REACHES[1]
    )
    if (codes := _telling_category(predictors, features)) is not None:
        _, levels, sizes = np.unique(codes, return_inverse=True, return_counts=True)
        return Neighbourhood(
            [levels], height, _REACHES[0], max(sizes[sizes > 1].sum() / count, 0.2)
        ), by_treatment
    grids = []
    for shift in (
        (0, -1 / 3, 1 / 3) if count <= SHORT_STREAM else (0,)
    ):  # several make a small sample steadier
        cell = np.zeros(count, np.int64)
        for feature, bits in splits.items():
            cell = cell * 2**bits + _quantile_bins(x[feature], 2**bits, shift)
        grids.append(cell)
    return Neighbourhood(grids, height, _REACHES[0]), by_treatment


def _height(outcome: Array, x: Array, others: list[int]) -> Array:
    """Less its linear trend in the `others`, which would hide on which side of a bend a row lies."""
    some = slice(4000)
    centred = x[others, some] - x[others, some].mean(axis=1, keepdims=True)
    gram = centred @ centred.T
    gram += (1e-3 * np.trace(gram) / max(len(others), 1) + 1e-9) * np.eye(len(others))
    height = outcome - np.median(outcome[some])
    slopes = np.zeros(len(x), np.float32)
    slopes[others] = np.linalg.solve(gram, centred @ height[some])
    height -= slopes @ x
    return height / (3 * np.abs(height).max() + 1e-300)


def _telling_category(predictors: list[Predictor], features: Features) -> Array | None:
    """A many-levelled category that moves every nuisance. Its rare levels are then where the errors lie."""
    priors = {
        source: max(float(p.levels[source].prior.min()) for p in predictors)
        for source in features.codes
        if predictors and all(source in p.levels for p in predictors)
    }
    best = min(priors, key=priors.__getitem__, default=None)
    return features.codes[best] if best is not None and priors[best] < _TELLING_PRIOR else None


def _splits(predictors: list[Predictor], features: Features, outcome: Array) -> dict[int, int]:
    """How many times to halve each of the features in which the fitted functions bend most."""
    x = features.matrix
    sample = x[:, :2000]
    signal = outcome[:2000] - outcome[:2000].mean()
    candidates = np.argsort(-np.abs(sample @ signal) - np.abs(sample**2 @ signal) / 2)[:_PROBED_FEATURES]
    bends = _bends(predictors, features.take(slice(_PROBED_ROWS)), candidates)
    splits = np.zeros(len(candidates), int)
    for _ in range(int(0.55 * np.log2(x.shape[1]))):
        splits[np.argmax(bends / 2.0**splits)] += 1
    return {int(feature): int(bits) for feature, bits in zip(candidates, splits, strict=True) if bits}


def _quantile_bins(values: Array, count: int, shift: float) -> Array:
    ordered = np.sort(values[:2000])
    bins = np.zeros(len(values), np.int16)
    for edge in np.unique(ordered[((np.arange(1, count) + shift) * len(ordered) / count).astype(int)]):
        bins += values > edge
    return bins.astype(np.int64)


def _bends(predictors: list[Predictor], features: Features, candidates: Array) -> Array:
    """How far each candidate feature takes the predictors from a line; slope breaks ties."""
    width, count = features.matrix.shape
    probes = np.tile(features.matrix[:, None, None], (1, 3, len(candidates), 1))
    for place, feature in enumerate(candidates):
        probes[feature, :, place] += np.float32(_PROBE_STEP) * np.array([[-1], [0], [1]], np.float32)
    bends = np.zeros(len(candidates))
    for predictor in predictors:
        heads = predictor.regressor.predict(probes.reshape(width, -1)[: predictor.width])
        below, middle, above = heads[0, 0].reshape(3, len(candidates), count)
        share = 1.0 if predictor.bounds is None else 0.1  # a logit moves further than a standardised mean
        bends += share * ((below - 2 * middle + above) ** 2 + 0.01 * (above - below) ** 2).mean(axis=1)
    return bends
