"""Teaching `uplift`'s effect model, so that no row is judged by a model that it could have influenced.

Cross-fitting is not enough here. If two folds train each other's models, noise that they share by chance is found
in both, and passes for variation. So learning runs one way: from earlier rows to later ones, or from each fold
of clusters to the next.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from orthostream.data.observations import Rows
from orthostream.data.ordering import is_sorted
from orthostream.engine.refits.refit import Fit, Job
from orthostream.engine.refits.training import Predictors, Trainer, cluster_folds, in_parallel
from orthostream.learners.encoder import Features
from orthostream.models.base import Nuisances, at_rows
from orthostream.models.uplift import EFFECT, EffectModel, Uplift
from orthostream.numerics.arrays import Array

_FIRST_STAGE = 125  # rows; each later stage of a short stream doubles them


def judge_in_stages(
    trainer: Trainer, folds: list[Predictors], rows: Rows, features: Features, g: Nuisances
) -> None:
    """For a short stream: put an effect model among each fold's predictors, and each row's judgement in `g`."""
    model, count = trainer.model, len(rows)
    if not isinstance(model, Uplift) or count < _FIRST_STAGE:
        return
    if len(folds) > 1:
        members = _members(rows, len(folds))
        stages = [(members[k - 1], members[k]) for k in range(len(folds))]
    else:
        order = _arrival_order(rows)
        ends = _FIRST_STAGE * 2 ** np.arange(int(np.log2(count / _FIRST_STAGE)) + 1)
        stages = [(order[:end], order[end : 2 * end]) for end in ends if end < count] + [(order, order[:0])]
    learned = _learn(trainer, rows, g, [teachers for teachers, _ in stages], [None] * len(stages))
    g[EFFECT] = model.unjudged(count).copy()
    for effects, (_, judged) in zip(learned, stages, strict=True):
        if effects and len(judged):
            g[EFFECT][..., judged] = effects.predict(features.take(judged))
    evidence = _evidence(model, rows, g, learned, [judged for _, judged in stages])
    _install(folds, learned[-len(folds) :], evidence)


def teach_on(job: Job, fit: Fit, folds: list[Predictors], rows: Rows) -> None:
    """For a long stream: the effect models of `fit` have judged `rows`, and go to `folds` having learned from them."""
    trainer, fold_of = job.trainer, cluster_folds(rows)
    if not isinstance(trainer.model, Uplift):
        return
    g = trainer.predict_by_fold(fit.folds, fold_of, rows, fit.encoder.encode(rows.values))
    judged = _members(rows, len(folds))
    earlier = effect_models(fit.folds)
    evidence = _evidence(trainer.model, rows, g, earlier, judged)
    _install(folds, _learn(trainer, rows, g, judged[-1:] + judged[:-1], earlier), evidence)


def effect_models(folds: list[Predictors]) -> list[EffectModel | None]:
    return [found if isinstance(found := fold.get(EFFECT), EffectModel) else None for fold in folds]


def _members(rows: Rows, folds: int) -> list[Array]:
    fold_of = cluster_folds(rows) % folds
    return [np.flatnonzero(fold_of == fold) for fold in range(folds)]


def _arrival_order(rows: Rows) -> Array:
    """As the rows came, so that later ones leave earlier judgements alone. A sorted table is shuffled."""
    layout = rows.layout
    if is_sorted(rows.values[:, np.r_[: layout.outcomes.stop, layout.arm]]):
        return np.argsort(np.random.default_rng(layout.spec.seed).random(len(rows)))
    return np.arange(len(rows))


def _learn(
    trainer: Trainer, rows: Rows, g: Nuisances, teachers: list[Array], previous: list[EffectModel | None]
) -> list[EffectModel | None]:
    model, learned = trainer.model, list(previous)
    assert isinstance(model, Uplift)

    def learn(at: int) -> None:
        rng = np.random.default_rng([model.spec.seed, len(teachers[at])])
        places = rng.permutation(teachers[at])
        own = rows.take(places)
        tasks = model.effect_tasks(own, at_rows(g, places))
        learned[at] = EffectModel.learn(model.layout, own.values, tasks, trainer.learner, previous[at], rng)

    enough = [at for at, places in enumerate(teachers) if len(places) >= _FIRST_STAGE]
    in_parallel([partial(learn, at) for at in reversed(enough)])
    return learned


def _evidence(
    model: Uplift, rows: Rows, g: Nuisances, models: list[EffectModel | None], judged: list[Array]
) -> Array | int:
    parts = [
        (each, rows.take(own), at_rows(g, own)) for each, own in zip(models, judged, strict=True) if len(own)
    ]
    return sum(each.test(own.values, model.effect_tasks(own, known)) for each, own, known in parts if each)


def _install(folds: list[Predictors], learned: list[EffectModel | None], evidence: Array | int) -> None:
    """All folds or none, since a row's nuisances have the same names in every fold."""
    for at, effects in enumerate(learned):
        if effects and all(learned):  # a new dict, since the fit in force may share the old one
            folds[at] = folds[at] | {EFFECT: replace(effects, evidence=effects.evidence + evidence)}
