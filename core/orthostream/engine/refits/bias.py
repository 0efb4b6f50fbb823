"""The bias check: regress what the nuisances leave on the covariates again, and see how the score would change.

An orthogonal score's bias is the mean product of two errors: in the outcome's nuisance and in the assignment's.
Least squares with no shrinkage removes all of that product that its regressors span, whatever the learners did.
It estimates the second-order influence function of Robins, Li, Tchetgen and van der Vaart (2008). The regressors
come in two stages: what the learners used, and what a search of the residuals finds.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from orthostream.data.observations import Rows
from orthostream.engine.refits.dictionary import sparse_groupings
from orthostream.engine.refits.faint import faint_terms
from orthostream.engine.refits.nudges import NUDGE, Piece, joined_stage, nudged, responses, uncontrasted
from orthostream.engine.refits.overlap import OverlapSearch
from orthostream.engine.refits.projection import Projection
from orthostream.engine.refits.stages import Residuals, SideFits, StagedRegression
from orthostream.engine.refits.training import Predictors, Trainer, in_parallel
from orthostream.inference.allowance import CHANGES, Bias
from orthostream.learners.axes import Grouping, numbered
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Predictor, Regress, residuals
from orthostream.models.arms import ArmModel
from orthostream.models.base import Nuisances
from orthostream.numerics.arrays import Array

FEWEST_TO_CHECK = 60
_WORTH_A_THREAD = 5_000


def measure_bias(
    trainer: Trainer,
    folds: list[Predictors],
    fold_of: Array,
    rows: Rows,
    features: Features,
    g: Nuisances,
    theta: Array,
    cross_fitted: bool = False,
) -> tuple[Bias | None, list[Grouping]]:
    """The bias in these rows' scores, and the groupings worth learning. `rows` are shuffled, and held out from `g`.

    If they are `cross_fitted`, the other folds have learned from them.
    """
    model, check = trainer.model, _Check(trainer, folds, fold_of, rows, features, g, theta, cross_fitted)
    overlap = OverlapSearch(rows, features) if isinstance(model, ArmModel) else None
    in_parallel(
        [check.regress, *([overlap.along_covariates] if overlap else [])], len(rows) >= _WORTH_A_THREAD
    )
    if not check.regressions:
        return None, []
    used = list(dict.fromkeys(each for stages in check.regressions for each in stages.known + stages.found))
    sources = {axis.source for stages in check.regressions for each in stages.found for axis in each.axes}
    variances = _added_variances(check.added, rows, len(theta)) * len(rows)
    bias = Bias(len(rows), check.changes(used), variances, check.faint_terms, sorted(sources))
    if overlap:
        overlap.in_groupings(used)
        bias.lone_groups = overlap.largest()
    return bias, used


@dataclass
class _Check:
    """The regressions for each pair of sides, and the nuisances as each of their findings would nudge them."""

    trainer: Trainer
    folds: list[Predictors]
    fold_of: Array
    rows: Rows
    features: Features
    g: Nuisances
    theta: Array
    cross_fitted: bool

    def __post_init__(self) -> None:
        tasks = self.trainer.model.weighted_tasks(self.rows, self.g, self.theta)
        self.tasks = {name: task for name, task in tasks.items() if isinstance(task, Regress)}
        self.regressions: list[StagedRegression] = []
        self.added: dict[bytes, Array] = {}  # variance, by the rows that a regression lacks
        self.faint_terms = 0.0
        self._regressed: set[str] = set()
        self._simpler = self._predicted(Predictor.simplified)
        self._moved: dict[str, Nuisances] = {}  # by the names in `CHANGES`

    def regress(self) -> None:
        for assignment, outcomes in self.trainer.model.bias_pairs.items():
            if {assignment, *outcomes} <= self.tasks.keys():
                self._regress(assignment, outcomes)

    def _regress(self, assignment: str, outcomes: tuple[str, ...]) -> None:
        tasks, features = self.tasks, self.features
        left = start = _residuals(tasks, self.g, assignment, outcomes)
        learned = self._side_fits(assignment, outcomes, left)
        self._regressed |= {assignment, *outcomes}
        # In a small cell, a row's cross-fitted level is mostly the other rows' noise. The regression starts without
        # it, and fits the cell itself. A larger cell's level stays, as some folds may have learned it as terms.
        if self.cross_fitted and (cells := sparse_groupings(features, learned.predictors)):
            without = self._predicted(partial(Predictor.without, groupings=cells))
            start = _residuals(tasks, without, assignment, outcomes)
            # For the same reason that level must not modify the slopes.
            learned.modifiers[:1] = without[outcomes[0]].reshape(-1, len(features))[0]
            self._moved["known"] = self._moved.get("known", self.g) | uncontrasted(
                tasks, self.g, without, outcomes
            )
        targets = np.concatenate([tasks[name].targets for name in outcomes])
        weight = np.ones(len(features)) if (given := tasks[assignment].weight) is None else given
        explained = _explained(tasks, self._first_fold, assignment, outcomes)
        pieces = defaultdict[str, list[Piece]](list)
        for missing, some, own in _by_rows_known(targets):
            stages = StagedRegression(left.take(some, own), start.take(some, own), weight[own])
            stages.take(features.take(own), learned.take(some, own), self.trainer.model.spec.seed)
            balance = stages.compare_sides(explained.take(some, own), tasks[outcomes[0]].by is not None)
            self.faint_terms = max(self.faint_terms, faint_terms(learned.predictors, features, balance))
            for name, stage in stages.taken.items():
                pieces[name].append((some, own, stage))
            total, second = (
                sum(stage.variance for stage in stages.taken.values()),
                stages.taken["searched"].variance,
            )
            variances = [total - second, second]
            self.added[missing] = np.maximum(self.added.get(missing, 0), variances)
            self.regressions.append(stages)
        for name, found in pieces.items():
            g = self._moved.get(name, self.g)
            self._moved[name] = g | nudged(tasks, g, assignment, outcomes, joined_stage(found, targets.shape))

    def changes(self, groupings: list[Grouping]) -> Array:
        """As in `Bias`. The regressions have used these groupings."""
        g, simpler = self.g, dict(self._simpler)
        for name in self._regressed:
            if not self.tasks[name].logistic:
                change = simpler[name] - g[name]
                simpler[name] = g[name] + _within_exact_cells(change, self.features, groupings, self.fold_of)
        trials = [simpler, *self._moved.values()]
        spread, *others = np.nan_to_num(
            responses(self.trainer.model, self.rows, g, trials, self.theta), posinf=0, neginf=0
        )
        changes = {name: each / NUDGE for name, each in zip(self._moved, others, strict=True)}
        return np.array([(changes | {"spread": spread}).get(name, 0 * spread) for name in CHANGES])

    def _predicted(self, change: Callable[[Predictor], Predictor]) -> Nuisances:
        folds, g = self.folds, self.g
        changed = [
            {name: change(p) if isinstance(p, Predictor) else p for name, p in f.items()} for f in folds
        ]
        # What cannot be changed stays as it scored the rows, as uplift's effect model must.
        kept = {name: g[name] for name, p in folds[0].items() if name in g and not isinstance(p, Predictor)}
        return g | self.trainer.predict_by_fold(changed, self.fold_of, self.rows, self.features) | kept

    @cached_property
    def _first_fold(self) -> Nuisances:
        """Cross-fitted predictions differ by fold in a way that gives away each row's own noise. One fold's do not."""
        return (
            self.g if len(self.folds) == 1 else self.trainer.predict(self.folds[0], self.rows, self.features)
        )

    def _side_fits(self, assignment: str, outcomes: tuple[str, ...], left: Residuals) -> SideFits:
        count = len(self.rows)
        plain = [name for name in (*outcomes, assignment) if self.tasks[name].inputs is None]
        predictors = [p for name in plain if isinstance(p := self.folds[0][name], Predictor)]
        fits, own_folds = (
            np.array([each[name].reshape(-1, count)[0] for name in plain])
            for each in (self._first_fold, self.g)
        )
        modifiers = own_folds[:0]
        if self.tasks[outcomes[0]].by is not None:
            modifiers = np.vstack([own_folds[0], self.g[assignment][-len(left.assigned) :]])
        # Under drift each fold is wrong in a way of its own, which only its own predictions span.
        own_folds = own_folds[:0] if self.cross_fitted or len(self.folds) == 1 else own_folds
        seen = max([count, *(p.seen for p in predictors)])
        approximate = _shared(left, _residuals(self.tasks, self._simpler, assignment, outcomes)) > seen**-0.5
        disagreement = self._disagreement((outcomes[0], assignment), left)
        leads = plain[0] == outcomes[0]
        return SideFits(
            predictors, fits, own_folds, modifiers, leads, approximate, self.cross_fitted, disagreement
        )

    def _disagreement(self, names: tuple[str, str], left: Residuals) -> Array:
        """Per row, the product of how far the folds differ on each side, beside that side's noise."""
        count = len(self.rows)
        product = np.ones(count)
        for name, side in zip(names, left, strict=True):
            predictors = [p for fold in self.folds if isinstance(p := fold[name], Predictor)]
            if not self.cross_fitted or len(predictors) < 2 or self.tasks[name].inputs is not None:
                return np.zeros(count)
            # Levels are left out, since the regression removes their errors.
            fits = np.array(
                [replace(p, levels=[]).predict(self.features).reshape(-1, count)[0] for p in predictors]
            )
            product *= (fits - fits.mean(axis=1, keepdims=True)).std(axis=0, ddof=1) / (
                side[0].std() + 1e-150
            )
        return product


