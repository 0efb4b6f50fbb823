"""The bias check's regression of both sides' residuals on what the learners used, and then on more."""

from typing import NamedTuple

import numpy as np

from orthostream.engine.refits import dictionary
from orthostream.engine.refits.projection import Projection
from orthostream.engine.refits.variation import Variation, slope_variation
from orthostream.inference.allowance import direction
from orthostream.learners.axes import Grouping, numbered
from orthostream.learners.encoder import Features
from orthostream.learners.grouped import salience
from orthostream.learners.predictor import Predictor
from orthostream.learners.screening import Screen, cell_sums, mixed, normal_score
from orthostream.numerics.arrays import Array
from orthostream.numerics.scaling import standardised

# More than a learner can afford: here a false find costs a little width, and a miss is a bias.
_FALSE_FINDS = 1.0
_ROWS_PER_FINER_CELL = 20
_AMPLE = 1000  # with fewer rows or assigned clusters, a false find costs more, and the search is warier
_CONTESTED_SHARE, _CLEAR_PULL = 1 / 3, 2.5  # the latter in multiples of its noise
_ERROR_PER_DISAGREEMENT = 4.0  # the folds share most of their rows, and so most of their errors
_ROUTINE_BLOCKS, _ROUTINE_ROWS = 3, 16_000
_PASSES = {False: 24_000_000, True: 2_000_000}  # of a search of pairs, by whether it is routine
_MOST_INFLATION = 1e4


class Residuals(NamedTuple):
    """Each is series × rows."""

    outcomes: Array
    assigned: Array

    def take(self, outcomes: list[int], rows: slice | Array) -> "Residuals":
        return Residuals(self.outcomes[outcomes][:, rows], self.assigned[:, rows])


class SideFits(NamedTuple):
    """What the learners made of the two sides."""

    predictors: list[Predictor]  # of one fold
    fits: Array  # their first targets
    own_folds: Array  # the same by each row's own fold, where that can be a regressor
    modifiers: Array  # if each arm has its own mean: the held-out fits along which its errors may differ
    leads: bool  # the first predictor is of the regression's first outcome
    approximate: bool  # networks and bins, which can only approximate a function, matter to the estimate
    cross_fitted: bool  # the predictors have learned from most of these rows
    disagreement: Array  # per row, between the folds that were cross-fitted

    def take(self, outcomes: list[int], rows: slice | Array) -> "SideFits":
        return self._replace(
            fits=self.fits[:, rows],
            own_folds=self.own_folds[:, rows],
            modifiers=self.modifiers[:, rows],
            leads=self.leads and outcomes[0] == 0,
            disagreement=self.disagreement[rows],
        )


class Stage(NamedTuple):
    """What one part of the regression adds to the fit of those before it."""

    errors: Array  # outcomes × rows: the part of their residuals that the covariates explain
    slopes: Array  # outcomes × assignments × (rows or 1): the part that the assignment's residuals explain
    variance: float = 0.0  # of its change in the slopes, as a share of their sampling variance


