"""A short stream's refit: cross-fit every row from scratch and replay the steps, so early models leave no trace."""

from functools import partial
from typing import NamedTuple

import numpy as np

from orthostream.data.observations import TAUGHT, VERSION, Coordinates, Rows
from orthostream.engine.anchoring import FEWEST_TO_SOLVE
from orthostream.engine.history import next_point_after
from orthostream.engine.refits.bias import FEWEST_TO_CHECK, measure_bias
from orthostream.engine.refits.effect_models import judge_in_stages
from orthostream.engine.refits.indexes import can_gain_indexes, with_indexes, with_indexes_turned
from orthostream.engine.refits.refit import FEWEST_TAUGHT, FEWEST_TO_LEARN, Fit, Job, Refit, steady_arithmetic
from orthostream.engine.refits.sensitivity import sensitivity
from orthostream.engine.refits.training import (
    CLUSTER_FOLDS,
    Fold,
    Predictors,
    adjusts_for_clusters,
    cluster_folds,
)
from orthostream.engine.reservoir import joined
from orthostream.experiment.caps import Caps
from orthostream.inference.accumulators import Estimation
from orthostream.inference.allowance import Evidence
from orthostream.inference.confidence_sequence import Boundary
from orthostream.inference.delta_method import DeltaMethod
from orthostream.learners.encoder import Encoder, Features
from orthostream.learners.predictor import LEARNERS
from orthostream.models.base import Model, Nuisances, at_rows
from orthostream.numerics.arrays import Array
from orthostream.optim.newton import solve
from orthostream.optim.sgd import Descent
from orthostream.optim.sums import ScoreSums

_FOLDS = 5
_WARM_START_ROWS = 200  # a first-order optimizer starts from the solution on these


class HeldOut(NamedTuple):
    fit: Fit
    folds: list[Predictors]  # all of them, where the fit may keep only one
    pilot: Array  # a θ to start from
    rows: Rows
    features: Features
    g: Nuisances


def learn_in_folds(job: Job, labels: dict[float, str], starter: bool = False) -> HeldOut:
    """The nuisances from scratch, and their predictions for each row by a fold that never saw it."""
    trainer, model = job.trainer, job.trainer.model
    layout, spec = model.layout, model.spec
    values = joined(job.parts)
    is_taught = values[:, VERSION] == TAUGHT
    teachable = values if spec.schedule == "interleaved" else values[is_taught]
    learns = not starter and len(teachable) >= FEWEST_TO_LEARN
    encoder = job.extended(Encoder(), teachable) if learns else Encoder()
    caps = Caps.start(layout).updated(layout, job.parts)
    rows = Rows(layout, values, Coordinates.measure(layout, values, labels), caps.limits, job.allocations)
    # A user's functions are of the treatments as they are.
    rows.coordinates.centres_treatments = not trainer.given
    features = encoder.encode(values)
    features.catalogue = job.catalogue(rows) if learns else None

    draws = _draws(spec.seed, len(rows))
    order = np.argsort(draws[:, 0])
    count, fold_of = _folds(model, rows, is_taught, draws[:, 1] if learns else None)

    def unfitted(features: Features) -> list[Fold]:
        shuffled, folds = features.take(order), []
        for fold in range(count):
            others = np.flatnonzero(fold_of[order] != fold)
            others = others if len(others) else np.arange(min(len(rows), FEWEST_TO_LEARN))
            own = rows.take(order[others])
            folds.append(Fold(own, shuffled, others, model.start(own), {}, fold))
        return folds

    folds = waiting = unfitted(features)
    lessons = order[is_taught[order]] if is_taught.any() else order
    if can_gain_indexes(trainer, features.take(lessons)):
        # The first fold goes ahead. If it shows that indexes are lacking, or then askew, it starts again.
        for improved in (with_indexes, with_indexes_turned):
            first, *waiting = folds
            trainer.fit([first], trainer.learner)
            taught = rows.take(lessons), features.take(lessons)
            encoder = improved(trainer, first.predictors, *taught, first.theta)
            if encoder is features.encoder:
                break
            features = features.encoded_by(encoder)
            folds = waiting = unfitted(features)
    if waiting:
        trainer.fit(waiting, trainer.learner if learns else LEARNERS["linear"])
    predictors, pilot = [fold.predictors for fold in folds], folds[0].theta
    untaught = len(teachable) < FEWEST_TAUGHT and not trainer.given
    fit = Fit(job.end, starter, encoder, predictors if _by_cluster(rows) else predictors[:1], caps, untaught)
    g = trainer.predict_by_fold(predictors, fold_of, rows, features)
    return HeldOut(fit, predictors, pilot, rows, features, g)


