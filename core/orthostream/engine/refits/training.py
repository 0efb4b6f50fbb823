"""Learning a model's nuisances on folds of rows, and predicting each row by a fold that never saw it."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from orthostream.data.observations import Rows
from orthostream.engine.refits.pilot import learn_following, less_effect
from orthostream.errors import SpecError
from orthostream.learners.axes import numbered
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import LEARNERS, Constant, Predictor, Regress, learn
from orthostream.learners.sample import Learner
from orthostream.models.arms import ArmModel
from orthostream.models.base import Model, Nuisances, Predicts
from orthostream.numerics.arrays import Array
from orthostream.numerics.keys import KeyIndex
from orthostream.optim.newton import solve
from orthostream.spec import nearest

Predictors = dict[str, Predicts]
GivenNuisances = Mapping[str, Callable[[dict[str, Array]], object]]
Work = Callable[[], None]
CLUSTER_FOLDS = 3  # each keeps a model for the stream's whole life, so there are fewer
_WORTH_A_THREAD = 1500
_ROUGH_ROWS, _ROUGH_VALUES = 2_048, 300
_PILOT_TOLERANCE = (
    1.0  # in standard errors, of the last step, which leaves an error of about its square over √n
)


@dataclass
class Fold:
    """Shuffled rows to learn from, and what has been learned."""

    rows: Rows
    shared_features: Features
    places: Array | None  # of its rows among those, unless it has them all
    theta: Array
    predictors: Predictors
    number: int  # among the folds, which seeds its learners

    @property
    def features(self) -> Features:
        """Copied at each use, so that only the folds being worked on take memory."""
        return self.shared_features if self.places is None else self.shared_features.take(self.places)

    def rough(self) -> "Fold":
        """Its first rows: enough of them for every outcome and treatment to vary, however rare."""
        columns = np.vstack([self.rows.y, self.rows.d])
        varied = np.cumsum(
            (columns != np.median(np.nan_to_num(columns), axis=1, keepdims=True)) & ~np.isnan(columns), axis=1
        )
        count = max(_ROUGH_ROWS, int(np.searchsorted(varied.min(axis=0), _ROUGH_VALUES)))
        places = np.arange(len(self.rows)) if self.places is None else self.places
        return replace(self, rows=self.rows.take(slice(count)), places=places[:count])


@dataclass
class Trainer:
    model: Model
    learner: Learner
    given: GivenNuisances

    @property
    def measures_bias(self) -> bool:
        """Known probabilities leave none, and nuisances that the user supplies are taken as they are."""
        model = self.model
        learns = model.layout.covariates.stop > 0 and not self.given
        return learns and not model.spec.randomised and model.spec.gradient != "plain"

    @property
    def searches(self) -> bool:
        return self.learner is LEARNERS["auto"] and not self.given

    def predict(self, predictors: Predictors, rows: Rows, features: Features) -> Nuisances:
        g = self.model.predict(predictors, rows, features)
        layout = self.model.layout
        for name, function in self.given.items():
            columns = {
                column.name: rows.values[:, at] for at, column in enumerate(layout.columns[layout.covariates])
            }
            by_arm = (layout.arms,) if name == "outcome" and isinstance(self.model, ArmModel) else ()
            g[name] = np.asarray(function(columns), float).reshape(*by_arm, -1, len(rows))
        return g

    def predict_by_fold(
        self, folds: list[Predictors], fold_of: Array, rows: Rows, features: Features
    ) -> Nuisances:
        if len(folds) == 1:
            return self.predict(folds[0], rows, features)
        g: Nuisances = {}
        for fold, predictors in enumerate(folds):
            own = np.flatnonzero(fold_of == fold)
            if len(own):
                for name, values in self.predict(predictors, rows.take(own), features.take(own)).items():
                    g.setdefault(name, np.empty((*values.shape[:-1], len(rows))))[..., own] = values
        return g

    def fit(self, folds: list[Fold], learner: Learner) -> None:
        """From scratch, in as many rounds as the model needs."""
        model = self.model
        if model.quick_rounds > 1:  # all but the last only have to get near, which a few rows can do
            few = [fold.rough() for fold in folds]
            for _ in range(model.quick_rounds - 1):
                self._round(few, LEARNERS["linear"], solves=True)
            for fold, rough in zip(folds, few, strict=True):
                fold.theta, fold.predictors = rough.theta, rough.predictors
        learners = [LEARNERS["linear"]] * min(model.quick_rounds, 1) + [learner] * model.rounds
        for turn, learner in enumerate(learners, start=1):
            self._round(folds, learner, solves=turn < len(learners))

    def _round(self, folds: list[Fold], learner: Learner, solves: bool) -> None:
        """Learn each fold's nuisances at its θ, and then perhaps its θ with those nuisances."""
        model, threads = self.model, len(folds[0].rows) >= _WORTH_A_THREAD

        def move_theta(fold: Fold) -> None:
            g = self.predict(fold.predictors, fold.rows, fold.features)
            scores = partial(model.summed_scores, fold.rows, g, pilot=True)
            fold.theta = solve(scores, fold.theta, model.linear, model.bound, _PILOT_TOLERANCE).theta

        in_parallel([job for fold in folds for job in self._jobs(fold, learner, {}, 0)], threads)
        if solves and not model.builds_up:
            in_parallel([partial(move_theta, fold) for fold in folds], threads)

    def continuing(self, folds: list[Fold], end: int) -> list[Work]:
        """The work of training each fold's models on."""
        return [job for fold in folds for job in self._jobs(fold, self.learner, fold.predictors, end)]

    def _jobs(self, fold: Fold, learner: Learner, earlier: Predictors, end: int) -> list[Work]:
        """Each job puts one nuisance into `fold.predictors`."""
        depends = fold.predictors and self.model.rounds > 1
        g = self.predict(fold.predictors, fold.rows, fold.features) if depends else None
        tasks = self.model.weighted_tasks(fold.rows, g, fold.theta)
        regressions = {name: task for name, task in tasks.items() if isinstance(task, Regress)}
        self._check_given([name for name, task in regressions.items() if task.inputs is None])
        is_new_round = self.model.builds_up and not earlier
        kept = {name: p for name, p in fold.predictors.items() if is_new_round and name in regressions}
        # Placeholders fix the order, whichever thread finishes first.
        fold.predictors = {
            name: Constant(np.zeros(0) if name in regressions else np.asarray(task))
            for name, task in tasks.items()
            if name not in self.given
        } | kept

        def job(place: int, name: str) -> None:
            previous = earlier.get(name)
            assert previous is None or isinstance(previous, Predictor)
            rng = np.random.default_rng([self.model.spec.seed, end, fold.number, place])
            task, slopes, features = regressions[name], previous.slopes if previous else None, fold.features
            if cause := followers.get(name):
                explained = fold.predictors[cause].predict(features)
                fold.predictors[name] = learn_following(
                    task, regressions[cause], explained, features, learner, rng
                )
                return
            if slopes is not None and task.follows:
                task = less_effect(task, regressions[task.follows], slopes)
            fold.predictors[name] = replace(learn(task, features, learner, previous, rng), slopes=slopes)

        def in_turn() -> None:
            for name in sorted(jobs, key=followers.__contains__):
                jobs[name]()

        starts = not earlier and not self.given and fold.shared_features.catalogue is not None
        followers = {name: task.follows for name, task in regressions.items() if task.follows and starts}
        jobs = {
            name: partial(job, place, name)
            for place, name in enumerate(regressions)
            if name not in self.given and name not in kept
        }
        return [in_turn] if followers else list(jobs.values())

    def _check_given(self, learnable: list[str]) -> None:
        for name in self.given.keys() - set(learnable):
            raise SpecError(f"nuisances: this model has no {name!r} to replace; {nearest(name, learnable)}")


def learns_confounding(model: Model) -> bool:
    return not model.spec.randomised and model.layout.covariates.stop > 0


def leans_on_nuisances(model: Model) -> bool:
    """With known probabilities, or nothing to adjust for, any nuisance gives a valid linear score."""
    return not model.linear or learns_confounding(model)


def in_parallel(work: list[Work], threads: bool = True) -> None:
    def quietly(job: Work) -> None:
        with np.errstate(all="ignore"):  # the caller's setting does not reach other threads
            job()

    if not threads or len(work) < 2:
        for job in work:
            job()
        return
    with ThreadPoolExecutor(min(1 + (os.cpu_count() or 1), 8)) as pool:
        list(pool.map(quietly, work))


def adjusts_for_clusters(rows: Rows) -> bool:
    """Whether a covariate names the cluster, and treatment varies within clusters.

    Each cluster's level must then be learned from its own other rows, so folds go by row.
    """
    layout = rows.layout
    if rows.clusters is None or layout.spec.randomised:
        return False
    cluster = KeyIndex().add(rows.clusters)
    assigned = rows.assigned[0] - rows.assigned[0].mean()
    if np.bincount(cluster, assigned) ** 2 @ (1 / np.bincount(cluster)) > 0.9 * assigned @ assigned:
        return False
    for at, column in enumerate(layout.columns[layout.covariates]):
        if column.kind != "number" or column.name == layout.spec.cluster:
            level = numbered(rows.values[:, at].copy().view(np.int64))
            if level.max() == cluster.max() and np.array_equal(level, cluster):
                return True
    return False


def cluster_folds(rows: Rows) -> Array:
    """By a hash of the cluster, or of a unit with several rows, so that no model scores one that it has seen."""
    if rows.layout.fold_key is None:
        return np.zeros(len(rows), np.int64)
    bits = rows.values[:, rows.layout.fold_key].copy().view(np.uint64) + np.uint64(rows.layout.spec.seed)
    return ((bits * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)).astype(np.int64) % CLUSTER_FOLDS
