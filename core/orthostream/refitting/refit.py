"""The two kinds of refit: a short stream is cross-fitted from scratch and replayed, a long one trains on."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from orthostream.arrays import Array
from orthostream.experiment.caps import Caps
from orthostream.models.base import Model, Nuisances
from orthostream.nuisance.encoder import Encoder, Features
from orthostream.nuisance.predictor import LEARNERS
from orthostream.optim.tally import Score, Totals, solve
from orthostream.progress import Progress
from orthostream.refitting.audit import Audit, audit, second_order_bias
from orthostream.refitting.training import CLUSTER_FOLDS, Fold, Predictors, Trainer, cluster_folds
from orthostream.reservoir import joined
from orthostream.rows import LESSON, VERSION, Frame, Rows
from orthostream.storage import stored

FEWEST_LESSONS = 100
_FOLDS = 5
_FEWEST_TO_LEARN = 20  # below this, nuisances are constants
_AUDITED_ROWS = 4_000
_WARM_START_ROWS = 200  # a first-order optimizer starts from the solution on these
_REFERENCE_SHARE = 0.25
# The bias that `auto` leaves, as a multiple of the bias between it and its reference. See docs/methods.md.
TUNE = dict(short=1.0, long=2.0)


@stored
@dataclass
class Fit:
    """The nuisances in force, learned from the stream's first `rows` rows."""

    rows: int
    starter: bool  # constants, made on the spot so that the first events can step
    encoder: Encoder
    folds: list[Predictors]  # one, or with clusters one per fold
    caps: Caps
    trained_on: int
    converged: bool = True
    untaught: bool = False  # events were scored before enough lessons had come
    audit: Audit = field(default_factory=Audit)
    # What bias is measured against, with the rows that each had seen: `auto`'s own younger selves,
    # or for another learner an `auto` that trains beside it.
    references: list[tuple[int, Predictors]] = field(default_factory=list)


@stored
@dataclass
class Refit:
    fit: Fit
    anchor: Array
    replayed: Progress | None  # for a short stream


