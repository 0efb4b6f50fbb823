"""Arrow and Parquet. A few bytes of either can describe gigabytes, so sizes are checked before reading."""

import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.readers.arrow_messages import check_messages
from orthostream.data.readers.frames import Frame, to_frame
from orthostream.data.readers.limits import Budget
from orthostream.data.readers.names import find_columns
from orthostream.data.readers.parquet_pages import measure_pages
from orthostream.errors import InputError

_ARROW_FILE_MAGIC = b"ARROW1\0\0"
_SIGNS_OF_DAMAGE = (
    pa.ArrowException,
    OSError,
    EOFError,
    struct.error,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        reason = str(error).strip()[:200]
        raise InputError(f"the {name} data is damaged or cut short ({reason}); send all of it") from None


def read_arrow(body: bytes, wanted: Collection[str], budget: Budget) -> Frame:
    with _refusing_damage("Arrow"):
        if budget.is_limited:
            body = body.removeprefix(_ARROW_FILE_MAGIC)  # a file is a stream between a magic and an index
            check_messages(body, budget)
        opener = pa.ipc.open_file if body.startswith(_ARROW_FILE_MAGIC) else pa.ipc.open_stream
        frame = to_frame(opener(body).read_all(), wanted)
        viewed = 0
        for name, column in frame.columns.items():
            _refuse_nested(name, column.type)
            column.validate(full=True)
            viewed += sum(map(_viewed_bytes, column.chunks))
        budget.check_size(viewed)
        return frame


def _refuse_nested(name: str, kind: Any) -> None:
    if kind.num_fields:
        raise InputError("lists and structs cannot be read; give one plain value in each row", column=name)


def _viewed_bytes(array: Any) -> int:
    """The length of string views once copied out: any number of them may share the same bytes."""
    if pa.types.is_dictionary(array.type):
        return _viewed_bytes(array.dictionary)
    if not pa.types.is_string_view(array.type) or not len(array):
        return 0
    return int(np.frombuffer(array.buffers()[1], "<u4", 4 * len(array), 16 * array.offset)[::4].sum())


def read_parquet(body: bytes, wanted: Collection[str], budget: Budget) -> Frame:
    import pyarrow.parquet as pq

    with _refusing_damage("Parquet"):
        file = pq.ParquetFile(pa.BufferReader(body))
        schema = file.schema_arrow
        header = schema.names
        found = find_columns(wanted, header)
        for name, position in found.items():
            _refuse_nested(name, schema.field(position).type)
        names = [header[position] for position in found.values()]
        if budget.is_limited and names:
            table = _read_within(body, file, names, budget)
        else:
            table = file.read(names)
            table.validate(full=True)
        columns = {name: table.column(header[position]) for name, position in found.items()}
        return Frame(columns, table.num_rows, header)


def _read_within(body: bytes, file: Any, names: list[str], budget: Budget) -> Any:
    import pyarrow.parquet as pq

    metadata, schema = file.metadata, file.schema_arrow
    budget.check_rows(metadata.num_rows)
    leaves = {index: leaf for index, leaf in enumerate(file.schema) if leaf.path in names}
    rows, delta_pages = measure_pages(body, leaves, budget)
    budget.check_size(sum(rows * leaf.length for leaf in leaves.values()))  # values of a fixed length
    texts, batch_rows = [], max(rows, 1)
    for index, leaf in leaves.items():
        if index in delta_pages:  # each row may repeat a whole page
            batch_rows = min(batch_rows, max(1, budget.size // delta_pages[index]))
        elif leaf.physical_type == "BYTE_ARRAY" and not pa.types.is_dictionary(schema.field(leaf.path).type):
            texts.append(leaf.path)  # read as a dictionary, so that a repeated text is held once
    file = pq.ParquetFile(pa.BufferReader(body), metadata=metadata, read_dictionary=texts)
    return _join_batches(
        file.iter_batches(batch_rows, columns=names, use_threads=False), names, texts, budget
    )


def _join_batches(batches: Iterator[Any], names: list[str], texts: list[str], budget: Budget) -> Any:
    """Spells out the dictionaries of `texts`, once it is known that they fit."""
    size = 0
    parts: dict[str, list[Any]] = {name: [] for name in names}
    for batch in batches:
        batch.validate(full=True)
        for name in names:
            part = batch.column(name)
            coded = name in texts and pa.types.is_dictionary(part.type)
            lengths = pc.binary_length(part.dictionary).take(part.indices) if coded else None
            size += part.nbytes if lengths is None else pc.sum(lengths).as_py() or 0
            budget.check_size(size)
            parts[name].append(part.dictionary_decode() if coded else part)
    return pa.table({name: pa.chunked_array(arrays or [pa.nulls(0)]) for name, arrays in parts.items()})
