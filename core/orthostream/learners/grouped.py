"""A first fit to observational rows: a regressor, and effects for the groupings that it leaves unexplained."""

import numpy as np

from orthostream.learners.axes import Grouping
from orthostream.learners.blend import Blend
from orthostream.learners.encoder import Features
from orthostream.learners.levels import LevelEffects, LevelFit, backfit
from orthostream.learners.sample import Learner, Regressor, Sample
from orthostream.learners.screening import Screen, mixed
from orthostream.learners.search import strongest_pairs
from orthostream.numerics.arrays import Array

_FALSE_FINDS = 0.2
_FEWEST_TO_SCREEN = 50
_WORTH_A_SECOND_FIT = 0.04  # the variance between the cells of a late find, relative to the noise
_ALL_CROSSED = 24  # with more covariates than this, a search may not reach every pair


def fit_with_groupings(
    sample: Sample, features: Features, learner: Learner, rng: np.random.Generator
) -> tuple[Regressor, list[LevelFit]]:
    """Categories and calendars go first, since a regressor would spend itself on imitating them."""
    catalogue, fits = features.catalogue, dict[Grouping, LevelFit]()
    assert catalogue
    if len(sample) < _FEWEST_TO_SCREEN:
        return learner(sample, rng), []

    def screen(fit: Array) -> Screen:
        slope, curvature = sample.working(fit)
        series = np.array([slope[0], mixed(slope[1:], rng)])
        return Screen(catalogue, features.places, series, curvature.mean(axis=0), _FALSE_FINDS)

    def refitted(found: list[Grouping], fit: Array, sweeps: int) -> Array:
        for grouping in found:
            if grouping not in fits:
                effects = LevelEffects.start(grouping, features, len(sample.y))
                fits[grouping] = LevelFit(effects, features, sample)
        return backfit(list(fits.values()), sample, fit, sweeps)

    def with_effects(regressor: Regressor, own: Sample) -> Array:
        return sum((each.fit for each in fits.values()), sample.own(regressor.predict(own.x)))

    def held_out(own: Sample) -> Sample:
        """A regressor that started from effects fitted to the row itself would find too little left to learn."""
        return own.starting_from(sum((each.held_out_fit for each in fits.values()), sample.offset))

    def fit_levels_first() -> None:
        numbers = sample.with_features(~features.of_categories)
        for _ in range(2):
            fit = with_effects(Blend.fit(held_out(numbers), rng, searches=False, network=False), numbers)
            refitted(screen(fit).singles(numbers=False), fit, sweeps=2)
            if not fits:
                break

    def fit_the_rest() -> tuple[Regressor, list[Grouping]]:
        regressor = learner(held_out(sample), rng)
        fit = refitted([], with_effects(regressor, sample), sweeps=1)
        search, left = screen(fit), sample.working(fit)[0][:1]
        found = search.singles()
        known = [*fits, *found]
        found += search.crossed(known, salience(features, np.nan_to_num(sample.y), left, known, rng))
        new = [grouping for grouping in found if grouping not in fits]
        if fits or found:
            refitted(found, fit, sweeps=3)
        return regressor, new

    if any(axis.view not in ("bins", "value") for axis in catalogue.axes):
        fit_levels_first()
    regressor, new = fit_the_rest()
    # Only now has it shown that some number is a code, or that some cells matter. They too must go first.
    if any(grouping.exact and fits[grouping].effects.strength > _WORTH_A_SECOND_FIT for grouping in new):
        for grouping in [grouping for grouping in fits if not grouping.exact]:
            del fits[grouping]
        fit_levels_first()
        regressor, _ = fit_the_rest()
    return regressor, list(fits.values())


def salience(
    features: Features, targets: Array, residuals: Array, known: list[Grouping], rng: np.random.Generator
) -> Array:
    """How likely each covariate is to take part in an interaction. Chance orders those that nothing points to."""
    assert features.catalogue
    ranks = np.zeros(len(features.catalogue.categorical))
    np.maximum.at(ranks, features.encoder.sources, features.correlations(targets))
    # A category's or a date's cells may matter though the column alone shows nothing.
    ranks[[axis.source for axis in features.catalogue.axes if axis.view in ("category", "weekday")]] += 0.1
    ranks[[axis.source for grouping in known for axis in grouping.axes]] += 0.2
    if len(ranks) > _ALL_CROSSED and len(origins := features.encoder.sources):
        for residual in residuals[residuals.any(axis=1)]:
            ranks[origins[strongest_pairs(features.matrix[-len(origins) :], residual, 2).ravel()]] += 0.3
    return ranks + 0.03 * rng.random(len(ranks))
