"""Excel and OpenDocument workbooks, through calamine."""

import io
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from orthostream.data.readers.arrays import from_cells
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import MAX_TITLE_ROWS, Wanted, find_columns, header_score, name_key
from orthostream.errors import InputError
from orthostream.spec.labels import listed


def read_workbook(body: bytes, wanted: Wanted, sheet: str | None) -> Frame:
    """The named sheet, or else the one visible sheet that has the most of the wanted columns."""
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
    headers = {
        name: _find_header(each.to_python(nrows=MAX_TITLE_ROWS + 1), wanted) for name, each in sheets.items()
    }
    most = max(matched for matched, _ in headers.values())
    fitting = [name for name, (matched, _) in headers.items() if matched == most]
    if len(fitting) > 1 and most:
        raise InputError(
            f"the sheets {listed(fitting)} could each be meant; set sheet (--sheet) to one, or keep only one"
        )
    chosen = sheets[fitting[0]]
    rows = _unmerged(chosen.to_python(skip_empty_area=False), chosen.merged_cell_ranges or [])
    if not rows:
        raise InputError("the workbook is empty; start a sheet with a row of column names")
    start = headers[fitting[0]][1] + chosen.start[0]  # type: ignore[index]
    header = _names(rows[start])
    rows = [row for row in islice(rows, start + 1, None) if any(str(cell).strip() for cell in row)]
    columns = {
        name: from_cells(name, [None if row[at] == "" else row[at] for row in rows])
        for name, at in find_columns(wanted, header).items()
    }
    return Frame(columns, len(rows), header)


def _names(row: list[Any]) -> list[str]:
    return [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]


def _find_header(rows: list[list[Any]], wanted: Wanted) -> tuple[int, int]:
    """How many wanted names the likeliest header has, or how many at all if all are wanted; and its place."""
    scores = [header_score(wanted, _names(row)) for row in rows] or [(0, 0)]
    return max(scores)[1 if wanted is None else 0], scores.index(max(scores))


def _unmerged(rows: list[list[Any]], merged: list[Any]) -> list[list[Any]]:
    """A cell that is merged down its column holds its value for each of those rows."""
    for (top, left), (bottom, right) in merged:
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows
