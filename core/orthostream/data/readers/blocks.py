"""A file of any size as frames of bounded size. Each block of text is parsed as a file of its own."""

import codecs
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from orthostream.data.readers import formats
from orthostream.data.readers.delimited import find_header
from orthostream.data.readers.files import default_format, opened
from orthostream.data.readers.frames import Frame, from_table
from orthostream.data.readers.json_text import read_json_file
from orthostream.data.readers.rules import Rules

Block = Callable[[], Frame]  # any thread may parse it, and an error's row counts from the block's first

_SMALL_BYTES = 32 << 20
_CSV_BYTES, _JSON_BYTES = 8 << 20, 2 << 20  # JSON passes through Python's objects, which are large
_HEAD_BYTES = 4 << 20


def is_parquet(path: Path) -> bool:
    with opened(path) as file:
        return file.read(4) == b"PAR1"


def is_small(path: Path, rows: int) -> bool:
    """Whether a file is best read whole. A pipe cannot be read in any other way."""
    if not path.is_file():
        return True
    if is_parquet(path):
        import pyarrow.parquet as pq

        with formats.refusing_damage("Parquet"):
            return pq.read_metadata(path).num_rows <= rows and path.stat().st_size <= _SMALL_BYTES
    with opened(path) as file, formats.refusing_damage("file's"):
        return len(_unpacked(file).read(_SMALL_BYTES)) < _SMALL_BYTES


def read_blocks(
    path: Path, rules: Rules, sheet: str | None, progress: Callable[[int], object]
) -> Iterator[Block]:
    """`progress` is told how many of the file's bytes have been read."""
    with opened(path) as file, formats.refusing_damage("file's"):
        stream = _unpacked(file)
        head = stream.read(_HEAD_BYTES)
        format_ = formats.format_of(head, default_format(path))
        if format_ == formats.CSV:
            blocks = _csv_blocks(head, stream, rules)
        elif format_ == formats.JSON:
            blocks = _json_blocks(head, stream, rules)
        elif format_ == formats.ARROW and stream is file:
            blocks = _arrow_blocks(head, file, rules)
        else:
            blocks = iter([partial(formats.parse, head + stream.read(), format_, rules, sheet)])
        for block in blocks:
            progress(file.tell())
            yield block


def _unpacked(file: IO[bytes]) -> Any:
    for _ in range(formats.LAYERS):
        file = formats.peeled(file)
    return file


def _csv_blocks(head: bytes, stream: Any, rules: Rules) -> Iterator[Block]:
    end = find_header(head, rules.names).end
    header, left = head[:end], head[end:]
    while more := stream.read(_CSV_BYTES):
        left += more
        end = _end_of_rows(left)
        yield partial(formats.parse, header + memoryview(left)[:end], formats.CSV, rules)
        left = left[end:]
    yield partial(formats.parse, header + left, formats.CSV, rules)


def _end_of_rows(text: bytes) -> int:
    """After the last line break that is outside quotes. If a stray quote leaves none, after the last of all."""
    newline = b"\n" if b"\n" in text else b"\r"
    last = end = text.rfind(newline)
    quotes = text.count(b'"', 0, end) if b'"' in text else 0
    while quotes % 2 and (quote := text.rfind(b'"', max(last - _HEAD_BYTES, 0), end)) >= 0:
        earlier = max(text.rfind(newline, 0, quote), 0)
        quotes, end = quotes - text.count(b'"', earlier, end), earlier
    return (last if quotes % 2 or not end else end) + 1 or len(text)


def _json_blocks(head: bytes, stream: Any, rules: Rules) -> Iterator[Block]:
    """Of events that follow one another, or of one array of them."""
    parse = partial(read_json_file, rules=rules, whole=False)
    left = head.removeprefix(codecs.BOM_UTF8).lstrip()
    opening, closing = (b"[", b"]") if left.startswith(b"[") else (b"", b"")
    left = left.removeprefix(opening)
    while more := stream.read(_JSON_BYTES):
        end = _end_of_events(left)
        yield partial(parse, opening + left[:end] + closing)
        left = (left[end:] + more).lstrip().removeprefix(b",")
    if opening or left:
        yield partial(parse, opening + left)


def _end_of_events(text: bytes) -> int:
    """After the last brace that closes an event. If none does, parsing the whole will say why."""
    codes = np.frombuffer(text.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    marks = np.flatnonzero((codes == ord('"')) | (codes == ord("{")) | (codes == ord("}")))
    is_quote = codes[marks] == ord('"')
    braces = marks[~is_quote & (is_quote.cumsum() % 2 == 0)]
    ends = braces[np.where(codes[braces] == ord("{"), 1, -1).cumsum() == 0]
    return int(ends[-1]) + 1 if len(ends) else len(text)


def _arrow_blocks(head: bytes, file: IO[bytes], rules: Rules) -> Iterator[Block]:
    file.seek(0)
    batches = formats.open_arrow(head, file)
    if isinstance(batches, pa.ipc.RecordBatchFileReader):
        batches = map(batches.get_batch, range(batches.num_record_batches))
    for batch in batches:
        batch.validate(full=True)
        yield partial(from_table, batch, rules.names)
