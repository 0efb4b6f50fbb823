"""The export file: a header, a MessagePack preamble, and the library's saved stream."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from orthostream.errors import FormatError
from orthostream.numerics.arrays import Array
from orthostream_server.store.base import RECEIPTS_A_PAGE, Chunks, Receipts
from orthostream_server.streams.state import as_chunks

EXPORT_FORMAT = 1
_MAGIC = b"ORTHOEXP"
_HEADER = struct.Struct("<8sIQ32s")  # magic, format, the preamble's size, SHA-256 of all that follows
_Preamble = tuple[float, msgspec.Raw, bytes]  # when it was created, a map of its receipts, its activity
# There may be millions of receipts, and coding them in one call would hold up every request. Each takes the same
# room, so the map is put together, and taken apart, a page at a time.
_MAP = struct.Struct(">BI")
_MAP_MARK = 0xDF
_MAP_HEADER_BYTES = {_MAP_MARK: 5, 0xDE: 3}  # by the first byte; a short map's header is that byte alone
_LIST_OF_THREE = b"\x93"


class Export(NamedTuple):
    created: float
    chunks: Chunks
    receipts: Iterator[Receipts]


def damaged() -> FormatError:
    return FormatError("the export is damaged or cut short; export it again")


def pack_receipts(page: Receipts) -> tuple[int, bytes]:
    """Their count, and their part of the map."""
    packed = msgspec.msgpack.encode(page)
    return len(page), packed[_MAP_HEADER_BYTES.get(packed[0], 1) :]


def pack(created: float, chunks: Chunks, receipts: Sequence[tuple[int, bytes]]) -> Chunks:
    start = (
        _LIST_OF_THREE + msgspec.msgpack.encode(created) + _MAP.pack(_MAP_MARK, sum(n for n, _ in receipts))
    )
    preamble = [start, *(packed for _, packed in receipts), msgspec.msgpack.encode(chunks[0])]
    parts, checksum = [*preamble, *chunks[1:]], hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return [_HEADER.pack(_MAGIC, EXPORT_FORMAT, sum(map(len, preamble)), checksum.digest()), *parts]


def unpack(exported: bytes) -> Export:
    if len(exported) < _HEADER.size or not exported.startswith(_MAGIC):
        raise FormatError("this is not an export; send the file from GET /v1/streams/NAME/export, unchanged")
    _, version, size, checksum = _HEADER.unpack_from(exported)
    if version > EXPORT_FORMAT:
        raise FormatError(f"the export has format {version}, newer than {EXPORT_FORMAT}; upgrade Orthostream")
    body = memoryview(exported)[_HEADER.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise damaged()
    try:
        created, receipts, activity = msgspec.msgpack.decode(body[:size], type=_Preamble)
        rows = _as_rows(np.frombuffer(receipts, np.uint8))
    except (ValueError, msgspec.DecodeError) as error:
        raise damaged() from error
    # In the order of their keys, a page's receipts land side by side in SQLite.
    order = np.lexsort(rows[:, :6].T[::-1]) if len(rows) else np.empty(0, int)
    pages = (rows[order[start : start + RECEIPTS_A_PAGE]] for start in range(0, len(rows), RECEIPTS_A_PAGE))
    return Export(created, as_chunks(activity, body[size:]), map(_unpack_receipts, pages))


def _as_rows(packed: Array) -> Array:
    size = _MAP_HEADER_BYTES.get(int(packed[0]), 1)
    count = int.from_bytes(packed[1:size].tobytes()) if size > 1 else int(packed[0]) - 0x80
    return packed[size:].reshape(count, -1 if count else 0)


def _unpack_receipts(rows: Array) -> Receipts:
    try:
        return msgspec.msgpack.decode(
            _MAP.pack(_MAP_MARK, len(rows)) + rows.tobytes(), type=dict[bytes, bytes]
        )
    except msgspec.DecodeError as error:
        raise damaged() from error
