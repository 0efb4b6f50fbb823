"""A table in memory, a file, a folder or a glob, as pieces that can be read again and again."""

import glob
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from orthostream.data.ordering import SMALL_TABLE
from orthostream.data.readers import blocks
from orthostream.data.readers.arrays import is_text
from orthostream.data.readers.files import open_frame
from orthostream.data.readers.formats import TABLE_SUFFIXES, refusing_damage
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import find_columns
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError
from orthostream.numerics.arrays import Array
from orthostream.numerics.draws import drawn
from orthostream.progress import OnProgress
from orthostream.tables.parts import Parts, Spool, ThreadedParts, gathered, in_threads

_PIECE_VALUES = 1 << 21
_FEWEST_PARTS, _MOST_STRETCHES = 8, 8  # enough parts to keep the threads busy, each of which costs a merge
_SUFFIXES = TABLE_SUFFIXES | {".pq", ".feather", ".ipc", ".zip", ".zst", ".bz2"}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass
class Piece:
    """Some consecutive rows of a table."""

    frame: Frame
    first: int  # the number of its first row, from 0
    file: str | None = None  # if the table has several
    first_in_file: int | None = None  # None where rows have no order that a user could count in
    draws: Array | None = None  # each row's, if they come with it

    def __len__(self) -> int:
        return self.frame.rows

    def drawn(self, seed: int, share: float) -> tuple[Array, Array]:
        if self.draws is None:
            return drawn(self.first, len(self), seed, share)
        places = np.flatnonzero(self.draws <= share)
        return places, self.draws[places]

    def located(self, error: InputError, rows: slice | Array) -> InputError:
        """An error in some of its rows, with the file and the row that the user would look for."""
        places = np.arange(len(self))[rows] if isinstance(rows, slice) else rows
        if error.row is None or error.row > len(places) or self.first_in_file is None:
            return error.moved(None, self.file)
        return error.moved(self.first_in_file + int(places[error.row - 1]) + 1, self.file)


class TableInput(Protocol):
    rows: int
    from_files: bool
    totals: set[int]  # the numbers of the files' last rows that only sum the others, which `parts` leaves out

    def parts(self, numeric: Collection[str] | None = None) -> Parts:
        """Its items are pieces. With `numeric`, the other columns that hold plain numbers may be left empty."""


@dataclass
class _Stretch:
    """Rows that one thread reads."""

    rows: int
    read: Callable[[Collection[str] | None], Iterator[Frame]]
    file: str | None = None
    first_in_file: int = 0


