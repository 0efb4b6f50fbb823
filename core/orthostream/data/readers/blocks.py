"""A file of any size as frames of bounded size. Each block of text is parsed as a file of its own."""

import codecs
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from orthostream.data.readers import formats
from orthostream.data.readers.delimited import LONGEST_ROW, find_header
from orthostream.data.readers.files import default_format, opened
from orthostream.data.readers.frames import Frame, from_table
from orthostream.data.readers.json_text import read_json_file
from orthostream.data.readers.rules import Rules

Block = Callable[[], Frame]  # any thread may parse it, and an error's row counts from the block's first

_SMALL_BYTES = 32 << 20
_CSV_BYTES, _JSON_BYTES = 8 << 20, 2 << 20  # JSON passes through Python's objects, which are large
_JSON_LINES = re.compile(rb"\{.*\}\s*\n\{")


def is_parquet(path: Path) -> bool:
    with opened(path) as file:
        return file.read(4) == b"PAR1"


def is_small(path: Path, rows: int) -> bool:
    """Whether a file is best read whole. A pipe cannot be read in any other way."""
    if path.is_file() and is_parquet(path):
        import pyarrow.parquet as pq

        with formats.refusing_damage("Parquet"):
            return pq.read_metadata(path).num_rows <= rows and path.stat().st_size <= _SMALL_BYTES
    return not path.is_file() or len(_head(path, _SMALL_BYTES)) < _SMALL_BYTES


def _head(path: Path, size: int) -> bytes:
    with opened(path) as file, formats.refusing_damage("file's"):
        return formats.unpacked(file).read(size)


def read_blocks(
    path: Path, rules: Rules, sheet: str | None, progress: Callable[[int], object]
) -> Iterator[Block]:
    """`progress` is told how many of the file's bytes have been read."""
    head = _head(path, LONGEST_ROW)
    with opened(path) as file, formats.refusing_damage("file's"):
        format_ = formats.format_of(head, default_format(path))
        for block in _blocks(head, formats.unpacked(file), format_, rules, sheet):
            progress(file.tell())
            yield block


def _blocks(head: bytes, stream: IO[bytes], format_: str, rules: Rules, sheet: str | None) -> Iterator[Block]:
    if format_ == formats.CSV:
        header = stream.read(find_header(head, rules.names).end)
        while rows := _whole_rows(stream):
            yield partial(formats.parse, header + rows, format_, rules)
    elif format_ == formats.JSON:
        yield from (partial(read_json_file, text, rules, whole=False) for text in _whole_events(stream))
    elif format_ == formats.ARROW and stream.seekable():
        batches = formats.open_arrow(head, stream)
        if isinstance(batches, pa.ipc.RecordBatchFileReader):
            batches = map(batches.get_batch, range(batches.num_record_batches))
        for batch in batches:
            batch.validate(full=True)
            yield partial(from_table, batch, rules.names)
    else:
        yield partial(formats.parse, stream.read(), format_, rules, sheet)


def _whole_events(stream: IO[bytes]) -> Iterator[bytes]:
    """JSON in pieces that are each whole. One that is malformed, or has too long an event, is the last."""
    left = stream.read(_JSON_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    is_lines, opening = _JSON_LINES.match(left), b"[" if left.startswith(b"[") else b""
    while (is_lines or len(left) <= LONGEST_ROW + _JSON_BYTES) and (more := stream.read(_JSON_BYTES)):
        start = (is_lines and left.rfind(b"\n{") + 1) or _last_event(left)
        if (whole := left[:start].rstrip()).endswith(b"," if opening else b"}"):
            yield whole[:-1] + b"]" if opening else whole
            left = opening + left[start:]
        left += more
    if left.strip():
        yield left + b"\0" if stream.read(1) else left  # so that a file which goes on is surely refused


def _last_event(text: bytes) -> int:
    """Where the last outermost object starts. No library splits an array without holding all of it."""
    codes = np.frombuffer(text.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    marks = np.flatnonzero((codes == ord('"')) | (codes == ord("{")) | (codes == ord("}")))
    quote, opens, closes = (codes[marks] == code for code in b'"{}')
    steps = (opens.astype(np.int8) - closes) * ~np.logical_xor.accumulate(quote)
    return int(marks[(steps > 0) & (steps.cumsum() == 1)].max(initial=0))


def _whole_rows(stream: IO[bytes]) -> bytearray:
    """Lines up to one that ends outside quotes. After a stray quote there may be none, so the search is bounded."""
    rows = bytearray(stream.read(_CSV_BYTES) + stream.readline())
    quotes, limit = rows.count(b'"'), len(rows) + LONGEST_ROW
    while quotes % 2 and len(rows) < limit and (line := stream.readline()):
        rows += line
        quotes += line.count(b'"')
    return rows
