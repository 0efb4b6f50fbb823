"""A long stream's refit: the rows since the last one have been scored, and the models now train on them."""

import math
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from orthostream.data.observations import TAUGHT, VERSION, Coordinates, Rows
from orthostream.engine.anchoring import FEWEST_TO_SOLVE, has_strayed, reanchor
from orthostream.engine.refits.audit import Audit
from orthostream.engine.refits.bias import FEWEST_TO_CHECK, measure_bias
from orthostream.engine.refits.dictionary import has_many_rules
from orthostream.engine.refits.effect_models import teach_on
from orthostream.engine.refits.indexes import can_gain_indexes, with_indexes, with_indexes_turned
from orthostream.engine.refits.refit import FEWEST_TO_LEARN, Fit, Job, Plateau, Refit, steady_arithmetic
from orthostream.engine.refits.sensitivity import sensitivity
from orthostream.engine.refits.training import Fold, Work, cluster_folds, in_parallel, leans_on_nuisances
from orthostream.engine.reservoir import joined
from orthostream.inference.accumulators import Estimation
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Predictor
from orthostream.models.base import Model, at_rows
from orthostream.numerics.arrays import Array
from orthostream.optim.sums import ScoreSums

_ENOUGH_FOR_SENSITIVITY = 150_000
_AUDITED_ROWS, _COMPARED_ROWS = 4_000, 12_000
_PURSUIT_GROWTH = 3  # the factor by which a stream grows between searches for indexes
_PURSUED_ROWS = 25_000
_EARLIEST_PLATEAU = 60_000
_WORTH_TRAINING = 0.003  # the share of a loss that a refit must remove
# Training resumes when the stream has grown by the first factor, or a loss has by the second.
_PLATEAU_GROWTH, _WORSE = 2, 1.1


class Standing(NamedTuple):
    """The part of a stream's estimation that its refit needs. The stream changes none of it."""

    coordinates: Coordinates
    anchor: Array
    theta: Array  # the next anchor, unless the rows must be summed again
    earlier: ScoreSums | None  # the sums at the last refit, if they must

    @classmethod
    def of(cls, model: Model, estimation: Estimation, converged: bool) -> "Standing":
        shift = estimation.overall.sums.solution().shift if estimation.n >= FEWEST_TO_SOLVE else 0
        theta = np.clip(estimation.anchor + shift, -model.bound, model.bound)
        earlier = (
            estimation.at_last_refit
            if has_strayed(model, estimation, fewest_rows=0) or not converged
            else None
        )
        return cls(deepcopy(estimation.coordinates), estimation.anchor, theta, earlier)


@steady_arithmetic()
def carry_on(job: Job, fit: Fit, standing: Standing) -> Refit:
    model = job.trainer.model
    refit = Refit(replace(fit, rows=job.end, caps=fit.caps.updated(model.layout, job.parts)), standing.theta)
    if standing.earlier is not None:
        latest = job.scored(fit, standing.coordinates)
        refit.anchor, refit.resummed, refit.fit.converged = reanchor(
            model, standing.anchor, standing.earlier, *latest
        )
    if not (fit.folds[0] or job.trainer.given):
        return refit
    if (
        leans_on_nuisances(model)
        or model.spec.schedule != "interleaved"
        or model.spec.declaration.learns_effects
    ):
        _train_on(job, fit, standing.coordinates, refit.anchor, refit.fit)
    else:
        _train_while_it_helps(job, fit, standing.coordinates, refit.anchor, refit.fit)
    return refit