def _residuals(
    tasks: dict[str, Regress], g: Nuisances, assignment: str, outcomes: tuple[str, ...]
) -> Residuals:
    assigned = _distinct(tasks[assignment], residuals(tasks[assignment], g[assignment]))
    return Residuals(np.concatenate([residuals(tasks[name], g[name]) for name in outcomes]), assigned)


def _explained(
    tasks: dict[str, Regress], g: Nuisances, assignment: str, outcomes: tuple[str, ...]
) -> Residuals:
    """The fits, in the order of the residuals. Where each arm has its own, their mean."""
    fits = [g[name] if tasks[name].by is None else g[name].mean(axis=0) for name in outcomes]
    return Residuals(np.concatenate(fits), _distinct(tasks[assignment], g[assignment]))


def _distinct(assignment: Regress, series: Array) -> Array:
    """Without the control's, since the arms' shares sum to 1."""
    return series[1:] if assignment.logistic and len(series) > 1 else series


def _shared(left: Residuals, simpler: Residuals) -> float:
    """The most that the difference between two fits has in common on the two sides, as a correlation."""
    outcomes, assigned = (
        (other - own) / (own.std(axis=1, keepdims=True) + 1e-150)
        for own, other in zip(left, simpler, strict=True)
    )
    return float(np.abs(outcomes @ assigned.T).max()) / outcomes.shape[1]


