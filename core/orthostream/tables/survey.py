"""A first look at every part, which settles what they must agree on: arms, categories, levels and local styles."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from orthostream.data.layout import Batch, Layout
from orthostream.data.readers.arrays import distinct, is_text, joined, plain, taken
from orthostream.data.readers.columns import convert, read_columns
from orthostream.data.readers.completion import complete
from orthostream.data.readers.files import FEWEST_SUMMED, is_totals
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.local_dates import refuse_day_numbers
from orthostream.data.readers.names import find_columns, require_columns
from orthostream.data.readers.reader import standardised
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError
from orthostream.numerics.arrays import Array
from orthostream.tables.inputs import Piece, TableInput, surveyed_names

_SAMPLED_ROWS = 4_000
_MOST_LABELS = 64  # of one piece; that is more than a spec may have of arms, or of a column's levels
_FIRST_TEXTS = 3  # the first two may be an empty cell and a word for a gap


@dataclass
class PieceReader:
    rules: Rules
    styled: dict[str, Any]  # a sample of each column that is in a local style, which one piece may not show

    def read(self, piece: Piece, rows: slice | Array) -> Array:
        frame = piece.frame.take(rows)
        try:
            self.rules.require(frame.columns, frame.header)
            return read_columns(self.rules, self.standardised(frame), frame.rows, frame.columns).values
        except InputError as error:
            raise piece.located(error, rows) from None

    def unchecked(self, piece: Piece) -> list[Array]:
        """Each field's values, in any numeric type. What cannot be read is infinite, for `read` to refuse."""
        if not piece.frame.columns.keys() >= set(self.rules.names):
            return list(self.read(piece, slice(None)).T)
        try:
            columns = self.standardised(piece.frame)
        except InputError as error:
            raise piece.located(error, slice(None)) from None
        return [convert(field, columns[field.name], {}) for field in self.rules.fields]

    def standardised(self, frame: Frame) -> dict[str, Any]:
        columns = dict(frame.columns)
        extended = [name for name in self.styled if name in columns and is_text(columns[name].type)]
        for name in extended:
            columns[name] = pa.concat_arrays(
                [plain(columns[name]).cast(pa.large_string()), self.styled[name]]
            )
        columns = standardised(replace(frame, columns=columns), self.rules)
        return columns | {name: columns[name][: frame.rows] for name in extended}


