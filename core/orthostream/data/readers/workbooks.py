"""Excel and OpenDocument workbooks, through calamine."""

import io
from itertools import count
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from orthostream.data.readers.arrays import from_cells
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import (
    MAX_TITLE_ROWS,
    Header,
    Wanted,
    find_columns,
    likeliest_header,
    name_key,
)
from orthostream.errors import InputError
from orthostream.spec.labels import listed


def read_workbook(body: bytes, wanted: Wanted, sheet: str | None, hints: Wanted) -> Frame:
    """The named sheet, or else the one visible sheet that has the most of the `hints` for columns."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(body))
        known = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        names = [each.name for each in known if each.visible == SheetVisibleEnum.Visible]
        if sheet is not None:
            names = [each.name for each in known if name_key(each.name) == name_key(sheet)]
        merges = b"opendocument" not in body[:100]  # calamine knows only Excel's
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=merges) for name in names}
    except CalamineError as error:
        reason = ascii(str(error)[:200])[1:-1]
        raise InputError(f"the workbook cannot be read ({reason}); save it again, with no password") from None
    if not sheets:
        raise InputError(
            f"the workbook has no sheet {sheet!r}; name one of {listed(each.name for each in known)}"
        )
    headers = {name: _find_header(each, hints) for name, each in sheets.items()}
    most = max(header.score(hints)[0] for header in headers.values())
    fitting = [name for name, header in headers.items() if header.score(hints)[0] == most]
    if len(fitting) > 1 and most:
        raise InputError(
            f"the sheets {listed(fitting)} could each be meant; set sheet (--sheet) to one, or keep only one"
        )
    header = headers[fitting[0]]
    if not header.names:
        raise InputError("the workbook is empty; start a sheet with a row of column names")
    rows = [row for row in _rows(sheets[fitting[0]])[header.end :] if any(str(cell).strip() for cell in row)]
    columns = {
        name: from_cells(name, [None if row[at] == "" else row[at] for row in rows])
        for name, at in find_columns(wanted, header.names).items()
    }
    return Frame(columns, len(rows), header.names)


def _find_header(sheet: Any, wanted: Wanted) -> Header:
    names = ([str(cell).removesuffix(".0") for cell in row] for row in _rows(sheet, MAX_TITLE_ROWS + 1))
    return likeliest_header(map(Header, names, count(1)), wanted) or Header([], 0)


def _rows(sheet: Any, most: int | None = None) -> list[list[Any]]:
    """A cell that is merged down its column holds its value for each of those rows."""
    rows = sheet.to_python(skip_empty_area=False, nrows=most)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or []:
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows
