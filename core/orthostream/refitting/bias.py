"""Measuring the bias that the nuisances leave in an orthogonal score.

That bias is a product of nuisance errors. Rows that are alike share those errors but not their noise, so the
mean residual of a row's neighbours is an independent view of its error. Moving the nuisances that way, and
seeing how the score responds, estimates the bias: a second-order U-statistic, as in Liu, Mukherjee and
Robins (2020), on neighbourhoods that follow the fitted functions. It is zero on average when either nuisance
is right, whatever the learner.
"""

import numpy as np

from orthostream.arrays import Array, kernel
from orthostream.models.base import Model, Nuisances
from orthostream.nuisance.encoder import Features
from orthostream.nuisance.predictor import Predictor, Regress, residuals
from orthostream.refitting.training import Predictors, Trainer
from orthostream.rows import Rows

_NEIGHBOURS = 8, 24  # on each side, in the two kinds of neighbourhood
_PROBED_FEATURES, _PROBED_ROWS, _PROBE_STEP = 32, 128, 0.7
_TELLING_PRIOR = 15  # rows' worth of shrinkage
_NUDGE = 1e-3


@kernel()
def _neighbour_means(
    order: Array, reach: int, cell: Array, cluster: Array, weight: Array, values: Array
) -> Array:
    """For each row, the mean of `values` over the rows beside it in `order` that share its cell but no cluster."""
    cell, cluster, weight = cell[order], cluster[order], weight[order]
    means = np.zeros_like(values)
    for target in range(len(values)):
        weighted = values[target][order] * weight
        totals, weights = np.zeros(len(order)), np.zeros(len(order))
        for lag in range(1, min(reach + 1, len(order))):
            pairs = (cell[lag:] == cell[:-lag]) & (cluster[lag:] != cluster[:-lag])
            for near, far in ((0, lag), (lag, 0)):
                own_totals, own_weights = totals[near:], weights[near:]
                their_values, their_weights = weighted[far:], weight[far:]
                for row in range(len(pairs)):
                    own_totals[row] += pairs[row] * their_values[row]
                    own_weights[row] += pairs[row] * their_weights[row]
        for position, row in enumerate(order):
            means[target, row] = totals[position] / max(weights[position], 1e-300)
    return means


def measure_bias(
    trainer: Trainer,
    folds: list[Predictors],
    fold_of: Array,
    rows: Rows,
    features: Features,
    g: Nuisances,
    theta: Array,
) -> dict[str, Array]:
    """The score's mean bias as two kinds of neighbourhood see it, and then the bias that the networks removed.

    Beside them is each measure's covariance per row. `rows` are shuffled, and `g` is held out from them.
    """
    model, predictors = trainer.model, folds[0]
    tasks = {name: task for name, task in model.tasks(rows, g, theta).items() if isinstance(task, Regress)}
    if not len(features.matrix):
        return {}
    # The first nuisance is on the outcome's side, and the second on the treatment's.
    outcome, treatment = (g[name].reshape(-1, len(rows))[0] for name in list(tasks)[:2])
    plain = [p for name, p in predictors.items() if isinstance(p, Predictor) and tasks[name].inputs is None]
    by_covariates, others = _covariate_cells(plain, features, outcome)
    paired = 1.0
    if (codes := _telling_category(plain, features)) is not None:
        _, by_covariates, sizes = np.unique(codes, return_inverse=True, return_counts=True)
        paired = max(
            sizes[sizes > 1].sum() / len(rows), 0.2
        )  # a level's only row has no neighbour to speak for it
    by_treatment = _quantile_bins(treatment, 1 + int(len(rows) ** 0.5 / 24))
    # Linear trends in the other covariates would hide on which side of a bend a row lies.
    x, some = features.matrix[others], slice(4000)
    centred = x[:, some] - x[:, some].mean(axis=1, keepdims=True)
    gram = centred @ centred.T
    slopes = np.linalg.solve(
        gram + (1e-3 * np.trace(gram) / max(len(x), 1) + 1e-9) * np.eye(len(x)), centred @ outcome[some]
    )
    height = outcome - np.median(outcome[some])
    height -= slopes.astype(np.float32) @ x
    height /= 3 * np.abs(height).max() + 1e-300

    moved = [model.bias_factor] if model.bias_factor else list(tasks)
    errors = {name: residuals(tasks[name], g[name]) for name in moved}
    ones = np.ones(len(rows))
    cluster = np.arange(len(rows), dtype=float) if rows.clusters is None else rows.clusters.copy()
    nudged = []
    for cell, reach in zip((by_covariates, by_treatment), _NEIGHBOURS, strict=True):
        order = np.argsort(cell + height)
        nudged.append(dict(g))
        for name in moved:
            weight = tasks[name].weight
            view = _neighbour_means(
                order, reach, cell, cluster, ones if weight is None else weight, errors[name]
            )
            nudged[-1][name] = g[name] + _NUDGE * view
    simpler = [
        {name: p.without_network() if isinstance(p, Predictor) else p for name, p in f.items()} for f in folds
    ]
    nudged.append(trainer.predict_by_fold(simpler, fold_of, rows, features))
    sums, squares = _responses(model, rows, g, nudged, theta)
    # Moving every nuisance at once counts each product of errors, and each pair of rows, twice.
    repeats = np.array([1, 1, 1] if model.bias_factor else [2, 2, 1])[:, None, None, None]
    scale = np.array([1 / paired / _NUDGE, 1 / _NUDGE, 1])[:, None, None, None] / repeats
    means = {"bias": sums * scale / len(rows), "bias noise": repeats * squares * scale**2 / len(rows)}
    return {name: np.nan_to_num(mean, posinf=0, neginf=0) for name, mean in means.items()}


