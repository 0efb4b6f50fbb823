"""A long stream scores its rows with nuisances learned from earlier ones. These notice when the two differ."""

import math

import numpy as np

from orthostream.data.observations import Rows, without_taught
from orthostream.engine.refits.training import Trainer, cluster_folds
from orthostream.engine.state import StreamState
from orthostream.inference.accumulators import Estimation
from orthostream.inference.allowance import CLEAR_MOVE, Doubt
from orthostream.learners.predictor import Regress, residuals
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.numerics.matrices import inverses_of, times

_FEWEST_BEFORE, _FEWEST_TO_LOOK = 1_000, 50
_SPREAD_ROWS, _LATEST_ROWS = 8_000, 2_000
_PAIRED_FEATURES = 48
_CLEAR_PATTERN = 5.0  # standard errors; the largest of a thousand chance patterns is under 4


def shifted_treatment(state: StreamState, model: Model) -> str | None:
    """What shows that a long stream's order is far from random, if anything does."""
    estimation, spec = state.estimation, model.spec
    if state.drifted or estimation is None or not state.is_long or not model.layout.covariates.stop:
        return state.drifted
    count = estimation.drift[0]
    # A cluster's rows may come together and move together, so they count as one.
    count_per_draw = state.n / (estimation.overall.sums.clusters.size or max(state.n, 1))
    if count < max(500, 150 * count_per_draw) or spec.propensity or (spec.randomised and spec.cluster):
        return None
    limits = 0.25 if model.layout.arm is not None else 0.5 * estimation.coordinates.treatments[1]
    if np.any(np.abs(estimation.drift[1:]) / count > limits):
        column = spec.arm_column or spec.treatments[0]
        expected = "its allocation" if spec.allocation else "where it began"
        return f"By event {state.n:,}, {column!r} had shifted far from {expected}"
    return None


class Watch:
    """Answers depend on the state alone. It keeps the last look at each sample of rows, to spare the next."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._model = trainer, trainer.model
        self._looks = [(0, False), (0, False)]  # where the rows ended, and what they showed

    def doubt(self, state: StreamState) -> Doubt | None:
        """How far rows that were assigned unlike earlier ones have moved the estimate, the latest included.

        Such a move may be new confounding that the nuisances had not learned. Where assignment is as they
        expect, the score is unbiased whatever has become of the outcomes, and a move is the effect's own.
        """
        estimation = state.estimation
        if estimation is None:
            return None
        earlier, since = estimation.doubt, estimation.drift[0]
        watched = state.ordered and state.is_long and not self._model.spec.randomised
        if not watched or not 0 < since <= state.n - _FEWEST_BEFORE:
            return earlier
        move = _latest_move(estimation, earlier)
        if not _is_clear(move) or not self._assignment_has_changed(state):
            return earlier
        return Doubt(earlier.sums + move.sums, earlier.noise + move.noise) if earlier else move

    def _assignment_has_changed(self, state: StreamState) -> bool:
        """By the latest rows, or by rows spread over all since the refit. √n rows cannot move an estimate far."""
        start, spacing = state.fitted, math.isqrt(state.fitted)
        for look, (every, reach) in enumerate([(spacing, _LATEST_ROWS), (8 * spacing, state.stepped)]):
            end = state.stepped - (state.stepped - start) % every
            if end == start:
                continue
            if self._looks[look][0] != end:
                values = state.reservoir.spread(max(end - reach, start), end, _SPREAD_ROWS)
                self._looks[look] = (
                    end,
                    self._shows_pattern(state, without_taught(self._model.layout, values)),
                )
            if self._looks[look][1]:
                return True
        return False

    def _shows_pattern(self, state: StreamState, values: Array) -> bool:
        """Whether what the nuisances leave of the assignment still follows the covariates."""
        fit, estimation, model, name = (
            state.fit,
            state.estimation,
            self._model,
            self._model.assignment_nuisance,
        )
        assert fit
        assert estimation
        if name not in {*fit.folds[0], *self._trainer.given} or len(values) < _FEWEST_TO_LOOK:
            return False
        rows = Rows(
            model.layout,
            values,
            estimation.coordinates,
            fit.caps.limits,
            state.admission.assignment.allocations,
        )
        features = fit.encoder.encode(values)
        with np.errstate(all="ignore"):
            g = self._trainer.predict_by_fold(fit.folds, cluster_folds(rows), rows, features)
            task = model.tasks(rows, g, estimation.anchor)[name]
            assert isinstance(task, Regress)
            left = residuals(task, g[name]) * (1 if task.weight is None else task.weight)
            return any(
                _strongest_pattern(residual, features.matrix, rows.clusters) > _CLEAR_PATTERN
                for residual in left
            )


def _latest_move(estimation: Estimation, earlier: Doubt | None) -> Doubt:
    """The pull of the rows since the last refit, from where the estimate would stand without earlier doubts."""
    overall, since = estimation.overall.sums, estimation.drift[0]
    growth = since / (estimation.n - since)
    sums = times(overall.jacobian, overall.solution().shift) + (earlier.sums * growth if earlier else 0)
    return Doubt(sums, overall.score_squares() * growth)


def _is_clear(move: Doubt) -> bool:
    """Whether any function of θ can have moved beyond chance. It seldom has, which spares a look at the rows."""
    sums = move.sums.reshape(len(move.sums), -1)
    return bool(np.any((sums * times(inverses_of(move.noise)[0], sums)).sum(axis=1) > CLEAR_MOVE**2))


def _strongest_pattern(residual: Array, x: Array, clusters: Array | None) -> float:
    """The largest t statistic of the residual on 1, a feature, its square, or a product of two."""
    residual = (residual / (np.abs(residual).max() + 1e-300)).astype(np.float32)
    centred = x - x.mean(axis=1, keepdims=True)
    squares = centred**2
    singles = np.vstack([np.ones_like(residual), centred, squares - squares.mean(axis=1, keepdims=True)])
    paired, paired_squares = centred[:_PAIRED_FEATURES], squares[:_PAIRED_FEATURES]
    sums = np.append(singles @ residual, paired * residual @ paired.T)
    # Under a rare treatment, a small group with nobody treated would seem to have no noise.
    noise = np.maximum(residual**2, np.mean(residual**2) / 2)
    variances = np.append(singles**2 @ noise, paired_squares * noise @ paired_squares.T)
    if clusters is not None:  # rows that are assigned together count for less
        totals = np.bincount(np.unique(clusters, return_inverse=True)[1], residual)
        variances *= max(totals @ totals / (residual @ residual + 1e-30), 1)
    return float(np.max(np.abs(sums) / np.sqrt(variances + 1e-12)))
