"""Learning a model's nuisances on folds of rows, and predicting each row by a fold that never saw it."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from orthostream.arrays import Array
from orthostream.errors import SpecError
from orthostream.models.arms import ArmModel
from orthostream.models.base import Model, Nuisances
from orthostream.nuisance.encoder import Features
from orthostream.nuisance.predictor import LEARNERS, Constant, Learner, Predictor, Regress, learn
from orthostream.optim.tally import solve
from orthostream.rows import Rows
from orthostream.spec import nearest

Predictors = dict[str, Predictor | Constant]
GivenNuisances = Mapping[str, Callable[[dict[str, Array]], object]]
CLUSTER_FOLDS = 3  # each keeps a model for the stream's whole life, so there are fewer
_WORTH_A_THREAD = 1500


@dataclass
class Fold:
    """Shuffled rows to learn from, and what has been learned."""

    rows: Rows
    features: Features
    learner: Learner
    theta: Array
    predictors: Predictors


@dataclass
class Trainer:
    model: Model
    learner: Learner
    given: GivenNuisances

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

    def fit(self, folds: list[Fold], seed: int) -> None:
        """From scratch, in as many rounds as the model needs."""
        model = self.model
        rounds = model.quick_rounds + model.rounds
        for turn in range(rounds):
            self._round(folds, (seed, 0), quick=turn < model.quick_rounds, carry_on=False)
            for fold in folds if turn < rounds - 1 else []:
                g = self.predict(fold.predictors, fold.rows, fold.features)
                pieces = list(model.pieces(fold.rows, g))
                fold.theta = solve(partial(_pilot_scores, model, pieces), fold.theta, model.linear)[0]

    def carry_on(self, folds: list[Fold], seed: int, at: int) -> None:
        self._round(folds, (seed, at), quick=False, carry_on=True)

    def _round(self, folds: list[Fold], seed: tuple[int, int], quick: bool, carry_on: bool) -> None:
        jobs = []
        for index, fold in enumerate(folds):
            depends = fold.predictors and self.model.rounds > 1
            g = self.predict(fold.predictors, fold.rows, fold.features) if depends else None
            tasks = self.model.tasks(fold.rows, g, fold.theta)
            self._check_given(
                [name for name, task in tasks.items() if isinstance(task, Regress) and task.inputs is None]
            )
            earlier, fold.predictors = fold.predictors if carry_on else {}, {}
            for place, (name, task) in enumerate(tasks.items()):
                if not isinstance(task, Regress):
                    fold.predictors[name] = Constant(np.asarray(task))
                elif name not in self.given:
                    previous = earlier.get(name)
                    learner = LEARNERS["linear"] if quick else fold.learner
                    rng = np.random.default_rng([*seed, index, place])
                    assert not isinstance(previous, Constant)
                    jobs.append((fold, name, partial(learn, task, fold.features, learner, previous, rng)))
        if len(jobs) > 1 and len(folds[0].rows) >= _WORTH_A_THREAD:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                learned = list(pool.map(_quietly, [job for _, _, job in jobs]))
        else:
            learned = [job() for _, _, job in jobs]
        for (fold, name, _), predictor in zip(jobs, learned, strict=True):
            fold.predictors[name] = predictor

    def _check_given(self, learnable: list[str]) -> None:
        for name in self.given.keys() - set(learnable):
            raise SpecError(f"nuisances: this model has no {name!r} to replace; {nearest(name, learnable)}")


def _pilot_scores(model: Model, pieces: list[tuple[Rows, Nuisances]], theta: Array) -> list:  # type: ignore[type-arg]
    return [model.pilot_score(rows, g, theta) for rows, g in pieces]


def _quietly(job: Callable[[], Predictor]) -> Predictor:
    with np.errstate(all="ignore"):  # the caller's setting does not reach other threads
        return job()


def cluster_folds(rows: Rows) -> Array:
    """By a hash of the cluster, so that none is ever scored by a model that has seen it."""
    if rows.clusters is None:
        return np.zeros(len(rows), np.int64)
    bits = np.ascontiguousarray(rows.clusters).view(np.uint64) + np.uint64(rows.layout.spec.seed)
    return ((bits * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)).astype(np.int64) % CLUSTER_FOLDS
