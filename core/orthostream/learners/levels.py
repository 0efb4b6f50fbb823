"""An additive effect for each level of a category with very many, shrunk as far as the levels agree."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.numerics.arrays import Array, widened
from orthostream.numerics.keys import KeyIndex
from orthostream.storage import stored

MAX_LEVELS = 131_072  # beyond this, the rarest levels are forgotten


@stored("level_effects")
@dataclass
class LevelEffects:
    sums: Array  # targets × levels: the working response times its curvature
    weights: Array  # the curvature
    prior: Array  # per target, the weight of the belief that a level's effect is 0
    rows: int = 0
    index: KeyIndex = field(default_factory=KeyIndex)

    @classmethod
    def start(cls, targets: int) -> "LevelEffects":
        return cls(
            np.zeros((targets, 0), np.float32), np.zeros((targets, 0), np.float32), np.ones((targets, 1))
        )

    def predict(self, codes: Array) -> Array:
        if not self.index.size:
            return np.zeros((len(self.prior), len(codes)), np.float32)
        levels = self.index.find(codes)
        effects = self.sums[:, levels] / (self.weights[:, levels] + self.prior)
        return np.where(levels >= 0, effects, 0).astype(np.float32)

    def continued(self, codes: Array, slope: Array, curvature: Array) -> "LevelEffects":
        """`slope` and `curvature` are the loss's, at a fit that includes the present effects."""
        weighted = slope + curvature * self.predict(codes)
        index = KeyIndex(self.index.keys[: self.index.size].copy(), self.index.size)
        levels = index.add(codes)

        def by_level(values: Array) -> Array:
            return np.array([np.bincount(levels, row, index.size) for row in values], np.float32)

        new_sums, new_weights = by_level(weighted), by_level(curvature)
        sums, weights = (
            widened(self.sums, index.size) + new_sums,
            widened(self.weights, index.size) + new_weights,
        )
        # Moment estimates of the variance within levels and between them.
        within = (weighted**2 / (curvature + 1e-12)).sum(axis=1) - (new_sums**2 / (new_weights + 1e-12)).sum(
            axis=1
        )
        repeats = np.count_nonzero(curvature, axis=1) - np.count_nonzero(new_weights, axis=1)
        total = (slope**2 / (curvature + 1e-12)).sum(axis=1) / np.maximum(
            np.count_nonzero(curvature, axis=1), 1
        )
        noise = np.maximum((within + 30 * total) / (repeats + 30), 1e-6)
        # Each level counts alike once it is well measured, or a few large ones would speak for all.
        credit = (
            weights
            / (weights + 4 * weights.sum(axis=1, keepdims=True) / max(self.rows + len(codes), 1) + 1e-30)
        ) ** 2
        excess = (sums**2 - noise[:, None] * weights) / (weights**2 + 1e-30)
        between = (credit * excess).sum(axis=1) / (credit.sum(axis=1) + 1e-30)
        # Half the shrinkage that would predict best: shrinking both nuisances alike is what biases the effect.
        prior, rows = (noise / np.maximum(2 * between, 1e-6 * noise))[:, None], self.rows + len(codes)
        if index.size > MAX_LEVELS:
            kept = np.argsort(-weights.sum(axis=0), kind="stable")[:MAX_LEVELS]
            return LevelEffects(
                sums[:, kept], weights[:, kept], prior, rows, KeyIndex(index.keys[kept], MAX_LEVELS)
            )
        return LevelEffects(sums, weights, prior, rows, index)
