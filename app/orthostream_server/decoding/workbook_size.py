"""Prints the size of the workbook on standard input, within a limit on memory.

It runs as a process of its own: a cell in the far corner of a sheet makes calamine ask for gigabytes, and
abort if it does not get them.
"""

import io
import resource
import sys
from contextlib import suppress

from python_calamine import CalamineError, CalamineWorkbook

_CELL_BYTES = 8
_OWN_BYTES = 128 * 2**20


def main(limit: int) -> None:
    body, size = sys.stdin.buffer.read(), 0
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_OWN_BYTES + 8 * limit,) * 2)
    with suppress(CalamineError):  # the reader will explain it
        book = CalamineWorkbook.from_filelike(io.BytesIO(body))
        for name in book.sheet_names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=b"opendocument" not in body[:100])
            if sheet.end:
                size += _CELL_BYTES * (sheet.end[0] + 1) * (sheet.end[1] + 1)
                size += sum(len(cell) for row in sheet.iter_rows() for cell in row if isinstance(cell, str))
                size += sum(last[0] - first[0] for first, last in sheet.merged_cell_ranges or ())
    print(size)


if __name__ == "__main__":
    main(int(sys.argv[1]))
