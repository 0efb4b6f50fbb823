"""All that a stream knows, as plain data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orthostream.engine.early import EarlyResults
from orthostream.engine.history import HistoryLog
from orthostream.engine.refits.check import Check, checkable_end
from orthostream.engine.refits.refit import Fit
from orthostream.engine.refits.surrogacy import Surrogacy
from orthostream.engine.refits.training import leans_on_nuisances, learns_confounding
from orthostream.engine.reservoir import SHORT_STREAM, Reservoir
from orthostream.experiment.established import Established
from orthostream.inference.accumulators import Estimation
from orthostream.inference.allowance import Evidence, Move, padded
from orthostream.inference.quantile_sums import QuantileSums
from orthostream.ingest.admission import Admission
from orthostream.ingest.rollup import UnitRows
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.numerics.matrices import inverses_of, times
from orthostream.storage import stored

PROVISIONAL_REACH = 2  # nuisances fitted on c rows may score 2c, before their bias could show
_STARTLING_MOVE = 4.0  # in multiples of its noise


@stored("stream_state")
@dataclass
class StreamState:
    spec: dict[str, Any]
    ordered: bool  # false for a finished table, whose row order means nothing
    admission: Admission
    history_log: HistoryLog | None
    reservoir: Reservoir = field(default_factory=Reservoir)
    stepped: int = 0  # rows of the reservoir, taught ones included
    fit: Fit | None = None
    estimation: Estimation | None = None
    first_event_at: int | None = None  # in the reservoir, after any taught rows
    arrivals: list[float] = field(default_factory=list)  # the first and the latest, in seconds
    drifted: str | None = None  # what showed that the order of events is not random
    check: Check | None = None  # of the rows since the last refit
    early: EarlyResults = field(default_factory=EarlyResults)
    established: Established | None = None  # by complete windows, at the history's points and at each change
    quantiles: QuantileSums | None = None  # if any outcome is one
    revision: int = 0
    surrogacy: Surrogacy = field(default_factory=Surrogacy)

    @property
    def n(self) -> int:
        """The rows that have taken a step. A unit has one for each of the outcomes' different windows."""
        return self.estimation.n if self.estimation else 0

    @property
    def counted(self) -> int:
        """The rows, or units, that are in any effect."""
        return int(self.estimation.overall.sizes.sum()) if self.estimation else 0

    @property
    def sizes(self) -> Array:
        """Per arm, the observations that a result reports: those in any effect, and at the end every unit."""
        admission = self.admission
        return (
            self.estimation.overall.sizes if self.estimation else 0
        ) + admission.uncounted * admission.closed

    @property
    def pending(self) -> int:
        ledger = self.admission.ledger
        return self.admission.observations - self.n + (ledger.pending if ledger else 0)

    @property
    def is_long(self) -> bool:
        return self.fitted >= SHORT_STREAM

    @property
    def fitted(self) -> int:
        """The rows that the last real refit had."""
        return 0 if self.fit is None or self.fit.starter else self.fit.rows

    def awaits_refit(self, model: Model) -> bool:
        """Whether the estimate leans on nuisances that are not yet fit to carry an interval."""
        if model.spec.surrogates and not (self.fit and self.fit.audit.findings):
            return True
        return self.stepped > PROVISIONAL_REACH * self.fitted and leans_on_nuisances(model)

    @property
    def unchecked(self) -> int:
        """The rows of a long stream that wait for the bias check."""
        if not self.is_long:
            return 0
        return checkable_end(self.fitted, self.stepped) - (self.check.end if self.check else self.fitted)

    def bias(self, model: Model, *, for_intervals: bool = True) -> Evidence | None:
        if self.fit is None or self.estimation is None:
            return None
        index, findings = self.surrogacy.index, self.fit.audit.findings
        of_index = index.error(findings) if index and findings else None
        if not learns_confounding(model):
            return of_index and Evidence(self.n, self.estimation.anchor.shape, None, of_index=of_index)
        audit, latest = self.fit.audit, self.check.bias if self.check else None
        measured = audit.bias.followed_by(latest) if audit.bias and latest else audit.bias or latest
        return Evidence(
            self.n,
            self.estimation.anchor.shape,
            measured,
            self.unchecked_move() if for_intervals else None,
            audit.inherited,
            of_index=of_index,
        )

    def unchecked_move(self) -> Move | None:
        """How far unchecked rows have pulled the estimate, if that is startling. It may be new confounding."""
        assert self.estimation
        estimation, earlier = self.estimation, self.estimation.unchecked
        overall, before = (
            estimation.overall.sums,
            self.check.n if self.check else self.n - estimation.drift[0],
        )
        if not self.unchecked or not 1000 <= before < self.n:
            return earlier
        shift, growth = overall.solution().shift, (self.n - before) / before
        if self.check:
            shift = shift + estimation.anchor - padded(self.check.theta, shift.shape)
        sums = times(overall.jacobian, shift) + (earlier.sums * growth if earlier else 0)
        noise, flat = overall.score_squares() * growth, sums.reshape(len(sums), -1)
        with np.errstate(invalid="ignore"):  # an outcome that never varies has no noise, and no move
            distance = (flat * times(inverses_of(noise)[0], flat)).sum(axis=1)
        if not np.any(distance > _STARTLING_MOVE**2 + flat.shape[1]):
            return earlier
        return Move(earlier.sums + sums, earlier.noise + noise) if earlier else Move(sums, noise)

    def family(self, model: Model, early: bool = False) -> int:
        """How many of a verdict's intervals must hold at once: one for each deciding outcome, arm and horizon."""
        spec, ledger = model.spec, self.admission.ledger
        looks = np.array([outcome.role != "secondary" for outcome in spec.outcomes])
        if early and ledger:
            looks = looks * ledger.stages.early.sum(axis=0)[model.layout.outcome_columns[:, 0]]
        arms = self.admission.assignment.allocations[:, 1:].any(axis=0).sum()
        return max(int(looks.sum() * arms), 1) if spec.correction == "bonferroni" else 1

    def keeps_record(self, model: Model) -> bool:
        """Whether looks that nobody asked for are taken, so that a crossed guardrail stays on record."""
        return (
            self.ordered
            and model.spec.has_verdict
            and any(o.role == "guardrail" for o in model.spec.outcomes)
        )

    def add_waiting_early(self, model: Model) -> None:
        if self.early.waiting and isinstance(model, AverageEffect):
            units, self.early.waiting = UnitRows.joined(self.early.waiting), []
            family = self.family(model, early=True) * self.keeps_record(model)
            self.early.add(model, units, self.admission.assignment.allocations, family)

    def duration(self) -> float | None:
        """Seconds from the first exposure to the latest event: by their own times where they have them."""
        if "time" in self.spec:
            return self.admission.duration(self.ordered)
        return float(np.ptp(self.arrivals)) if self.arrivals else None
