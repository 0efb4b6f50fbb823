"""The bias check: regress what the nuisances leave on the covariates again, and see how the score would change.

An orthogonal score's bias is the mean product of two errors: in the outcome's nuisance and in the assignment's.
Least squares with no shrinkage removes all of that product that its regressors span, whatever the learners did.
It estimates the second-order influence function of Robins, Li, Tchetgen and van der Vaart (2008). The regressors
come in three stages: what the learners used, what a search of the residuals finds, and very fine cells.
"""

import numpy as np

from orthostream.data.observations import Rows
from orthostream.engine.refits import dictionary
from orthostream.engine.refits.overlap import lone_groups
from orthostream.engine.refits.projection import Projection
from orthostream.engine.refits.training import Predictors, Trainer
from orthostream.inference.allowance import Bias
from orthostream.learners.axes import Grouping, numbered
from orthostream.learners.encoder import Features
from orthostream.learners.grouped import salience
from orthostream.learners.predictor import Predictor, Regress, residuals
from orthostream.learners.screening import Screen, cell_sums, mixed, normal_score
from orthostream.models.arms import ArmModel
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array

FEWEST_TO_CHECK = 60
_NUDGE = 1e-3
_FALSE_FINDS = (
    1.0  # more than a learner can afford: here a false find costs a little width, and a miss is a bias
)
_ROWS_PER_FINER_CELL = 50
_MOST_INFLATION = 1e4


