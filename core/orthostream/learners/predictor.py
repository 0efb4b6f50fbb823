"""From what a model asks to have learned to something that predicts it, in the user's units."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from orthostream.learners.axes import Axis, Grouping
from orthostream.learners.blend import Blend
from orthostream.learners.encoder import Features, on_grid
from orthostream.learners.fourier import Fourier
from orthostream.learners.grouped import fit_with_groupings
from orthostream.learners.levels import LevelEffects, LevelFit, backfit
from orthostream.learners.sample import MAX_LOGIT, Learner, Regressor, Sample, columns_of, sigmoid
from orthostream.learners.terms import FALL, RISE, as_terms
from orthostream.learners.trees import Trees
from orthostream.numerics.arrays import Array
from orthostream.numerics.scaling import plausible_range, tail_limits
from orthostream.storage import stored

_LOGITS = np.linspace(-MAX_LOGIT, MAX_LOGIT, 151)
_SLACK = 2.5  # log likelihood that a bound may cost on the training rows, which flatter the tails
_MOST_GROUPINGS, _MOST_CONTRASTED = 64, 3
_UNLIMITED = np.array([-np.inf, np.inf], np.float32)[:, None, None]
LEARNERS: dict[str, Learner] = {
    "auto": partial(Blend.fit, searches=True, network=True),
    "linear": partial(Blend.fit, searches=False, network=False),
    "network": partial(Blend.fit, searches=False, network=True),
    "rff": Fourier.fit,
    "trees": Trees.fit,
}


@dataclass
class Regress:
    """Learn the mean of `targets` (targets × rows) given the covariates.

    A NaN target is missing: that row teaches nothing about it, and has a residual of 0.
    """

    targets: Array
    logistic: bool = False  # the targets are 0 or 1
    by: Array | None = None  # learn a mean within each of `groups` groups
    groups: int = 1
    weight: Array | None = None
    inputs: Array | None = None  # standardised columns to condition on besides the covariates
    audited: bool = (
        True  # false if the inputs are not the rows' own, so that predictions do not meet the targets
    )
    follows: str | None = None  # the task whose targets cause these, in a straight line (`Predictor.slopes`)


@stored("constant")
@dataclass
class Constant:
    """A nuisance that does not depend on the covariates."""

    value: Array

    def predict(self, features: Features) -> Array:
        return np.broadcast_to(self.value[..., None], (*self.value.shape, len(features)))


@stored("predictor")
@dataclass
class Predictor:
    regressor: Regressor
    levels: list[LevelEffects]
    centre: Array
    scale: Array
    grouped: bool
    width: int  # the encoder may have gained features since
    seen: int
    bounds: Array | None = None  # on a logit, for whoever divides by its probability
    # It predicts its targets less these multiples of those that they follow, whose prediction must be added.
    slopes: Array | None = None
    reach: Array | None = None  # 2 × features × 1: about the range of the values that it has learned from

    def predict(self, features: Features) -> Array:
        """Targets × rows, or groups × targets × rows if the task had groups."""
        x = features.matrix[: self.width]
        heads = self.regressor.predict(x if self._limits is None else np.clip(x, *self._limits))
        for effects in self.levels:
            heads = heads + effects.predict(features)
        heads = heads if self.grouped else heads[0]
        if self.bounds is None:
            return heads * self.scale + self.centre
        return sigmoid(heads.astype(float))

    @cached_property
    def _limits(self) -> Array | None:
        """A straight line goes on beyond the reach. The slope after a kink does not, as few rows may have set it."""
        if self.reach is None or not isinstance(self.regressor, Blend):
            return None
        terms = as_terms(self.regressor.terms)
        kinked = [factor.feature for term in terms for factor in term if factor.shape in (RISE, FALL)]
        limits = np.broadcast_to(_UNLIMITED, self.reach.shape).copy()
        limits[:, kinked] = self.reach[:, kinked]
        return limits if kinked else None

    def without(self, groupings: list[Grouping]) -> "Predictor":
        return replace(self, levels=[each for each in self.levels if each.grouping not in groupings])

    def simplified(self) -> "Predictor":
        """Without the parts of `auto` that can only approximate a function: its network, and effects of bins."""
        if not isinstance(self.regressor, Blend) or not self.regressor.searches:
            return self
        exact = [each for each in self.levels if each.grouping.exact]
        return replace(self, regressor=replace(self.regressor, network=None), levels=exact)


def learn(
    task: Regress, features: Features, learner: Learner, previous: Predictor | None, rng: np.random.Generator
) -> Predictor:
    """Fit from scratch, or train on from `previous`. The rows are in random order."""
    if task.inputs is not None:
        features = features.led_by(task.inputs)
    targets, count = _tamed(task, features.catalogue is not None), task.targets.shape[1]
    weight = np.ones(count) if task.weight is None else task.weight / (task.weight.mean() + 1e-300)
    centre, scale = _standardisation(targets, weight, task.logistic)
    if previous is not None and np.any(scale > 30 * previous.scale):
        previous = None  # a target has come to life, or changed beyond recognition
    if previous is not None:
        centre, scale = previous.centre, previous.scale
    y = on_grid((targets - centre) / scale).astype(np.float32, order="C")
    group = np.zeros(count, np.int64) if task.by is None else task.by
    offset = np.zeros(targets.shape, np.float32)
    sample = Sample(features.matrix, y, weight.astype(np.float32), offset, group, task.groups, task.logistic)
    sample.thorough = features.catalogue is not None
    sample.clusters = features.clusters
    searches = features.catalogue is not None and learner is LEARNERS["auto"]
    if previous is None and searches:
        regressor, fits = fit_with_groupings(sample, features, learner, rng)
    else:
        regressor, fits = _fit_on(sample, features, learner, previous, searches, rng)
    if searches and task.by is not None:
        fits += _contrasts(regressor, fits, sample, features)
    bounds = None
    if task.logistic:
        some = slice(20_000)
        logits = regressor.predict(columns_of(sample.x, some))[0] + sum(f.held_out_fit[:, some] for f in fits)
        slack = _SLACK * len(logits[0]) / sample.take(some).effective_size(logits)
        bounds = _logit_bounds(logits, y[:, some], slack)
    levels = [each.result() for each in fits]
    if searches:
        levels = sorted((each for each in levels if each.matters), key=lambda each: -each.strength)[
            :_MOST_GROUPINGS
        ]
    seen = count + (previous.seen if previous else 0)
    predictor = Predictor(regressor, levels, centre, scale, task.by is not None, len(sample.x), seen, bounds)
    if sample.thorough:
        predictor.reach = _reach(sample.x, previous.reach if previous else None)
        if task.inputs is not None:  # a model asks what other doses would do, and judges those itself
            predictor.reach[:, : len(task.inputs)] = _UNLIMITED
    return predictor


def _reach(x: Array, earlier: Array | None) -> Array:
    """Beyond the values seen: far if they thin out, as amounts do, and hardly if they stop, as dates do."""
    ends = np.array([x.min(axis=1), x.max(axis=1)])
    inner = np.quantile(x[:, :2000], [0.005, 0.995], axis=1, method="nearest")
    reach = (ends + 5 * (ends - inner)).astype(np.float32)[..., None]
    if earlier is not None:
        own = reach[:, : earlier.shape[1]]
        own[:] = np.minimum(own[0], earlier[0]), np.maximum(own[1], earlier[1])
    return reach


def _fit_on(
    sample: Sample,
    features: Features,
    learner: Learner,
    previous: Predictor | None,
    searches: bool,
    rng: np.random.Generator,
) -> tuple[Regressor, list[LevelFit]]:
    """The regressor, and then the effects of large categories or of the groupings that the bias check suggests."""
    earlier = previous.levels if previous else []
    levels = {each.grouping: each for each in earlier if each.contrast is None}
    contrasts = [each for each in earlier if each.contrast is not None]
    wanted = [Grouping((Axis(source, "category"),)) for source in features.encoder.crowded]
    for grouping in features.catalogue.suggested if searches and features.catalogue else wanted:
        if grouping not in levels:
            levels[grouping] = LevelEffects.start(grouping, features, len(sample.y))
    fits = [LevelFit(each, features, sample) for each in (*levels.values(), *contrasts)]
    offset = sample.starting_from(sum((each.fit for each in fits), sample.offset))
    regressor = previous.regressor.continued(offset, previous.seen, rng) if previous else learner(offset, rng)
    if fits:
        sweeps = 3 if features.catalogue else 1
        backfit(fits, sample, offset.offset + sample.own(regressor.predict(sample.x)), sweeps)
    return regressor, fits


def _contrasts(
    regressor: Regressor, fits: list[LevelFit], sample: Sample, features: Features
) -> list[LevelFit]:
    """For the strongest groupings, how the groups differ by cell, as an arm's effect may from shop to shop."""
    had = {each.effects.identity for each in fits}
    plain = [each.effects for each in fits if each.effects.matters and each.effects.contrast is None]
    lacking = (
        [each for each in effects.contrasts(sample) if each.identity not in had]
        for effects in sorted(plain, key=lambda each: -each.strength)
    )
    new = [
        LevelFit(each, features, sample)
        for some in islice(filter(None, lacking), _MOST_CONTRASTED)
        for each in some
    ]
    if not new:
        return []
    fit = sum((each.fit for each in fits), sample.own(regressor.predict(sample.x)))
    fit = backfit(new, sample, fit, 1)
    if any(each.effects.matters for each in new):
        backfit(fits + new, sample, fit, 2)
    return new


