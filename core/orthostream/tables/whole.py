"""A table that one stream takes whole."""

import time
from collections.abc import Callable
from typing import NamedTuple

from orthostream.data.layout import Batch, Layout
from orthostream.data.ordering import random_order, table_order, time_order
from orthostream.engine.refits.surrogacy import is_taught
from orthostream.engine.reservoir import SHORT_STREAM
from orthostream.errors import InputError
from orthostream.experiment.periods import Periods, assignments, may_ramp
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.progress import OnProgress, unseen
from orthostream.spec import Spec
from orthostream.stream import Code, Stream

_PIECE = 20_000  # rows handed to the stream at once, which bounds what waits for a refit


class Options(NamedTuple):
    """What `fit` is given besides a table and a spec."""

    code: Code
    until: float | None
    history: bool
    progress: OnProgress
    latest: float | None = None  # of a source's export, which has more events than the table

    def stream(self, spec: Spec, periods: Periods | None, history: bool = False) -> Stream:
        count = len(periods or ())
        return Stream(spec, self.code, finished=True, history=history, until=self.until, periods=count)


def with_periods(spec: Spec, batch: Batch, code: Code) -> tuple[Spec, Batch, Periods | None]:
    """Adjusted for any ramp that the table shows."""
    layout, periods = Layout(spec), None
    if code.takes_periods and may_ramp(layout):
        periods = Periods.find(layout, assignments(layout, batch.values, len(batch)))
    if periods:
        spec, batch = periods.spec, Batch(periods.added_to(batch.values), batch.labels)
    return spec, batch, periods


def fit_whole(spec: Spec, batch: Batch, options: Options) -> Stream:
    spec, batch, periods = with_periods(spec, batch, options.code)
    stream = finish(options.stream(spec, periods), batch, options.progress, options.latest)
    if options.history and spec.time:  # without a time, the rows have no order for a history to follow
        stream.adopt_history(
            finish(options.stream(spec, periods, history=True), batch, latest=options.latest)
        )
    return stream


def finish(
    stream: Stream, batch: Batch, progress: OnProgress = unseen, latest: float | None = None
) -> Stream:
    """Give a stream the whole of a finished table, and settle it."""
    check_table(stream.model, batch)
    if stream.spec.surrogates:  # wherever they stand in the table, taught rows go first
        teaches = is_taught(stream.layout, batch.values)
        stream.teach(Batch(batch.values[teaches]))
        batch = Batch(batch.values[~teaches], batch.labels)
    done, order = 0, None

    def add(piece: Batch) -> None:
        nonlocal done
        stream.add(piece)
        done += len(piece)
        progress(done, len(batch))

    if stream.spec.unit is None and stream.state.history_log:
        order = (time_order if stream.spec.time else table_order)(stream.layout, batch.values)
    elif stream.spec.unit is None and len(batch) > SHORT_STREAM:
        # A long stream learns from earlier rows for later ones, which needs them alike. Files are often sorted.
        order = random_order(stream.layout, batch.values)
    elif stream.spec.unit is None:
        order = table_order(stream.layout, batch.values)  # as `send` has them, so that the folds are the same
    feed(stream, batch, add, order)
    if order is not None and stream.layout.time is not None:  # misdated rows show by being out of turn
        times, exposed = batch.values[:, stream.layout.time], stream.layout.is_exposure(batch.values)
        stream.state.admission.timeline.take_order(times, exposed)
    stream.close(latest=latest)
    stream.settle()
    return stream


def check_table(model: Model, batch: Batch) -> None:
    """Refuse a finished table that no later rows could mend."""
    weights = None if model.layout.weight is None else batch.values[:, model.layout.weight]
    if weights is not None and len(batch) and not (weights > 0).any():
        raise InputError(
            "every weight is 0; give weights above 0, or remove weights", column=model.spec.weights
        )
    model.check_table(batch.values)


def feed(stream: Stream, batch: Batch, add: Callable[[Batch], None], order: Array | None = None) -> None:
    """Pass the rows to `add` a piece at a time, with the refits that they wait for."""
    for start in range(0, len(batch), _PIECE):
        rows = slice(start, start + _PIECE)
        add(
            Batch(
                batch.values[rows] if order is None else batch.values.take(order[rows], axis=0), batch.labels
            )
        )
        while stream.blocked and (refit := stream.plan_refit(settle=False)):
            stream.install(refit(), time.time())
