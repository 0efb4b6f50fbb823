"""The library's front door: `Estimator` for a stream, `fit` for a finished table."""

import os
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from orthostream.data import readers
from orthostream.data.changes import event_time, read_change
from orthostream.data.layout import Batch
from orthostream.data.readers.completion import draft_rules
from orthostream.data.readers.files import load_frame
from orthostream.errors import SpecError
from orthostream.models.loss import Loss
from orthostream.progress import OnProgress, progress_bar, unseen
from orthostream.result import Diagnostics, History, Prediction, Result, page
from orthostream.sources.export import project
from orthostream.spec import Spec
from orthostream.spec.keywords import FitKeywords, Moment, SpecKeywords
from orthostream.stream import Code, Stream
from orthostream.tables.fitting import fit_in_parts
from orthostream.tables.inputs import LocalInput, files_of
from orthostream.tables.parts import Spool
from orthostream.tables.whole import Options, feed, fit_whole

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
        """Add events that train the nuisances and take no step, for a `schedule` or for `surrogates`."""
        batch = self._reader.read(rows)
        self._flush()
        feed(self._stream, batch, self._stream.teach)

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
        return self._settled().predict(readers.Reader(self._stream.layout, only_modifiers=True).read(rows))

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
        feed(self._stream, batch, lambda piece: self._stream.add(piece, time.time()))

    def _settled(self) -> Stream:
        self._flush()
        self._stream.settle(time.time())
        return self._stream


def fit(
    table: object,
    *,
    sheet: str | None = None,
    until: Moment | None = None,
    progress: bool = False,
    **spec: Unpack[FitKeywords],
) -> Result:
    """The estimate for a finished table of any size, in any row order. Takes the spec's fields as keywords.

    `table` is a data frame, Spark's included, or the path of a file, a folder or a glob. `sheet` is a workbook's.
    With a time column, the table is complete up to `until`, by default its latest event.
    `progress` shows a bar in a terminal.
    """
    with progress_bar("Fitting") if progress else nullcontext(unseen) as bar:
        stream = fit_stream(table, spec, sheet=sheet, until=until, progress=bar)
    return page.keep_for_notebook(stream.result(), stream.spec, stream.diagnostics())


def fit_stream(
    table: object,
    fields: Mapping[str, Any],
    *,
    sheet: str | None = None,
    until: Moment | None = None,
    history: bool = False,
    progress: OnProgress = unseen,
) -> Stream:
    fields, code = separate_code(fields)
    if fields.get("schedule") in ("separate", "fixed"):
        raise SpecError("fit learns from its own table; use Estimator.teach for the other schedules")
    if fields.get("source") is not None:
        parts = files_of(Path(table).expanduser()) if isinstance(table, str | os.PathLike) else [table]
        spec, batch, latest, upstream = project(parts, fields, sheet)
        options = Options(code, event_time(spec, "until", until), history, progress, latest)
        stream = fit_whole(spec, batch, options)
        stream.upstream = upstream
        return stream
    draft = draft_rules(fields)
    options = Options(code, event_time(draft.spec, "until", until), history, progress)
    if type(table).__module__.startswith("pyspark.sql"):
        from orthostream.tables.spark import fit_on_spark

        return fit_on_spark(table, fields, draft, options)
    with Spool() as spool:
        source = LocalInput(table, draft, sheet, spool, progress)
        if source.whole is None:
            return fit_in_parts(source, fields, draft, options)
        return fit_whole(*load_frame(source.whole, fields, draft, source.from_files), options)


def separate_code(spec: Mapping[str, Any]) -> tuple[dict[str, Any], Code]:
    fields = dict(spec)
    code = Code(nuisances=fields.pop("nuisances", None) or {})
    if isinstance(fields.get("model"), Loss):
        code.loss = fields["model"]
        fields["model"] = code.loss.name
    if not isinstance(fields.get("learner") or "", str):
        code.learner = fields.pop("learner")
    return fields, code