def _train_while_it_helps(job: Job, fit: Fit, coordinates: Coordinates, theta: Array, later: Fit) -> None:
    """With known probabilities, better nuisances only narrow the interval, and in time hardly that."""
    values = joined(job.parts)

    def judged(which: Fit, count: int) -> Audit:
        some = np.ascontiguousarray(values[:: -(-len(values) // count)])
        rows, g = replace(job, parts=[some]).scored(which, coordinates)
        return job.audit(rows, which.encoder.encode(some), g, theta, len(values))

    if fit.plateau and job.end < _PLATEAU_GROWTH * fit.plateau.rows:
        found = judged(fit, _AUDITED_ROWS)
        if np.all(found.unexplained <= _WORSE * fit.plateau.unexplained):
            later.audit = fit.audit.followed_by(found)
            return
    _train_on(job, fit, coordinates, theta, later)
    later.plateau = None
    if job.end >= _EARLIEST_PLATEAU:
        # The new models have seen these rows, which flatters them, and so errs towards training on.
        before, after = (judged(which, _COMPARED_ROWS).unexplained for which in (fit, later))
        if np.all(after >= (1 - _WORTH_TRAINING) * before):
            later.plateau = Plateau(job.end, before)


def _train_on(job: Job, fit: Fit, coordinates: Coordinates, theta: Array, later: Fit) -> None:
    model = job.trainer.model
    rows = Rows(model.layout, joined(job.parts), coordinates, fit.caps.limits, job.allocations)
    taught = scored = np.random.default_rng([model.spec.seed, job.end]).permutation(len(rows))
    teachable = rows.values
    if model.spec.schedule != "interleaved":
        is_taught = rows.values[taught, VERSION] == TAUGHT
        taught, scored = taught[is_taught], scored[~is_taught]
        teachable = rows.values[taught]
    if len(taught) >= FEWEST_TO_LEARN:
        later.encoder = job.extended(fit.encoder, teachable)
    teaching, features = rows.take(taught), later.encoder.encode(rows.values, taught)
    features.catalogue = job.catalogue(rows)
    if features.catalogue:
        features.catalogue.suggested = fit.audit.groupings
    work: list[Work] = [partial(_teach, job, fit, teaching, features, theta, later)]
    if len(scored) >= FEWEST_TO_LEARN:
        seen = features
        if scored is not taught:
            seen = later.encoder.encode(rows.values, scored)
            seen.catalogue = features.catalogue
        work.append(partial(_audit, job, fit, rows.take(scored), seen, theta, later))
    in_parallel(work)
    teach_on(job, fit, later.folds, rows.take(scored))


def _is_time_for_indexes(fit: Fit, end: int) -> bool:
    """Later searches have no more rows than the last had, so they wait until the learners blur some boundary."""
    has_grown = int(math.log(fit.rows, _PURSUIT_GROWTH)) < int(math.log(end, _PURSUIT_GROWTH))
    predictors = [each for each in fit.folds[0].values() if isinstance(each, Predictor)]
    return has_grown and (fit.rows < _PURSUIT_GROWTH * _PURSUED_ROWS or has_many_rules(predictors))


def _teach(job: Job, fit: Fit, rows: Rows, features: Features, theta: Array, later: Fit) -> None:
    trainer, some = job.trainer, slice(_PURSUED_ROWS)
    if features.encoder.indexes:
        turned = with_indexes_turned(trainer, fit.folds[0], rows.take(some), features.take(some), theta)
        features = features.encoded_by(turned)
    if _is_time_for_indexes(fit, job.end) and can_gain_indexes(trainer, features):
        features = features.encoded_by(
            with_indexes(trainer, fit.folds[0], rows.take(some), features.take(some), theta)
        )
    later.encoder = features.encoder
    fold_of, folds = cluster_folds(rows), []
    for index, predictors in enumerate(fit.folds):
        others = None if len(fit.folds) == 1 else np.flatnonzero(fold_of != index)
        folds.append(
            Fold(rows if others is None else rows.take(others), features, others, theta, predictors, index)
        )
    in_parallel(trainer.continuing([fold for fold in folds if len(fold.rows) >= FEWEST_TO_LEARN], job.end))
    later.folds = [fold.predictors for fold in folds]


def _audit(job: Job, fit: Fit, rows: Rows, features: Features, theta: Array, later: Fit) -> None:
    later.audit = fit.audit.followed_by(judge(job, fit, rows, features, theta))


def judge(job: Job, fit: Fit, rows: Rows, features: Features, theta: Array) -> Audit:
    """What shuffled `rows` show of the models of `fit`, which have not seen them."""
    model, count, some = job.trainer.model, len(rows), slice(_AUDITED_ROWS)
    if not job.trainer.measures_bias:
        rows, features = rows.take(some), features.take(some)
    g = job.trainer.predict_by_fold(fit.folds, cluster_folds(rows), rows, features)
    found = job.audit(rows.take(some), features.take(some), at_rows(g, some), theta, count)
    if job.trainer.measures_bias and features.catalogue and count >= FEWEST_TO_CHECK:
        found.bias, found.groupings = measure_bias(
            job.trainer, fit.folds, cluster_folds(rows), rows, features, g, theta
        )
    if found.bias and fit.audit.rows < _ENOUGH_FOR_SENSITIVITY:
        found.means |= sensitivity(
            model, fit.folds[0], rows.take(some), features.take(some), at_rows(g, some), theta
        )
    return found
