"""What held-out rows show of the nuisances: overlap, balance and fit."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.data.observations import Rows
from orthostream.inference.allowance import Bias, Doubt
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Regress, held_out_losses, residuals
from orthostream.models.arms import UNBOUNDED, ArmModel
from orthostream.models.averages import EffectOnTreated
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array
from orthostream.storage import stored

HISTOGRAM_BINS = 20


@stored("audit")
@dataclass
class Audit:
    rows: int = 0
    means: dict[str, Array] = field(default_factory=dict)  # over those rows
    losses: dict[str, Array] = field(default_factory=dict)  # per nuisance, of the latest rows

    def followed_by(self, later: "Audit") -> "Audit":
        rows = self.rows + later.rows
        means = dict(self.means)
        for name, value in later.means.items():
            earlier = _padded(means[name], value.shape) if name in means else value
            means[name] = earlier + (value - earlier) * (later.rows / rows)
        return Audit(rows, means, later.losses)

    def bias(self, n: int, shape: tuple[int, ...], novel: int = 0, doubt: Doubt | None = None) -> Bias | None:
        """Over the first `n` rows. Those not audited are taken to be like the rest, unless they are `novel`."""
        if "bias" not in self.means and not novel and not doubt:
            return None
        blocks, size, nothing = shape[0], shape[1] * shape[2], np.zeros((0, 0, 0, 0))
        sums = _padded(self.means.get("bias", nothing), (3, *shape)) * n
        noise = _padded(self.means.get("bias noise", nothing), (3, blocks, size, size))
        return Bias(sums, noise * n * max(n / max(self.rows, 1), 1), novel / max(n, 1) ** 0.5, doubt)


def _padded(array: Array, shape: tuple[int, ...]) -> Array:
    """With zeros for the features or the coefficients that have been added since."""
    if array.shape == shape:
        return array
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


def audit(model: Model, rows: Rows, features: Features, g: Nuisances, theta: Array, stands_for: int) -> Audit:
    """`g` must not have been trained on `rows`, which are a sample of `stands_for` rows."""
    means: dict[str, Array] = {}
    tasks, contrasts = model.tasks(rows, g, theta), None
    if isinstance(model, ArmModel) and g:
        weights = model.weights(rows, g)
        if "propensity" in g:
            means |= _overlap(model, rows, g, weights)
            if isinstance(model, EffectOnTreated):
                weights = np.vstack([weights[:1] * (1 - model.propensities(g)[0]), rows.in_arm[1:]])
        normalised = [w / np.maximum(w.mean(axis=1, keepdims=True), 1e-12) for w in (rows.in_arm, weights)]
        contrasts = np.array([w[1:] - w[0] for w in normalised])
    elif isinstance(treatment := tasks.get(model.treatment_nuisance or ""), Regress):
        left = residuals(treatment, g[model.treatment_nuisance or ""])
        contrasts = np.array([_standardised(treatment.targets), _standardised(left)])
        means["treatment correlation"] = contrasts[1] @ contrasts[1].T / len(rows)
    if contrasts is not None:
        means["balance"] = contrasts.astype(np.float32) @ _standardised(features.matrix).T / len(rows)
    losses = {
        name: held_out_losses(task, g[name]) for name, task in tasks.items() if isinstance(task, Regress)
    }
    return Audit(stands_for, means, losses)


def _overlap(model: ArmModel, rows: Rows, g: Nuisances, weights: Array) -> dict[str, Array]:
    chances = model.propensities(g, UNBOUNDED if UNBOUNDED in g else "propensity")
    clipped = chances < g["floor"]
    bins = np.minimum(chances * HISTOGRAM_BINS, HISTOGRAM_BINS - 1).astype(int)
    return {
        "clipped": clipped.mean(axis=1),
        # The rows that `att` needs controls for, and those of them that have none.
        "treated": np.array([np.mean(~rows.in_arm[0]), np.mean(~rows.in_arm[0] & clipped[0])]),
        "histogram": np.array([np.bincount(row, minlength=HISTOGRAM_BINS) for row in bins]) / len(rows),
        "weights": np.array([weights.mean(axis=1), (weights**2).mean(axis=1)]),
    }


def _standardised(columns: Array) -> Array:
    centred = columns - columns.mean(axis=1, keepdims=True)
    return centred / (centred.std(axis=1, keepdims=True) + 1e-30)
