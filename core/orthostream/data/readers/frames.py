"""The wanted columns of a table, as Arrow arrays. Every kind of input becomes a `Frame`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orthostream.data.readers.arrays import NOT_CONVERTIBLE, Array, from_cells, joined, taken, to_array
from orthostream.data.readers.cells import shown
from orthostream.data.readers.names import Wanted, find_columns
from orthostream.data.readers.rules import ABSENT, Record, Rules, lacks_key
from orthostream.errors import InputError

_BLOCK_ROWS = 512  # the objects of a block stay in the cache while they are converted
_USUAL_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.float64(), float: pa.float64()}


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


def is_events(rows: object) -> bool:
    return isinstance(rows, list | tuple | Iterator) and not hasattr(rows, "__arrow_c_stream__")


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
    columns = {name: _uncopied(name, column_at(at)) for name, at in find_columns(wanted, header).items()}
    rows = len(next(iter(columns.values()), ()))
    for name, column in columns.items():
        if len(column) != rows:
            seen = f"it has {len(column)} values and {next(iter(columns))!r} has {rows}"
            raise InputError(f"{seen}; make them equally long", column=name)
    return Frame(columns, rows, header)


def _uncopied(name: str, column: Any) -> Array:
    """Polars holds text as views. Asked for an Arrow array it rewrites them, which a stream of them spares."""
    is_views = str(getattr(column, "dtype", "")) == "String" and hasattr(column, "__arrow_c_stream__")
    return pa.chunked_array(column) if is_views else to_array(name, column)


def from_records(blocks: Iterable[Sequence[Record]], names: Sequence[str], rules: Rules | None) -> Frame:
    """With `rules`, an event must have the keys that they ask for."""
    parts, rows = [], 0
    for records in blocks:
        for group in rules.key_groups if rules else ():
            _require_key(records, group, [names.index(name) for name in group if name in names], rows + 1)
        parts.append(_to_structs(records, names, rows + 1))
        rows += len(records)
    if len({part.type for part in parts}) == 1:
        columns = (pa.concat_arrays(parts) if parts[1:] else parts[0]).flatten()
    else:
        columns = [joined(name, [part.field(at) for part in parts]) for at, name in enumerate(names)]
    return Frame(dict(zip(names, columns, strict=True)), rows, names)


def _require_key(records: Sequence[Record], group: list[str], slots: list[int], first_row: int) -> None:
    if any(map(is_, map(itemgetter(slots[0]), records), repeat(ABSENT))):
        for row, record in enumerate(records, first_row):
            if lacks_key(record, slots):
                message = "the event has no such key; add it, with null if its value is missing"
                raise InputError(message, row=row, column=group[0])


def _to_structs(records: Sequence[Record], names: Sequence[str], first_row: int) -> Array:
    # One call does it, if the type of each column's first value holds for the rest.
    firsts = [
        next((record[slot] for record in records if record[slot] is not None), 0) if first is None else first
        for slot, first in enumerate(records[0])
    ]
    with suppress(KeyError, *NOT_CONVERTIBLE):
        return pa.array(records, _struct(tuple(map(type, firsts))))
    columns = [from_cells(name, [each[at] for each in records], first_row) for at, name in enumerate(names)]
    return pa.StructArray.from_arrays(columns, list(map(str, range(len(names)))))


@lru_cache(256)
def _struct(types: tuple[type, ...]) -> Any:
    return pa.struct([(str(slot), _USUAL_TYPES[kind]) for slot, kind in enumerate(types)])


def from_events(events: Sequence[Any], rules: Rules | None, keys: Mapping[str, Any]) -> Frame:
    """`keys` are those under which the events hold each of the wanted names."""
    absent = [rules.absent(name) if rules else None for name in keys]

    def records(start: int) -> list[Record]:
        block = events[start : start + _BLOCK_ROWS]
        with suppress(KeyError, TypeError, IndexError):
            if len(keys) > 1:
                return list(map(itemgetter(*keys.values()), block))
        for row, event in enumerate(block, start + 1):
            if not isinstance(event, Mapping):
                raise InputError(
                    f"{shown(event)} is not an event; give an object of names and values", row=row
                )
        return [tuple(map(event.get, keys.values(), absent)) for event in block]

    return from_records(map(records, range(0, len(events), _BLOCK_ROWS)), list(keys), rules)


def from_event_table(events: Sequence[Any], rules: Rules | None, *, whole: bool = True) -> Frame:
    """Their keys are the header. Unless they are the `whole` table, a key that none has may be in the others."""
    present = list(dict.fromkeys(chain.from_iterable(e for e in events if isinstance(e, Mapping))))
    header = list(map(str, present))
    keys = {name: present[at] for name, at in find_columns(rules.names if rules else None, header).items()}
    if rules and not whole:
        keys = {name: keys.get(name, name) for name in rules.names}
    elif rules and all(isinstance(event, Mapping) for event in events[:1]):
        rules.require(keys, header)
    return replace(from_events(events, rules, keys), header=header)
