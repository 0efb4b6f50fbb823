"""An additive effect for each cell of a grouping, shrunk as far as the cells agree: a random effect."""

from dataclasses import dataclass, field, replace

import numpy as np

from orthostream.learners.axes import Axis, Grouping, hashed, labels_on, numbered, slope_of
from orthostream.learners.encoder import Features
from orthostream.learners.sample import Sample
from orthostream.learners.screening import cell_sums
from orthostream.numerics.arrays import Array, widened
from orthostream.numerics.keys import KeyIndex
from orthostream.storage import stored

MAX_LEVELS = 131_072  # beyond this, the rarest cells are forgotten
_NO_EFFECT = 1e6  # the prior's weight when the cells do not differ


@stored("level_effects")
@dataclass
class LevelEffects:
    axes: list[Axis]
    edges: list[Array]  # of each axis that has bins
    slope: int | None  # the column whose slope each cell has, if the effects are not means
    scaling: Array  # that column's centre and scale
    sums: Array  # targets × cells: the working response times its curvature
    weights: Array  # the curvature
    prior: Array  # per target, the weight of the belief that a cell's effect is 0
    rows: int = 0
    index: KeyIndex = field(default_factory=KeyIndex)
    # If its effects are differences between the task's groups, such as arms: each group's multiple of them.
    contrast: Array | None = None

    def __post_init__(self) -> None:
        self.axes = [Axis(*axis) for axis in self.axes]  # they are saved as lists

    @classmethod
    def start(cls, grouping: Grouping, features: Features, targets: int) -> "LevelEffects":
        catalogue, nothing = features.catalogue, np.zeros((targets, 0), np.float32)
        edges = [catalogue.edges(axis) if catalogue else np.zeros(0) for axis in grouping.axes]
        scaling = catalogue.scaling(grouping.slope) if catalogue else np.zeros(0)
        return cls(
            list(grouping.axes), edges, grouping.slope, scaling, nothing, nothing, np.ones((targets, 1))
        )

    def contrasts(self, sample: Sample) -> list["LevelEffects"]:
        """With the same cells and nothing learned: how each group but the first differs from the rest."""
        shares = np.bincount(sample.group, minlength=sample.groups) / len(sample)
        nothing = self.sums[:, :0]
        blank = replace(self, sums=nothing, weights=nothing, rows=0, index=KeyIndex())
        return [replace(blank, contrast=each) for each in (np.eye(sample.groups) - shares).T[1:].astype("f")]

    @property
    def grouping(self) -> Grouping:
        return Grouping(tuple(self.axes), self.slope)

    @property
    def identity(self) -> tuple[Grouping, int | None]:
        """Its grouping, and for a contrast the group that it sets against the rest."""
        return self.grouping, None if self.contrast is None else int(self.contrast.argmax())

    @property
    def effects(self) -> Array:
        return (self.sums / (self.weights + self.prior)).astype(np.float32)

    @property
    def freedom(self) -> float:
        """The most degrees of freedom that it takes from any target."""
        return float(np.max((self.weights / (self.weights + self.prior)).sum(axis=1)))

    @property
    def strength(self) -> float:
        """The most variance between its cells in any target, relative to the noise within them."""
        return float(np.max(self.weights.sum(axis=1) / self.prior[:, 0])) / max(self.rows, 1)

    @property
    def matters(self) -> bool:
        """Whether two nuisances that both ignored it could bias an estimate by a tenth of its standard error."""
        return self.strength > 0.1 / max(self.rows, 1) ** 0.5

    def keys(self, features: Features) -> Array:
        if [axis.view for axis in self.axes] == ["category"]:  # its codes are hashes already
            return features.column(self.axes[0].source)
        pairs = zip(self.axes, self.edges, strict=True)
        return hashed([labels_on(axis, features.column(axis.source), edges) for axis, edges in pairs])

    def heights(self, features: Features) -> Array | np.float32:
        return np.float32(1) if self.slope is None else slope_of(features.column(self.slope), self.scaling)

    def predict(self, features: Features) -> Array:
        """Targets × rows, or groups × targets × rows for a contrast."""
        if not self.index.size:
            return np.zeros((len(self.prior), len(features)), np.float32)
        cells = self.index.find(self.keys(features))
        effects = self.sums[:, cells] / (self.weights[:, cells] + self.prior)
        effects = np.where(cells >= 0, effects, 0).astype(np.float32) * self.heights(features)
        return effects if self.contrast is None else self.contrast[:, None, None] * effects