def _within_exact_cells(
    change: Array, features: Features, groupings: list[Grouping], fold_of: Array
) -> Array:
    """Less its part along levels and cells, which the check removes exactly, whichever member had learned it."""
    catalogue, count = features.catalogue, len(features)
    assert catalogue
    exact = [grouping for grouping in groupings if grouping.exact]
    if not exact:
        return change
    scale = change.std() + 1e-150
    projection = Projection(
        change.reshape(-1, count) / scale, np.zeros((0, count), np.float32), np.ones(count)
    )
    for grouping in exact:
        projection.add(
            numbered(catalogue.cells(grouping, features.places), fold_of),
            catalogue.slope(grouping.slope, features.places),
        )
    return projection.settle().reshape(change.shape) * scale


def _by_rows_known(targets: Array) -> Iterator[tuple[bytes, list[int], slice | Array]]:
    """Targets that are known on the same rows share a regression: which rows they lack, the targets, and their rows."""
    missing, alike = np.isnan(targets), dict[bytes, list[int]]()
    for target, own in enumerate(missing):
        alike.setdefault(own.tobytes(), []).append(target)
    for key, group in alike.items():
        known = np.flatnonzero(~missing[group[0]])
        if len(known) >= FEWEST_TO_CHECK:
            yield key, group, slice(None) if len(known) == targets.shape[1] else known


def _added_variances(added: dict[bytes, Array], rows: Rows, blocks: int) -> Array:
    """Stages × blocks, as shares of the sampling variance. An outcome that few rows have pays more."""
    worst = np.max(list(added.values()), axis=0)
    patterns = () if rows.observed is None else ~rows.observed
    own = np.transpose([added.get(missing.tobytes(), worst) for missing in patterns] or [worst])
    return np.repeat(own, blocks // own.shape[1], axis=1)
