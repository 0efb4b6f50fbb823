"""The bias check's regression of both sides' residuals on the covariates, in three ever finer stages."""

from typing import NamedTuple

import numpy as np

from orthostream.engine.refits import dictionary
from orthostream.engine.refits.projection import Projection
from orthostream.learners.axes import Grouping, numbered
from orthostream.learners.encoder import Features
from orthostream.learners.grouped import salience
from orthostream.learners.predictor import Predictor
from orthostream.learners.screening import Screen, cell_sums, mixed, normal_score
from orthostream.numerics.arrays import Array

# More than a learner can afford: here a false find costs a little width, and a miss is a bias.
_FALSE_FINDS = 1.0
_ROWS_PER_FINER_CELL = 50
_MOST_INFLATION = 1e4


class Stage(NamedTuple):
    errors: Array  # outcomes × rows: the part of their residuals that the covariates explain
    slopes: Array  # outcomes × assignments: the part that the assignment's residuals explain
    inflation: float  # the variance inflation factor


class StagedRegression:
    """`outcomes` and `assigned` are residuals, as series × rows."""

    def __init__(self, outcomes: Array, assigned: Array, weight: Array) -> None:
        self._assigned, self._weight = assigned, weight / weight.mean()
        # What follows the assignment is its effect, and would only be noise to the search.
        self._effects = self._slopes(assigned, outcomes)
        self._outcomes = outcomes - self._effects @ assigned
        self.taken: list[Stage] = []
        self.known: list[Grouping] = []  # to the learners
        self.found: list[Grouping] = []  # by the search

    def take(
        self, features: Features, predictors: list[Predictor], fits: Array, seed: int, leads: bool
    ) -> None:
        """`fits` are the predictors' first targets. If this `leads`, the first of them is its first outcome."""
        catalogue, places, rng = features.catalogue, features.places, np.random.default_rng(seed)
        assert catalogue
        series = np.concatenate([self._outcomes, self._assigned])
        scale = series.std(axis=1, keepdims=True) + 1e-150
        clusters = None if catalogue.clusters is None else numbered(catalogue.clusters[places].view(np.int64))
        # Where whole clusters are assigned, each regressor uses up a cluster rather than a row.
        whole = clusters is not None and self._between(clusters)[1] > 0.9
        draws = int(clusters.max()) + 1 if clusters is not None and whole else len(places)
        projection = Projection(
            series / scale, dictionary.columns(features, predictors, fits, draws), self._weight
        )

        def add(groupings: list[Grouping]) -> None:
            for grouping in groupings:
                # Bins that are just fine enough to show a pattern are too coarse to remove it.
                cells = catalogue.cells(grouping.finer(2), places)
                if cells.max() * _ROWS_PER_FINER_CELL > len(places) and grouping.finer(2) != grouping:
                    cells = catalogue.cells(grouping, places)
                projection.add(cells, catalogue.slope(grouping.slope, places))

        self.known = dictionary.known_groupings(features, predictors)
        add(self.known)
        if clusters is not None and self._needs_cluster_means(clusters):
            projection.add(clusters)
        self._record(projection.settle() * scale)

        sides = np.array([mixed(side, rng) for side in np.split(projection.left, [len(self._outcomes)])])
        screen = Screen(catalogue, places, sides * self._weight, self._weight, _FALSE_FINDS)
        self.found = screen.singles()
        leading = self.known + self.found
        self.found += screen.crossed(leading, salience(features, fits, sides, leading, rng))
        add(self.found)
        fine = np.zeros(len(places), np.int64)
        if len(features.matrix) and predictors:
            bends = dictionary.Bends(features, predictors, fits[0])
            surface = bends.surface(self._outcomes[0] if leads and not whole else None, self._weight, rng)
            projection.add(dictionary.even_bins(bends.index(), draws))
            projection.add(dictionary.even_bins(surface, draws))
            fine = bends.fine_cells(surface, draws)
        self._record(projection.settle() * scale)

        projection.add(fine)
        self._record(projection.settle() * scale)

    def _between(self, clusters: Array) -> Array:
        """The share of the first outcome's variance, and of the first assignment's, that lies between clusters."""
        series = np.array([self._outcomes[0], self._assigned[0]])
        return (
            cell_sums(clusters, series) ** 2
            @ (1 / np.bincount(clusters))
            / ((series**2).sum(axis=1) + 1e-300)
        )

    def _needs_cluster_means(self, clusters: Array) -> bool:
        """Whether clusters differ on both sides by more than chance, while the assignment also varies within them.

        A few dozen clusters cannot teach what their own covariates do, but a mean for each removes it.
        """
        sizes, between = np.bincount(clusters), self._between(clusters)
        clear = normal_score(between * len(clusters) / len(sizes), np.array(len(sizes))) > 3
        # Where they are many and small, they can be learned from, and their means would cost much.
        return bool(clear.all() and between[1] < 0.8 and len(sizes) < max(len(clusters) / 10, 200))

    def _slopes(self, instruments: Array, series: Array) -> Array:
        """Of each series on the assignment's residuals, as far as `instruments` show them."""
        sizes = np.sqrt(self._assigned**2 @ self._weight)[:, None] + 1e-150
        weighted = instruments * self._weight / sizes
        gram = weighted @ self._assigned.T / sizes.T + np.eye(len(sizes)) / _MOST_INFLATION
        return (np.linalg.solve(gram, weighted @ series.T) / sizes).T

    def _record(self, left: Array) -> None:
        """By Frisch, Waugh and Lovell: the regression's fit, with the assignment's residuals among the regressors."""
        unexplained, assigned = np.split(left, [len(self._outcomes)])
        slopes = self._slopes(assigned, unexplained)
        errors = self._outcomes - unexplained - slopes @ (self._assigned - assigned)
        before, after = self._assigned**2 @ self._weight, assigned**2 @ self._weight
        inflation = float(np.max(before / (after + before / _MOST_INFLATION + 1e-300)))
        self.taken.append(Stage(errors, slopes + self._effects, inflation))
