"""A long stream's refit: the rows since the last one have been scored, and the models now train on them."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from orthostream.data.observations import TAUGHT, VERSION, Coordinates, Rows, without_taught
from orthostream.engine.refits.audit import Audit, audit
from orthostream.engine.refits.bias import measure_bias
from orthostream.engine.refits.refit import FEWEST_TO_LEARN, Fit, Job, Refit, steady_arithmetic
from orthostream.engine.refits.training import Fold, cluster_folds, in_parallel
from orthostream.engine.reservoir import joined
from orthostream.inference.accumulators import Estimation
from orthostream.learners.encoder import Features
from orthostream.models.base import at_rows
from orthostream.numerics.arrays import Array
from orthostream.optim.tally import Score, Tally, solve, times

_AUDITED_ROWS = 4_000
_ENOUGH_AUDITED = 150_000


class Standing(NamedTuple):
    """The part of a stream's estimation that its refit needs. It is the refit's own copy."""

    coordinates: Coordinates
    anchor: Array
    theta: Array
    at_last_refit: Tally | None

    @classmethod
    def of(cls, estimation: Estimation) -> "Standing":
        theta = estimation.anchor + estimation.overall.tally.solution()[0]
        return cls(
            deepcopy(estimation.coordinates), estimation.anchor, theta, deepcopy(estimation.at_last_refit)
        )


@steady_arithmetic()
def carry_on(job: Job, fit: Fit, standing: Standing) -> Refit:
    model = job.trainer.model
    refit = Refit(replace(fit, rows=job.end, caps=fit.caps.updated(model.layout, job.parts)), standing.theta)
    if standing.at_last_refit is not None:
        _resolve(job, fit, standing, standing.at_last_refit, refit)
    # Fixed nuisances do not change, so there comes a point where auditing them shows nothing new.
    fixed = model.spec.schedule == "fixed" and fit.audit.rows >= _ENOUGH_AUDITED
    if not fixed and (fit.folds[0] or job.trainer.given):
        _train_on(job, fit, standing.coordinates, refit.anchor, refit.fit)
    return refit


def _resolve(job: Job, fit: Fit, standing: Standing, earlier: Tally, refit: Refit) -> None:
    """The latest rows stepped on scores linearised at the old anchor. If θ has left it, step them again."""
    model, (coordinates, anchor, theta, _) = job.trainer.model, standing
    values = without_taught(model.layout, joined(job.parts))
    rows = Rows(model.layout, values, coordinates, fit.caps.limits, job.allocations)
    if not len(rows):
        return
    g = job.trainer.predict_by_fold(fit.folds, cluster_folds(rows), rows, fit.encoder.encode(rows.values))
    pieces = list(model.pieces(rows, g))
    earlier.widen(anchor.shape[-1])
    before = anchor + earlier.solution()[0]

    def scores(at: Array) -> Iterator[Score]:
        yield Score(times(earlier.jacobian, at - before)[..., None], earlier.jacobian[..., None])
        yield from (model.score(*piece, at) for piece in pieces)

    start = anchor + np.clip(theta - anchor, -model.bound / 6, model.bound / 6)
    start = np.clip(start, -model.bound, model.bound)
    solution = solve(scores, start, linear=False, bound=model.bound, tolerance=0.1)
    refit.fit.converged = solution.converged
    if not (solution.at_once and np.allclose(start, theta)):
        refit.anchor, refit.restepped = solution.theta, earlier
        earlier.move_anchor(solution.theta - anchor)
        for own, nuisances in pieces:
            earlier.step(
                model.score(own, nuisances, solution.theta), np.arange(len(own)), own.clusters, at_anchor=True
            )


def _train_on(job: Job, fit: Fit, coordinates: Coordinates, theta: Array, later: Fit) -> None:
    trainer, model = job.trainer, job.trainer.model
    rows = Rows(model.layout, joined(job.parts), coordinates, fit.caps.limits, job.allocations)
    taught = scored = np.random.default_rng([model.spec.seed, job.end]).permutation(len(rows))
    teachable = rows.values
    if model.spec.schedule != "interleaved":
        is_taught = rows.values[taught, VERSION] == TAUGHT
        taught, scored = taught[is_taught], scored[~is_taught]
        teachable = rows.values[taught]
    if len(taught) >= FEWEST_TO_LEARN:
        later.encoder = job.extended(fit.encoder, teachable)
    lessons, features = rows.take(taught), later.encoder.encode(rows.values, taught)

    fold_of, folds = cluster_folds(lessons), []
    for index, predictors in enumerate(fit.folds):
        if len(fit.folds) == 1:
            folds.append(Fold(lessons, features, None, theta, predictors))
        else:
            others = np.flatnonzero(fold_of != index)
            folds.append(Fold(lessons.take(others), features, others, theta, predictors))
    work = trainer.continuing([fold for fold in folds if len(fold.rows) >= FEWEST_TO_LEARN], job.end)
    if len(scored) >= FEWEST_TO_LEARN:
        seen = features if scored is taught else later.encoder.encode(rows.values, scored)
        work.append(partial(_audit, job, fit, rows.take(scored), seen, theta, later))
    in_parallel(work)
    later.folds = [fold.predictors for fold in folds]


def _audit(job: Job, fit: Fit, rows: Rows, features: Features, theta: Array, later: Fit) -> None:
    """Judge the models that scored `rows`, which they had not seen."""
    model, count, some = job.trainer.model, len(rows), slice(_AUDITED_ROWS)
    if not job.measures_bias:
        rows, features = rows.take(some), features.take(some)
    fold_of = cluster_folds(rows)
    g = job.trainer.predict_by_fold(fit.folds, fold_of, rows, features)
    found: Audit = audit(model, rows.take(some), features.take(some), at_rows(g, some), theta, count)
    if job.measures_bias:
        found.means |= measure_bias(job.trainer, fit.folds, fold_of, rows, features, g, theta)
    later.audit = fit.audit.followed_by(found)
