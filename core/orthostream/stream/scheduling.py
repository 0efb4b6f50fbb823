"""Which refit is due, and how its outcome is put in force."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial

from orthostream.engine import drift
from orthostream.engine.refits.check import Check, check_latest, checkable_end
from orthostream.engine.refits.long import Standing, carry_on
from orthostream.engine.refits.refit import Refit
from orthostream.engine.refits.short import cross_fit
from orthostream.engine.refits.surrogacy import SurrogateIndex
from orthostream.engine.refits.training import (
    learns_confounding,
)
from orthostream.engine.state import PROVISIONAL_REACH
from orthostream.reporting import paths
from orthostream.stream.stepping import STARTER_ROWS, Stepper

AnyRefit = Refit | Check | SurrogateIndex
_SHORT_GROWTH = 1.3  # a short stream that nobody waits for is refitted when it has grown by this much
_UNCHECKED_SHARE = 0.1  # and a long one's latest rows are checked for bias when they are this share of it


def _after_close(refit: Callable[[], Refit]) -> Refit:
    return replace(refit(), after_close=True)


class RefitSchedule:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._state, self.trainer = stepper, stepper.state, stepper.trainer
        self.model, self.layout = stepper.model, stepper.layout

    @property
    def blocked(self) -> bool:
        return self._state.reservoir.end >= self._stepper.boundary()

    def due(self, settle: bool) -> bool:
        state = self._state
        if state.surrogacy.due(settle or self.blocked):
            return True
        if state.is_long or self.blocked:
            return self.blocked or self._check_due(settle)
        fitted = state.fitted
        return state.reservoir.end > (fitted if settle else max(fitted * _SHORT_GROWTH, STARTER_ROWS - 1))

    def plan(self, settle: bool) -> Callable[[], AnyRefit] | None:
        if not self.due(settle):
            return None
        state = self._state
        if state.surrogacy.due(settle=True):
            return state.surrogacy.plan(self.trainer)
        if state.is_long and not self.blocked:
            return self._plan_check()
        job = self._stepper.job(min(state.reservoir.end, self._stepper.boundary()))
        if not state.is_long:
            unshown = PROVISIONAL_REACH * state.fitted if state.history_log else None
            refit = partial(cross_fit, job, dict(state.admission.labels), unshown=unshown)
            return partial(_after_close, refit) if state.admission.closed else refit
        assert state.fit
        assert state.estimation
        return partial(
            carry_on, job, state.fit, Standing.of(self.model, state.estimation, state.fit.converged)
        )

    def install(self, refit: AnyRefit, now: float | None = None) -> None:
        if isinstance(refit, SurrogateIndex):
            self._install_index(refit, now)
            return
        if isinstance(refit, Check):
            self._install_check(refit)
            return
        state, rows = self._state, refit.fit.rows
        fitted = state.fitted
        if not fitted < rows <= min(self._stepper.boundary(), state.reservoir.end):
            return
        if refit.replayed and "taken_back" in state.admission.notes and not refit.after_close:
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
        self._stepper.mark_refit()
        if state.is_long:
            state.drifted = drift.shifted_treatment(state, self.model)
            state.estimation.start_block()
            state.reservoir.forget_before(rows)
        if state.history_log:
            timed = self.layout.time is not None
            state.history_log.mark_refit(
                state.counted, state.history_log.moment(state.n)[1] if timed else now
            )
            paths.record(self._stepper.solved(), self.model, now, refit.lead_up)
            state.history_log.forget_moments_before(state.n if state.is_long else 0)
        self._stepper.step(now)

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
            self._stepper.job(checkable_end(state.fitted, state.stepped)),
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
            self._stepper.step(now)

    def _install_check(self, check: Check) -> None:
        state = self._state
        if (
            check.start == state.fitted
            and (state.check.end if state.check else 0) < check.end <= state.stepped
        ):
            state.check = check
