"""Exposure events as rows of one stream's layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.readers import cells
from orthostream.data.readers.columns import read_leniently
from orthostream.numerics.arrays import Array
from orthostream.sources import values
from orthostream.spec.query import Query


class ExposureReader:
    def __init__(self, query: Query, layout: Layout) -> None:
        self.labels: dict[float, str] = {}  # of the levels that have been read since it was last emptied
        self._layout = layout
        filled = {*range(layout.outcomes.start, layout.outcomes.stop), layout.unit, layout.time}
        self._columns = {
            at: column
            for at, column in enumerate(layout.columns)
            if at not in filled and column.name not in query.before
        }
        self._readers: dict[str, Callable[[str], float]] = {
            "arm": partial(cells.arm, tuple(query.spec.arms or ())),
            "category": cells.category,
            "level": self._level,
        }

    def _level(self, text: str) -> float:
        level, label, _ = cells.hashed_label(text)
        if level == level:
            self.labels.setdefault(level, label)
        return level

    def read(self, events: Any, rows: Array) -> tuple[Array, Array, dict[tuple[str, str], Array]]:
        """The rows' values; which of them can be used; and, by cause and field, those with a fault.

        An exposure stands without a covariate or a segment, but not without anything else.
        """
        layout = self._layout
        matrix, usable, faults = np.full((len(rows), layout.width), np.nan), np.ones(len(rows), np.bool_), {}
        for at, column in self._columns.items():
            texts = events[column.name].take(rows)
            if column.kind in self._readers:
                read = values.each_distinct(texts, self._readers[column.kind])
            elif column.kind == "identifier":
                read = values.keys(texts)
            else:
                read = read_leniently("covariate", values.number_texts(events, column.name, rows))
            if column.kind == "probability":
                read[(read <= 0) | (read > 1)] = np.inf
            elif column.kind == "weight":
                read[read < 0] = np.inf
            if at < layout.covariates.stop or layout.segments.start <= at < layout.segments.stop:
                cause, faulty = "bad_attribute", np.isinf(read)
            else:
                cause, faulty = "unknown_arm" if at == layout.arm else "bad_exposure", ~np.isfinite(read)
                usable &= ~faulty
            if faulty.any():
                faults[cause, column.name] = rows[faulty]
            matrix[:, at] = np.where(faulty, np.nan, read)
        return matrix, usable, faults
