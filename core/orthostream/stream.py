"""The estimator as a state machine. The same calls in the same order give the same state in any process.

It refits only when told to: its holder asks what is due, runs that anywhere, and installs the outcome.
"""

import math
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from orthostream import storage
from orthostream.data.changes import Change
from orthostream.data.layout import Batch, Layout
from orthostream.data.observations import Rows, counted_rows, without_taught
from orthostream.engine import drift
from orthostream.engine.anchoring import Anchored, has_strayed, reanchor
from orthostream.engine.early import EarlyResults
from orthostream.engine.history import HistoryLog
from orthostream.engine.refits.audit import Audit
from orthostream.engine.refits.check import Check, check_latest, checkable_end
from orthostream.engine.refits.long import Standing, carry_on
from orthostream.engine.refits.refit import Job, Refit, steady_arithmetic
from orthostream.engine.refits.short import cross_fit
from orthostream.engine.refits.surrogacy import SurrogateIndex, is_taught
from orthostream.engine.refits.training import (
    GivenNuisances,
    Trainer,
    cluster_folds,
    leans_on_nuisances,
    learns_confounding,
)
from orthostream.engine.reservoir import SHORT_STREAM, joined, next_refit
from orthostream.engine.state import PROVISIONAL_REACH, StreamState
from orthostream.errors import FormatError, SpecError
from orthostream.inference.accumulators import Estimation
from orthostream.inference.quantile_sums import QuantileSums
from orthostream.ingest.admission import Admission, Admitted
from orthostream.ingest.problems import is_serious
from orthostream.ingest.rollup import UnitRows
from orthostream.learners.predictor import LEARNERS, scikit_learner
from orthostream.models import model_for
from orthostream.models.base import Nuisances
from orthostream.models.loss import Loss
from orthostream.models.uplift import Uplift
from orthostream.numerics.arrays import Array
from orthostream.reporting import diagnostics, effects, looks, paths, summary, targeting
from orthostream.result import Diagnostics, History, Prediction, Problem, Result
from orthostream.result.headline import headline
from orthostream.spec import Spec
from orthostream.spec.revision import check_allocation, reread

