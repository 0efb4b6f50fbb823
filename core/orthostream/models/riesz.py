"""Riesz regression, for an effect that contrasts f(d, w) = E[y | d, w] at two doses of a numeric treatment.

The score is m(f) + α·(y − f), where m is the contrast and α minimises the Riesz loss E[α² − 2·m(α)]
(Chernozhukov, Newey, Quintas-Martínez and Syrgkanis, 2022). No density is assumed or estimated.

α is a sum of two parts. Smooth functions of the treatment's standardised residual give its usual shape from few rows.
The spec's learner, a network or trees, fits the rest, and rows that it has not seen set its weight.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from orthostream.data.observations import Rows
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Regress
from orthostream.models.base import Findings, Model, Nuisances, Predicts, Tasks, where_observed
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score
from orthostream.result import Problem

_WIDEST_DOSE = 12.0  # an absurd value would otherwise swamp the networks and the representer
_KNOTS = np.linspace(-2, 2, 5)[:, None]
_PRIOR_ROWS = 20
_HELD_OUT = 3  # one row in this many
_HEAP = 5  # times as many rows at one dose as there are near the dose that they are moved to
_NOTICEABLE, _SERIOUS = 0.03, 0.1  # shares of the rows whose contrast needs an unseen dose
_LEARNED, _AT_ENDS = "representer", "representer at the ends"


class Contrast(NamedTuple):
    """m(f) = gain·(f(high) − f(low)). Doses are in the treatment's standard deviations from its centre."""

    low: Array
    high: Array
    gain: float


class RieszModel(Model):
    rounds = 3
    builds_up = True
    takes_nuisances = False
    treatment_nuisance = "treatment"

    def contrast(self, rows: Rows, dose: Array) -> Contrast:
        raise NotImplementedError

    def shapes(self, rows: Rows, dose: Array, g: Nuisances) -> Array:
        """Functions × rows, to build α from. The second is α itself if the residual is Gaussian."""
        residual, spread = standardised(dose, g)
        return np.vstack([np.ones_like(residual), residual, np.tanh(residual - _KNOTS)]) / spread

    def unit(self, rows: Rows) -> float:
        """What the contrast is divided by, to be in the user's units."""
        return 1.0

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        dose = dose_of(rows)
        tasks: Tasks = {"outcome": Regress(rows.y, inputs=dose), "treatment": Regress(dose)}
        if g is None:
            return tasks
        size = np.abs(dose - g["treatment"]) * np.sqrt(np.pi / 2)
        tasks["treatment spread"], tasks["least spread"] = Regress(size), np.array(0.25 * size.mean() + 1e-6)
        tasks[_LEARNED] = self._learner_task(rows, g, float(size.mean()))
        if "treatment spread" in g:
            tasks["riesz"] = self._coefficients(rows, g)
        return tasks

    def predict(self, predictors: Mapping[str, Predicts], rows: Rows, features: Features) -> Nuisances:
        g = {name: p.predict(features) for name, p in predictors.items() if name not in ("outcome", _LEARNED)}
        dose = dose_of(rows)
        low, high, gain = self.contrast(rows, dose)
        below, above = (predictors["outcome"].predict(features.led_by(end)) for end in (low, high))
        # A contrast starts at the dose, or else lies so close about it that the mean of its ends will do.
        g |= {"outcome": below if low is dose else (above + below) / 2, "contrast": gain * (above - below)}
        if _LEARNED in predictors:
            own, *ends = (
                predictors[_LEARNED].predict(features.led_by(_inputs(at, g))) for at in (dose, low, high)
            )
            g |= {_LEARNED: own, _AT_ENDS: np.concatenate(ends)}
        return g

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        effect = (g["contrast"] + self.alpha(rows, g) * (rows.y - g["outcome"])) / self.unit(rows)
        score = Score(theta[..., None] - effect[:, None, None], np.ones((1, 1, 1, 1, len(rows))))
        return where_observed(score, rows.observed)

    def alpha(self, rows: Rows, g: Nuisances) -> Array:
        basis = np.vstack([self.shapes(rows, dose_of(rows), g), *g.get(_LEARNED, [])])
        return (basis[: len(g["riesz"])] * g["riesz"]).sum(axis=0)

    def shown_nuisances(self, rows: Rows, g: Nuisances) -> Nuisances:
        centre, scale = rows.coordinates.treatments[:, 0]
        alpha = self.alpha(rows, g) / self.unit(rows)
        return {"outcome": g["outcome"], "treatment": centre + scale * g["treatment"], _LEARNED: alpha}

    def _learner_task(self, rows: Rows, g: Nuisances, spread: float) -> Regress:
        """The Riesz loss as least squares: rows take turns at the contrast's two ends, with targets −1 and 1.

        Its α² is then averaged over the ends. A narrow contrast is widened, or the targets would be all noise.
        """
        dose, turn = dose_of(rows), np.arange(len(rows))
        low, high, _ = self.contrast(rows, dose)
        side = turn % 2 * 2.0 - 1
        widening = max(spread / (np.abs(high - low).mean() + 1e-150), 1)
        at = (low + high) / 2 + side * widening * (high - low) / 2
        return Regress(np.where(turn % _HELD_OUT, side, np.nan)[None], inputs=_inputs(at, g), audited=False)

    def _coefficients(self, rows: Rows, g: Nuisances) -> Array:
        """Those that minimise the Riesz loss: the shapes', and then the learner's."""
        dose, weight = (
            dose_of(rows),
            np.ones(len(rows)) if rows.weight is None else rows.weight / rows.weight.mean(),
        )
        low, high, gain = self.contrast(rows, dose)
        shapes = self.shapes(rows, dose, g)
        contrasts = gain * (self.shapes(rows, high, g) - self.shapes(rows, low, g))
        # A mild pull towards the Gaussian representer steadies small samples.
        gram = shapes * weight @ shapes.T
        prior = _PRIOR_ROWS * np.diag(gram) / len(rows) + 1e-12
        inverse = np.linalg.inv(gram + np.diag(prior))
        smooth = inverse @ (contrasts @ weight + prior * np.eye(len(prior))[1])
        if _LEARNED not in g:
            return smooth
        projection = inverse @ (shapes @ (weight * g[_LEARNED][0]))
        rest = g[_LEARNED][0] - projection @ shapes
        pull = gain * np.diff(g[_AT_ENDS], axis=0)[0] - projection @ contrasts - smooth @ shapes * rest
        pull, size = (weight * pull)[::_HELD_OUT], (weight * rest**2)[::_HELD_OUT]
        # Only the part of the pull that is beyond chance counts.
        share = max(pull.sum() - np.sqrt(pull @ pull), 0) / (size.sum() + 1e-6 * len(size))
        return np.r_[smooth - share * projection, share]