def measure_bias(
    trainer: Trainer, folds: list[Predictors], rows: Rows, features: Features, g: Nuisances, theta: Array
) -> tuple[Bias | None, list[Grouping]]:
    """The bias in these rows' scores, and the groupings worth learning. `rows` are shuffled, and held out from `g`."""
    model = trainer.model
    tasks = {
        name: task for name, task in model.weighted_tasks(rows, g, theta).items() if isinstance(task, Regress)
    }
    pairs = {
        name: outcomes for name, outcomes in model.bias_pairs.items() if {name, *outcomes} <= tasks.keys()
    }
    if not pairs:
        return None, []
    # Cross-fitted predictions differ by fold in a way that gives away each row's own noise. One fold's do not.
    fitted = g if len(folds) == 1 else trainer.predict(folds[0], rows, features)
    nudged, inflations, used, sources = [dict(g) for _ in range(3)], [], [], set()
    for assignment, outcomes in pairs.items():
        plain = [name for name in (*outcomes, assignment) if tasks[name].inputs is None]
        predictors = [p for name in plain if isinstance(p := folds[0][name], Predictor)]
        fits = np.array([fitted[name].reshape(-1, len(rows))[0] for name in plain])
        pair = _Pair(tasks, g, assignment, outcomes)
        known, found = pair.regress(features, predictors, fits, np.random.default_rng(model.spec.seed))
        for nuisances, errors in zip(nudged, pair.errors, strict=True):
            nuisances |= {name: g[name] + _NUDGE * error for name, error in errors.items()}
        inflations.append(pair.inflations)
        used += known + found
        sources |= {axis.source for grouping in found for axis in grouping.axes}
    changes = np.nan_to_num(_responses(model, rows, g, nudged, theta) / _NUDGE, posinf=0, neginf=0)
    added = np.diff(np.maximum.accumulate(np.r_[1, np.max(inflations, axis=0)]))
    # The regressors use up as many rows of an outcome that only some rows have.
    shares = np.ones(1) if rows.observed is None else np.maximum(rows.observed.mean(axis=1), 1 / len(rows))
    variances = np.outer(added * len(rows), np.repeat(1 / shares, len(theta) // len(shares)))
    bias = Bias(len(rows), np.diff(changes, axis=0, prepend=0), variances, sorted(sources))
    used = list(dict.fromkeys(used))
    if isinstance(model, ArmModel):
        bias.lone_groups = lone_groups(rows, features, used)
    return bias, used


class _Pair:
    """The residuals of one assignment nuisance, and of the outcome nuisances whose errors multiply with its own."""

    def __init__(
        self, tasks: dict[str, Regress], g: Nuisances, assignment: str, outcomes: tuple[str, ...]
    ) -> None:
        self._tasks, self._g, self._assignment = {name: tasks[name] for name in outcomes}, g, assignment
        task = tasks[assignment]
        assigned = residuals(task, g[assignment])
        self._assigned = (
            assigned[1:] if task.logistic and len(assigned) > 1 else assigned
        )  # arms' shares sum to 1
        self._weight = np.ones(assigned.shape[1]) if task.weight is None else task.weight / task.weight.mean()
        self._residuals = np.concatenate([residuals(own, g[name]) for name, own in self._tasks.items()])
        self._missing = np.isnan(np.concatenate([own.targets for own in self._tasks.values()]))
        # What follows the assignment is its effect, and no error.
        self._effects = self._slopes(self._assigned, self._residuals)
        self._residuals -= self._effects @ self._assigned * ~self._missing
        self.errors: list[Nuisances] = []  # per stage
        self.inflations: list[float] = []

    def regress(
        self, features: Features, predictors: list[Predictor], fits: Array, rng: np.random.Generator
    ) -> tuple[list[Grouping], list[Grouping]]:
        """Take the three stages. Returns the groupings that the learners knew, and those that the search found."""
        catalogue, places, count = features.catalogue, features.places, len(self._residuals)
        assert catalogue
        series = np.concatenate([self._residuals, self._assigned])
        scale = series.std(axis=1, keepdims=True) + 1e-150
        missing = np.pad(self._missing, [(0, len(self._assigned)), (0, 0)]) if self._missing.any() else None
        projection = Projection(
            series / scale, dictionary.columns(features, predictors, fits), self._weight, missing
        )

        def add(groupings: list[Grouping]) -> None:
            for grouping in groupings:
                # Bins that are just fine enough to show a pattern are too coarse to remove it.
                cells = catalogue.cells(grouping.finer(2), places)
                if cells.max() * _ROWS_PER_FINER_CELL > len(places) and grouping.finer(2) != grouping:
                    cells = catalogue.cells(grouping, places)
                projection.add(cells, catalogue.slope(grouping.slope, places))

        known = dictionary.known_groupings(features, predictors)
        add(known)
        if catalogue.clusters is not None and self._needs_cluster_means(
            clusters := numbered(catalogue.clusters[places].view(np.int64))
        ):
            projection.add(clusters)
        self._record(projection.settle() * scale)

        sides = np.array([mixed(side, rng) for side in np.split(projection.left, [count])]) * self._weight
        screen = Screen(catalogue, places, sides, self._weight, _FALSE_FINDS)
        found = screen.singles()
        found += screen.crossed(known + found, salience(features, fits, sides, known + found, rng))
        add(found)
        bends = dictionary.Bends(features, predictors, fits[0]) if len(features.matrix) else None
        if bends:
            projection.add(bends.index_bins())
        self._record(projection.settle() * scale)

        if bends:
            projection.add(bends.fine_cells())
        self._record(projection.settle() * scale)
        return known, found

    def _needs_cluster_means(self, clusters: Array) -> bool:
        """Whether clusters differ on both sides by more than chance, while the assignment also varies within them.

        A few dozen clusters cannot teach what their own covariates do, but a mean for each removes it.
        """
        sizes, series = np.bincount(clusters), np.array([self._residuals[0], self._assigned[0]])
        between = cell_sums(clusters, series) ** 2 @ (1 / sizes) / ((series**2).sum(axis=1) + 1e-300)
        clear = normal_score(between * len(clusters) / len(sizes), np.array(len(sizes))) > 3
        # Where they are many and small, they can be learned from, and their means would cost much.
        return bool(clear.all() and between[1] < 0.8 and len(sizes) < max(len(clusters) / 10, 200))

    def _slopes(self, instruments: Array, series: Array) -> Array:
        """Of each series on the assignment's residuals, as far as `instruments` show them."""
        weighted = instruments * self._weight
        sizes = np.sqrt(self._assigned**2 @ self._weight) + 1e-150
        gram = weighted @ self._assigned.T / sizes / sizes[:, None] + np.eye(len(sizes)) / _MOST_INFLATION
        observed = np.maximum(1 - self._missing.mean(axis=1), 1e-9)
        return (np.linalg.solve(gram, weighted @ series.T / sizes[:, None]) / sizes[:, None] / observed).T

    def _record(self, left: Array) -> None:
        """By Frisch, Waugh and Lovell: the regression's fit, with the assignment's residuals among the regressors."""
        unexplained, assigned = np.split(left, [len(self._residuals)])
        slopes = self._slopes(assigned, unexplained)
        fit = self._residuals - unexplained - slopes @ (self._assigned - assigned)
        errors, start = {}, 0
        for name, task in self._tasks.items():
            own = slice(start, start := start + len(task.targets))
            errors[name] = fit[own]
            if task.by is not None:  # each arm's mean also takes the assignment's slope
                chances = self._g[self._assignment][-len(assigned) :]
                in_arm = np.eye(task.groups)[:, 1:, None]
                errors[name] = fit[own] + (slopes + self._effects)[own] @ (in_arm - chances)
        self.errors.append(errors)
        before, after = self._assigned**2 @ self._weight, assigned**2 @ self._weight
        self.inflations.append(float(np.max(before / (after + before / _MOST_INFLATION + 1e-300))))


def _responses(model: Model, rows: Rows, g: Nuisances, nudged: list[Nuisances], theta: Array) -> Array:
    """How far each nudge lowers the sum of the rows' scores."""
    totals = [
        sum(score.gradient.sum(axis=-1) for score in model.summed_scores(rows, each, theta))
        for each in (g, *nudged)
    ]
    return totals[0] - np.array(totals[1:])
