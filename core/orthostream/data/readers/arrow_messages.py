"""The size of an Arrow stream once decompressed, from its messages' headers."""

import struct
from typing import Any

import numpy as np
import pyarrow as pa

from orthostream.data.readers.limits import Budget, check_parts

# Field numbers in Arrow's Message.fbs.
_MESSAGE_HEADER = 2
_DICTIONARY_DATA, _IS_DELTA = 1, 2
_BATCH_ROWS, _BATCH_BUFFERS, _BATCH_COMPRESSION = 0, 2, 3


class _FlatTable:
    """Just enough of FlatBuffers to read the sizes in a message, which pyarrow does not expose."""

    def __init__(self, data: Any, pointer: int) -> None:
        self.data = data
        self.start = pointer + self._read("<I", pointer)

    def _read(self, form: str, at: int) -> int:
        return struct.unpack_from(form, self.data, at)[0]

    def place(self, field: int) -> int:
        """Where a field is, or 0 if it is absent."""
        fields = self.start - self._read("<i", self.start)
        offset = self._read("<H", fields + 4 + 2 * field) if 4 + 2 * field < self._read("<H", fields) else 0
        return offset and self.start + offset

    def number(self, field: int, form: str) -> int:
        return self.place(field) and self._read(form, self.place(field))

    def table(self, field: int) -> "_FlatTable":
        return _FlatTable(self.data, self.place(field))

    def pairs(self, field: int) -> list[list[int]]:
        start = self.table(field).start
        return np.frombuffer(self.data, "<i8", 2 * self._read("<I", start), start + 4).reshape(-1, 2).tolist()


def check_messages(body: bytes, budget: Budget) -> None:
    size = rows = dictionaries = 0
    for count, message in enumerate(pa.ipc.MessageReader.open_stream(body)):
        check_parts(count)
        if message.type not in ("record batch", "dictionary"):
            continue
        header = _FlatTable(message.metadata, 0).table(_MESSAGE_HEADER)
        batch = header.table(_DICTIONARY_DATA) if message.type == "dictionary" else header
        content = message.body or b""
        expanded = len(content)
        if batch.place(_BATCH_COMPRESSION):  # then each buffer starts with its full length, or -1
            buffers = [(start, length) for start, length in batch.pairs(_BATCH_BUFFERS) if length]
            expanded = sum(max(length, struct.unpack_from("<q", content, at)[0]) for at, length in buffers)
        size += expanded
        if message.type == "dictionary":
            size += dictionaries * header.number(_IS_DELTA, "<B")  # a delta copies what came before
            dictionaries += expanded
        else:
            rows += max(0, batch.number(_BATCH_ROWS, "<q"))
        budget.check_size(size)
        budget.check_rows(rows)