def dose_of(rows: Rows) -> Array:
    return np.clip(rows.centred_d / rows.coordinates.treatments[1, 0], -_WIDEST_DOSE, _WIDEST_DOSE)


def standardised(dose: Array, g: Nuisances) -> tuple[Array, Array]:
    """The dose's residual over its spread, and that spread."""
    spread = np.maximum(g["treatment spread"], g["least spread"])
    return (dose - g["treatment"]) / spread, spread


def stranded(moved: Array, doses: Array) -> Array:
    """Rows that share one dose, such as 0 or a list price, and are moved to where too few rows stand for them.

    Those that do are within half the move of the new dose, or else at the next dose on, as with rounded prices.
    """
    levels, first, level_of, counts = np.unique(
        doses, return_index=True, return_inverse=True, return_counts=True
    )
    ends, below = moved[first], np.r_[0, counts.cumsum()]
    reach = np.abs(ends - levels) / 2
    near = below[levels.searchsorted(ends + reach, "right")] - below[levels.searchsorted(ends - reach)]
    onward = np.where(ends > levels, levels.searchsorted(ends), levels.searchsorted(ends, "right") - 1)
    next_on = np.append(counts, 0)[onward]  # past either end there are none
    return (counts > _HEAP * np.maximum(near, next_on))[level_of]


def unseen_problems(findings: Findings, before: str, after: str) -> Iterator[Problem]:
    """The message has the share of such rows between `before` and `after`."""
    count, unseen = findings["unseen doses"]
    if unseen > _NOTICEABLE * count + count**0.5:
        serious = bool(unseen > _SERIOUS * count + count**0.5)
        yield Problem("poor_overlap", f"{before} {unseen / count:.0%} of the rows {after}", serious)


def _inputs(dose: Array, g: Nuisances) -> Array:
    return np.concatenate([dose, dose - g["treatment"]])
