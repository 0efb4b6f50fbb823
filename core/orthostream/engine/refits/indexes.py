"""Giving every learner, as features, the indexes that some learner's residuals follow."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from orthostream.data.observations import Rows
from orthostream.engine.refits.dictionary import known_terms
from orthostream.engine.refits.pilot import less_effect
from orthostream.engine.refits.training import Predictors, Trainer
from orthostream.learners.blend import Blend
from orthostream.learners.encoder import Encoder, Features
from orthostream.learners.passes import multiply_ramps
from orthostream.learners.predictor import Predictor, Regress, residuals
from orthostream.learners.pursuit import Index, Offer, find_index
from orthostream.learners.sample import Sample
from orthostream.learners.sharpening import REACH, edges, turn
from orthostream.learners.terms import Term, as_array, as_products, as_terms
from orthostream.numerics.arrays import Array

_FEWEST_ROWS = 300
_MOST_TARGETS, _MOST_PER_TARGET, _MOST_INDEXES = 3, 3, 12
_BEYOND_SCALE = 1e6
_STEADY_ROWS = 100_000
_WORTH_A_TURN = 10.0  # the χ² that it must gain
_LEAST_CURVATURE = 0.02  # or a few unlikely rows would have huge working residuals


def can_gain_indexes(trainer: Trainer, features: Features) -> bool:
    """Only where errors would bias the estimate, and the learner searches for terms."""
    if not (trainer.searches and features.catalogue) or len(features.encoder.indexes) >= _MOST_INDEXES:
        return False
    return len(features) >= _FEWEST_ROWS and _offer(features).usable.sum() > 1


def with_indexes(
    trainer: Trainer, predictors: Predictors, rows: Rows, features: Features, theta: Array
) -> Encoder:
    """The features' encoder, or a copy with more indexes. `rows` are shuffled."""
    found: list[Index] = []
    for sample, terms, coefficients in _unexplained(trainer, predictors, rows, features, theta):
        for _ in range(_MOST_PER_TARGET):
            if (index := find_index(sample, terms, coefficients, _offer(features), found)) is None:
                break
            found.append(index)
    encoder = features.encoder
    for index in found:
        encoder = encoder.with_index(as_products(as_array(index.terms)), index.weights, features.matrix)
    return encoder


def with_indexes_turned(
    trainer: Trainer, predictors: Predictors, rows: Rows, features: Features, theta: Array
) -> Encoder:
    """The features' encoder, or a copy whose indexes lie closer to the jumps that the learners found along them."""
    encoder, learned = features.encoder, [each for each in predictors.values() if isinstance(each, Predictor)]
    terms = known_terms(learned)
    stepped = {factor.feature for term in terms for factor in term if factor.split} & encoder.indexes.keys()
    if not stepped:
        return encoder
    # Each turn has only these rows to go by, so a long stream averages many.
    pace = min(_STEADY_ROWS / learned[0].seen, 1) ** 0.5
    unexplained = list(_unexplained(trainer, predictors, rows, features, theta))
    found = [
        edge
        for sample, terms, coefficients in unexplained
        for edge in edges(terms, coefficients[None, None], sample, sample.offset, REACH)
    ]
    turned = {}
    for feature in stepped & {edge.step.feature for edge in found}:
        own = [(edge.rows, edge.distances, edge.gains) for edge in found if edge.step.feature == feature]
        near, distances, gains = map(np.concatenate, zip(*own, strict=True))
        products, weights = encoder.indexes[feature]
        coordinates = np.empty((len(products), len(near)), np.float32)
        multiply_ramps(products, features.matrix.take(near, axis=1), 0, coordinates)
        turned[feature] = [
            products,
            weights + (pace * turn(coordinates, distances, gains)).astype(np.float32),
        ]
    trial = features.encoded_by(replace(encoder, indexes=encoder.indexes | turned))
    # Steps that only stand in for a curve would lead an index astray, to the cost of its other terms.
    after = _unexplained(trainer, predictors, rows, trial, theta)
    return trial.encoder if (_loss(unexplained) - _loss(after)) * len(rows) > _WORTH_A_TURN else encoder


def _loss(unexplained: Iterable[tuple[Sample, list[Term], Array]]) -> float:
    return sum(
        float(np.log(np.mean((sample.y * sample.weight) ** 2, dtype=float))) for sample, _, _ in unexplained
    )


def _offer(features: Features) -> Offer:
    """Not the levels of a larger category. An index of those would imitate cells, which groupings fit exactly."""
    levels, sources = features.of_categories, features.encoder.sources
    usable = ~levels | (np.bincount(sources, levels)[sources] <= 2)
    return Offer(usable, {ranks - 1: ranks for ranks in features.encoder.ranked})


def _unexplained(
    trainer: Trainer, predictors: Predictors, rows: Rows, features: Features, theta: Array
) -> Iterator[tuple[Sample, list[Term], Array]]:
    """For each nuisance's first targets: what its terms and levels leave, those terms, and their coefficients."""
    model = trainer.model
    g = trainer.predict(predictors, rows, features) if model.rounds > 1 else None
    tasks = {n: task for n, task in model.weighted_tasks(rows, g, theta).items() if isinstance(task, Regress)}
    for name, task in tasks.items():
        predictor = predictors.get(name)
        if task.inputs is not None or not isinstance(predictor, Predictor):
            continue
        blend = predictor.regressor
        assert isinstance(blend, Blend)
        if predictor.slopes is not None and task.follows:
            task = less_effect(task, tasks[task.follows], predictor.slopes)
        predicted, terms = predictor.simplified().predict(features), as_terms(blend.terms)
        left = residuals(task, predicted) / predictor.scale
        weights = ~np.isnan(task.targets) * (1.0 if task.weight is None else task.weight)
        if task.logistic:
            curvature = np.maximum(predicted * (1 - predicted), _LEAST_CURVATURE)
            left, weights = left / curvature, weights * curvature
        # A target that was constant in training has no scale, and no terms to build on.
        varied = (left * weights).any(axis=1) & (np.abs(left).max(axis=1) < _BEYOND_SCALE)
        for target in np.flatnonzero(varied)[:_MOST_TARGETS]:
            sample = Sample.plain(features.matrix, left[target, None], weights[target], features.clusters)
            yield sample, terms, blend.ridge[:, target, 1 : 1 + len(terms)].mean(axis=0)
