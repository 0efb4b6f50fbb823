"""Learning an outcome less a rough effect of the treatment.

Otherwise the treatment's noise is in the targets of both nuisances. Two learners that chase it by different
amounts then bias the estimate by a share of the effect, which no function of the covariates can reveal.
"""

from dataclasses import replace

import numpy as np

from orthostream.learners.encoder import Features
from orthostream.learners.predictor import LEARNERS, Predictor, Regress, learn, residuals
from orthostream.learners.sample import Learner
from orthostream.numerics.arrays import Array

_TOLERATED = 0.3  # standard errors of bias, beyond which the outcome is learned again with a better effect


def less_effect(task: Regress, cause: Regress, slopes: Array) -> Regress:
    return replace(task, targets=task.targets - slopes @ cause.targets)


def learn_following(
    task: Regress,
    cause: Regress,
    explained: Array,
    features: Features,
    learner: Learner,
    rng: np.random.Generator,
) -> Predictor:
    """From scratch. `explained` is the prediction of the `cause`'s targets."""
    instruments, both = residuals(cause, explained), Regress(np.concatenate([task.targets, cause.targets]))
    left = residuals(both, learn(both, features, LEARNERS["linear"], None, rng).predict(features))
    slopes = _slopes(task, cause, instruments, *np.split(left, [len(task.targets)]))
    predictor = learn(less_effect(task, cause, slopes), features, learner, None, rng)

    # An error in the slopes biases the estimate by about the share of the rows that the fit has used up.
    left = residuals(less_effect(task, cause, slopes), predictor.predict(features))
    used = min((len(features.matrix) + sum(each.freedom for each in predictor.levels)) / len(features), 0.7)
    errors = _slopes(task, cause, instruments, left, instruments) / (1 - used)
    if np.any(
        used * (errors @ instruments).std(axis=1) > _TOLERATED * left.std(axis=1) / len(features) ** 0.5
    ):
        slopes = slopes + errors
        predictor = learn(less_effect(task, cause, slopes), features, learner, None, rng)
    return replace(predictor, slopes=slopes)


def _slopes(task: Regress, cause: Regress, instruments: Array, outcomes: Array, treatments: Array) -> Array:
    """Outcomes × treatments. A ridge leaves no slope on a treatment that the covariates determine."""
    sizes = cause.targets.std(axis=1, keepdims=True) + 1e-150
    scaled = instruments / sizes / instruments.shape[1]
    gram = scaled @ treatments.T / sizes.T + 1e-3 * np.eye(len(sizes))
    slopes = np.linalg.solve(gram, scaled @ outcomes.T) / sizes
    return np.nan_to_num(slopes.T / np.isfinite(task.targets).mean(axis=1, keepdims=True), posinf=0, neginf=0)
