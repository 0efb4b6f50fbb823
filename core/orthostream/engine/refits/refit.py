"""What a refit reads and what it returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from orthostream.data.observations import Coordinates, Rows, without_taught
from orthostream.engine.refits.audit import Audit, audit
from orthostream.engine.refits.surrogacy import SurrogateIndex
from orthostream.engine.refits.training import Predictors, Trainer, adjusts_for_clusters, cluster_folds
from orthostream.engine.reservoir import joined
from orthostream.experiment.caps import Caps
from orthostream.inference.accumulators import Estimation
from orthostream.learners.axes import Catalogue
from orthostream.learners.encoder import Encoder, Features
from orthostream.learners.predictor import LEARNERS
from orthostream.models.base import Nuisances
from orthostream.numerics.arrays import Array
from orthostream.optim.sums import ScoreSums
from orthostream.storage import stored

FEWEST_TO_LEARN = 20  # below this, nuisances are constants
FEWEST_TAUGHT = 100


@stored("plateau")
@dataclass
class Plateau:
    """Where more training last failed to improve a randomised stream's nuisances."""

    rows: int
    unexplained: Array  # as in `Audit`


@stored("fit")
@dataclass
class Fit:
    """The nuisances in force, learned from the stream's first `rows` rows."""

    rows: int
    starter: bool  # constants, made on the spot so that the first events can step
    encoder: Encoder
    folds: list[Predictors]  # one, or with clusters one per fold
    caps: Caps
    untaught: bool  # events were scored before enough taught rows had come
    converged: bool = True
    audit: Audit = field(default_factory=Audit)
    plateau: Plateau | None = None


@stored("refit")
@dataclass
class Refit:
    fit: Fit
    anchor: Array
    replayed: Estimation | None = None  # for a short stream
    resummed: ScoreSums | None = None  # for a long one, if its solution had strayed from the anchor
    lead_up: dict[int, Array] = field(default_factory=dict)  # history points within a backfill, by n
    after_close: bool = False  # whether it was planned then, and so without any rows that were taken back


@dataclass
class Job:
    """None of it changes while the stream goes on."""

    trainer: Trainer
    parts: list[Array]
    end: int
    allocations: Array
    ordered: bool
    index: SurrogateIndex | None = None

    def scored(self, fit: Fit, coordinates: Coordinates) -> tuple[Rows, Nuisances]:
        """Its events, and what the nuisances of `fit` predict for them."""
        layout = self.trainer.model.layout
        values = without_taught(layout, joined(self.parts))
        rows = Rows(layout, values, coordinates, fit.caps.limits, self.allocations)
        return rows, self.trainer.predict_by_fold(
            fit.folds, cluster_folds(rows), rows, fit.encoder.encode(values)
        )

    def audit(self, rows: Rows, features: Features, g: Nuisances, theta: Array, stands_for: int) -> Audit:
        found = audit(self.trainer.model, rows, features, g, theta, stands_for)
        if self.index:
            found.findings |= self.index.findings(self.trainer.model, rows, g)
        return found

    def extended(self, encoder: Encoder, values: Array) -> Encoder:
        # A straight line through the weekdays means nothing, and a randomised test has no bias to fear.
        bends = self.trainer.learner is not LEARNERS["linear"] and not self.trainer.model.spec.randomised
        return encoder.extended(values, self._categorical, bends)

    def catalogue(self, rows: Rows) -> Catalogue | None:
        """What a search for confounding needs. A randomised test has none to look for."""
        if self.trainer.model.spec.randomised or not self._categorical or not len(rows):
            return None
        key = rows.layout.fold_key  # a unit with several windows repeats its covariates, as a cluster does
        clusters = None if key is None or adjusts_for_clusters(rows) else rows.values[:, key].copy()
        return Catalogue(rows.values, self._categorical, clusters)

    @property
    def _categorical(self) -> list[bool]:
        layout = self.trainer.model.layout
        return [column.kind != "number" for column in layout.columns[layout.covariates]]


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


@contextmanager
def steady_arithmetic() -> Iterator[None]:
    """One BLAS thread gives the same sums on any number of cores, and folds already keep those busy."""
    with _thread_pools().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
        yield