@dataclass
class TableSurvey:
    reader: PieceReader
    layout: Layout
    # Rows that show every level, the commonest first as a rule. They have only levels, treatments and times.
    sample: Batch

    @classmethod
    def of(cls, source: TableInput, fields: Mapping[str, Any], draft: Rules) -> "TableSurvey":
        spec, layout = draft.spec, Layout(draft.spec)
        assigned = spec.arm_column or spec.treatments[0]
        levels = [*spec.segments, *spec.modifiers]
        labels = levels if fields.get("arms") or fields.get("allocation") else [*levels, assigned]
        shown = {*labels, *spec.categorical, *filter(None, [spec.time, spec.weights])}
        if levels or (spec.unit and not spec.randomised):  # to tell exposures from other events
            shown.add(assigned)
        numbers = {column.name for column in layout.columns if column.kind == "number"} - set(spec.segments)
        stride = max(source.rows // _SAMPLED_ROWS, 1)
        look = partial(_look, labels, numbers - {spec.arm_column}, surveyed_names(draft), stride)
        glimpses = [glimpse for part in source.parts(shown).map(look, "Reading") for glimpse in part]
        if not glimpses:
            raise InputError("the table has no rows; check the query or the files that made it")
        frame = _joined([glimpse.piece.frame for glimpse in glimpses], draft)
        try:
            require_columns(draft.names, frame.columns, frame.header)
            layout = Layout(complete(fields, draft, frame))
            rules = Rules(layout)
            columns = standardised(frame, rules)
            sample = _read_some(rules, columns, shown | set(layout.spec.categorical), frame.rows)
            if source.from_files:
                refuse_day_numbers(layout, sample, whole_file=True)
        except InputError as error:
            raise _located(error, glimpses) from None
        styled = {
            name: plain(column).cast(pa.large_string())
            for name, column in frame.columns.items()
            if columns[name] is not column and is_text(column.type)
        }
        later = np.concatenate([glimpse.is_witness for glimpse in glimpses])
        order = np.lexsort((np.random.default_rng(spec.seed).random(len(later)), later))
        reader = PieceReader(rules, styled)
        if source.from_files:
            source.totals = _totals(source, reader, layout, glimpses)
            source.rows -= len(source.totals)
        return cls(reader, layout, Batch(sample.values[order], sample.labels))


@dataclass
class _Glimpse:
    piece: Piece  # with only some of its rows
    rows: Array  # which those are
    is_witness: Array  # whether a row is there for its label, and not as one of an even spread


def _look(
    labels: list[str], numbers: set[str], surveyed: set[str], stride: int, part: int, pieces: Iterator[Piece]
) -> list[_Glimpse]:
    """An even spread of rows, the first row with each label, and the last row, which may be one of totals.

    The spread may miss all the text of a column that is mostly empty, so the first rows that have any are added.
    """
    glimpses, varied = [], set[str]()
    for piece in pieces:
        spread = np.arange(-piece.first % stride, len(piece), stride)
        witnesses = [len(piece) - 1] if len(piece) else []
        for name in piece.frame.columns.keys() & set(labels):
            if not (name in numbers and pa.types.is_primitive(piece.frame.columns[name].type)):
                witnesses += _first_rows(piece.frame.columns[name])
        for name, column in piece.frame.columns.items():
            if name in surveyed - varied and is_text(column.type):
                firsts = _first_rows(taken(column, spread), _FIRST_TEXTS)
                if len(firsts) < _FIRST_TEXTS:
                    firsts = _first_rows(column, _FIRST_TEXTS)
                    witnesses += firsts
                if len(firsts) == _FIRST_TEXTS:
                    varied.add(name)
        rows = np.union1d(spread, witnesses).astype(np.intp)
        glimpses.append(_Glimpse(replace(piece, frame=piece.frame.take(rows)), rows, ~np.isin(rows, spread)))
    return glimpses


def _first_rows(column: Any, most: int = _MOST_LABELS) -> list[int]:
    if column.null_count == len(column) or pa.types.is_nested(column.type):
        return []
    values, codes = distinct(column)
    return [codes.index(code).as_py() for code in range(min(len(values), most))]


def _joined(frames: list[Frame], rules: Rules) -> Frame:
    header = list(dict.fromkeys(name for frame in frames for name in frame.header))
    present = {
        name for own in {tuple(frame.header) for frame in frames} for name in find_columns(rules.names, own)
    }
    columns = {
        name: joined(name, [frame.columns.get(name, pa.nulls(frame.rows)) for frame in frames])
        for name in present
    }
    return Frame(columns, sum(frame.rows for frame in frames), header, frames[0].delimiter)


def _read_some(rules: Rules, columns: Mapping[str, Any], names: set[str], rows: int) -> Batch:
    """What cannot be read is left out here, and refused when its piece is read."""
    batch = Batch(np.full((rows, rules.width), math.nan))
    for field in rules.fields:
        if field.name in names:
            batch.values[:, field.position] = convert(field, columns[field.name], batch.labels)
    batch.values[np.isinf(batch.values)] = math.nan
    return batch


def _totals(source: TableInput, reader: PieceReader, layout: Layout, glimpses: list[_Glimpse]) -> set[int]:
    """Only spreadsheets' exports end with them. A survey has none of Parquet's numbers, so it does not look there."""

    def of_pieces(part: int, pieces: Iterator[Piece]) -> list[tuple[str | None, Array]]:
        return [(piece.file, np.nansum(reader.read(piece, slice(None)), axis=0)) for piece in pieces]

    @cache
    def sums() -> dict[str | None, Array]:
        found: dict[str | None, Array] = {}
        for file, own in chain.from_iterable(source.parts().map(of_pieces, "Reading")):
            found[file] = found.get(file, 0) + own
        return found

    def sums_of(file: str | None) -> Array:
        return sums()[file]

    numbers = set[int]()
    for file, last in {glimpse.piece.file: glimpse for glimpse in glimpses if len(glimpse.rows)}.items():
        piece, place = last.piece, int(last.rows[-1])
        if layout.unit is None and (piece.first_in_file or 0) + place + 1 >= FEWEST_SUMMED:
            columns = reader.standardised(piece.frame)
            values = _read_some(reader.rules, columns, set(piece.frame.columns), piece.frame.rows).values
            has_outcome = not np.isnan(values[-1, layout.outcomes]).all()
            if has_outcome and is_totals(layout, values[-1], partial(sums_of, file)):
                numbers.add(piece.first + place)
    return numbers


def _located(error: InputError, glimpses: list[_Glimpse]) -> InputError:
    row = error.row
    for glimpse in glimpses if row is not None else []:
        assert row
        if row <= len(glimpse.rows):
            return glimpse.piece.located(error.moved(row, None), glimpse.rows)
        row -= len(glimpse.rows)
    return error