class LocalInput:
    def __init__(
        self, table: object, rules: Rules, sheet: str | None, spool: Spool, progress: OnProgress
    ) -> None:
        self._rules, self._sheet, self._spool, self._progress = rules, sheet, spool, progress
        self._piece_rows = piece_rows(rules)
        self._stretches: list[_Stretch] = []
        self.whole: Frame | None = None  # if it is one small table
        path = Path(table).expanduser() if isinstance(table, str | os.PathLike) else None
        files = files_of(path) if path else []
        self.from_files, self.totals = bool(files), set[int]()
        if path is None or (files == [path] and blocks.is_small(path, SMALL_TABLE)):
            frame = open_frame(table, rules, sheet)
            self.whole = frame if frame.rows <= SMALL_TABLE else None
            self._add((_Stretch(piece.rows, partial(_kept, [piece])) for piece in self._cut(frame)), None)
        else:
            self._add_files(files, named=files != [path])
        self.rows = sum(stretch.rows for stretch in self._stretches)
        spool.expect(8 * self.rows * rules.width)

    def parts(self, numeric: Collection[str] | None = None) -> Parts:
        def pieces(stretch: _Stretch, first: int) -> Iterator[Piece]:
            done = 0
            try:
                for frame in stretch.read(numeric):
                    if frame.rows and first + done + frame.rows - 1 in self.totals:
                        frame = frame.take(slice(-1))
                    yield Piece(frame, first + done, stretch.file, stretch.first_in_file + done)
                    done += frame.rows
            except InputError as error:
                raise error.moved(None, stretch.file) from None

        def in_turn(numbers: range) -> Iterator[Piece]:
            return (piece for at in numbers for piece in pieces(self._stretches[at], firsts[at]))

        count = len(self._stretches)
        firsts = [0, *accumulate(stretch.rows for stretch in self._stretches)]
        step = min(max(count // _FEWEST_PARTS, 1), _MOST_STRETCHES)
        readers = {at: partial(in_turn, range(count)[at : at + step]) for at in range(0, count, step)}
        return ThreadedParts(readers, self._spool, self._progress)

    def _add(self, stretches: Iterator[_Stretch], file: str | None) -> None:
        done = 0
        try:
            for stretch in stretches:
                self._stretches.append(replace(stretch, file=file, first_in_file=done))
                done += stretch.rows
        except InputError as error:
            raise error.moved(None if error.row is None else done + error.row, file) from None

    def _cut(self, frame: Frame) -> Iterator[Frame]:
        starts = range(0, max(frame.rows, 1), self._piece_rows)
        return (frame.take(slice(start, start + self._piece_rows)) for start in starts)

    def _add_files(self, files: list[Path], named: bool) -> None:
        sizes = [0, *accumulate(file.stat().st_size for file in files)]
        for file, done in zip(files, sizes, strict=False):
            stretches = (
                self._row_groups(file) if blocks.is_parquet(file) else self._parsed(file, done, sizes[-1])
            )
            with_partitions = partial(_with_partitions, file.parent if named else Path(), self._rules)
            stretches = (
                replace(stretch, read=partial(with_partitions, stretch.read)) for stretch in stretches
            )
            self._add(stretches, str(file) if named else None)

    def _parsed(self, path: Path, bytes_before: int, all_bytes: int) -> Iterator[_Stretch]:
        """Parsing is slow, so it is done once, and the columns are kept."""

        def spooled(parse: blocks.Block) -> _Stretch:
            frame = parse()
            get = self._spool.put(frame)
            return _Stretch(frame.rows, lambda _: self._cut(get()))

        def progress(done: int) -> None:
            self._progress(bytes_before + done, all_bytes, "Reading")

        return in_threads(spooled, blocks.read_blocks(path, self._rules, self._sheet, progress))

    def _row_groups(self, path: Path) -> Iterator[_Stretch]:
        import pyarrow.parquet as pq

        with refusing_damage("Parquet"):
            metadata = pq.read_metadata(path)
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        for groups in gathered(range(len(sizes)), sizes.__getitem__, self._piece_rows // 2):
            yield _Stretch(
                sum(sizes[group] for group in groups), partial(self._read_row_groups, path, metadata, groups)
            )

    def _read_row_groups(
        self, path: Path, metadata: Any, groups: list[int], numeric: Collection[str] | None
    ) -> Iterator[Frame]:
        import pyarrow.parquet as pq

        spec, schema = self._rules.spec, metadata.schema.to_arrow_schema()
        found = {name: schema.field(at) for name, at in find_columns(self._rules.names, schema.names).items()}
        plain = {name: pa.types.is_primitive(field.type) for name, field in found.items()}
        if numeric is not None and spec.time in found and pa.types.is_timestamp(found[spec.time].type):
            numeric = set(numeric) - {spec.time}  # these cannot be day numbers, which a survey looks for
        needed = {name: found[name].name for name in needed_columns(self._rules, plain, numeric)}
        labels = [
            needed[name]
            for name in needed.keys() & {spec.arm_column, *spec.segments}
            if is_text(found[name].type)
        ]
        options = {"read_dictionary": labels, "buffer_size": 1 << 16, "pre_buffer": False}
        with refusing_damage("Parquet"), pq.ParquetFile(path, metadata=metadata, **options) as file:
            for batch in file.iter_batches(
                self._piece_rows, groups, list(needed.values()), use_threads=False
            ):
                columns = {name: batch.column(stored) for name, stored in needed.items()}
                batch.validate(full=True)
                yield Frame(dict.fromkeys(found, pa.nulls(len(batch))) | columns, len(batch), schema.names)


def _kept(frames: list[Frame], numeric: Collection[str] | None) -> Iterator[Frame]:
    return iter(frames)


def piece_rows(rules: Rules) -> int:
    return max(min(_PIECE_VALUES // rules.width, 1 << 18), 1 << 10)


def needed_columns(rules: Rules, plain: dict[str, bool], numeric: Collection[str] | None) -> list[str]:
    """Those that `TableInput.parts` must read, given which hold plain numbers."""
    if numeric is None:
        return list(plain)
    surveyed = surveyed_names(rules)
    return [name for name in plain if name in numeric or (name in surveyed and not plain[name])]


def surveyed_names(rules: Rules) -> set[str]:
    """The columns that may turn out to be categories or in a local style, which identifiers and arms are not."""
    return {field.name for field in rules.fields if field.kind not in ("identifier", "arm")}


def files_of(path: Path) -> list[Path]:
    """A file itself, the tables anywhere in a folder, or those that a glob matches."""
    if not os.path.isdir(path) and (os.path.exists(path) or not glob.has_magic(str(path))):
        return [path]
    found, spelt_out = [], set(path.parts)
    for match in [path] if os.path.isdir(path) else map(Path, glob.glob(str(path), recursive=True)):
        if any(name.startswith("_") for name in set(match.parts) - spelt_out):
            continue  # a wildcard passes over them, as a folder's search does
        if not match.is_dir():
            found.append(match)
            continue
        if (match / "_delta_log").is_dir():  # its folder also holds rows that have since been deleted
            raise InputError(f"{str(match)!r} is a Delta table; read it with Spark, and pass the DataFrame")
        inside = [file for file in match.rglob("*") if file.is_file()]
        # Spark, Hive and macOS leave files of their own beside the data.
        inside = [f for f in inside if not any(name[0] in "._" for name in f.relative_to(match).parts)]
        found += [f for f in inside if not f.suffix or f.suffix.lower() in _SUFFIXES]
    if not (found := sorted({file for file in found if file.stat().st_size})):
        raise InputError(f"there is no table in {str(path)!r}; check the path")
    return found


def _with_partitions(
    folder: Path, rules: Rules, read: Callable[..., Iterator[Frame]], numeric: Collection[str] | None
) -> Iterator[Frame]:
    """A folder such as variant=B stands for a column that its files leave out."""
    pairs = (name.partition("=") for name in folder.parts if "=" in name)
    values = {unquote(name): unquote(value) for name, _, value in pairs}
    header = list(values)
    found = {name: values[header[at]] for name, at in find_columns(rules.names, header).items()}
    for frame in read(numeric):
        added = {
            name: pa.repeat(pa.scalar(None if value == _NO_PARTITION else value, pa.string()), frame.rows)
            for name, value in found.items()
        }
        yield replace(frame, columns=added | frame.columns, header=[*frame.header, *header])
