"""Tables of any library as plain columns, without importing that library."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthostream.data.readers.columns import Column
from orthostream.data.readers.names import find_columns
from orthostream.errors import InputError


@dataclass
class Frame:
    """The wanted columns that a table has, under the wanted names."""

    columns: dict[str, Column]
    rows: int
    header: Sequence[str]


def is_column(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def to_frame(table: Any, wanted: Collection[str]) -> Frame:
    library = type(table).__module__.partition(".")[0]
    if isinstance(table, Mapping):
        header, columns = list(table), list(table.values()).__getitem__
    elif isinstance(table, np.ndarray) and table.dtype.names:
        return to_frame({name: table[name] for name in table.dtype.names}, wanted)
    elif hasattr(table, "iloc") and hasattr(table, "columns"):
        header, columns = list(table.columns), lambda position: table.iloc[:, position]
    elif library == "polars" and hasattr(table, "to_series"):
        header, columns = table.columns, table.to_series
    elif library == "pyarrow" and hasattr(table, "column_names"):
        header, columns = table.column_names, table.column
    elif hasattr(table, "__arrow_c_stream__") and not hasattr(table, "dtype"):
        import pyarrow as pa

        return to_frame(pa.RecordBatchReader.from_stream(table).read_all(), wanted)
    else:
        raise InputError(
            f"cannot read a {type(table).__name__}; pass a dict, a list of dicts, a dict of arrays, "
            "or a pandas, polars or Arrow table"
        )
    header = [str(name) for name in header]
    found = {name: _plain(name, columns(at)) for name, at in find_columns(wanted, header).items()}
    rows = len(next(iter(found.values()), ()))
    for name, column in found.items():
        if len(column) != rows:
            raise InputError(
                f"it has {len(column)} values and {next(iter(found))!r} has {rows}; make them equally long",
                column=name,
            )
    return Frame(found, rows, header)


def name_bins(column: Any) -> Any:
    """A pandas column whose categories are periods, or intervals as `pandas.cut` makes, with text for them."""
    categories: Any = getattr(getattr(column, "dtype", None), "categories", None)
    if getattr(categories, "inferred_type", None) not in ("interval", "period"):
        return column
    # By category: value by value, (0, 2] would be spelt (0.0, 2.0] in any batch that has a gap.
    return getattr(column, "array", column).rename_categories(categories.astype(str))


def _plain(name: str, column: Any) -> Column:
    library = type(column).__module__.partition(".")[0]
    if not is_column(column) or getattr(column, "ndim", 1) != 1 or isinstance(column, set | frozenset):
        raise InputError("this is not a column; give a list or a one-dimensional array", column=name)
    if library == "pyarrow" or isinstance(column, list | tuple):
        return column
    if library == "polars":
        return column.to_list() if str(column.dtype) in ("Object", "Int128") else column.to_arrow()
    if library == "pandas" and not isinstance(column.dtype, np.dtype):
        import pyarrow as pa

        column = name_bins(column)
        try:
            return pa.array(column)
        except (pa.ArrowException, TypeError):  # mixed categories, or a sparse column
            return column.tolist()
    if isinstance(column, np.ma.MaskedArray):
        return column.tolist()
    return np.asarray(column) if hasattr(column, "__array__") else list(column)