@steady_arithmetic()
def cross_fit(
    job: Job, labels: dict[float, str], *, starter: bool = False, unshown: int | None = None
) -> Refit:
    """Rows from `unshown` on came too fast to be shown with intervals, and get history points here."""
    trainer, model = job.trainer, job.trainer.model
    fit, predictors, pilot, rows, features, g = learn_in_folds(job, labels, starter)
    is_taught, draws = rows.values[:, VERSION] == TAUGHT, _draws(model.spec.seed, len(rows))
    learns = (
        not starter
        and (is_taught.sum() if model.spec.schedule != "interleaved" else len(rows)) >= FEWEST_TO_LEARN
    )
    start = partial(_start, model, pilot)
    # A few events cannot place θ or set an optimizer's units, but the taught rows can.
    if is_taught.any() and np.count_nonzero(~is_taught) < FEWEST_TO_SOLVE:
        start = partial(_start, model, pilot, basis=(rows, g))
    if is_taught.any():
        events = np.flatnonzero(~is_taught)
        rows, features, g, draws = rows.take(events), features.take(events), at_rows(g, events), draws[events]
    judge_in_stages(trainer, fit.folds, rows, features, g)
    estimation, fit.converged = start(rows, g)
    if not len(rows):
        return Refit(fit, estimation.anchor, estimation)
    estimation.advance(model, rows, g, ordered=job.ordered)
    refit = Refit(fit, estimation.anchor, estimation)
    if learns:
        fit.audit = job.audit(rows, features, g, estimation.anchor, len(rows))
        if job.trainer.measures_bias and len(rows) >= FEWEST_TO_CHECK:
            order = np.argsort(draws[:, 0])
            in_order = rows.take(order), features.take(order), at_rows(g, order)
            fold_of = _folds(model, rows, np.zeros(len(rows), bool), draws[:, 1])[1]
            fit.audit.bias, fit.audit.groupings = measure_bias(
                trainer, predictors, fold_of[order], *in_order, estimation.anchor, cross_fitted=True
            )
            fit.audit.means |= sensitivity(model, predictors[0], *in_order, estimation.anchor)
    if unshown is not None and unshown < len(rows) and g and not job.index:
        refit.lead_up = _lead_up(model, rows, g, refit, unshown)
    return refit


def _draws(seed: int, rows: int) -> Array:
    """A row's draws do not depend on how many follow it, so successive refits keep it in one fold."""
    return np.random.default_rng(seed).random((rows, 2))


def _folds(model: Model, rows: Rows, is_taught: Array, draws: Array | None) -> tuple[int, Array]:
    """How many models to fit, and for each row the one that must not learn from it."""
    if is_taught.any() or not model.tasks(rows.take(slice(1)), None, model.start(rows)):
        return 1, is_taught.astype(int)
    if _by_cluster(rows):
        return CLUSTER_FOLDS, cluster_folds(rows)
    return (2, np.arange(len(rows)) % 2) if draws is None else (_FOLDS, (draws * _FOLDS).astype(int))


def _by_cluster(rows: Rows) -> bool:
    return rows.layout.fold_key is not None and not adjusts_for_clusters(rows)


def _start(
    model: Model,
    pilot: Array,
    events: Rows,
    nuisances: Nuisances,
    basis: tuple[Rows, Nuisances] | None = None,
) -> tuple[Estimation, bool]:
    """An estimation that is anchored at the solution on the events, or on another `basis`, if that converged."""
    rows, g = basis or (events, nuisances)
    anchor, converged = solve(partial(model.summed_scores, rows, g), pilot, model.linear, model.bound)
    estimation = Estimation.start(model, events if len(events) else rows, anchor)
    if model.spec.optimizer.name != "newton":
        estimation.descent = _start_descent(model, rows, g, anchor)
    return estimation, converged


def _start_descent(model: Model, rows: Rows, g: Nuisances, anchor: Array) -> Descent:
    sums = ScoreSums.start(anchor.shape)
    for piece in model.pieces(rows, g):
        sums.add(model.weighted_score(*piece, anchor))
    first = rows.take(slice(_WARM_START_ROWS)), at_rows(g, slice(_WARM_START_ROWS))
    warm = solve(partial(model.summed_scores, *first), anchor, model.linear, model.bound)
    descent = Descent.start(warm.theta if warm.converged else anchor, sums)
    if not model.linear:
        descent.fit_radius(partial(model.weighted_score, *first))
    return descent


def _lead_up(model: Model, rows: Rows, g: Nuisances, refit: Refit, start: int) -> dict[int, Array]:
    """The estimates and half-widths along `rows`, from `start` on."""
    estimation, spec = Estimation.start(model, rows, refit.anchor), model.spec
    points, n = {}, next_point_after(start)
    while n <= len(rows):
        piece = slice(estimation.n, n)
        for own, nuisances in model.pieces(rows.take(piece), at_rows(g, piece)):
            estimation.overall.add(
                own, model.weighted_score(own, nuisances, refit.anchor), np.arange(len(own))
            )
        bias = Evidence(n, refit.anchor.shape, refit.fit.audit.bias)
        effect, _ = DeltaMethod(model, estimation, estimation.overall, bias).effects()
        sizes = estimation.overall.rows_by_block(model)
        boundary = Boundary(spec.alpha, spec.planned_size, np.repeat(sizes, len(effect.value) // len(sizes)))
        points[n] = np.array([effect.value, effect.error * boundary.sequence])
        n = next_point_after(n)
    return points
