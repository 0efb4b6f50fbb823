"""The wanted columns of a table, as Arrow arrays. Every kind of input becomes a `Frame`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orthostream.data.readers.arrays import Array, taken, to_array
from orthostream.data.readers.names import Wanted, find_columns
from orthostream.errors import InputError


@dataclass
class Frame:
    columns: dict[str, Array]  # under the wanted names
    rows: int
    header: Sequence[str]  # every name that the input has
    delimiter: str | None = None  # of a CSV, where it hints at the decimal mark

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def take(self, rows: slice | NDArray[np.intp]) -> "Frame":
        if isinstance(rows, slice):
            columns = {name: column[rows] for name, column in self.columns.items()}
            return replace(self, columns=columns, rows=len(range(self.rows)[rows]))
        return replace(self, columns={n: taken(c, rows) for n, c in self.columns.items()}, rows=len(rows))


def named_columns(table: Any, wanted: Wanted) -> tuple[list[str], Callable[[int], Any]]:
    """A table's names, and a function from a name's position to its column."""
    if isinstance(table, np.ndarray) and table.dtype.names:
        table = {name: table[name] for name in table.dtype.names}
    if isinstance(table, pa.Table | pa.RecordBatch):
        return table.column_names, table.column
    if isinstance(table, Mapping):
        return list(map(str, table)), list(table.values()).__getitem__
    import narwhals as nw

    if nw.dependencies.is_pandas_like_dataframe(table):  # narwhals refuses one that repeats any name
        return list(map(str, table.columns)), lambda position: table.iloc[:, position]
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.DataFrame | nw.LazyFrame):
        header = frame.collect_schema().names()
        if isinstance(frame, nw.LazyFrame):
            frame = frame.select([header[at] for at in find_columns(wanted, header).values()]).collect()
        return header, lambda position: frame.get_column(header[position])
    if hasattr(table, "__arrow_c_stream__") and not hasattr(table, "dtype"):
        return named_columns(pa.table(table), wanted)
    raise InputError(
        f"cannot read a {type(table).__name__}; pass a dict, a list of dicts, a dict of arrays, "
        "or a pandas, polars, DuckDB or Arrow table"
    )


def from_table(table: Any, wanted: Wanted) -> Frame:
    header, column_at = named_columns(table, wanted)
    columns = {name: to_array(name, column_at(at)) for name, at in find_columns(wanted, header).items()}
    rows = len(next(iter(columns.values()), ()))
    for name, column in columns.items():
        if len(column) != rows:
            seen = f"it has {len(column)} values and {next(iter(columns))!r} has {rows}"
            raise InputError(f"{seen}; make them equally long", column=name)
    return Frame(columns, rows, header)
