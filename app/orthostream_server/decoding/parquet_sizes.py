"""Reading Parquet within a budget. Its size once decompressed comes from its pages' headers.

pyarrow shows only the footer's totals, which need not be true, and aborts the process if those are damaged.
"""

from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import Wanted, find_columns
from orthostream.errors import LimitError
from orthostream_server.decoding.budget import MAX_NESTING, Budget, check_parts

MAX_FOOTER_BYTES = 1 << 22

# Field numbers and values in parquet.thrift.
_ROW_GROUPS, _CHUNKS, _GROUP_ROWS, _CHUNK_METADATA = 4, 1, 3, 3
_CHUNK_BYTES, _DATA_START, _DICTIONARY_START = 7, 9, 11
_FULL_BYTES, _STORED_BYTES, _DICTIONARY_PAGE, _PAGE_VALUES = 2, 3, 7, 1
_ENCODING_FIELDS = {5: 2, 8: 4}  # in each version of a data page's header
_DELTA_TEXT = (6, 7)
# Types in Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


class _Thrift:
    """Reads structs as dicts by field number, keeping only integers, lists and structs."""

    def __init__(self, data: bytes, at: int) -> None:
        self.data, self.at = data, at

    def struct(self, depth: int = 0) -> dict[int, Any]:
        fields, number = {}, 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._value(_I16, depth)
            if head & 15 > _FALSE:  # a field's truth value is its type
                fields[number] = self._value(head & 15, depth + 1)
        return fields

    def _byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def _unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("an integer does not end")

    def _value(self, kind: int, depth: int) -> Any:
        if _I16 <= kind <= _I64:
            number = self._unsigned()
            return (number >> 1) ^ -(number & 1)
        if depth > MAX_NESTING or kind in (0, _MAP) or kind > _STRUCT:
            raise ValueError("its metadata is malformed")
        if kind == _STRUCT:
            return self.struct(depth)
        if kind in (_LIST, _SET):
            head = self._byte()
            length = self._unsigned() if head >> 4 == 15 else head >> 4
            return [self._value(head & 15, depth + 1) for _ in range(length)]
        if kind in (_BINARY, _DOUBLE):
            skipped = self._unsigned() if kind == _BINARY else 8
            self.at += skipped - 1
        self._byte()  # fails past the end, so that a forged length cannot loop for long
        return None


def _measure_pages(body: bytes, columns: Collection[int], budget: Budget) -> tuple[int, dict[int, int]]:
    """Check the columns' pages against the budget. Gives the rows, and the largest delta-coded text pages."""
    footer = int.from_bytes(body[-8:-4], "little")
    if footer > MAX_FOOTER_BYTES:
        raise LimitError(f"the Parquet footer is over {MAX_FOOTER_BYTES:,} bytes; write fewer row groups")
    groups = _Thrift(body, len(body) - 8 - footer).struct()[_ROW_GROUPS]
    rows = sum(max(0, group[_GROUP_ROWS]) for group in groups)
    budget.check_rows(rows)
    size = pages = 0
    delta_pages: dict[int, int] = {}
    for group in groups:
        for column in columns:
            chunk = group[_CHUNKS][column][_CHUNK_METADATA]
            start = min(chunk[_DATA_START], chunk.get(_DICTIONARY_START) or len(body))
            reader = _Thrift(body, start)
            while group[_GROUP_ROWS] and reader.at < start + chunk[_CHUNK_BYTES]:
                page = reader.struct()
                reader.at += max(0, page[_STORED_BYTES])
                # A few bytes can hold any number of values, and those of a list are not counted as rows.
                full = max(1, page[_FULL_BYTES], page.get(_DICTIONARY_PAGE, {}).get(_PAGE_VALUES, 0))
                full = max(full, *(page.get(kind, {}).get(_PAGE_VALUES, 0) for kind in _ENCODING_FIELDS))
                size, pages = size + full, pages + 1
                budget.check_size(size)
                check_parts(pages)
                if any(page.get(kind, {}).get(at) in _DELTA_TEXT for kind, at in _ENCODING_FIELDS.items()):
                    delta_pages[column] = max(full, delta_pages.get(column, 0))
    return rows, delta_pages


def read_parquet(body: bytes, wanted: Wanted, budget: Budget) -> Frame:
    file = pq.ParquetFile(pa.BufferReader(body))
    metadata, schema = file.metadata, file.schema_arrow
    budget.check_rows(metadata.num_rows)
    found = {name: schema.names[at] for name, at in find_columns(wanted, schema.names).items()}
    names = list(found.values())
    within = tuple(f"{name}." for name in names)
    leaves = {at: leaf for at, leaf in enumerate(file.schema) if f"{leaf.path}.".startswith(within)}
    rows, delta_pages = _measure_pages(body, leaves, budget)
    budget.check_size(sum(rows * leaf.length for leaf in leaves.values()))  # values of a fixed length
    # With deltas, each row may repeat a whole page. Other text is read as a dictionary, which holds it once.
    batch_rows = max(1, min([rows, *(budget.size // size for size in delta_pages.values())]))
    texts = [
        leaf.path
        for at, leaf in leaves.items()
        if leaf.physical_type == "BYTE_ARRAY" and at not in delta_pages
    ]
    file = pq.ParquetFile(pa.BufferReader(body), metadata=metadata, read_dictionary=texts)
    size, batches = 0, []
    for batch in file.iter_batches(batch_rows, columns=names, use_threads=False) if names else ():
        batch.validate(full=True)
        size += sum(map(_spelt_out_bytes, batch.columns))
        budget.check_size(size)
        batches.append(batch)
    columns = {}
    for name, stored in found.items():
        kind = schema.field(stored).type
        parts = [batch.column(stored) for batch in batches]
        columns[name] = pa.chunked_array(
            [part if part.type == kind else part.cast(kind) for part in parts], kind
        )
    return Frame(columns, sum(map(len, batches)), schema.names)


def _spelt_out_bytes(array: Any) -> int:
    if pa.types.is_dictionary(array.type) and not pa.types.is_primitive(array.type.value_type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_spelt_out_bytes, array.flatten()))
    return _spelt_out_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes
