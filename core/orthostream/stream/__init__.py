"""The estimator as a state machine. The same calls in the same order give the same state in any process.

It refits only when told to: its holder asks what is due, runs that anywhere, and installs the outcome.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orthostream import storage
from orthostream.data.changes import Change
from orthostream.data.layout import Batch, Layout
from orthostream.data.observations import Rows
from orthostream.data.readers.arrays import to_array
from orthostream.data.readers.columns import read_leniently
from orthostream.engine.early import EarlyResults
from orthostream.engine.history import HistoryLog
from orthostream.engine.refits.audit import Audit
from orthostream.engine.refits.surrogacy import is_taught
from orthostream.engine.refits.training import (
    GivenNuisances,
    Trainer,
)
from orthostream.engine.reservoir import SHORT_STREAM
from orthostream.engine.state import StreamState
from orthostream.errors import FormatError, SpecError
from orthostream.inference.accumulators import Estimation
from orthostream.inference.quantile_sums import QuantileSums
from orthostream.ingest.admission import Admission
from orthostream.ingest.problems import is_serious
from orthostream.learners.predictor import LEARNERS, scikit_learner
from orthostream.models import model_for
from orthostream.models.base import Nuisances
from orthostream.models.loss import Loss
from orthostream.models.uplift import Uplift
from orthostream.numerics.arrays import Array
from orthostream.reporting import diagnostics, effects, input_checks, looks, paths, summary, targeting
from orthostream.result import Diagnostics, History, Prediction, Problem, Result
from orthostream.result.headline import headline
from orthostream.spec import Spec
from orthostream.spec.revision import check_allocation, reread
from orthostream.stream import hindsight
from orthostream.stream.scheduling import AnyRefit, RefitSchedule
from orthostream.stream.stepping import Stepper


@dataclass
class Code:
    """Python objects that stand in for parts of a spec. They are never saved."""

    loss: Loss | None = None
    learner: object = None  # scikit-learn estimators
    nuisances: GivenNuisances = field(default_factory=dict)

    @property
    def takes_periods(self) -> bool:
        """Whether covariates may be added. A user's functions are of the user's own."""
        return not (self.nuisances or self.loss)


class Stream:
    def __init__(
        self,
        spec: Spec,
        code: Code | None = None,
        *,
        finished: bool = False,
        history: bool = True,
        until: float | None = None,
        revision: int = 0,
        periods: int = 0,
    ) -> None:
        """A `finished` table may be in any order, unless it has a `history`. Events after `until` are ignored."""
        code = code or Code()
        self.spec = spec
        self.layout = Layout(spec)
        self.model = model_for(self.layout, code.loss)
        learner = LEARNERS[spec.learner] if code.learner is None else scikit_learner(code.learner)
        self.trainer = Trainer(self.model, learner, code.nuisances)
        if code.nuisances and not self.model.takes_nuisances:
            raise SpecError(f"{spec.model} learns its own nuisances; pre-fit them with schedule 'fixed'")
        admission = Admission.start(self.layout, finished)
        self._attach(StreamState(spec.to_dict(), not finished, admission, HistoryLog() if history else None))
        admission.until, admission.periods, self._state.revision = until, periods, revision
        self._state.quantiles = QuantileSums() if spec.quantiles else None
        # What its holder knows of its source, for the result to report. They are not saved.
        self.upstream: list[Problem] = []
        self.rebuilding: float | None = None

    @property
    def state(self) -> StreamState:
        """For reading only."""
        return self._state

    def to_bytes(self) -> bytes:
        return storage.dumps(self._state)

    @classmethod
    def from_bytes(cls, data: bytes | memoryview, code: Code | None = None) -> "Stream":
        state = storage.loads(data)
        if not isinstance(state, StreamState):
            raise FormatError("this is not a saved stream")
        stream = cls(Spec.parse(state.spec), code, finished=not state.ordered)
        stream._attach(state)
        return stream

    @property
    def n(self) -> int:
        return int(self._state.sizes.sum())

    @property
    def closed(self) -> bool:
        return self._state.admission.closed

    @property
    def pending(self) -> int:
        return self._state.pending

    @property
    def skipped(self) -> int:
        return self._state.admission.skipped

    @property
    def backlog(self) -> int:
        """Rows that wait for a refit."""
        return self._state.reservoir.end - self._state.stepped

    @property
    def settled(self) -> bool:
        return not self.refit_due(settle=True)

    @property
    def theta(self) -> list[float | None]:
        return effects.theta(self._state, self.model)

    @property
    def nbytes(self) -> int:
        state = self._state
        sums = state.estimation.all_sums if state.estimation else []
        points = state.history_log.points if state.history_log else []
        return (
            (400_000 if state.fit and not state.fit.starter else 20_000)
            + state.reservoir.nbytes
            + state.surrogacy.taught.nbytes
            + state.admission.assignment.clusters.nbytes * 2
            + sum(part.nbytes for part in state.admission.parts)
            + sum(own.nbytes for own in sums)
            + sum(own.nbytes for own in [state.quantiles, *state.early.quantiles.values()] if own)
            + (len(points) * (points[-1].values.nbytes + 300) if points else 0)
        )

    def add(self, batch: Batch, now: float | None = None) -> None:
        state = self._state
        if now is not None and len(batch) and not self.closed:
            state.arrivals = [state.arrivals[0] if state.arrivals else now, now]
        if self.spec.surrogates:
            teaches = is_taught(self.layout, batch.values)
            self.teach(Batch(batch.values[teaches]))
            batch = Batch(state.surrogacy.imputed(self.layout, batch.values[~teaches]), batch.labels)
        self._stepper.enqueue(state.admission.admit(self.layout, batch, now), now)

    def teach(self, batch: Batch) -> None:
        if self.spec.surrogates:
            if not self.closed:
                self._state.surrogacy.teach(
                    self.layout, batch.values, self._state.reservoir.end < SHORT_STREAM
                )
            return
        if self.spec.schedule == "interleaved":
            raise SpecError("this stream learns from its own events; set schedule to 'separate' or 'fixed'")
        self._state.reservoir.append(self._state.admission.taught_rows(self.layout, batch))
        self._stepper.step(None)

    def apply(self, change: Change, now: float | None = None) -> None:
        if change.allocation is not None:
            self.set_allocation(change.allocation, now, change.at)
        if change.fields:
            self.revise(change.fields)

    def set_allocation(self, allocation: object, now: float | None = None, at: float | None = None) -> None:
        """The split from event time `at` on, by default the stream's time. A closed stream ignores it."""
        shares, state = check_allocation(self.spec, allocation), self._state
        if self.closed:
            return
        self._note_established()
        admission = state.admission
        was_running = admission.assignment.shares(admission.latest()) > 0
        at, restamped = admission.change_split(self.layout, np.array(shares), at)
        if is_serious(restamped, self.n + state.pending) and np.all(np.array(shares)[was_running]):
            state.early = EarlyResults()  # they weighted these units by a split that did not hold
        if state.history_log:
            time = now if self.layout.time is None or math.isinf(at) else at
            state.history_log.mark_allocation(self.n + state.pending, time, shares)

    def close(
        self, now: float | None = None, until: float | None = None, latest: float | None = None
    ) -> None:
        """End the test for good. The log is complete up to `until`, by default its latest event.

        `latest` is the time of that event, where the stream has had only some of the log's.
        """
        admission = self._state.admission
        if not admission.closed:
            if until is None and admission.until is None:
                admission.find_until(self.layout, latest)
            until = admission.until if until is None else until
            if until is not None and until < (admission.latest() or until):
                if hindsight.holds_its_rows(self._state, self.layout):
                    hindsight.take_back(self._stepper, until, now)
                else:
                    admission.note_counted_after(until)
            admission.until = until
            self.end_windows(math.inf if until is None else until, now)
            admission.closed = True

    def default_ending(self, latest: float) -> tuple[float | None, list[Problem]]:
        return input_checks.default_ending(self._state.admission, self.layout, latest)

    def pass_time(self, time: float, now: float | None = None) -> None:
        """Take the event time as having come, as a source knows from all its events."""
        self._stepper.enqueue(self._state.admission.pass_time(self.layout, time, now), now)

    def end_windows(self, until: float, now: float | None = None) -> None:
        """Step the units whose windows had ended by `until`, and drop the other open ones."""
        self._stepper.enqueue(self._state.admission.end_windows(self.layout, until), now)

    def revise(self, changes: Mapping[str, Any]) -> None:
        """Change what only affects the reading."""
        spec = reread(self.spec, changes)
        if spec != self.spec:
            self._note_established()
            self.spec = self.layout.spec = self.model.spec = spec
            self._state.spec = spec.to_dict()
            self._state.revision += 1

    def adopt_history(self, other: "Stream") -> None:
        """Show the path of a stream that had the same rows in their own order."""
        self._state.history_log = other.state.history_log

    def add_observations(self, values: Array) -> None:
        """Step rows of a finished table that one of its parts has admitted. They are in random order."""
        self._state.reservoir.append(values)
        self._stepper.step(None)

    def adopt_estimation(self, merged: Estimation, audit: Audit, converged: bool) -> None:
        """Take its own estimation back, with the rest of a table merged in. `audit` is of that rest."""
        state, fit = self._state, self._state.fit
        assert fit
        state.estimation, state.fit = merged, replace(fit, converged=fit.converged and converged)
        state.fit.audit = fit.audit.followed_by(audit) if audit.rows else fit.audit

    def adopt_counts(self, admission: Admission, early: EarlyResults, quantiles: QuantileSums) -> None:
        """Take the merged counts of a table's parts."""
        state = self._state
        state.admission, state.early, state.quantiles = admission, early, state.quantiles and quantiles

    @property
    def has_learned(self) -> bool:
        """Whether more rows would improve neither the nuisances nor the caps."""
        fit = self._state.fit
        return fit is not None and not fit.caps.samples and (fit.plateau is not None or not fit.folds[0])

    @property
    def blocked(self) -> bool:
        """Whether a refit is due that no later one would replace."""
        return self._schedule.blocked

    def refit_due(self, settle: bool) -> bool:
        return self._schedule.due(settle)

    def plan_refit(self, settle: bool) -> Callable[[], AnyRefit] | None:
        return self._schedule.plan(settle)

    def install(self, refit: AnyRefit, now: float | None = None) -> None:
        """Put a refit in force, and step the rows that waited for it. A stale one is ignored."""
        self._schedule.install(refit, now)

    def settle(self, now: float | None = None) -> None:
        """Run every due refit here and now."""
        while refit := self.plan_refit(settle=True):
            self.install(refit(), now)

    def result(self) -> Result:
        result = summary.result(self._stepper.solved(), self.model, self.settled, self.upstream)
        result.rebuilding = self.rebuilding
        result.headline = headline(self.spec, result)
        return result

    def diagnostics(self) -> Diagnostics:
        own = self.trainer.learner is LEARNERS[self.spec.learner]
        return diagnostics.report(
            self._stepper.solved(), self.model, self.spec.learner if own else "scikit-learn"
        )

    def history(self) -> History:
        return paths.report(self._stepper.solved(), self.model)

    def predict(self, batch: Batch) -> list[Prediction]:
        if isinstance(self.model, Uplift):
            return targeting.predict(self._state, self.model, batch)
        return effects.predict(self._stepper.solved(), self.model, batch)

    def with_nuisances(self, values: Array) -> tuple[Rows, Nuisances]:
        """Stamped rows, and what the models in force predict for them."""
        return self._stepper.with_nuisances(values)

    def _attach(self, state: StreamState) -> None:
        self._state, self._stepper = state, Stepper(state, self.trainer)
        self._schedule = RefitSchedule(self._stepper)

    def _note_established(self) -> None:
        """People change a test because of what it shows, so that stays on record."""
        if self.spec.has_verdict:
            looks.note_present(self._stepper.solved(), self.model)


def warm_up() -> None:
    """Compile, or load from the disk cache, every kernel of the default path."""
    rng = np.random.default_rng(0)
    read_leniently("identifier", to_array("", np.arange(1_000)))
    fields = {
        "outcomes": ["y"],
        "treatment": "d",
        "covariates": ["a", "b"],
        "allocation": {"0": 0.5, "1": 0.5},
    }
    observational = {"allocation": None}, 600
    raw_events = {"cluster": "c", "unit": "u", "time": "t", "window": 1, "event_id": "e"}, 2
    for more, count in (observational, raw_events):
        stream = Stream(Spec.parse(fields | more), history=False)
        values = rng.random((count, stream.layout.width))
        values[:, stream.layout.arm] = values[:, stream.layout.arm] > 0.5
        values[:, stream.layout.outcomes] += 3 * (
            values[:, :1] > 0.5
        )  # gives the term search something to find
        stream.add(Batch(values))
        stream.close(until=9 if stream.spec.unit else None)
        stream.settle()
        stream.result()
