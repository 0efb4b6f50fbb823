"""Events, which are dicts or decoded JSON, as a `Frame`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import pyarrow as pa

from orthostream.data.readers.arrays import NOT_CONVERTIBLE, Array, from_cells, joined
from orthostream.data.readers.cells import shown
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import find_columns
from orthostream.data.readers.rules import ABSENT, Record, Rules, lacks_key
from orthostream.errors import InputError

ToRecord = Callable[[Any], Record]

_BLOCK_ROWS = 512  # the objects of a block stay in the cache while they are converted
_USUAL_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.float64(), float: pa.float64()}


def is_events(rows: object) -> bool:
    return isinstance(rows, list | tuple | Iterator) and not hasattr(rows, "__arrow_c_stream__")


def check_events(events: Sequence[Any]) -> None:
    for row, event in enumerate(events, 1):
        if isinstance(event, InputError):  # where JSON stopped making sense
            raise event.moved(row, None)
        if not hasattr(event, "keys"):
            raise InputError(f"{shown(event)} is not an event; give an object of names and values", row=row)


def recorder(keys: Sequence[Any], absent: Sequence[Any]) -> ToRecord:
    """A function that gives a dict's values under `keys`, or for each that it lacks, the one in `absent`."""
    values_of = itemgetter(*keys) if len(keys) > 1 else lambda event: tuple(event[key] for key in keys)

    def record(event: Mapping[Any, Any]) -> Record:
        try:
            return values_of(event)
        except KeyError:
            return tuple(map(event.get, keys, absent))

    return record


def from_dicts(events: Sequence[Any], rules: Rules | None, *, whole: bool = True) -> Frame:
    """Their keys are the header. Unless they are the `whole` table, a key that none has may be in the others."""
    check_events(events)
    present = list(dict.fromkeys(chain.from_iterable(events)))
    header = list(map(str, present))
    keys = {name: present[at] for name, at in find_columns(rules.names if rules else None, header).items()}
    if rules and whole:
        rules.require(keys, header)
    names = rules.names if rules and not whole else list(keys)
    record = recorder(
        [keys.get(name, name) for name in names], [rules and rules.absent[name] for name in names]
    )
    return Frame(from_events(events, record, names, rules).columns, len(events), header)


def from_events(events: Sequence[Any], record: ToRecord, names: Sequence[str], rules: Rules | None) -> Frame:
    """`record` gives an event's values for `names`. With `rules`, it must have the keys that they ask for."""
    parts = []
    for start in range(0, len(events), _BLOCK_ROWS):
        records = list(map(record, events[start : start + _BLOCK_ROWS]))
        for group in rules.key_groups if rules else ():
            _require_key(records, group, [names.index(name) for name in group if name in names], start + 1)
        parts.append(_to_structs(records, names, start + 1))
    if len({part.type for part in parts}) == 1:
        columns = pa.concat_arrays(parts).flatten()
    else:
        columns = [joined(name, [part.field(at) for part in parts]) for at, name in enumerate(names)]
    return Frame(dict(zip(names, columns, strict=True)), len(events), names)


def _require_key(records: Sequence[Record], group: list[str], slots: list[int], first_row: int) -> None:
    for row, record in enumerate(records, first_row):
        if record[slots[0]] is ABSENT and lacks_key(record, slots):
            message = "the event has no such key; add it, with null if its value is missing"
            raise InputError(message, row=row, column=group[0])


def _to_structs(records: Sequence[Record], names: Sequence[str], first_row: int) -> Array:
    # One call does it, if the type of each column's first value holds for the rest.
    firsts = [next((r[slot] for r in records if r[slot] is not None), 0) for slot in range(len(names))]
    with suppress(KeyError, *NOT_CONVERTIBLE):
        return pa.array(records, pa.struct(zip(names, [_USUAL_TYPES[type(v)] for v in firsts], strict=True)))
    columns = [from_cells(name, [each[at] for each in records], first_row) for at, name in enumerate(names)]
    return pa.StructArray.from_arrays(columns, names)
