"""A file of any size as frames of bounded size. Each block of text is parsed as a file of its own."""

import codecs
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

import pyarrow as pa

from orthostream.data.readers import formats
from orthostream.data.readers.delimited import LONGEST_ROW, find_header
from orthostream.data.readers.events import from_dicts
from orthostream.data.readers.files import default_format, opened
from orthostream.data.readers.frames import Frame, from_table
from orthostream.data.readers.json_text import each_event, read_json_file, split_array
from orthostream.data.readers.rules import Rules

Block = Callable[[], Frame]  # any thread may parse it, and an error's row counts from the block's first

_SMALL_BYTES = 32 << 20
_CSV_BYTES, _JSON_BYTES = 8 << 20, 2 << 20  # JSON passes through Python's objects, which are large
_JSON_EVENTS = 5_000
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
        yield from _json_blocks(head, stream, rules)
    elif format_ == formats.ARROW and stream.seekable():
        batches = formats.open_arrow(head, stream)
        if isinstance(batches, pa.ipc.RecordBatchFileReader):
            batches = map(batches.get_batch, range(batches.num_record_batches))
        for batch in batches:
            batch.validate(full=True)
            yield partial(from_table, batch, rules.names)
    else:
        yield partial(formats.parse, stream.read(), format_, rules, sheet)


def _json_blocks(head: bytes, stream: IO[bytes], rules: Rules) -> Iterator[Block]:
    """From the first place where msgspec cannot split an array, as at a NaN, the events are read one by one."""
    chunks = iter(partial(stream.read, _JSON_BYTES), b"")
    left = next(chunks, b"").removeprefix(codecs.BOM_UTF8)
    if _JSON_LINES.match(head.removeprefix(codecs.BOM_UTF8)):
        for lines in chain([left], chunks):
            yield partial(read_json_file, lines + stream.readline(), rules, whole=False)
        return
    for more in chunks:
        if not (parts := split_array(left := left + more, len(left) - len(more))):
            break
        array, left = parts
        yield partial(read_json_file, array, rules, whole=False)
    events = each_event(chain([left], chunks), LONGEST_ROW)
    while some := list(islice(events, _JSON_EVENTS)):
        yield partial(from_dicts, some, rules, whole=False)


def _whole_rows(stream: IO[bytes]) -> bytearray:
    """Lines up to one that ends outside quotes. After a stray quote there may be none, so the search is bounded."""
    rows = bytearray(stream.read(_CSV_BYTES) + stream.readline())
    quotes, limit = rows.count(b'"'), len(rows) + LONGEST_ROW
    while quotes % 2 and len(rows) < limit and (line := stream.readline()):
        rows += line
        quotes += line.count(b'"')
    return rows
