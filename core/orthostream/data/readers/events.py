"""Events, which are dicts or decoded JSON, as a `Frame`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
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

_BLOCK_ROWS = 512  # the objects of a block stay in the cache while they are converted
_USUAL_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.float64(), float: pa.float64()}


def is_events(rows: object) -> bool:
    return isinstance(rows, list | tuple | Iterator) and not hasattr(rows, "__arrow_c_stream__")


def check_events(events: Iterable[Any]) -> None:
    for row, event in enumerate(events, 1):
        if not hasattr(event, "keys"):
            raise InputError(f"{shown(event)} is not an event; give an object of names and values", row=row)


def recorder(keys: Sequence[Any], absent: Sequence[Any]) -> Callable[[Any], Record]:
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
    absent = [rules.absent[name] if rules else None for name in names]
    record = recorder([keys.get(name, name) for name in names], absent)
    return replace(from_records(in_blocks(events, record), names, rules), header=header)


def in_blocks(events: Sequence[Any], record: Callable[[Any], Record]) -> Iterator[list[Record]]:
    return (list(map(record, events[at : at + _BLOCK_ROWS])) for at in range(0, len(events), _BLOCK_ROWS))


def from_records(blocks: Iterable[Sequence[Record]], names: Sequence[str], rules: Rules | None) -> Frame:
    """With `rules`, an event must have the keys that they ask for."""
    parts, rows = [], 0
    for records in blocks:
        for group in rules.key_groups if rules else ():
            _require_key(records, group, [names.index(name) for name in group if name in names], rows + 1)
        parts.append(_to_structs(records, names, rows + 1))
        rows += len(records)
    if parts and all(part.type == parts[0].type for part in parts):
        columns = pa.concat_arrays(parts).flatten()
    else:
        columns = [joined(name, [part.field(at) for part in parts]) for at, name in enumerate(names)]
    return Frame(dict(zip(names, columns, strict=True)), rows, names)


def _require_key(records: Sequence[Record], group: list[str], slots: list[int], first_row: int) -> None:
    slot = slots[0]
    for row, record in enumerate(records, first_row):
        if record[slot] is ABSENT and lacks_key(record, slots):
            message = "the event has no such key; add it, with null if its value is missing"
            raise InputError(message, row=row, column=group[0])


def _to_structs(records: Sequence[Record], names: Sequence[str], first_row: int) -> Array:
    firsts = list(records[0])
    for slot in (slot for slot, first in enumerate(firsts) if first is None):
        firsts[slot] = next((record[slot] for record in records if record[slot] is not None), 0)
    with suppress(KeyError, *NOT_CONVERTIBLE):  # one call does it, if each column keeps to its first type
        return pa.array(records, _struct(tuple(names), tuple(map(type, firsts))))
    columns = [from_cells(name, [each[at] for each in records], first_row) for at, name in enumerate(names)]
    return pa.StructArray.from_arrays(columns, names)


@lru_cache(256)
def _struct(names: tuple[str, ...], types: tuple[type, ...]) -> Any:
    return pa.struct(zip(names, map(_USUAL_TYPES.__getitem__, types), strict=True))
