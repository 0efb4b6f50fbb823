"""What a learner is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.numerics.keys import KeyIndex

MAX_LOGIT = 15.0
NO_PRODUCTS = np.zeros((0, 2, 5), np.float32)


def sigmoid(logit: Array) -> Array:
    return 1 / (1 + np.exp(-np.clip(logit, -MAX_LOGIT, MAX_LOGIT)))


def columns_of(array: Array, rows: slice | Array) -> Array:
    """A C-ordered selection along the last axis, by a slice or by positions."""
    return np.ascontiguousarray(array[..., rows]) if isinstance(rows, slice) else array.take(rows, axis=-1)


@dataclass
class Sample:
    """Shuffled training rows in single precision. The last axis of each array counts rows.

    A learner has one head per group and target, and a row trains only its own group's heads.
    A `fit` is the offset plus those heads, as logits if `logistic`. A row teaches nothing about a target
    for which its `y` is NaN.
    """

    x: Array
    y: Array
    weight: Array
    offset: Array
    group: Array
    groups: int
    logistic: bool
    products: Array = field(default_factory=lambda: NO_PRODUCTS)  # inputs that a network makes from `x`
    clusters: Array | None = None  # hashes, where a cluster's rows must not vouch for each other
    thorough: bool = False  # errors would bias an estimate, and not merely add to its variance

    @classmethod
    def plain(cls, x: Array, y: Array, weight: Array, clusters: Array | None = None) -> "Sample":
        """For least squares, with one group and no offset."""
        y, group = y.astype(np.float32), np.zeros(len(weight), np.int64)
        return cls(x, y, weight.astype(np.float32), 0 * y, group, 1, False, clusters=clusters)

    def __len__(self) -> int:
        return len(self.weight)

    @cached_property
    def missing(self) -> Array | None:
        """Targets × rows, or None if every row has every target."""
        missing = np.isnan(self.y)
        return missing if missing.any() else None

    def take(self, rows: slice | Array) -> "Sample":
        arrays = self.x, self.y, self.weight, self.offset, self.group
        x, y, weight, offset, group = (columns_of(array, rows) for array in arrays)
        clusters = None if self.clusters is None else self.clusters[rows]
        return replace(self, x=x, y=y, weight=weight, offset=offset, group=group, clusters=clusters)

    def with_features(self, chosen: Array) -> "Sample":
        return replace(self, x=self.x[chosen])

    def knowing(self, target: int) -> "Sample":
        """The rows that have this target."""
        return self if self.missing is None else self.take(np.flatnonzero(~self.missing[target]))

    def split(self) -> tuple[slice | Array, slice | Array]:
        """Rows to train on, and rows held out to say when to stop. A cluster is always on the same side."""
        if self.clusters is not None:
            held_out = np.ascontiguousarray(self.clusters).view(np.uint64) % np.uint64(7) == 0
            if 0.03 < held_out.mean() < 0.5:
                return np.flatnonzero(~held_out), np.flatnonzero(held_out)
        cut = len(self) - len(self) // 7
        return slice(cut), slice(cut, None)

    def design_effects(self, columns: Array, residuals: Array) -> Array:
        """For each column, the factor by which clusters raise the variance of its slope (Moulton, 1986)."""
        assert self.clusters is not None
        cluster = KeyIndex().add(self.clusters)

        def clumping(series: Array) -> Array:
            centred = series - series.mean(axis=1, keepdims=True)
            between = [np.sum(np.bincount(cluster, row) ** 2) for row in centred]
            return np.maximum(between / (np.sum(centred**2, axis=1) + 1e-30) - 1, 0)

        mates = np.sum(np.bincount(cluster) ** 2) / len(self) - 1
        return 1 + clumping(columns) * min(clumping(residuals).mean() / max(mates, 1e-9), 1)

    def effective_size(self, fit: Array) -> float:
        """The number of independent rows that these are worth, for learning what `fit` leaves."""
        if self.clusters is None:
            return len(self)
        residuals = self.working(fit)[0]
        return len(self) / float(self.design_effects(residuals, residuals).max())

    def starting_from(self, fit: Array) -> "Sample":
        return replace(self, offset=fit.astype(np.float32, copy=False))

    def own(self, heads: Array) -> Array:
        """Each row's own group's values, from an array of groups × targets × rows."""
        own = heads[0]
        for group in range(1, self.groups):
            own = np.where(self.group == group, heads[group], own)
        return own

    def working(self, fit: Array) -> tuple[Array, Array]:
        """The loss's negative slope and its curvature, per target and row."""
        if self.logistic:
            chance = sigmoid(fit)
            slope = self.weight * (self.y - chance)
            curvature = self.weight * np.maximum(chance * (1 - chance), 1e-4)
        else:
            slope, curvature = self.weight * (self.y - fit), np.broadcast_to(self.weight, fit.shape)
        if self.missing is None:
            return slope, curvature
        return np.where(self.missing, 0, slope), curvature * ~self.missing

    def loss(self, fit: Array) -> Array:
        """The mean loss per target."""
        if self.logistic:
            losses = np.maximum(fit, 0) + np.log1p(np.exp(-np.abs(fit))) - self.y * fit
        else:
            losses = (self.y - fit) ** 2 / 2
        if self.missing is None:
            return losses @ self.weight / max(len(self), 1)
        return np.where(self.missing, 0, losses) @ self.weight / np.maximum((~self.missing).sum(axis=1), 1)


class Regressor(Protocol):
    def predict(self, x: Array) -> Array:
        """Groups × targets × rows, without the offset."""

    def continued(self, sample: Sample, seen: int, rng: np.random.Generator) -> "Regressor":
        """A copy that has also learned from `sample`, after `seen` earlier rows. `x` may have grown."""


Learner = Callable[[Sample, np.random.Generator], Regressor]