@dataclass
class Job:
    """What a refit reads. None of it changes while the stream goes on."""

    trainer: Trainer
    parts: list[Array]
    end: int
    allocations: Array
    ordered: bool

    def from_scratch(self, labels: dict[float, str], starter: bool = False) -> Refit:
        with _steady_arithmetic():
            return self._from_scratch(labels, starter)

    def carry_on(self, fit: Fit, frame: Frame, theta: Array) -> Refit:
        with _steady_arithmetic():
            return self._carry_on(fit, frame, theta)

    @property
    def _model(self) -> Model:
        return self.trainer.model

    @property
    def _measures_bias(self) -> bool:
        spec = self._model.spec
        learns = self._model.layout.covariates.stop > 0 and not self.trainer.given
        return learns and not spec.randomised and spec.gradient != "plain"

    @property
    def _is_auto(self) -> bool:
        return self.trainer.learner is LEARNERS["auto"]

    def _from_scratch(self, labels: dict[float, str], starter: bool) -> Refit:
        model, layout, seed = self._model, self._model.layout, self._model.spec.seed
        values = joined(self.parts)
        is_lesson = values[:, VERSION] == LESSON
        teachable = is_lesson if model.spec.schedule != "interleaved" else ~is_lesson
        learns = not starter and teachable.sum() >= _FEWEST_TO_LEARN
        encoder = _extended(Encoder(), model, values[teachable]) if learns else Encoder()
        caps = Caps.start(layout).updated(layout, values)
        rows = Rows(layout, values, Frame.measure(layout, values, labels), caps.limits, self.allocations)
        features = encoder.encode(values)

        # A row's draws do not depend on how many follow it, so successive refits keep it in one fold.
        draws = np.random.default_rng(seed).random((len(rows), 2))
        order = np.argsort(draws[:, 0])
        count = 2 if starter else _FOLDS
        fold_of = (draws[:, 1] * count).astype(int) if learns else np.arange(len(rows)) % count
        if layout.cluster is not None:
            count, fold_of = CLUSTER_FOLDS, cluster_folds(rows)
        if is_lesson.any() or not model.tasks(rows.take(slice(1)), None, model.start(rows)):
            count, fold_of = 1, np.where(is_lesson, 1, 0)
        subsets = [order[fold_of[order] != fold] for fold in range(count)]
        subsets = [subset if len(subset) else order[:_FEWEST_TO_LEARN] for subset in subsets]
        learners = [self.trainer.learner if learns else LEARNERS["linear"]] * count
        if measured := learns and self._measures_bias and len(subsets[0]) >= 200:
            subsets.append(subsets[0][: int(len(subsets[0]) * (_REFERENCE_SHARE if self._is_auto else 1))])
            learners.append(LEARNERS["auto"])
        folds = []
        for subset, learner in zip(subsets, learners, strict=True):
            own = rows.take(subset)
            folds.append(Fold(own, features.take(subset), learner, model.start(own), {}))
        self.trainer.fit(folds, seed)

        predictors = [fold.predictors for fold in folds[:count]]
        trained_on = len(subsets[0]) if learns else 0
        fit = Fit(
            self.end,
            starter,
            encoder,
            predictors if layout.cluster is not None else predictors[:1],
            caps,
            trained_on,
        )
        fit.untaught = teachable.sum() < FEWEST_LESSONS and not self.trainer.given
        if is_lesson.all():
            return Refit(fit, folds[0].theta, Progress.start(model, rows, folds[0].theta))
        unseen = np.ones(len(rows), bool)
        unseen[subsets[-1]] = False
        if is_lesson.any():
            events = np.flatnonzero(~is_lesson)
            rows, features, unseen = rows.take(events), features.take(events), unseen[events]
        g = self.trainer.predict_by_fold(predictors, fold_of, rows, features)
        progress, fit.converged = self._replay(rows, g, folds[0].theta)
        if learns:
            fit.audit = audit(model, rows, features, g, progress.anchor, len(rows))
        if measured:
            fit.references = [(len(subsets[-1]), folds[-1].predictors)]
            if self._is_auto:
                fit.references.append((trained_on, predictors[0]))
            which = np.flatnonzero(unseen)
            own_g = {name: values[..., which] for name, values in g.items()}
            self._measure_bias(
                fit.audit,
                folds[-1].predictors,
                rows.take(which),
                features.take(which),
                own_g,
                progress.anchor,
                TUNE["short"],
            )
        return Refit(fit, progress.anchor, progress)

    def _replay(self, rows: Rows, g: Nuisances, start: Array) -> tuple[Progress, bool]:
        """Step through the rows afresh, with the variance taken at their solution rather than at early iterates."""
        model = self._model
        pieces = list(model.pieces(rows, g))
        anchor, converged = solve(lambda theta: _scores(model, pieces, theta), start, model.linear)
        progress = Progress.start(model, rows, anchor)
        if model.spec.optimizer.name != "newton":
            head = slice(_WARM_START_ROWS)
            first = list(
                model.pieces(rows.take(head), {name: values[..., head] for name, values in g.items()})
            )
            warm = solve(lambda theta: _scores(model, first, theta), anchor, model.linear)[0]
            totals = Totals.of(_scores(model, pieces, anchor), anchor.shape)
            progress.overall.tally.start_walk(model.spec.optimizer, warm - anchor, totals)
        progress.advance(model, rows, g, replay=True, ordered=self.ordered)
        return progress, converged

    def _carry_on(self, fit: Fit, frame: Frame, theta: Array) -> Refit:
        model, layout, seed = self._model, self._model.layout, self._model.spec.seed
        values = joined(self.parts)
        later = replace(fit, rows=self.end, caps=fit.caps.updated(layout, values))
        if not fit.folds[0] and not self.trainer.given:
            return Refit(later, theta, None)
        values = values.take(np.random.default_rng([seed, self.end]).permutation(len(values)), axis=0)
        rows = lessons = events = Rows(layout, values, frame, fit.caps.limits, self.allocations)
        if model.spec.schedule != "interleaved":
            is_lesson = values[:, VERSION] == LESSON
            lessons, events = rows.take(is_lesson), rows.take(~is_lesson)
        if len(events) >= _FEWEST_TO_LEARN:
            later.audit = fit.audit.followed_by(self._audit(fit, events, theta))
        if len(lessons) < _FEWEST_TO_LEARN:
            return Refit(later, theta, None)

        later.encoder = _extended(fit.encoder, model, lessons.values)
        features = later.encoder.encode(lessons.values)
        fold_of = cluster_folds(lessons)
        folds = []
        for index, predictors in enumerate(fit.folds):
            own = slice(None) if len(fit.folds) == 1 else np.flatnonzero(fold_of != index)
            folds.append(Fold(lessons.take(own), features.take(own), self.trainer.learner, theta, predictors))
        if fit.references and not self._is_auto:
            folds.append(replace(folds[0], learner=LEARNERS["auto"], predictors=fit.references[0][1]))
        self.trainer.carry_on([fold for fold in folds if len(fold.rows) >= _FEWEST_TO_LEARN], seed, self.end)
        later.folds = [fold.predictors for fold in folds[: len(fit.folds)]]
        later.trained_on = fit.trained_on + len(folds[0].rows)
        if len(folds) > len(fit.folds):
            later.references = [(later.trained_on, folds[-1].predictors)]
        elif self._measures_bias:
            later.references = _younger_selves(fit.references, later)
        return Refit(later, theta, None)

    def _audit(self, fit: Fit, shuffled: Rows, theta: Array) -> Audit:
        rows = shuffled.take(slice(_AUDITED_ROWS))
        features = fit.encoder.encode(rows.values)
        g = self.trainer.predict_by_fold(fit.folds, cluster_folds(rows), rows, features)
        found = audit(self._model, rows, features, g, theta, len(shuffled))
        if fit.references:
            self._measure_bias(found, fit.references[0][1], rows, features, g, theta, TUNE["long"])
        return found

    def _measure_bias(
        self,
        found: Audit,
        reference: Predictors,
        rows: Rows,
        features: Features,
        g: Nuisances,
        theta: Array,
        multiple: float,
    ) -> None:
        if len(rows):
            bias = second_order_bias(
                self._model, rows, g, self.trainer.predict(reference, rows, features), theta
            )
            found.overall["bias"] = found.latest["bias"] = bias * (multiple if self._is_auto else 1)


def _younger_selves(references: list[tuple[int, Predictors]], fit: Fit) -> list[tuple[int, Predictors]]:
    """A few snapshots, of which the first has seen about a quarter of the rows."""
    if not references or fit.trained_on >= 1.4 * references[-1][0]:
        references = [*references, (fit.trained_on, deepcopy(fit.folds[0]))]
    while len(references) > 1 and references[1][0] <= _REFERENCE_SHARE * fit.trained_on:
        references = references[1:]
    return references


def _scores(model: Model, pieces: list[tuple[Rows, Nuisances]], theta: Array) -> Iterator[Score]:
    return (model.score(rows, g, theta) for rows, g in pieces)


def _extended(encoder: Encoder, model: Model, values: Array) -> Encoder:
    layout = model.layout
    return encoder.extended(values, [column.kind != "number" for column in layout.columns[layout.covariates]])


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


@contextmanager
def _steady_arithmetic() -> Iterator[None]:
    """One BLAS thread gives the same sums on any machine, and folds already keep the cores busy."""
    with _thread_pools().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
        yield
