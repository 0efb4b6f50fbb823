"""What a hidden confounder could do, after Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis, "Long Story Short".

Its bias is at most σν·√(R²y·R²d/(1 − R²d)). Here σ² is the outcome's residual variance, ν² the mean square of the
weights that the estimate puts on outcomes, and the R² are the shares of the two residual variances that it explains.
"""

from collections.abc import Callable
from copy import copy

import numpy as np

from orthostream.data.observations import Rows
from orthostream.engine.refits.training import Predictors
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Regress, residuals
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array

_MOST_COVARIATES, _SWAPPED_ROWS, _REGRESSED_ROWS = 50, 400, 2000


def sensitivity(
    model: Model, predictors: Predictors, rows: Rows, features: Features, g: Nuisances, theta: Array
) -> dict[str, Array]:
    """Means over held-out, shuffled rows. There are none unless the score weighs each outcome's residual linearly."""
    tasks = {name: task for name, task in model.tasks(rows, g, theta).items() if isinstance(task, Regress)}
    if (
        not model.linear
        or model.spec.instrument
        or len(model.bias_pairs) != 1
        or len(rows.y) != len(model.spec.outcomes)
    ):
        return {}
    ((assignment, outcomes),) = model.bias_pairs.items()
    if not {assignment, *outcomes} <= tasks.keys():
        return {}
    assigned = residuals(tasks[assignment], g[assignment])
    left = np.concatenate([residuals(tasks[name], g[name]) for name in outcomes])
    if len(left) != len(rows.y):
        return {}
    slopes = np.linalg.lstsq(assigned.T, left.T, rcond=1e-8)[0].T
    noise = ((left - slopes @ assigned) ** 2).sum(axis=1) / np.maximum(np.isfinite(rows.y).sum(axis=1), 1)
    means = {"weighted noise": _weighted_noise(model, rows, g, theta, np.sqrt(noise))}
    if all(tasks[name].inputs is None for name in outcomes):
        some = rows.take(slice(_SWAPPED_ROWS))

        def predicted(own: Features) -> Array:
            heads = model.predict(predictors, some, own)
            return np.concatenate([_own_group(heads[name], tasks[name]) for name in (*outcomes, assignment)])

        sources, changes = _changes_without(predicted, features)
        outcome, treatment = changes[: len(left)], changes[len(left) :]
        outcome = outcome - np.einsum("od,dsn->osn", slopes, treatment)
        # Two independent draws of a covariate differ by twice the variance that it explains.
        spread, explained = np.mean(assigned**2), np.mean(treatment**2, axis=(0, 2)) / 2
        shared = np.mean(outcome * treatment[0], axis=2) / 2
        gains = np.mean(outcome**2, axis=2) / 2 - shared**2 / (spread + explained + 1e-300)
        table = np.zeros((len(left) + 2, model.layout.covariates.stop))
        table[:, sources] = [
            *gains / (noise[:, None] + 1e-300),
            explained / (spread + 1e-300),
            np.ones(len(sources)),
        ]
        means["gains"] = np.nan_to_num(
            table
        )  # each outcome's, the assignment's, and whether they were measured
    return means


def _weighted_noise(model: Model, rows: Rows, g: Nuisances, theta: Array, deviations: Array) -> Array:
    """Per block, the scores' mean products if every row's noise had the same size. This gives σ²ν²."""
    products = np.zeros((len(theta), theta[0].size, theta[0].size))
    for piece, nuisances in model.pieces(rows, g):
        raised = copy(piece)
        raised.y = piece.y + deviations[:, None]
        change = (
            model.score(raised, nuisances, theta).gradient - model.score(piece, nuisances, theta).gradient
        )
        change = change.reshape(len(theta), -1, len(piece))
        if rows.weight is not None and piece.weight is not None:  # the mean square is the population's
            change *= np.sqrt(piece.weight * rows.weight.mean())
        products += change @ change.swapaxes(1, 2)
    return np.nan_to_num(products / len(rows))


def _own_group(heads: Array, task: Regress) -> Array:
    return (
        heads if task.by is None else np.take_along_axis(heads, task.by[None, None, : heads.shape[-1]], 0)[0]
    )


def _changes_without(predicted: Callable[[Features], Array], features: Features) -> tuple[Array, Array]:
    """The likeliest covariates, and how the predictions move when a row takes a similar row's value of each.

    The moves are targets × covariates × rows. Similar means that the other covariates predict about the same value.
    """
    some = features.take(slice(_SWAPPED_ROWS))
    before, origins = predicted(some), features.encoder.sources
    strength = np.zeros(max([*origins, *features.encoder.crowded, 0]) + 1)
    np.maximum.at(strength, origins, 1 + some.correlations(before))
    strength[features.encoder.crowded] = 2
    sources = np.sort(
        np.argsort(-strength, kind="stable")[: min(_MOST_COVARIATES, np.count_nonzero(strength))]
    )
    values, changes = some.values[some.places], np.zeros((len(before), len(sources), len(some)))
    for at, (source, expected) in enumerate(zip(sources, _expected(features, sources), strict=True)):
        order, own = np.argsort(expected, kind="stable"), values[:, source].copy()
        values[order, source] = own[np.r_[order[1:], order[-2]]]
        changes[:, at] = predicted(features.encoder.encode(values)) - before
        values[:, source] = own
    return sources, changes


def _expected(features: Features, sources: Array) -> Array:
    """For each covariate, its first feature's regression on those of the other `sources`, on the swapped rows."""
    origins = features.encoder.sources
    used = np.isin(origins, sources)
    used[features.encoder.combined] = False  # with one of their covariates, they would give away another
    x, origins = features.matrix[used, :_REGRESSED_ROWS].astype(float), origins[used]
    x -= x.mean(axis=1, keepdims=True)
    gram = x @ x.T
    precision = np.linalg.inv(gram + np.diag(1e-3 * np.diag(gram) + 1e-6))
    expected = np.zeros((len(sources), min(_SWAPPED_ROWS, x.shape[1])))
    for at, source in enumerate(sources):
        if len(own := np.flatnonzero(origins == source)):
            left = np.linalg.solve(precision[np.ix_(own, own)], precision[own])[0] @ x[:, :_SWAPPED_ROWS]
            expected[at] = x[own[0], :_SWAPPED_ROWS] - left
    return expected
