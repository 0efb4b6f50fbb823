"""CSV as people save it: any common delimiter, a title above the header, blank rows."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.csv

from orthostream.data.readers.cells import NO_IDENTIFIER, shown
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import MAX_TITLE_ROWS, Header, Wanted, find_columns, likeliest_header
from orthostream.errors import InputError, LimitError

_DELIMITERS = ",;\t|"
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")
LONGEST_ROW = 1 << 22  # bytes, which is also the size of Arrow's blocks
_HEAD_BYTES = 1 << 21
_HEADER_LINES = 8  # a quoted name may hold line breaks


def read_delimited(body: bytes, wanted: Wanted, numbers: Collection[str], hints: Wanted) -> Frame:
    """Columns are text, but for those among `numbers` if all of those are plainly written."""
    header = find_header(body, hints)
    found = find_columns(wanted, header.names)
    if not found:
        return Frame({}, 0, header.names)
    data = memoryview(body)[header.end :]
    quoted = body.find(b'"', header.end) >= 0
    types = {at: pa.float64() if name in numbers else pa.string() for name, at in found.items()}
    if quoted and body.count(b'"', header.end) % 2:  # before parsing, which would blame the number of cells
        _check_quotes(data, header)
    table = _read_rows(data, header, types, quoted)
    if quoted:  # if each line is a row, no quote has swallowed any
        breaks = max(body.count(ending, header.end, -1) if ending in body else 0 for ending in b"\r\n")
        if table.num_rows != breaks + (not body.endswith(b"\r\n")):
            _check_quotes(data, header)
    columns = {name: table.column(str(at)) for name, at in found.items()}
    return Frame(columns, table.num_rows, header.names, header.delimiter)


def find_header(body: bytes, wanted: Wanted) -> Header:
    """The first line, split by any delimiter, that has the most of the wanted names."""
    if best := likeliest_header(_possible_headers(body), wanted):
        if find_columns(wanted, best.names) or b"\0" not in body[:_HEAD_BYTES]:
            return best
        raise InputError("this is not UTF-8 text; save the file as CSV in UTF-8")
    if len(body) >= _HEAD_BYTES:
        raise LimitError(f"no header ends within {_HEAD_BYTES:,} bytes; remove unused columns")
    raise InputError("there is no header; start the CSV with a line of column names")


def _possible_headers(body: bytes) -> Iterator[Header]:
    for line in islice(_LINE.finditer(body, 0, _HEAD_BYTES), MAX_TITLE_ROWS + 1):
        most = _HEADER_LINES if b'"' in line[0] else 1
        lines = list(islice(_LINE.finditer(body, line.start(), _HEAD_BYTES), most))
        texts = [each[0].decode("utf-8-sig", "replace") for each in lines]
        for delimiter in _DELIMITERS:
            if line.end() < _HEAD_BYTES and texts[0].strip() and (delimiter == "," or delimiter in texts[0]):
                rows = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
                with suppress(csv.Error):
                    yield Header(next(rows), lines[rows.line_num - 1].end(), delimiter)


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
            null_values=list(NO_IDENTIFIER),  # which are missing in any column
            decimal_point="," if header.delimiter == ";" else ".",
        ),
    )


def _read_rows(data: memoryview, header: Header, types: dict[int, Any], quoted: bool) -> Any:
    """One pass for what programs write. Anything else is read again without its blank rows, as text."""
    blank_rows = re.compile(rb'\n(?>(?>[ \t\r%s]|"")*+\n)++' % header.delimiter.encode())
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


def _check_quotes(data: memoryview, header: Header) -> None:
    """Arrow would take all that follows a stray quote, up to the next one, as one cell.

    So a quote that opens a cell must close on its line, or else at the very end of the cell.
    """
    text = rb"[^%s\r\n]" % header.delimiter.encode()
    # Before 3.11.5, Python repeats a group possessively only if the group is atomic too.
    cell = rb'(?<!%s)"(?:(?>[^"\r\n]++|"")*+"|(?>[^"]++|"")*+"(?!%s))' % (text, text)
    sound = re.match(rb'(?>[^"]++|%s|(?<=%s)")*+' % (cell, text), data)
    if sound and sound.end() < len(data):
        lines = re.sub(cell, b"cell", data[: sound.end() + 1]).splitlines()
        row = sum(map(bool, lines))
        raise InputError("a quote is not closed; close it, or send the whole file", row=row)