_STARTER_ROWS = 64
_EARLY_ROWS = 128  # wait to be added together, since a single event can take a unit past every horizon
_FIRST_REACH = 256
_SHORT_GROWTH = 1.3  # a short stream that nobody waits for is refitted when it has grown by this much
_UNCHECKED_SHARE = 0.1  # and a long one's latest rows are checked for bias when they are this share of it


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
        self._state = StreamState(spec.to_dict(), not finished, admission, HistoryLog() if history else None)
        admission.until, self._state.revision = until, revision
        # What its holder knows of its source, for the result to report. They are not saved.
        self.upstream: list[Problem] = []
        self.rebuilding: float | None = None
        self._state.quantiles = QuantileSums() if spec.quantiles else None
        self._anchored: tuple[tuple[int, int], Anchored] | None = None  # the last one, and for which rows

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
        stream._state = state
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
            + sum(
                own.nbytes
                for own in [*sums, *filter(None, [state.quantiles]), *state.early.quantiles.values()]
            )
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
        self._enqueue(state.admission.admit(self.layout, batch), now)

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
        self._step(None)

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

    def close(self, now: float | None = None, until: float | None = None) -> None:
        """End the test for good. The log is complete up to `until`, by default its latest event."""
        admission = self._state.admission
        if not admission.closed:
            admission.until = next(
                (t for t in (until, admission.until, admission.latest()) if t is not None), None
            )
            self.end_windows(math.inf if admission.until is None else admission.until, now)
            admission.closed = True

    def pass_time(self, time: float, now: float | None = None) -> None:
        """Take the event time as having come, as a source knows from all its events."""
        self._enqueue(self._state.admission.pass_time(self.layout, time), now)

    def end_windows(self, until: float, now: float | None = None) -> None:
        """Step the units whose windows had ended by `until`, and drop the other open ones."""
        self._enqueue(self._state.admission.end_windows(self.layout, until), now)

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
        self._step(None)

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
        return self._state.reservoir.end >= self._boundary()

    def refit_due(self, settle: bool) -> bool:
        state = self._state
        if state.surrogacy.due(settle or self.blocked):
            return True
        if state.is_long or self.blocked:
            return self.blocked or self._check_due(settle)
        fitted = state.fitted
        return state.reservoir.end > (fitted if settle else max(fitted * _SHORT_GROWTH, _STARTER_ROWS - 1))

    def plan_refit(self, settle: bool) -> Callable[[], Refit | Check | SurrogateIndex] | None:
        if not self.refit_due(settle):
            return None
        state = self._state
        if state.surrogacy.due(settle=True):
            return state.surrogacy.plan(self.trainer)
        if state.is_long and not self.blocked:
            return self._plan_check()
        job = self._job(min(state.reservoir.end, self._boundary()))
        if not state.is_long:
            unshown = PROVISIONAL_REACH * state.fitted if state.history_log else None
            return partial(cross_fit, job, dict(state.admission.labels), unshown=unshown)
        assert state.fit
        assert state.estimation
        return partial(
            carry_on, job, state.fit, Standing.of(self.model, state.estimation, state.fit.converged)
        )

    def install(self, refit: Refit | Check | SurrogateIndex, now: float | None = None) -> None:
        """Put a refit in force, and step the rows that waited for it. A stale one is ignored."""
        if isinstance(refit, SurrogateIndex):
            self._install_index(refit, now)
            return
        if isinstance(refit, Check):
            self._install_check(refit)
            return
        state, rows = self._state, refit.fit.rows
        fitted = state.fitted
        if not fitted < rows <= min(self._boundary(), state.reservoir.end):
            return
        if refit.replayed is None:
            assert state.estimation
            if refit.fit.audit.bias is None and learns_confounding(self.model):
                state.estimation.unchecked = state.unchecked_move()
            state.estimation.move_anchor(refit.anchor)
            if refit.resummed is not None:
                state.estimation.overall.sums = deepcopy(refit.resummed)
        else:
            state.estimation, state.stepped = deepcopy(refit.replayed), rows
        state.fit, state.check = refit.fit, None
        self._mark_refit()
        if state.is_long:
            state.drifted = drift.shifted_treatment(state, self.model)
            state.estimation.start_block()
            state.reservoir.forget_before(rows)
        if state.history_log:
            timed = self.layout.time is not None
            state.history_log.mark_refit(
                state.counted, state.history_log.moment(state.n)[1] if timed else now
            )
            paths.record(self._solved(), self.model, now, refit.lead_up)
            state.history_log.forget_moments_before(state.n if state.is_long else 0)
        self._step(now)

    def settle(self, now: float | None = None) -> None:
        """Run every due refit here and now."""
        while refit := self.plan_refit(settle=True):
            self.install(refit(), now)

    def result(self) -> Result:
        result = summary.result(self._solved(), self.model, self.settled, self.upstream)
        result.rebuilding = self.rebuilding
        result.headline = headline(self.spec, result)
        return result

    def diagnostics(self) -> Diagnostics:
        own = self.trainer.learner is LEARNERS[self.spec.learner]
        return diagnostics.report(self._solved(), self.model, self.spec.learner if own else "scikit-learn")

    def history(self) -> History:
        return paths.report(self._solved(), self.model)

    def predict(self, batch: Batch) -> list[Prediction]:
        if isinstance(self.model, Uplift):
            return targeting.predict(self._state, self.model, batch)
        return effects.predict(self._solved(), self.model, batch)

    def with_nuisances(self, values: Array) -> tuple[Rows, Nuisances]:
        """Stamped rows, and what the models in force predict for them."""
        fit, estimation, allocations = (
            self._state.fit,
            self._state.estimation,
            self._state.admission.assignment.allocations,
        )
        assert fit
        assert estimation
        rows = Rows(self.layout, values, estimation.coordinates, fit.caps.limits, allocations)
        return rows, self.trainer.predict_by_fold(
            fit.folds, cluster_folds(rows), rows, fit.encoder.encode(values)
        )

    def _check_due(self, settle: bool) -> bool:
        state = self._state
        if state.unchecked <= (0 if settle else _UNCHECKED_SHARE * state.stepped) or state.fit is None:
            return False
        # A stream from an earlier format keeps its own allowance until its next refit.
        return self.trainer.measures_bias and (
            state.fit.audit.bias is not None or not state.fit.audit.inherited
        )

    def _plan_check(self) -> Callable[[], Check]:
        state, estimation = self._state, self._state.estimation
        assert state.fit
        assert estimation
        job, theta = (
            self._job(checkable_end(state.fitted, state.stepped)),
            estimation.overall.sums.solution().shift,
        )
        coordinates, anchor = deepcopy(estimation.coordinates), estimation.anchor
        return partial(check_latest, job, state.fit, coordinates, anchor, anchor + theta, state.n)

    def _install_index(self, index: SurrogateIndex, now: float | None) -> None:
        """A new index gives every event a new outcome, so the steps start again."""
        state = self._state
        if state.surrogacy.install(index):
            state.reservoir.chunks = [state.surrogacy.imputed(self.layout, c) for c in state.reservoir.chunks]
            state.fit, state.estimation, state.stepped = None, None, 0
            self._step(now)

    def _install_check(self, check: Check) -> None:
        state = self._state
        if (
            check.start == state.fitted
            and (state.check.end if state.check else 0) < check.end <= state.stepped
        ):
            state.check = check

    def _solved(self) -> StreamState:
        """The state, or a copy with its latest rows summed again if their solution has strayed from the anchor."""
        state, fit, estimation = self._state, self._state.fit, self._state.estimation
        if fit is None or estimation is None or (earlier := estimation.at_last_refit) is None:
            return state
        latest = estimation.n - earlier.count
        if not latest or (fit.converged and not has_strayed(self.model, estimation)):
            return state
        if self._anchored is None or self._anchored[0] != (fit.rows, state.stepped):
            job = replace(self._job(state.stepped), parts=state.reservoir.between(fit.rows, state.stepped))
            with steady_arithmetic():
                found = reanchor(
                    self.model, estimation.anchor, earlier, *job.scored(fit, estimation.coordinates)
                )
            self._anchored = (fit.rows, state.stepped), found
        anchor, sums, converged = self._anchored[1]
        state = copy(state)
        # Tangents at an anchor that had not converged are worth nothing until later rows outweigh them.
        state.fit = replace(fit, converged=converged and (fit.converged or latest > earlier.count))
        state.estimation = replace(estimation, anchor=anchor, overall=replace(estimation.overall, sums=sums))
        return state

    def _boundary(self) -> int:
        """The row at which the nuisances in force expire."""
        state = self._state
        fitted = state.fitted
        if self.spec.schedule == "fixed" and state.is_long and fitted < (state.first_event_at or 0):
            return min(next_refit(fitted), state.first_event_at or 0)
        return next_refit(fitted)

    def _job(self, end: int) -> Job:
        state = self._state
        parts = state.reservoir.between(state.reservoir.start, end)
        return Job(
            self.trainer,
            parts,
            end,
            state.admission.assignment.allocations,
            state.ordered,
            state.surrogacy.index,
        )

    def _note_established(self) -> None:
        """People change a test because of what it shows, so that stays on record."""
        if self.spec.has_verdict:
            looks.note_present(self._solved(), self.model)

    def _enqueue(self, admitted: list[Admitted], now: float | None) -> None:
        state, layout, allocations = self._state, self.layout, self._state.admission.assignment.allocations
        for _, early in admitted:
            state.early.waiting += [early] if early else []
            if sum(map(len, state.early.waiting)) >= _EARLY_ROWS:
                state.add_waiting_early(self.model)
        if not (parts := [complete for complete, _ in admitted if len(complete)]):
            return
        rows = UnitRows.joined(parts)
        if layout.unit is not None and not state.ordered:
            shuffled = np.random.default_rng(self.spec.seed).permutation(len(rows))
            rows = rows.reordered(
                rows.times(layout).argsort(kind="stable") if state.history_log else shuffled
            )
        values = rows.values
        if state.quantiles:
            state.quantiles.admit(layout, values, rows.listed, state.ordered)
        if state.history_log:
            counted = (
                counted_rows(layout, values, allocations) if layout.unit is not None else np.ones(len(values))
            )
            state.history_log.note_rows(counted, rows.times(layout))
        if state.first_event_at is None:
            state.first_event_at = state.reservoir.end
        state.reservoir.append(values)
        self._step(now)

    def _mark_refit(self) -> None:
        assert self._state.estimation
        self._state.estimation.mark_refit(self.model)
        self._step_quantiles()

    def _step_quantiles(self) -> None:
        state = self._state
        if state.quantiles:
            state.quantiles.catch_up(self.layout, state.n, state.admission.assignment.allocations)

    def _step(self, now: float | None) -> None:
        state, model = self._state, self.model
        first_rows = min(state.reservoir.end, _STARTER_ROWS)
        if first_rows and (state.fit is None or (state.fit.starter and first_rows >= 4 * state.fit.rows)):
            refit = cross_fit(self._job(first_rows), state.admission.labels, starter=True)
            state.fit, state.estimation, state.stepped = refit.fit, refit.replayed, first_rows
            self._mark_refit()
        fit, estimation = state.fit, state.estimation
        if fit is None or estimation is None:
            return
        end = min(state.reservoir.end, self._boundary())
        if not state.is_long and leans_on_nuisances(model):
            end = min(end, max(PROVISIONAL_REACH * fit.rows, _FIRST_REACH), SHORT_STREAM)
        while state.stepped < end:
            size = model.piece_size(estimation.coordinates)
            if state.history_log:
                size = min(size, max(state.history_log.next_n - state.n, 1))
            stop = min(end, state.stepped + size)
            values = without_taught(self.layout, joined(state.reservoir.between(state.stepped, stop)))
            state.stepped = stop
            if len(values):
                with np.errstate(all="ignore"):
                    estimation.advance(model, *self.with_nuisances(values), ordered=state.ordered)
                self._step_quantiles()
                clock = now if self.layout.time is None else None
                if state.history_log and state.history_log.due(state.n, state.counted, clock):
                    at_fixed_count = state.n >= state.history_log.next_n
                    snapshot = paths.record(self._solved(), model, now)
                    if at_fixed_count and snapshot and state.keeps_record(model):
                        state.established = looks.with_complete(state.established, snapshot)


def warm_up() -> None:
    """Compile, or load from the disk cache, every kernel of the default path."""
    rng = np.random.default_rng(0)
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
