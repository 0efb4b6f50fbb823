"""CSV as people save it: any common delimiter, a title above the header, blank rows."""

import codecs
import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from orthostream.data.readers.cells import shown
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import MAX_TITLE_ROWS, Wanted, find_columns, header_score
from orthostream.errors import InputError, LimitError

_DELIMITERS = ",;\t|"
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")
LONGEST_ROW = 1 << 22  # bytes, which is also the size of Arrow's blocks
_HEAD_BYTES = 1 << 21
_HEADER_LINES = 8  # a quoted name may hold line breaks
_COMMON_NULLS = ["", "NA", "N/A", "NaN", "nan", "null", "NULL", "None"]


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    end: int  # where the data starts, in bytes


def read_delimited(body: bytes, wanted: Wanted, numbers: Collection[str]) -> Frame:
    """Columns are text, but for those among `numbers` if all of those are plainly written."""
    header = find_header(body, wanted)
    found = find_columns(wanted, header.names)
    if not found:
        return Frame({}, 0, header.names)
    data = memoryview(body)[header.end :]
    quoted = body.find(b'"', header.end) >= 0
    unpaired = quoted and body.count(b'"', header.end) % 2
    if unpaired:  # before parsing, which would blame the number of cells
        _check_quotes(data, header)
    types = {at: pa.float64() if name in numbers else pa.string() for name, at in found.items()}
    table = _read_rows(data, header, types, quoted)
    if quoted and not unpaired and table.num_rows < _count_lines(body, header.end):
        _check_quotes(data, header)
    columns = {name: table.column(str(at)) for name, at in found.items()}
    return Frame(columns, table.num_rows, header.names, header.delimiter)


def find_header(body: bytes, wanted: Wanted) -> Header:
    """The first line, split by any delimiter, that has the most of the wanted names."""
    start = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
    best, best_score = None, (0, -1)
    for line in islice(_LINE.finditer(body, start, _HEAD_BYTES), MAX_TITLE_ROWS + 1):
        if line.end() == _HEAD_BYTES:
            break
        for delimiter in _DELIMITERS:
            if delimiter.encode() not in line[0] and (delimiter != "," or not line[0].strip()):
                continue
            header = _split_header(body, line.start(), delimiter)
            score = header_score(wanted, header.names)
            if wanted and score[0] == len(wanted):
                return header
            if score > best_score:
                best, best_score = header, score
    if best is None and len(body) >= _HEAD_BYTES:
        raise LimitError(f"no header ends within {_HEAD_BYTES:,} bytes; remove unused columns")
    if best is None:
        raise InputError("there is no header; start the CSV with a line of column names")
    if not best_score[0] and b"\0" in body[:_HEAD_BYTES]:
        raise InputError("this is not UTF-8 text; save the file as CSV in UTF-8")
    return best


def _split_header(body: bytes, start: int, delimiter: str) -> Header:
    names, end = list[str](), start

    def lines() -> Iterator[str]:
        nonlocal end
        for line in islice(_LINE.finditer(body, start, _HEAD_BYTES), _HEADER_LINES):
            end = line.end()
            yield line[0].decode(errors="replace")

    with suppress(csv.Error):
        names = next(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), [])
    return Header(names, delimiter, end)


def _parse(data: Any, header: Header, types: dict[int, Any], quoted: bool, *, threads: bool) -> Any:
    names = {str(position): kind for position, kind in types.items()}
    return pyarrow.csv.read_csv(
        pa.BufferReader(data if len(data) else b"\n"),
        pyarrow.csv.ReadOptions(
            column_names=[str(position) for position in range(len(header.names))],
            block_size=LONGEST_ROW,
            use_threads=threads,  # with them, an error does not know its row
        ),
        pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=quoted),
        pyarrow.csv.ConvertOptions(
            column_types=names,
            include_columns=list(names),
            null_values=_COMMON_NULLS,
            decimal_point="," if header.delimiter == ";" else ".",
        ),
    )


def _read_rows(data: memoryview, header: Header, types: dict[int, Any], quoted: bool) -> Any:
    """One pass for what programs write. Anything else is read again without its blank rows, as text."""
    blank_rows = re.compile(rb'\n(?:(?:[ \t\r%s]|"")*+\n)++' % header.delimiter.encode())
    with suppress(pa.ArrowInvalid):
        table = _parse(data, header, types, quoted, threads=len(data) > 4 * LONGEST_ROW)
        filled = any(column.type == pa.float64() and not column.null_count for column in table.columns)
        if filled or not blank_rows.search(b"\n" + data + b"\n"):
            return table
    tidied = blank_rows.sub(b"\n", b"\n" + data + b"\n")[1:]
    try:
        return _parse(tidied, header, dict.fromkeys(types, pa.large_string()), quoted, threads=False)
    except pa.ArrowInvalid as error:
        reason = str(error)
    if reason.startswith("straddling object"):
        raise LimitError(f"a row is over {LONGEST_ROW:,} bytes; remove unused columns, or close its quotes")
    if misfit := re.search(r"Row #(\d+): Expected \d+ columns, got (\d+): (.*)", reason):
        seen = f"{shown(misfit[3])} has {misfit[2]} cells and the header has {len(header.names)}"
        mend = f"complete or remove the row, and quote any cell that contains {header.delimiter!r}"
        raise InputError(f"{seen}; {mend}", row=int(misfit[1]))
    raise InputError(f"the CSV cannot be read ({reason[:200]}); save it as UTF-8")


def _count_lines(body: bytes, start: int) -> int:
    breaks = body.count(b"\n", start)
    if body.find(b"\r", start) >= 0:
        breaks += body.count(b"\r", start) - body.count(b"\r\n", start)
    return breaks + (not body.endswith((b"\n", b"\r")))


def _check_quotes(data: memoryview, header: Header) -> None:
    """Arrow would take all that follows a stray quote, up to the next one, as one cell.

    So a quote that opens a cell must close on its line, or else at the very end of the cell.
    """
    text = rb"[^%s\r\n]" % header.delimiter.encode()
    cell = rb'(?<!%s)"(?:(?:[^"\r\n]++|"")*+"|(?:[^"]++|"")*+"(?!%s))' % (text, text)
    sound = re.match(rb'(?:[^"]++|%s|(?<=%s)")*+' % (cell, text), data)
    if sound and sound.end() < len(data):
        lines = re.sub(cell, b"cell", data[: sound.end() + 1]).splitlines()
        row = sum(map(bool, lines))
        raise InputError("a quote is not closed; close it, or send the whole file", row=row)
