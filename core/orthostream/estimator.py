"""The library's front door: `Estimator` for a stream, `fit` for a finished table."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from orthostream.data import readers
from orthostream.data.changes import event_time, read_change
from orthostream.data.layout import Batch
from orthostream.data.ordering import table_order
from orthostream.engine.reservoir import SHORT_STREAM
from orthostream.errors import SpecError
from orthostream.experiment.periods import with_periods
from orthostream.models.loss import Loss
from orthostream.numerics.arrays import Array
from orthostream.result import Diagnostics, History, Prediction, Problem, Result, page
from orthostream.sources.export import project
from orthostream.spec import Spec
from orthostream.spec.keywords import FitKeywords, Moment, SpecKeywords
from orthostream.stream import Code, Stream

_PIECE = 20_000  # rows handed to the stream at once, which bounds what waits for a refit
_BUFFERED_ROWS = 4_096


class Estimator:
    """A stream of events in arrival order. Takes the spec's fields as keywords.

    Besides names, `model` may be a `Loss`, `learner` a scikit-learn estimator or a [regressor, classifier]
    pair, and `nuisances` a dict of already fitted functions of the covariates.
    """

    def __init__(self, **spec: Unpack[SpecKeywords]) -> None:
        fields, code = separate_code(spec)
        self._attach(Stream(Spec.parse(fields), code))

    def _attach(self, stream: Stream) -> None:
        self.spec = stream.spec
        self._stream = stream
        self._reader = readers.Reader(stream.layout)
        self._buffer: list[bytes] = []  # single events are checked at once, and stepped together
        self._buffer_size = 1  # the first goes at once, since it starts the experiment's clock
        self._labels: dict[float, str] = {}

    def update(self, rows: object) -> None:
        """Add a dict, a list of dicts or a table. Bad input raises `InputError` and adds nothing."""
        is_event = type(rows) is dict and not getattr(next(iter(rows.values()), None), "shape", None)
        if is_event and (packed := self._reader.pack_row(rows, self._labels)):
            self._buffer.append(packed)
            if len(self._buffer) >= self._buffer_size:
                self._flush()
            return
        batch = self._reader.read(rows)
        self._flush()
        self._add(batch)

    def teach(self, rows: object) -> None:
        """Add events that train the nuisances and take no step, under schedule `separate` or `fixed`."""
        batch = self._reader.read(rows)
        self._flush()
        _feed(self._stream, batch, self._stream.teach)

    def set_allocation(self, allocation: Mapping[Any, float], at: Moment | None = None) -> None:
        """Declare the split. An arm that is left out, or given 0, is stopped.

        With a time column it applies to events timed from `at` on, by default the stream's time.
        """
        self._change({"allocation": allocation, "at": at})

    def revise(self, **fields: Unpack[SpecKeywords]) -> None:
        """Change what only affects the reading, such as `min_size`, or the roles and margins in `outcomes`."""
        self._change(fields)

    def close(self, until: Moment | None = None) -> None:
        """End the test for good. The log is complete up to `until`, by default its latest event."""
        end = event_time(self.spec, "until", until)
        self._flush()
        self._stream.close(time.time(), end)

    def estimate(self) -> Result:
        return page.keep_for_notebook(self._settled().result(), self.spec)

    def diagnostics(self) -> Diagnostics:
        return self._settled().diagnostics()

    def history(self) -> History:
        return self._settled().history()

    def predict(self, rows: object) -> list[Prediction]:
        """The effects at each row of modifiers."""
        return self._settled().predict(readers.read_modifiers(self._stream.layout, rows))

    def save(self, path: str | os.PathLike[str]) -> None:
        self._flush()
        try:
            data = self._stream.to_bytes()
        except TypeError:
            raise SpecError("a scikit-learn learner cannot be saved; name a built-in one instead") from None
        unfinished = Path(f"{path}.part")
        unfinished.write_bytes(data)
        unfinished.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **code: Any) -> "Estimator":
        """Code is never saved: pass again any `model` or `nuisances` that were Python objects."""
        estimator = cls.__new__(cls)
        estimator._attach(Stream.from_bytes(Path(path).read_bytes(), separate_code(code)[1]))
        return estimator

    def _repr_html_(self) -> str:
        """A notebook shows the whole report, history included."""
        return page.framed(
            page.render("Stream", self.spec, self.estimate(), self.diagnostics(), self.history())
        )

    def _change(self, asked: Mapping[str, Any]) -> None:
        change = read_change(self.spec, self._stream.closed, asked)
        self._flush()
        self._stream.apply(change, time.time())
        self.spec = self._stream.spec

    def _flush(self) -> None:
        if self._buffer:
            values = np.frombuffer(b"".join(self._buffer)).reshape(len(self._buffer), -1)
            batch = Batch(values, self._labels)
            self._buffer, self._labels, self._buffer_size = [], {}, _BUFFERED_ROWS
            self._add(batch)

    def _add(self, batch: Batch) -> None:
        _feed(self._stream, batch, lambda piece: self._stream.add(piece, time.time()))

    def _settled(self) -> Stream:
        self._flush()
        self._stream.settle(time.time())
        return self._stream


def fit(
    table: object, *, sheet: str | None = None, until: Moment | None = None, **spec: Unpack[FitKeywords]
) -> Result:
    """The estimate for a finished table, or a file's path, in any row order. `sheet` is a workbook's.

    With a time column, the table is complete up to `until`, by default its latest event.
    """
    stream = fit_stream(table, spec, sheet=sheet, until=until)
    return page.keep_for_notebook(stream.result(), stream.spec, stream.diagnostics())


def fit_stream(
    table: object,
    fields: Mapping[str, Any],
    *,
    sheet: str | None = None,
    until: Moment | None = None,
    history: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Stream:
    fields, code = separate_code(fields)
    if fields.get("source") is None:
        (spec, batch), latest, upstream = readers.load(table, fields, sheet), None, list[Problem]()
    else:
        spec, batch, latest, upstream = project(table, fields, sheet)
    if spec.schedule != "interleaved":
        raise SpecError("fit learns from its own table; use Estimator.teach for the other schedules")
    end, periods = latest if until is None else event_time(spec, "until", until), 0
    if not (code.nuisances or code.loss):  # those are functions of the user's own covariates
        spec, batch, periods = with_periods(spec, batch)
    stream = finish(Stream(spec, code, finished=True, history=False, until=end), batch, progress)
    stream.upstream = upstream
    if periods:
        stream.state.admission.notes["periods"] = periods
    if history and spec.time:  # without a time, the rows have no order for a history to follow
        stream.adopt_history(finish(Stream(spec, code, finished=True, until=end), batch))
    return stream


def finish(stream: Stream, batch: Batch, progress: Callable[[int, int], object] | None = None) -> Stream:
    """Give a stream the whole of a finished table, and settle it."""
    done, order = 0, None

    def add(piece: Batch) -> None:
        nonlocal done
        stream.add(piece)
        done += len(piece)
        if progress:
            progress(done, len(batch))

    if stream.spec.unit is None and stream.state.history_log:
        order = table_order(stream.layout, batch.values)
    elif stream.spec.unit is None and len(batch) > SHORT_STREAM:
        # A long stream learns from earlier rows for later ones, which needs them alike. Files are often sorted.
        order = np.random.default_rng(stream.spec.seed).permutation(len(batch))
    _feed(stream, batch, add, order)
    stream.close()
    stream.settle()
    return stream


def _feed(stream: Stream, batch: Batch, add: Callable[[Batch], None], order: Array | None = None) -> None:
    for start in range(0, len(batch), _PIECE):
        rows = slice(start, start + _PIECE)
        add(
            Batch(
                batch.values[rows] if order is None else batch.values.take(order[rows], axis=0), batch.labels
            )
        )
        while stream.blocked and (refit := stream.plan_refit(settle=False)):
            stream.install(refit(), time.time())


def separate_code(spec: Mapping[str, Any]) -> tuple[dict[str, Any], Code]:
    fields = dict(spec)
    code = Code(nuisances=fields.pop("nuisances", None) or {})
    if isinstance(fields.get("model"), Loss):
        code.loss = fields["model"]
        fields["model"] = code.loss.name
    if not isinstance(fields.get("learner") or "", str):
        code.learner = fields.pop("learner")
    return fields, code
