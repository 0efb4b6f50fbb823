"""Taking back the observations from after the time at which a test is closed. It takes the rows themselves."""

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import counted_rows
from orthostream.engine.history import HistoryLog
from orthostream.engine.reservoir import Reservoir, joined
from orthostream.engine.state import StreamState
from orthostream.ingest.admission import Admitted
from orthostream.ingest.rollup import UnitRows
from orthostream.stream.stepping import Stepper


def holds_its_rows(state: StreamState, layout: Layout) -> bool:
    """A long stream has only their sums, and a quantile only a histogram."""
    is_plain = state.ordered and layout.spec.schedule == "interleaved" and not state.quantiles
    return is_plain and state.reservoir.start == 0 and state.reservoir.end > 0


def take_back(stepper: Stepper, until: float, now: float | None) -> None:
    """Start the steps again, from the rows that were complete by `until`."""
    state, layout, admission = stepper.state, stepper.layout, stepper.state.admission
    values = joined(state.reservoir.chunks)
    ends = np.where(np.isnan(values[:, layout.outcomes]), 0, layout.windows[:, 1]).max(axis=1)
    rows = UnitRows(values, ends)
    is_later = rows.times(layout) > until
    is_first = counted_rows(layout, values, admission.assignment.allocations) | (layout.unit is None)
    admission.take_back(layout, until, values, is_first, is_later)
    if not is_later.any():
        return
    state.reservoir, state.stepped, state.first_event_at = Reservoir(), 0, None
    state.fit = state.estimation = state.established = None
    if log := state.history_log:
        state.history_log = HistoryLog(
            allocations=[mark for mark in log.allocations if (mark[1] or 0) <= until]
        )
    stepper.enqueue([Admitted(rows.where(~is_later))], now)