class StagedRegression:
    def __init__(self, scored: Residuals, start: Residuals, weight: Array) -> None:
        """It regresses `start`, and its errors are those of the nuisances that left `scored`."""
        outcomes, assigned = scored
        self._assigned, self._weight = assigned, weight / weight.mean()
        # What follows the assignment is its effect, and would only be noise to the search.
        self._effects = self._slopes(assigned, outcomes)
        self._outcomes = outcomes - self._effects @ assigned
        self._start = np.concatenate([start.outcomes - self._effects @ start.assigned, start.assigned])
        self._last_assigned, self._unexplained = assigned, self._outcomes
        self._fit = Stage(np.zeros(()), -self._effects[..., None])  # so far, beyond those effects
        self.taken: dict[str, Stage] = {}  # by the names in `CHANGES`
        self.known: list[Grouping] = []  # to the learners
        self.found: list[Grouping] = []  # by the search

    def take(self, features: Features, learned: SideFits, seed: int) -> None:
        catalogue, places, rng = features.catalogue, features.places, np.random.default_rng(seed)
        assert catalogue
        predictors, fits = learned.predictors, learned.fits
        scale = self._start.std(axis=1, keepdims=True) + 1e-150
        clusters = None if features.clusters is None else numbered(features.clusters.view(np.int64))
        # Where whole clusters are assigned, each regressor uses up a cluster rather than a row.
        whole = clusters is not None and self._between(clusters)[1] > 0.9
        draws = int(clusters.max()) + 1 if clusters is not None and whole else len(places)
        projection = Projection(
            self._start / scale, dictionary.columns(features, predictors, fits, draws), self._weight
        )

        def add(groupings: list[Grouping]) -> None:
            for grouping in groupings:
                # Bins that are just fine enough to show a pattern are too coarse to remove it.
                cells = catalogue.cells(grouping.finer(2), places)
                if cells.max() * _ROWS_PER_FINER_CELL > draws and grouping.finer(2) != grouping:
                    cells = catalogue.cells(grouping, places)
                projection.add(cells, catalogue.slope(grouping.slope, places))

        def both_sides() -> Array:
            return np.array([mixed(side, rng) for side in np.split(projection.left, [len(self._outcomes)])])

        if len(learned.own_folds):
            projection.add_columns(standardised(learned.own_folds))
        self.known = dictionary.known_groupings(features, predictors)
        add(self.known)
        if clusters is not None and self._needs_cluster_means(clusters):
            projection.add(clusters)
        self._record("known", projection.settle() * scale)
        if len(learned.modifiers):
            self._vary_slopes(projection, scale, learned.modifiers)

        # A long stream's learners have had more rows to search than the check has now. Where they need many rules,
        # though, they are blurring some boundary, and there are always more rules to find.
        lacks_terms = learned.cross_fitted or dictionary.has_many_rules(predictors)
        if lacks_terms and len(features.matrix) and draws >= _AMPLE / 3:
            projection.add_columns(
                dictionary.searched_terms(features, predictors, both_sides(), self._weight, draws)
            )
            projection.settle()
        self.found = self._search(features, learned, both_sides(), draws, rng)
        add(self.found)
        for cells in dictionary.crowded_cells(features, predictors, draws):
            projection.add(cells)
        if len(features.matrix) and predictors:
            bends = dictionary.Bends(features, predictors, fits[0])
            residual = self._outcomes[0] if learned.leads and not whole else None
            projection.add(dictionary.even_bins(bends.index(), draws))
            surface = bends.surface(residual, self._weight, rng)
            projection.add(dictionary.even_bins(surface, draws))
            if learned.approximate:
                projection.add(bends.fine_cells(surface, draws))
        self._record("searched", projection.settle() * scale)
        if learned.cross_fitted:
            errors = self._contested(learned.disagreement, dictionary.leading_columns(features, fits))
            self.taken["contested"] = Stage(errors, 0 * self._effects[..., None])

    def compare_sides(self, explained: Residuals, within_arms: bool) -> float:
        """Note how far the two sides' fits agree, and give the weaker one's strength as a share of the stronger's.

        Unless the outcomes' fits are `within_arms`, they hold the effect of the assignment's.
        """
        outcomes = explained.outcomes - (0 if within_arms else self._effects @ explained.assigned)
        fits, noises = (outcomes, explained.assigned), (self._outcomes, self._assigned)
        agreement = direction(standardised(outcomes) @ standardised(fits[1]).T / outcomes.shape[1])
        units = np.outer(noises[0].std(axis=1), 1 / (noises[1].std(axis=1) + 1e-150))
        self.taken["agreement"] = Stage(agreement * units @ self._assigned, 0 * self._effects[..., None])
        weaker, stronger = sorted(
            np.max(fit.std(axis=1) / (noise.std(axis=1) + 1e-150))
            for fit, noise in zip(fits, noises, strict=True)
        )
        return float(weaker / (stronger + 1e-150))

    def _search(
        self, features: Features, learned: SideFits, sides: Array, draws: int, rng: np.random.Generator
    ) -> list[Grouping]:
        assert features.catalogue
        # Once many blocks of this size have been searched, what is left to find is new, and matters only if strong.
        is_routine = any(p.seen > _ROUTINE_BLOCKS * len(features) for p in learned.predictors[:1])
        some = slice(_ROUTINE_ROWS if is_routine else None)
        places, weight = features.places[some], self._weight[some]
        false_finds = _FALSE_FINDS * min(draws / _AMPLE, 1)
        passes = _PASSES[is_routine]
        screen = Screen(features.catalogue, places, sides[:, some] * weight, weight, false_finds, passes)
        found = screen.singles()
        leading = self.known + found
        return found + screen.crossed(leading, salience(features, learned.fits, sides, leading, rng))

    def _contested(self, disagreement: Array, modifiers: Array) -> Array:
        """Errors that would pull the slopes as far as the rows on which the folds disagree most do.

        What the learners can only blur, they blur differently, so their errors are on those rows. An effect may
        truly differ there. So a pull counts only beyond chance and the `modifiers`, and as far as errors could go.
        """
        assigned, weight = self._last_assigned, self._weight
        is_high = disagreement > np.quantile(disagreement, 1 - _CONTESTED_SHARE)
        contrast = Projection(is_high[None] * 1.0, modifiers, weight).settle()
        sizes = assigned**2 @ weight + 1e-300
        influence = assigned * weight * contrast / sizes[:, None]
        influence *= is_high.mean() / (np.mean(contrast**2 * weight) + 1e-6)
        pulls, noise = self._unexplained @ influence.T, self._unexplained**2 @ influence.T**2
        units = np.outer(self._outcomes.std(axis=1), self._assigned.std(axis=1))
        limits = _ERROR_PER_DISAGREEMENT * (disagreement @ weight) * units / sizes
        beyond_chance = np.sqrt(np.maximum(pulls**2 - _CLEAR_PULL**2 * noise, 0))
        return (np.sign(pulls) * np.minimum(beyond_chance, limits)) @ assigned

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

    def _record(self, name: str, left: Array, variation: Variation | None = None) -> None:
        """By Frisch, Waugh and Lovell: the regression's fit, with the assignment's residuals among the regressors."""
        unexplained, assigned = np.split(left, [len(self._outcomes)])
        slopes = self._slopes(assigned, unexplained)
        errors = self._outcomes - unexplained - slopes @ (self._assigned - assigned)
        self._unexplained = unexplained - slopes @ assigned
        earlier, self._fit = self._fit, Stage(errors, slopes[..., None])
        varied, variance = variation or (0.0, self._added_variance(assigned))
        self.taken[name] = Stage(
            errors - earlier.errors, self._fit.slopes - earlier.slopes + varied, variance
        )
        self._last_assigned = assigned

    def _vary_slopes(self, projection: Projection, scale: Array, fits: Array) -> None:
        """Take out of the outcomes what the assignment explains by slopes that differ from row to row."""
        assigned, count = self._last_assigned, len(self._outcomes)
        variation = slope_variation(
            self._unexplained, assigned, fits, self._assigned - assigned, self._weight
        )
        if variation is not None:
            self._outcomes = self._outcomes - np.einsum("tan,an->tn", variation.slopes, self._assigned)
            projection.left[:count] -= np.einsum("tan,an->tn", variation.slopes, assigned) / scale[:count]
            self._record("varied", projection.settle() * scale, variation)

    def _added_variance(self, assigned: Array) -> float:
        """The rise in the variance inflation factor, scaled by the noise of the rows on which the stage has acted."""
        series = np.array([self._assigned, self._last_assigned, assigned])
        sizes = series**2 @ self._weight
        sizes += sizes[0] / _MOST_INFLATION + 1e-300
        first, earlier, now = series / sizes[..., None]  # each row's influence on a slope
        noise = self._outcomes**2 * self._weight
        usual, acted = (
            noise @ (each * self._weight).T / (each @ self._weight + 1e-300)
            for each in (first**2, (now - earlier) ** 2)
        )
        return float(
            np.max(np.maximum(sizes[0] / sizes[2] - sizes[0] / sizes[1], 0) * acted / (usual + 1e-300))
        )