def _responses(
    model: Model, rows: Rows, g: Nuisances, nudged: list[Nuisances], theta: Array
) -> tuple[Array, Array]:
    """How far each nudge lowers the rows' scores: the sums, and the sums of products within each block."""
    blocks, size = len(theta), theta[0].size
    sums, squares = np.zeros((len(nudged), blocks, size)), np.zeros((len(nudged), blocks, size, size))
    for (own, before), *afters in zip(*(model.pieces(rows, each) for each in (g, *nudged)), strict=True):
        gradient = model.score(own, before, theta).gradient
        for at, (_, nuisances) in enumerate(afters):
            change = (gradient - model.score(own, nuisances, theta).gradient).reshape(blocks, size, -1)
            sums[at] += change.sum(axis=-1)
            squares[at] += change @ change.swapaxes(1, 2)
    return sums.reshape(-1, *theta.shape), squares


def _telling_category(predictors: list[Predictor], features: Features) -> Array | None:
    """A many-levelled category that moves every nuisance. Its rare levels are then where the errors lie."""
    priors = {
        source: max(float(p.levels[source].prior.min()) for p in predictors)
        for source in features.codes
        if predictors and all(source in p.levels for p in predictors)
    }
    best = min(priors, key=priors.__getitem__, default=None)
    return features.codes[best] if best is not None and priors[best] < _TELLING_PRIOR else None


def _covariate_cells(predictors: list[Predictor], features: Features, outcome: Array) -> tuple[Array, Array]:
    """A grid over the features in which the fitted functions bend most, and the features that it leaves out."""
    x = features.matrix
    sample = x[:, :2000]
    signal = outcome[:2000] - outcome[:2000].mean()
    candidates = np.argsort(-np.abs(sample @ signal) - np.abs(sample**2 @ signal) / 2)[:_PROBED_FEATURES]
    bends = _bends(predictors, features.take(slice(_PROBED_ROWS)), candidates)
    splits = np.zeros(len(candidates), int)
    for _ in range(int(0.55 * np.log2(x.shape[1]))):
        splits[np.argmax(bends / 2.0**splits)] += 1
    cell = np.zeros(x.shape[1], np.int64)
    for feature, bits in zip(candidates[splits > 0], splits[splits > 0], strict=True):
        cell = cell * 2**bits + _quantile_bins(x[feature], 2**bits)
    return cell, np.setdiff1d(np.arange(len(x)), candidates[splits > 0])


def _quantile_bins(values: Array, count: int) -> Array:
    ordered = np.sort(values[:2000])
    bins = np.zeros(len(values), np.int16)
    for edge in np.unique(ordered[np.arange(1, count) * len(ordered) // count]):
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
