"""What held-out rows show of the nuisances: overlap, balance and fit."""

from dataclasses import dataclass, field, replace

import numpy as np

from orthostream.data.observations import Rows
from orthostream.inference.allowance import Bias, padded
from orthostream.learners.axes import Axis, Grouping
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Regress, held_out_losses, residuals
from orthostream.models.arms import UNBOUNDED, ArmModel
from orthostream.models.base import Findings, Model, Nuisances
from orthostream.numerics.arrays import Array
from orthostream.numerics.scaling import standardised
from orthostream.storage import stored
from orthostream.storage.format_2_bias import Format2Bias

HISTOGRAM_BINS = 20


@stored("audit")
@dataclass
class Audit:
    rows: int = 0
    means: dict[str, Array] = field(default_factory=dict)  # over those rows
    losses: dict[str, Array] = field(default_factory=dict)  # per nuisance, of the latest rows
    bias: Bias | None = None
    inherited: Format2Bias | None = None
    # Of the latest bias check, for the learners to try.
    groupings: list[Grouping] = field(default_factory=list)
    findings: Findings = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.groupings = [
            Grouping(tuple(Axis(*axis) for axis in axes), slope) for axes, slope in self.groupings
        ]

    def followed_by(self, later: "Audit") -> "Audit":
        rows = self.rows + later.rows
        means = dict(self.means)
        for name, value in later.means.items():
            earlier = padded(means[name], value.shape) if name in means else value
            means[name] = earlier + (value - earlier) * (later.rows / rows)
        bias = self.bias.followed_by(later.bias) if self.bias and later.bias else self.bias or later.bias
        findings = self.findings | {
            name: self.findings.get(name, 0) + sums for name, sums in later.findings.items()
        }
        return Audit(rows, means, later.losses, bias, self.inherited, later.groupings, findings)

    @property
    def unexplained(self) -> Array:
        """For every target of every nuisance, the share of its variance that the latest rows left."""
        left, whole = np.concatenate([np.zeros((2, 0)), *self.losses.values()], axis=1)
        return left / (whole + 1e-300)

    def scaled_to(self, rows: int) -> "Audit":
        """For so many rows, of which these were a random sample."""
        return replace(self, rows=rows if self.rows else 0, bias=self.bias and self.bias.scaled_to(rows))


def audit(model: Model, rows: Rows, features: Features, g: Nuisances, theta: Array, stands_for: int) -> Audit:
    """`g` must not have been trained on `rows`, which are a sample of `stands_for` rows."""
    means: dict[str, Array] = {}
    tasks, contrasts = model.weighted_tasks(rows, g, theta), None
    if isinstance(model, ArmModel) and g:
        if "propensity" in g:
            means |= _overlap(model, rows, g, model.weights(rows, g))
        weights = model.balancing_weights(rows, g)
        normalised = [w / np.maximum(w.mean(axis=1, keepdims=True), 1e-12) for w in (rows.in_arm, weights)]
        contrasts = np.array([w[1:] - w[0] for w in normalised])
    elif isinstance(treatment := tasks.get(model.treatment_nuisance or ""), Regress):
        left = residuals(treatment, g[model.treatment_nuisance or ""])
        contrasts = np.array([standardised(treatment.targets * 1.0), standardised(left)], float)
        means["treatment correlation"] = contrasts[1] @ contrasts[1].T / len(rows)
        if treatment.weight is not None:  # the regression balances the covariates under its own weights
            contrasts[1] = standardised(left * treatment.weight)
    if contrasts is not None:
        means["balance"] = contrasts.astype(np.float32) @ standardised(features.matrix).T / len(rows)
        means["balance"][..., features.encoder.combined] = 0
    losses = {
        name: held_out_losses(task, g[name])
        for name, task in tasks.items()
        if isinstance(task, Regress) and task.audited
    }
    return Audit(stands_for, means, losses, findings=model.findings(rows, g))


def _overlap(model: ArmModel, rows: Rows, g: Nuisances, weights: Array) -> dict[str, Array]:
    chances = model.propensities(g, UNBOUNDED if UNBOUNDED in g else "propensity")
    clipped = chances < g["floor"]
    bins = np.minimum(chances * HISTOGRAM_BINS, HISTOGRAM_BINS - 1).astype(int)
    return {
        "clipped": clipped.mean(axis=1),
        "clipped in arm": (clipped & rows.in_arm).mean(axis=1),
        # The rows that `att` needs controls for, and those of them that have none.
        "treated": np.array([np.mean(~rows.in_arm[0]), np.mean(~rows.in_arm[0] & clipped[0])]),
        "histogram": np.array([np.bincount(row, minlength=HISTOGRAM_BINS) for row in bins]) / len(rows),
        "weights": np.array([weights.mean(axis=1), (weights**2).mean(axis=1)]),
    }
