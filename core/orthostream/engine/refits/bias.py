"""The bias check: regress what the nuisances leave on the covariates again, and see how the score would change.

An orthogonal score's bias is the mean product of two errors: in the outcome's nuisance and in the assignment's.
Least squares with no shrinkage removes all of that product that its regressors span, whatever the learners did.
It estimates the second-order influence function of Robins, Li, Tchetgen and van der Vaart (2008). The regressors
come in two stages: what the learners used, and what a search of the residuals finds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from orthostream.data.observations import Rows
from orthostream.engine.refits import dictionary
from orthostream.engine.refits.overlap import lone_groups
from orthostream.engine.refits.projection import Projection
from orthostream.engine.refits.stages import Residuals, SideFits, StagedRegression
from orthostream.engine.refits.training import Predictors, Trainer
from orthostream.inference.allowance import Bias
from orthostream.learners.axes import Grouping, numbered
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Predictor, Regress, residuals
from orthostream.models.arms import ArmModel
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array

FEWEST_TO_CHECK = 60
_STAGES = 2
_NUDGE = 1e-3


def measure_bias(
    trainer: Trainer,
    folds: list[Predictors],
    fold_of: Array,
    rows: Rows,
    features: Features,
    g: Nuisances,
    theta: Array,
    cross_fitted: bool = False,
) -> tuple[Bias | None, list[Grouping]]:
    """The bias in these rows' scores, and the groupings worth learning. `rows` are shuffled, and held out from `g`.

    If they are `cross_fitted`, the other folds have learned from them.
    """
    model = trainer.model
    tasks = {
        name: task for name, task in model.weighted_tasks(rows, g, theta).items() if isinstance(task, Regress)
    }
    pairs = {
        name: outcomes for name, outcomes in model.bias_pairs.items() if {name, *outcomes} <= tasks.keys()
    }
    # Cross-fitted predictions differ by fold in a way that gives away each row's own noise. One fold's do not.
    fitted = g if len(folds) == 1 else trainer.predict(folds[0], rows, features)
    nudged, added, every = [dict(g) for _ in range(_STAGES)], dict[bytes, Array](), []
    faint_terms, contested = 0.0, dict(g)

    def predicted(change: Callable[[Predictor], Predictor]) -> Nuisances:
        changed = [
            {name: change(p) if isinstance(p, Predictor) else p for name, p in f.items()} for f in folds
        ]
        # What cannot be changed stays as it scored the rows, as uplift's effect model must.
        kept = {name: g[name] for name, p in folds[0].items() if name in g and not isinstance(p, Predictor)}
        return g | trainer.predict_by_fold(changed, fold_of, rows, features) | kept

    simpler = predicted(Predictor.simplified)
    for assignment, outcomes in pairs.items():
        plain = [name for name in (*outcomes, assignment) if tasks[name].inputs is None]
        predictors = [p for name in plain if isinstance(p := folds[0][name], Predictor)]
        fits, own_folds = (
            np.array([each[name].reshape(-1, len(rows))[0] for name in plain]) for each in (fitted, g)
        )
        # Under drift each fold is wrong in a way of its own, which only its own predictions span.
        own_folds = own_folds[:0] if cross_fitted or len(folds) == 1 else own_folds
        faint_terms = max(faint_terms, _faint_terms(predictors, len(rows)))
        left = start = _residuals(tasks, g, assignment, outcomes)
        seen = max([len(rows), *(p.seen for p in predictors)])
        approximate = _shared(left, _residuals(tasks, simpler, assignment, outcomes)) > seen**-0.5
        # In a small cell, a row's cross-fitted level is mostly the other rows' noise. The regression starts without
        # it, and fits the cell itself. A larger cell's level stays, as some folds may have learned it as terms.
        if cross_fitted and (cells := dictionary.sparse_groupings(features, predictors)):
            start = _residuals(
                tasks, predicted(partial(Predictor.without, groupings=cells)), assignment, outcomes
            )
        targets = np.concatenate([tasks[name].targets for name in outcomes])
        weight = np.ones(len(rows)) if (given := tasks[assignment].weight) is None else given
        disagreement = (
            _disagreement(folds, (outcomes[0], assignment), features, left) if cross_fitted else None
        )
        errors, pulls = np.zeros((_STAGES, *targets.shape)), np.zeros(targets.shape)
        slopes = np.zeros((_STAGES, len(targets), len(left.assigned)))
        for missing, some, own in _by_rows_known(targets):
            stages = StagedRegression(left.take(some, own), start.take(some, own), weight[own])
            leads = some[0] == 0 and plain[0] == outcomes[0]
            learned = SideFits(predictors, fits[:, own], own_folds[:, own], leads, approximate, cross_fitted)
            stages.take(features.take(own), learned, model.spec.seed)
            for at, stage in enumerate(stages.taken):
                slopes[at, some] = stage.slopes
                for target, error in zip(some, stage.errors, strict=True):
                    errors[at, target, own] = error
            if disagreement is not None:
                modifiers = dictionary.leading_columns(features.take(own), fits[:, own])
                for target, pull in zip(some, stages.contested(disagreement[own], modifiers), strict=True):
                    pulls[target, own] = pull
            added[missing] = np.maximum(added.get(missing, 0), [stage.variance for stage in stages.taken])
            every.append(stages)
        for at, nuisances in enumerate(nudged):
            nuisances |= _nudged(tasks, g, assignment, outcomes, errors[at], slopes[at])
        contested |= _nudged(tasks, g, assignment, outcomes, pulls, 0 * slopes[0])
    if not every:
        return None, []
    used = list(dict.fromkeys(grouping for stages in every for grouping in stages.known + stages.found))
    for name in {
        name for key, outcomes in pairs.items() for name in (key, *outcomes) if not tasks[name].logistic
    }:
        simpler[name] = g[name] + _within_exact_cells(simpler[name] - g[name], features, used, fold_of)
    changes = np.nan_to_num(
        _responses(model, rows, g, [*nudged, simpler, contested], theta), posinf=0, neginf=0
    )
    changes[:_STAGES] = np.diff(changes[:_STAGES], axis=0, prepend=0) / _NUDGE
    changes[-1] /= _NUDGE
    sources = {axis.source for stages in every for grouping in stages.found for axis in grouping.axes}
    variances = _added_variances(added, rows, len(theta)) * len(rows)
    bias = Bias(len(rows), changes, variances, faint_terms, sorted(sources))
    if isinstance(model, ArmModel):
        bias.lone_groups = lone_groups(rows, features, used)
    return bias, used


def _residuals(
    tasks: dict[str, Regress], g: Nuisances, assignment: str, outcomes: tuple[str, ...]
) -> Residuals:
    assigned = residuals(tasks[assignment], g[assignment])
    if tasks[assignment].logistic and len(assigned) > 1:  # the arms' shares sum to 1
        assigned = assigned[1:]
    return Residuals(np.concatenate([residuals(tasks[name], g[name]) for name in outcomes]), assigned)


def _shared(left: Residuals, simpler: Residuals) -> float:
    """The most that the difference between two fits has in common on the two sides, as a correlation."""
    outcomes, assigned = (
        (other - own) / (own.std(axis=1, keepdims=True) + 1e-150)
        for own, other in zip(left, simpler, strict=True)
    )
    return float(np.abs(outcomes @ assigned.T).max()) / outcomes.shape[1]


def _disagreement(
    folds: list[Predictors], names: tuple[str, str], features: Features, left: Residuals
) -> Array | None:
    """Per row, the product of how far the folds' regressors differ on each side, beside that side's noise."""
    product = np.ones(len(features))
    for name, side in zip(names, left, strict=True):
        predictors = [p for fold in folds if isinstance(p := fold[name], Predictor)]
        if len(predictors) < 2 or predictors[0].width > len(features.matrix):
            return None
        # Levels are left out. Their errors are known, and the regression removes them.
        fits = np.array(
            [replace(p, levels=[]).predict(features).reshape(-1, len(features))[0] for p in predictors]
        )
        product *= (fits - fits.mean(axis=1, keepdims=True)).std(axis=0, ddof=1) / (side[0].std() + 1e-150)
    return product


def _faint_terms(predictors: list[Predictor], rows: int) -> float:
    """How many terms' worth of bias these rows hold, if the two sides missed as many terms as they found.

    Their signs differ, so k terms count as √k. They count less where the learners have seen more rows than these,
    since a term must then be fainter to be missed.
    """
    if not predictors:
        return 0.0
    found = math.prod(map(dictionary.finds, predictors)) ** (1 / len(predictors))
    return math.sqrt(found) * rows / max(rows, predictors[0].seen)


def _within_exact_cells(
    change: Array, features: Features, groupings: list[Grouping], fold_of: Array
) -> Array:
    """Less its part along levels and cells, which the check removes exactly, whichever member had learned it."""
    catalogue, count = features.catalogue, len(features)
    assert catalogue
    exact = [grouping for grouping in groupings if grouping.exact]
    if not exact:
        return change
    scale = change.std() + 1e-150
    projection = Projection(
        change.reshape(-1, count) / scale, np.zeros((0, count), np.float32), np.ones(count)
    )
    for grouping in exact:
        projection.add(
            numbered(catalogue.cells(grouping, features.places), fold_of),
            catalogue.slope(grouping.slope, features.places),
        )
    return projection.settle().reshape(change.shape) * scale


def _by_rows_known(targets: Array) -> Iterator[tuple[bytes, list[int], slice | Array]]:
    """Targets that are known on the same rows share a regression: which rows they lack, the targets, and their rows."""
    missing, alike = np.isnan(targets), dict[bytes, list[int]]()
    for target, own in enumerate(missing):
        alike.setdefault(own.tobytes(), []).append(target)
    for key, group in alike.items():
        known = np.flatnonzero(~missing[group[0]])
        if len(known) >= FEWEST_TO_CHECK:
            yield key, group, slice(None) if len(known) == targets.shape[1] else known


def _nudged(
    tasks: dict[str, Regress],
    g: Nuisances,
    assignment: str,
    outcomes: tuple[str, ...],
    errors: Array,
    slopes: Array,
) -> Nuisances:
    """The outcomes' nuisances, each moved a little towards its estimated error."""
    moved, end = {}, 0
    for name in outcomes:
        task = tasks[name]
        own = slice(end, end := end + len(task.targets))
        error = errors[own]
        if task.by is not None:  # each arm's mean also takes the assignment's slope
            in_arm = np.eye(task.groups)[:, 1:, None]
            error = error + slopes[own] @ (in_arm - g[assignment][-slopes.shape[1] :])
        moved[name] = g[name] + _NUDGE * error
    return moved


def _added_variances(added: dict[bytes, Array], rows: Rows, blocks: int) -> Array:
    """Stages × blocks, as shares of the sampling variance. An outcome that few rows have pays more."""
    worst = np.max(list(added.values()), axis=0)
    patterns = () if rows.observed is None else ~rows.observed
    own = np.transpose([added.get(missing.tobytes(), worst) for missing in patterns] or [worst])
    return np.repeat(own, blocks // own.shape[1], axis=1)


def _responses(model: Model, rows: Rows, g: Nuisances, nudged: list[Nuisances], theta: Array) -> Array:
    """How far each nudge lowers the sum of the rows' scores."""
    totals = [
        sum(score.gradient.sum(axis=-1) for score in model.summed_scores(rows, each, theta))
        for each in (g, *nudged)
    ]
    return totals[0] - np.array(totals[1:])
