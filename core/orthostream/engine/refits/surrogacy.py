"""The surrogate index E[y | s, w] of Athey, Chetty, Imbens and Kang, which stands in for each event's outcome.

An error in the index passes straight into the effect. So its held-out residuals are regressed on functions ψ of
the surrogates and covariates. With that regression's coefficients b, and the arms' difference Δψ among the events,
Δψ·b corrects the effect, and its variance joins the effect's. This is the taught rows' half of the efficient score,
with the Riesz representer taken in the span of ψ.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Rows
from orthostream.engine.refits.training import Trainer, in_parallel
from orthostream.engine.reservoir import Reservoir, joined
from orthostream.learners.encoder import Encoder
from orthostream.learners.predictor import Predictor, Regress, learn
from orthostream.models.arms import ArmModel
from orthostream.models.base import Findings, Model, Nuisances
from orthostream.numerics.arrays import Array
from orthostream.result import Problem
from orthostream.spec.labels import listed
from orthostream.storage import stored

FEWEST_TEACHERS = 100
_MOST_TEACHERS = 50_000  # further rows only correct the index
_FOLDS = 3
_GROWTH = 1.3  # of the taught rows, at which the index is refitted though nobody waits
_KNOTS = np.array([-1.0, 0.0, 1.0])[:, None, None]
_MOST_TERMS, _ROWS_PER_TERM = 200, 15
_CLEAR_GAIN = 2.0  # standard errors
_NOTICEABLE, _SERIOUS = 0.01, 0.05  # shares of the events that are outside the taught range


@stored("surrogate_index")
@dataclass
class SurrogateIndex:
    teachers: int  # the taught rows that it was trained on
    encoder: Encoder
    folds: list[Predictor]  # the index is their mean
    limits: Array  # each surrogate's lowest and highest taught value
    gains: Array  # per outcome, the t statistic of what the surrogates add to the covariates' prediction
    # Per outcome, over the first `rows` taught rows and their residuals r: Σψψᵀ, Σψψᵀr² and Σψr.
    rows: int = 0
    sums: list[Array] = field(default_factory=list)

    @classmethod
    def learn(cls, trainer: Trainer, values: Array) -> "SurrogateIndex":
        layout, seed = trainer.model.layout, trainer.model.spec.seed
        values = values[np.random.default_rng(seed).permutation(len(values))]
        y, inputs, count = values[:, layout.outcomes].T, _inputs(layout, values), len(layout.spec.surrogates)
        categorical = [column.kind != "number" for column in layout.columns[layout.covariates]]
        encoders = (
            Encoder().extended(inputs, [False] * count + categorical),
            Encoder().extended(values, categorical),
        )
        features = encoders[0].encode(inputs), encoders[1].encode(values)  # with the surrogates, and without
        fold_of, held_out = np.arange(len(values)) % _FOLDS, np.empty((2, *y.shape))
        predictors: dict[tuple[int, int], Predictor] = {}

        def fit(kind: int, fold: int) -> None:
            others, own = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
            task, rng = Regress(y[:, others]), np.random.default_rng([seed, kind, fold])
            predictors[kind, fold] = learn(task, features[kind].take(others), trainer.learner, None, rng)
            held_out[kind][:, own] = predictors[kind, fold].predict(features[kind].take(own))

        with np.errstate(all="ignore"):
            in_parallel([partial(fit, kind, fold) for kind in range(2) for fold in range(_FOLDS)])
            gains = np.nan_to_num(np.diff((y - held_out) ** 2, axis=0)[0])
            gains = np.nan_to_num(gains.sum(axis=1) / np.linalg.norm(gains, axis=1))
        limits = np.array([extreme.reduce(inputs[:, :count]) for extreme in (np.fmin, np.fmax)])
        index = cls(len(values), encoders[0], [predictors[0, fold] for fold in range(_FOLDS)], limits, gains)
        return index.corrected_by(layout, values, held_out[0])

    def predict(self, layout: Layout, values: Array) -> Array:
        features = self.encoder.encode(_inputs(layout, values))
        return np.mean([fold.predict(features) for fold in self.folds], axis=0)

    def corrected_by(self, layout: Layout, values: Array, predicted: Array | None = None) -> "SurrogateIndex":
        """With more taught rows, which did not train whatever `predicted` them."""
        predicted = self.predict(layout, values) if predicted is None else predicted
        residual = values[:, layout.outcomes].T - predicted
        basis, residual = (
            self._basis(layout, values, predicted) * ~np.isnan(residual)[:, None],
            np.nan_to_num(residual),
        )
        scores = basis * residual[:, None]
        sums = [basis @ basis.swapaxes(1, 2), scores @ scores.swapaxes(1, 2), scores.sum(axis=-1)]
        sums = [old + new for old, new in zip(self.sums, sums, strict=True)] if self.sums else sums
        return replace(self, rows=self.rows + len(values), sums=sums)

    def findings(self, model: Model, rows: Rows, g: Nuisances) -> Findings:
        """Of events: Δψ as outcomes × arms × terms, its covariance, and how many lie outside the taught range."""
        assert isinstance(model, ArmModel)
        weights = model.weights(rows, g) * (1 if rows.weight is None else rows.weight)
        weights /= weights.sum(axis=1, keepdims=True) + 1e-300
        basis = self._basis(rows.layout, rows.values, rows.y)
        means = weights @ basis.swapaxes(1, 2)
        pulls = ((basis - means[:, arm, :, None]) * weight * len(rows) for arm, weight in enumerate(weights))
        noise = np.stack([pull @ pull.swapaxes(1, 2) for pull in pulls], axis=1)
        surrogates = rows.values[:, rows.layout.surrogates]
        outside = (surrogates < self.limits[0]) | (surrogates > self.limits[1]) | np.isnan(self.limits[0])
        return {
            "events": np.array(len(rows)),
            "differences": len(rows) * (means[:, 1:] - means[:, :1]),
            "noise": noise[:, 1:] + noise[:, :1],
            "outside": outside.sum(axis=0),
        }

    def error(self, findings: Findings) -> tuple[Array, Array]:
        """What to add to each effect, and the variance that this leaves in it."""
        gram, squares, moments = self.sums
        inverse = np.linalg.inv(gram + 0.01 * np.eye(gram.shape[-1]))
        pull = findings["differences"] / findings["events"] @ inverse
        variance = (pull @ squares * pull).sum(axis=-1) / (
            1 - gram.shape[-1] / self.rows
        ) ** 2  # for leverage
        b = np.einsum("okm,om->ok", inverse, moments)
        variance += np.einsum("ok,oakm,om->oa", b, findings["noise"], b) / findings["events"] ** 2
        return (pull * moments[:, None]).sum(axis=-1).reshape(-1, 1), variance.reshape(-1, 1)

    def problems(self, layout: Layout, findings: Findings) -> Iterator[Problem]:
        spec = layout.spec
        if useless := [
            o.name for o, gain in zip(spec.outcomes, self.gains, strict=True) if gain < _CLEAR_GAIN
        ]:
            beyond = " beyond what the covariates do" if spec.covariates else ""
            seen = f"In the taught rows, the surrogates {listed(spec.surrogates)} predict nothing of {listed(useless)}"
            mend = "Choose surrogates that lead to the outcome, or teach more rows."
            yield Problem("weak_surrogates", f"{seen}{beyond}, so no effect on it can be seen. {mend}", True)
        count = findings.get("events", 0)
        for name, outside, (low, high) in zip(
            spec.surrogates, findings.get("outside", []), self.limits.T, strict=False
        ):
            if outside > _NOTICEABLE * count + count**0.5:
                seen = f"{outside / count:.0%} of the events have {name!r} outside the taught range"
                seen += f" of {low:.6g} to {high:.6g}"
                mend = "Check its units, or teach rows that are like the events."
                serious = bool(outside > _SERIOUS * count + count**0.5)
                yield Problem(
                    "surrogates_out_of_range", f"{seen}, so their outcome is a guess. {mend}", serious
                )

    def _basis(self, layout: Layout, values: Array, predicted: Array) -> Array:
        """ψ, as outcomes × terms × rows: the index, the surrogates, their bends, and the covariates."""
        x = self.encoder.encode(_inputs(layout, values)).matrix
        is_surrogate = self.encoder.sources < len(layout.spec.surrogates)
        bends = np.maximum(x[is_surrogate] - _KNOTS, 0).reshape(-1, len(values))
        shared = np.vstack([np.ones(len(values)), x[is_surrogate], bends, x[~is_surrogate]])
        shared = shared[: min(_MOST_TERMS, self.teachers // _ROWS_PER_TERM)]
        indices = (predicted - self.folds[0].centre) / self.folds[0].scale
        return np.array([np.vstack([index, shared]) for index in indices])


@stored("surrogacy")
@dataclass
class Surrogacy:
    """The taught rows and the index, which is trained afresh until the stream is long, and then only corrected."""

    taught: Reservoir = field(default_factory=Reservoir)
    teachers: int = 0  # how many of the taught rows the index is to be trained on
    index: SurrogateIndex | None = None

    def due(self, settle: bool) -> bool:
        known = self.index.rows if self.index else 0
        return self.teachers >= FEWEST_TEACHERS and self.taught.end > known * (1 if settle else _GROWTH)

    def teach(self, layout: Layout, values: Array, may_train: bool) -> None:
        if may_train or self.teachers >= FEWEST_TEACHERS:
            self.taught.append(values[~np.isnan(values[:, layout.outcomes]).all(axis=1)])
        if may_train:
            self.teachers = min(self.taught.end, _MOST_TEACHERS)

    def plan(self, trainer: Trainer) -> Callable[[], SurrogateIndex]:
        if self.index is None or self.index.teachers < self.teachers:
            return partial(SurrogateIndex.learn, trainer, joined(self.taught.between(0, self.teachers)))
        rest = joined(self.taught.between(self.index.rows, self.taught.end))
        return partial(self.index.corrected_by, trainer.model.layout, rest)

    def install(self, index: SurrogateIndex) -> bool:
        """Whether it predicts otherwise than the last. A stale one is ignored."""
        teachers, rows = (self.index.teachers, self.index.rows) if self.index else (0, 0)
        if (index.teachers, index.rows) <= (teachers, rows) or index.rows > self.taught.end:
            return False
        self.index = index
        if index.rows > index.teachers == self.teachers:  # so it will not be trained again
            self.taught.forget_before(index.rows)
        return index.teachers > teachers

    def imputed(self, layout: Layout, values: Array) -> Array:
        """The events, with the index for their outcomes."""
        values = values.copy()
        values[:, layout.outcomes] = self.index.predict(layout, values).T if self.index and len(values) else 0
        return values


def is_taught(layout: Layout, values: Array) -> Array:
    """Among events, those that have an outcome and no arm."""
    return np.isnan(values[:, layout.arm]) & ~np.isnan(values[:, layout.outcomes]).all(axis=1)


def _inputs(layout: Layout, values: Array) -> Array:
    return np.hstack([values[:, layout.surrogates], values[:, layout.covariates]])
