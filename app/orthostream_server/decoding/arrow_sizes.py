"""The size of Arrow data once decompressed, from its messages' headers."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from orthostream.data.readers.formats import ARROW_FILE_MAGIC
from orthostream_server.decoding.budget import Budget, check_parts

# Field numbers in Arrow's Message.fbs and File.fbs.
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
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

    def structs(self, field: int, form: str) -> Iterator[tuple[int, ...]]:
        if self.place(field):
            start = self.table(field).start + 4
            size = self._read("<I", start - 4) * struct.calcsize(form)
            yield from struct.iter_unpack(form, memoryview(self.data)[start : start + size])


def _messages(body: bytes) -> Iterator[Any]:
    """Those that a reader would read: a stream's in turn, or the ones that a file's footer points to."""
    if not body.startswith(ARROW_FILE_MAGIC):
        yield from pa.ipc.MessageReader.open_stream(body)
        return
    end = len(body) - len(ARROW_FILE_MAGIC) - 4
    footer = _FlatTable(body, end - int.from_bytes(body[end : end + 4], "little"))
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for start, head, length in footer.structs(field, "<qi4xq"):
            yield pa.ipc.read_message(pa.py_buffer(body).slice(start, head + length))


def check_messages(body: bytes, budget: Budget) -> None:
    size = rows = dictionaries = 0
    for count, message in enumerate(_messages(body)):
        check_parts(count)
        if message.type not in ("record batch", "dictionary"):
            continue
        header = _FlatTable(message.metadata, 0).table(_MESSAGE_HEADER)
        batch = header.table(_DICTIONARY_DATA) if message.type == "dictionary" else header
        content = message.body or b""
        expanded = len(content)
        if batch.place(_BATCH_COMPRESSION):  # then each buffer starts with its full length, or -1
            buffers = [(start, length) for start, length in batch.structs(_BATCH_BUFFERS, "<qq") if length]
            expanded = sum(max(length, struct.unpack_from("<q", content, at)[0]) for at, length in buffers)
        size += expanded
        if message.type == "dictionary":
            size += dictionaries * header.number(_IS_DELTA, "<B")  # a delta copies what came before
            dictionaries += expanded
            budget.check_rows(batch.number(_BATCH_ROWS, "<q"))
        else:
            rows += max(0, batch.number(_BATCH_ROWS, "<q"))
        budget.check_size(size)
        budget.check_rows(rows)


def viewed_bytes(array: Any) -> int:
    """The length of string views once copied out: any number of them may share the same bytes."""
    if pa.types.is_dictionary(array.type):
        return viewed_bytes(array.dictionary)
    if pa.types.is_run_end_encoded(array.type):
        return viewed_bytes(array.values)
    if isinstance(array, pa.ExtensionArray):
        return viewed_bytes(array.storage)
    if array.type not in (pa.string_view(), pa.binary_view()) or not len(array):
        return 0
    return int(np.frombuffer(array.buffers()[1], "<u4", 4 * len(array), 16 * array.offset)[::4].sum())