class LevelFit:
    """One grouping's effects while they are fitted to a sample, on top of what `earlier` rows showed."""

    def __init__(self, earlier: LevelEffects, features: Features, sample: Sample) -> None:
        clusters = sample.clusters
        index = KeyIndex(earlier.index.keys[: earlier.index.size].copy(), earlier.index.size)
        self._cells, self._heights = index.add(earlier.keys(features)), earlier.heights(features)
        if earlier.contrast is not None:
            self._heights = self._heights * earlier.contrast[sample.group]
        self._parts = None if clusters is None else numbered(self._cells, clusters.view(np.int64))
        sums, weights = (widened(each, index.size) for each in (earlier.sums, earlier.weights))
        self._earlier = self._now = replace(earlier, sums=sums, weights=weights, index=index)
        self._own: list[Array | float] = [0.0, 0.0]

    @property
    def effects(self) -> LevelEffects:
        return self._now

    @property
    def fit(self) -> Array:
        return self._now.effects.take(self._cells, axis=1) * self._heights

    @property
    def held_out_fit(self) -> Array:
        """As each row would be predicted without itself, or without its cluster."""
        now, own = self._now, self._own
        if self._parts is not None and isinstance(own[0], np.ndarray):
            own = [cell_sums(self._parts, np.asarray(each)).take(self._parts, axis=1) for each in own]
        sums, weights = (each.take(self._cells, axis=1) for each in (now.sums, now.weights))
        return (sums - own[0]) / (np.maximum(weights - own[1], 0) + now.prior) * self._heights

    def update(self, sample: Sample, fit: Array) -> Array:
        """Take a Newton step from `fit`, which includes the present effects. Returns the new fit."""
        earlier, others = self._earlier, fit - self.fit
        slope, curvature = sample.working(fit)
        weighted, mass = (slope + curvature * (fit - others)) * self._heights, curvature * self._heights**2
        new_sums, new_weights = (
            cell_sums(self._cells, each, earlier.index.size) for each in (weighted, mass)
        )
        sums, weights = (
            (earlier.sums + new_sums).astype(np.float32),
            (earlier.weights + new_weights).astype(np.float32),
        )
        rows = earlier.rows + len(sample)
        noise = self._noise(slope, curvature, weighted, mass, new_sums, new_weights)
        self._now = replace(
            earlier, sums=sums, weights=weights, prior=_prior(sums, weights, noise, rows), rows=rows
        )
        self._own = [weighted, mass]
        return others + self.fit

    def _noise(
        self, slope: Array, curvature: Array, weighted: Array, mass: Array, sums: Array, weights: Array
    ) -> Array:
        """Per target, the variance of a cell's sum for each unit of its weight."""
        counted = np.count_nonzero(curvature, axis=1)
        total = (slope**2 / (curvature + 1e-12)).sum(axis=1) / np.maximum(counted, 1)
        if self._parts is not None:
            weighted, mass = cell_sums(self._parts, weighted), cell_sums(self._parts, mass)
        within = (weighted**2 / (mass + 1e-12)).sum(axis=1) - (sums**2 / (weights + 1e-12)).sum(axis=1)
        repeats = np.count_nonzero(mass, axis=1) - np.count_nonzero(weights, axis=1)
        return np.maximum((within + 30 * total) / (repeats + 30), 1e-6)[:, None]

    def result(self) -> LevelEffects:
        now = self._now
        if now.index.size <= MAX_LEVELS:
            return replace(now, index=KeyIndex(now.index.keys[: now.index.size].copy(), now.index.size))
        kept = np.argsort(-now.weights.sum(axis=0), kind="stable")[:MAX_LEVELS]
        index = KeyIndex(now.index.keys[kept], MAX_LEVELS)
        return replace(now, sums=now.sums[:, kept], weights=now.weights[:, kept], index=index)


def _prior(sums: Array, weights: Array, noise: Array, rows: int) -> Array:
    """The noise over a moment estimate of the variance between cells, less that estimate's standard error."""
    weights = weights.astype(float)
    # Each cell counts alike once it is well measured, or a few large ones would speak for all.
    credit = (weights / (weights + 4 * weights.sum(axis=1, keepdims=True) / max(rows, 1) + 1e-30)) ** 2
    credit /= credit.sum(axis=1, keepdims=True) + 1e-30
    between = (credit * (sums**2 - noise * weights) / (weights**2 + 1e-30)).sum(axis=1, keepdims=True)
    error = noise * np.sqrt(2 * ((credit / (weights + 1e-30)) ** 2).sum(axis=1, keepdims=True))
    return noise / np.maximum(between - error, noise / _NO_EFFECT)


def backfit(fits: list[LevelFit], sample: Sample, fit: Array, sweeps: int) -> Array:
    """Update each grouping in turn, so that none keeps what belongs to another. Returns the new fit."""
    for _ in range(sweeps if len(fits) > 1 or sample.logistic else 1):
        for each in fits:
            fit = each.update(sample, fit)
    return fit
