"""Measuring the bias that the nuisances leave in an orthogonal score.

That bias is a product of nuisance errors. Rows that are alike share those errors but not their noise, so the
mean residual of a row's neighbours is an independent view of its error. Moving the nuisances that way, and
seeing how the score responds, estimates the bias: a second-order U-statistic, as in Liu, Mukherjee and
Robins (2020), on neighbourhoods that follow the fitted functions. It is zero on average when either nuisance
is right, whatever the learner.
"""

import numpy as np

from orthostream.data.observations import Rows
from orthostream.engine.refits.neighbours import neighbourhoods
from orthostream.engine.refits.training import Predictors, Trainer
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Predictor, Regress, residuals
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array

_NUDGE = 1e-3
_CROSS_FIT_VARIANCE = 1.5  # neighbours then share their fold's chance errors, and train each other's models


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
    sides = model.outcome_nuisance, model.assignment_nuisance
    outcome, treatment = (g[name].reshape(-1, len(rows))[0] for name in sides)
    plain = [p for name, p in predictors.items() if isinstance(p, Predictor) and tasks[name].inputs is None]
    kinds = neighbourhoods(plain, features, outcome, treatment)

    moved = {name: task for name, task in tasks.items() if model.bias_factor in (None, name)}
    errors = [residuals(task, g[name]) for name, task in moved.items()]
    weights = [np.ones(len(rows)) if task.weight is None else task.weight for task in moved.values()]
    cluster = np.zeros(0) if rows.clusters is None else rows.clusters.copy()
    nudged = []
    for kind in kinds:
        views = zip(moved, kind.means(errors, weights, cluster), strict=True)
        nudged.append(g | {name: g[name] + _NUDGE * view for name, view in views})
    simpler = [
        {name: p.without_network() if isinstance(p, Predictor) else p for name, p in f.items()} for f in folds
    ]
    nudged.append(trainer.predict_by_fold(simpler, fold_of, rows, features))
    sums, squares = _responses(model, rows, g, nudged, theta)
    # Moving every nuisance at once counts each product of errors, and each pair of rows, twice.
    repeats = np.array([1, 1, 1] if model.bias_factor else [2, 2, 1])[:, None, None, None]
    scale = np.array([1 / kinds[0].paired / _NUDGE, 1 / _NUDGE, 1])[:, None, None, None] / repeats
    noise = repeats * squares * scale**2 * (_CROSS_FIT_VARIANCE if len(folds) > 1 else 1)
    means = {"bias": sums * scale / len(rows), "bias noise": noise / len(rows)}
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
