"""Events that come one by one, as dicts or JSON objects."""

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, starmap
from math import isnan, nan
from operator import itemgetter
from typing import Any

import numpy as np

from orthostream.data.readers import cells
from orthostream.data.readers.cells import BadCell
from orthostream.data.readers.columns import convert
from orthostream.data.readers.numpy_columns import Array, holds_numpy_times
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError

# Stands for a key that the event lacks: missing, like any NaN, yet told from a null by identity.
ABSENT = float("nan")
Record = tuple[Any, ...]

_BLOCK_ROWS = 1024
_FEW_ROWS = 12  # below this, NumPy's cost per call outweighs its speed
# The top bytes of the doubles that need no second look: below about 4e96, which leaves out infinities and NaNs.
_ORDINARY = bytes(byte for byte in range(256) if byte & 0x7F < 0x54)
_NOT_NUMBERS = (struct.error, TypeError, ValueError, OverflowError)


def _getter(keys: Sequence[Any]) -> Callable[[Any], Record]:
    return itemgetter(*keys) if len(keys) > 1 else lambda source: tuple(source[key] for key in keys)


class Records:
    """Reads records: tuples of an event's raw values in the order of `names`, plain numbers first."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.names = list(dict.fromkeys(rules.number_names + rules.names))
        self._slots = slots = {name: slot for slot, name in enumerate(self.names)}
        self._record = _getter(self.names)
        self._cells_of_row = _getter([field.name for field in rules.fields])
        self._cells_of_record = _getter([slots[field.name] for field in rules.fields])
        self._pack = struct.Struct(f"<{rules.width}d").pack
        self._count = len(rules.number_names)
        self._pack_numbers = struct.Struct(f"<{self._count}d").pack
        self._coded = [(field.position, field.read) for field in rules.fields if not field.is_number]
        self._levels = [field for field in rules.fields if field.kind == "level"]
        self._plain = [field for field in rules.fields if slots[field.name] < self._count]
        self._others = [field for field in rules.fields if slots[field.name] >= self._count]
        self._runs = _runs([(field.position, slots[field.name]) for field in self._plain])
        positions = {field.name: field.position for field in rules.fields}
        self._key_positions = [positions[group[0]] for group in rules.key_groups]

    def record(self, row: Any, number: int) -> Record:
        if not isinstance(row, Mapping):
            raise InputError(
                f"{cells.shown(row)} is not an event; give an object of names and values", row=number
            )
        return tuple([row.get(name, ABSENT) for name in self.names])

    def pack_row(self, row: Mapping[str, Any], labels: dict[float, str]) -> bytes:
        try:
            raw = self._cells_of_row(row)
        except (KeyError, TypeError, IndexError):
            return self.pack_record(self.record(row, 1), labels)
        return self._pack_cells(raw, labels, 1)

    def pack_record(self, record: Record, labels: dict[float, str], number: int = 1) -> bytes:
        return self._pack_cells(self._cells_of_record(record), labels, number)

    def _pack_cells(self, raw: Record, labels: dict[float, str], number: int) -> bytes:
        values = list(raw)
        try:
            for position, read in self._coded:
                values[position] = read(values[position])
            packed = self._pack(*values)
            ordinary = not packed[7::8].translate(None, _ORDINARY) and not holds_numpy_times(raw)
        except (BadCell, *_NOT_NUMBERS):
            ordinary = False
        if not ordinary:
            values = self._read_carefully(raw, number)
            packed = self._pack(*values)
        for field in self._rules.bounded:
            value = float(values[field.position])
            if value < field.low or value > field.high:
                raise field.out_of_range(value, number)
        for field in self._levels:
            if not isnan(values[field.position]):
                labels.setdefault(values[field.position], cells.hashed_label(raw[field.position])[1])
        return packed

    def _read_carefully(self, raw: Record, number: int) -> list[float]:
        values = []
        for field, cell in zip(self._rules.fields, raw, strict=True):
            try:
                value = nan if cell is None else field.read(cell)
            except BadCell as bad:
                raise bad.at(number, field.name) from None
            if value < field.low or value > field.high:
                raise field.out_of_range(value, number)
            values.append(value)
        if any(raw[position] is ABSENT for position in self._key_positions):
            by_name = {field.name: cell for field, cell in zip(self._rules.fields, raw, strict=True)}
            self.check_keys(tuple(by_name[name] for name in self.names), number)
        for rule in self._rules.required:
            if isnan(values[rule.field.position]) and (rule.given is None or not isnan(values[rule.given])):
                raise rule.missing(number)
        return values

    def check_keys(self, record: Record, number: int) -> None:
        for group in self._rules.key_groups:
            if all(record[self._slots[name]] is ABSENT for name in group):
                message = "the event has no such key; add it, with null if its value is missing"
                raise InputError(message, row=number, column=group[0])

    def from_rows(self, rows: Sequence[Any], first_row: int) -> list[Record]:
        try:
            return list(map(self._record, rows))
        except (KeyError, TypeError, IndexError):
            return [self.record(row, number) for number, row in enumerate(rows, first_row)]

    def read_rows(self, rows: Sequence[Any], first_row: int, labels: dict[float, str]) -> Array:
        values = np.empty((len(rows), self._rules.width))
        for start in range(0, len(rows), _BLOCK_ROWS):
            records = self.from_rows(rows[start : start + _BLOCK_ROWS], first_row + start)
            values[start : start + _BLOCK_ROWS] = self.read(
                records, first_row + start, labels, plain=not holds_numpy_times(chain.from_iterable(records))
            )
        return values

    def read(
        self, records: list[Record], first_row: int, labels: dict[float, str], plain: bool = True
    ) -> Array:
        """`plain` records hold no NumPy times."""
        rules = self._rules
        if len(records) < _FEW_ROWS and len(rules.fields) == rules.width:
            packed = [self.pack_record(record, labels, row) for row, record in enumerate(records, first_row)]
            return np.frombuffer(b"".join(packed)).reshape(-1, rules.width)
        block = np.full((len(records), rules.width), nan)
        fields = rules.fields
        with suppress(*_NOT_NUMBERS):
            packed = list(starmap(self._pack_numbers, map(itemgetter(slice(self._count)), records)))
            numbers = np.frombuffer(b"".join(packed)).reshape(len(records), self._count)
            if plain:
                fields = self._others
                for positions, slots in self._runs:
                    block[:, positions] = numbers[:, slots]
        for field in fields:
            column = list(map(itemgetter(self._slots[field.name]), records))
            block[:, field.position] = convert(field, column, first_row, labels)
        for index in np.flatnonzero(np.isnan(block[:, self._key_positions]).any(axis=1)).tolist():
            self.check_keys(records[index], first_row + index)
        rules.check(block, first_row)
        return block


def _runs(pairs: list[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Pairs of indices as the fewest pairs of slices."""
    runs: list[tuple[slice, slice]] = []
    for left, right in pairs:
        if runs and (runs[-1][0].stop, runs[-1][1].stop) == (left, right):
            lefts, rights = runs.pop()
            runs.append((slice(lefts.start, left + 1), slice(rights.start, right + 1)))
        else:
            runs.append((slice(left, left + 1), slice(right, right + 1)))
    return runs
