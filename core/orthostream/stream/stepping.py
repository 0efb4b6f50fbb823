"""From admitted rows to steps on θ, with the history and the record that they leave."""

from copy import copy
from dataclasses import replace

import numpy as np

from orthostream.data.observations import Rows, counted_rows, without_taught
from orthostream.engine.anchoring import Anchored, has_strayed, reanchor
from orthostream.engine.refits.refit import Job, steady_arithmetic
from orthostream.engine.refits.short import cross_fit
from orthostream.engine.refits.training import (
    Trainer,
    cluster_folds,
    leans_on_nuisances,
)
from orthostream.engine.reservoir import SHORT_STREAM, joined, next_refit
from orthostream.engine.state import PROVISIONAL_REACH, StreamState
from orthostream.ingest.admission import Admitted
from orthostream.ingest.rollup import UnitRows
from orthostream.models.base import Nuisances
from orthostream.numerics.arrays import Array
from orthostream.reporting import looks, paths

STARTER_ROWS = 64
_EARLY_ROWS = 128  # wait to be added together, since a single event can take a unit past every horizon
_FIRST_REACH = 256


class Stepper:
    def __init__(self, state: StreamState, trainer: Trainer) -> None:
        self.state, self.trainer, self.model, self.layout = (
            state,
            trainer,
            trainer.model,
            trainer.model.layout,
        )
        self._anchored: tuple[tuple[int, int], Anchored] | None = None  # the last one, and for which rows

    def enqueue(self, admitted: list[Admitted], now: float | None) -> None:
        state, layout, allocations = self.state, self.layout, self.state.admission.assignment.allocations
        for _, early in admitted:
            state.early.waiting += [early] if early else []
            if sum(map(len, state.early.waiting)) >= _EARLY_ROWS:
                state.add_waiting_early(self.model)
        if not (parts := [complete for complete, _ in admitted if len(complete)]):
            return
        rows = UnitRows.joined(parts)
        if layout.unit is not None and not state.ordered:
            shuffled = np.random.default_rng(self.model.spec.seed).permutation(len(rows))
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
        self.step(now)

    def step(self, now: float | None) -> None:
        """Take a step for every queued row that the nuisances in force may score."""
        state, model = self.state, self.model
        first_rows = min(state.reservoir.end, STARTER_ROWS)
        if first_rows and (state.fit is None or (state.fit.starter and first_rows >= 4 * state.fit.rows)):
            refit = cross_fit(self.job(first_rows), state.admission.labels, starter=True)
            state.fit, state.estimation, state.stepped = refit.fit, refit.replayed, first_rows
            self.mark_refit()
        fit, estimation = state.fit, state.estimation
        if fit is None or estimation is None:
            return
        end = min(state.reservoir.end, self.boundary())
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
                    snapshot = paths.record(self.solved(), model, now)
                    if at_fixed_count and snapshot and state.keeps_record(model):
                        state.established = looks.with_complete(state.established, snapshot)

    def with_nuisances(self, values: Array) -> tuple[Rows, Nuisances]:
        fit, estimation, allocations = (
            self.state.fit,
            self.state.estimation,
            self.state.admission.assignment.allocations,
        )
        assert fit
        assert estimation
        rows = Rows(self.layout, values, estimation.coordinates, fit.caps.limits, allocations)
        return rows, self.trainer.predict_by_fold(
            fit.folds, cluster_folds(rows), rows, fit.encoder.encode(values)
        )

    def solved(self) -> StreamState:
        """The state, or a copy with its latest rows summed again if their solution has strayed from the anchor."""
        state, fit, estimation = self.state, self.state.fit, self.state.estimation
        if fit is None or estimation is None or (earlier := estimation.at_last_refit) is None:
            return state
        latest = estimation.n - earlier.count
        if not latest or (fit.converged and not has_strayed(self.model, estimation)):
            return state
        if self._anchored is None or self._anchored[0] != (fit.rows, state.stepped):
            job = replace(self.job(state.stepped), parts=state.reservoir.between(fit.rows, state.stepped))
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

    def boundary(self) -> int:
        """The row at which the nuisances in force expire."""
        state = self.state
        fitted = state.fitted
        if self.model.spec.schedule == "fixed" and state.is_long and fitted < (state.first_event_at or 0):
            return min(next_refit(fitted), state.first_event_at or 0)
        return next_refit(fitted)

    def job(self, end: int) -> Job:
        state = self.state
        parts = state.reservoir.between(state.reservoir.start, end)
        return Job(
            self.trainer,
            parts,
            end,
            state.admission.assignment.allocations,
            state.ordered,
            state.surrogacy.index,
        )

    def mark_refit(self) -> None:
        assert self.state.estimation
        self.state.estimation.mark_refit(self.model)
        self._step_quantiles()

    def _step_quantiles(self) -> None:
        state = self.state
        if state.quantiles:
            state.quantiles.catch_up(self.layout, state.n, state.admission.assignment.allocations)
