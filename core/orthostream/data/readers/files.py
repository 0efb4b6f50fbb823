"""Finished tables and files, whose contents complete the spec."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from orthostream.data.layout import Batch, Layout
from orthostream.data.readers import formats
from orthostream.data.readers.completion import complete, draft_rules
from orthostream.data.readers.events import from_dicts, is_events
from orthostream.data.readers.frames import Frame, from_table
from orthostream.data.readers.local_dates import refuse_day_numbers
from orthostream.data.readers.names import Wanted, require_columns
from orthostream.data.readers.reader import Reader
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError
from orthostream.spec import Spec

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
FEWEST_SUMMED = 10


def load(source: object, fields: Mapping[str, Any], sheet: str | None = None) -> tuple[Spec, Batch]:
    """The spec, with `arms` and `categorical` completed from a table or a file, and its events."""
    draft = draft_rules(fields)
    return load_frame(open_frame(source, draft, sheet), fields, draft, isinstance(source, str | os.PathLike))


def load_frame(frame: Frame, fields: Mapping[str, Any], draft: Rules, is_file: bool) -> tuple[Spec, Batch]:
    require_columns(draft.names, frame.columns, frame.header)
    spec = complete(fields, draft, frame)
    reader = Reader(Layout(spec))
    return spec, read_file(reader, frame) if is_file else reader.read_frame(frame)


def read_file(reader: Reader, frame: Frame) -> Batch:
    """The events of a whole file."""
    batch = reader.read_frame(frame)
    refuse_day_numbers(reader.layout, batch, whole_file=True)
    values = batch.values
    has_totals = len(values) >= FEWEST_SUMMED and is_totals(
        reader.layout, values[-1], lambda: np.nansum(values, 0)
    )
    return Batch(values[:-1], batch.labels) if has_totals else batch


def is_totals(layout: Layout, last: NDArray[np.float64], sums: Callable[[], NDArray[np.float64]]) -> bool:
    """Whether a last row has no arm, and for outcomes and treatments has only the sums of the others.

    `sums` gives those of all the rows, if it comes to that.
    """
    numbers = slice(layout.outcomes.start, layout.treatments.stop)
    if layout.unit is not None or (layout.arm and last[layout.arm] >= 0) or not np.nansum(abs(last[numbers])):
        return False
    return bool((np.isclose(last, sums() - last, 1e-4, 0) | np.isnan(last))[numbers].all())


def opened(path: Path) -> IO[bytes]:
    try:
        return path.expanduser().open("rb")
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}; check the path") from None


def default_format(path: Path) -> str:
    """For a file whose first bytes do not show one."""
    return formats.JSON if _JSON_SUFFIXES & set(path.suffixes[-2:]) else formats.CSV


def open_frame(source: Any, rules: Rules | None, sheet: str | None = None, hints: Wanted = None) -> Frame:
    """The columns that the rules name, of a path, a file's bytes or a table."""
    default = formats.CSV
    if isinstance(source, str | os.PathLike):
        default = default_format(Path(source))
        with opened(Path(source)) as file:
            source = file.read()
    if isinstance(source, bytes):
        body = formats.unpack(source)
        return formats.parse(body, formats.format_of(body, default), rules, sheet, hints)
    if is_events(source):
        return from_dicts(list(source), rules)
    return from_table(source, rules.names if rules else None)