def _logit_bounds(logits: Array, y: Array, slack: float) -> Array:
    """Per target, the tightest limits that cost almost no likelihood, as 2 × targets × 1.

    A fitted logit runs on in the tails where the true one levels off, and wild weights ruin the variance.
    """
    cells = np.rint((np.clip(logits, -MAX_LOGIT, MAX_LOGIT) + MAX_LOGIT) * 5).astype(int)
    rows, ones = (
        np.array([np.bincount(own, each, len(_LOGITS)) for own, each in zip(cells, counted, strict=True)])
        for counted in (~np.isnan(y), np.nan_to_num(y))
    )
    losses = rows[:, :, None] * np.logaddexp(0, _LOGITS) - ones[:, :, None] * _LOGITS  # cells × logits
    extra = losses - np.diagonal(losses, 0, 1, 2)[:, :, None]
    raised, lowered = np.triu(extra).sum(axis=1), np.tril(extra).sum(axis=1)
    low = np.where(raised <= raised.min(axis=1, keepdims=True) + slack, _LOGITS, -np.inf).max(axis=1)
    high = np.where(lowered <= lowered.min(axis=1, keepdims=True) + slack, _LOGITS, np.inf).min(axis=1)
    return np.sort([low, high], axis=0)[..., None]


def residuals(task: Regress, predicted: Array) -> Array:
    """Targets × rows: what `predicted` leaves of each row's own targets."""
    if task.by is not None:
        predicted = np.take_along_axis(predicted, task.by[None, None], axis=0)[0]
    return np.where(np.isnan(task.targets), 0, _tamed(task, True) - predicted)


def held_out_losses(task: Regress, predicted: Array) -> Array:
    """The squared error of `predicted` and that of the targets' own mean in each group, as 2 × targets."""
    targets = _tamed(task, True)
    weight = np.ones(targets.shape[1]) if task.weight is None else task.weight + 1e-300
    left = np.where(np.isnan(targets), np.nan, residuals(task, predicted))
    by = np.zeros(len(weight), np.int64) if task.by is None else task.by
    means = np.hstack([_means(targets, weight * (by == group)) for group in range(task.groups)])
    about_mean = targets - means[:, by]
    return np.array([_means(left**2, weight)[:, 0], _means(about_mean**2, weight)[:, 0]])


def _means(values: Array, weight: Array) -> Array:
    """Each target's weighted mean over the rows that have it, as a column. With no such row it is 0."""
    means = values @ weight / (weight.sum() + 1e-300)
    for target in np.flatnonzero(np.isnan(means)):
        known = ~np.isnan(values[target])
        means[target] = values[target, known] @ weight[known] / (weight[known].sum() + 1e-300)
    return means[:, None]


def _tamed(task: Regress, keeps_tails: bool) -> Array:
    """The targets without absurd values, which would spoil the predictions for every other row.

    A heavy tail is only noise to a randomised test, but elsewhere it may be a confounder's work.
    """
    if task.logistic or task.weight is not None:  # a working response is large where its weight is small
        return task.targets
    known = [row[: np.searchsorted(row, np.nan)] for row in np.sort(task.targets, axis=1)]
    limits = np.array(
        [(tail_limits if keeps_tails else plausible_range)(row) if len(row) else (0, 0) for row in known]
    )
    return np.clip(task.targets, limits[:, :1], limits[:, 1:])


def _standardisation(targets: Array, weight: Array, logistic: bool) -> tuple[Array, Array]:
    if logistic:
        return np.zeros((len(targets), 1)), np.ones((len(targets), 1))
    centre = _means(targets, weight)
    scale = np.sqrt(_means((targets - centre) ** 2, weight))
    return centre, np.maximum(scale, 1e-13 * np.abs(centre) + 1e-150)


def scikit_learner(estimators: object) -> Learner:
    from orthostream.learners.scikit import Scikit

    listed = list(estimators) if isinstance(estimators, list | tuple) else [estimators]
    return partial(Scikit.fit, estimators=listed)
