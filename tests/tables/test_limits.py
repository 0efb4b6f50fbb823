"""A small body that describes a large table is refused before the table is built."""

import gzip
import io
import tracemalloc

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from benchmarks import fuzz
from orthostream.data.readers.formats import ARROW, CSV, JSON, NDJSON, PARQUET
from orthostream.errors import LimitError
from orthostream_server.decoding import decode
from tests.tables.routes import as_arrow, as_json, as_parquet, reader

LIMIT = 1 << 20
LONG = "0" * 100_000


def zeros():
    return pa.table({"y": np.zeros(2_000_000), "d": np.zeros(2_000_000, bool)})


def long_texts():
    return pa.table({"y": [LONG] * 200, "d": [0] * 200})


def repeated_view():
    one = pa.array([LONG], pa.string_view())
    _, view, text = one.buffers()
    views = pa.Array.from_buffers(one.type, 200, [None, pa.py_buffer(view.to_pybytes()[:16] * 200), text])
    return pa.table({"y": views, "d": [0] * 200})


def nested(depth):
    return b'{"y": 1, "d": 0, "extra": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


TOO_LARGE = {
    "gzip": (CSV, lambda: gzip.compress(b"y,d\n" + b"0,0\n" * 5_000_000, 1)),
    "rows of CSV": (CSV, lambda: b"y,d\n" + b",\n" * 400_000),
    "columns": (CSV, lambda: b"y,d" + b",x" * 20_000 + b"\n"),
    "empty objects": (NDJSON, lambda: b"{}\n" * 300_000),
    "nesting": (JSON, lambda: nested(65)),
    "deep nesting": (JSON, lambda: nested(30_000)),
    "rows of Arrow": (ARROW, lambda: as_arrow(zeros(), "zstd")),
    "compressed Arrow": (ARROW, lambda: as_arrow(long_texts(), "zstd")),
    "Arrow views": (ARROW, lambda: as_arrow(repeated_view())),
    "rows of Parquet": (PARQUET, lambda: as_parquet(zeros())),
    "compressed Parquet": (
        PARQUET,
        lambda: as_parquet(long_texts(), use_dictionary=False, compression="zstd"),
    ),
    "Parquet dictionary": (PARQUET, lambda: as_parquet(long_texts())),
    "Parquet deltas": (
        PARQUET,
        lambda: as_parquet(long_texts(), use_dictionary=False, column_encoding={"y": "DELTA_BYTE_ARRAY"}),
    ),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_refused_in_little_memory(case):
    media_type, write = TOO_LARGE[case]
    body = write()
    assert len(body) < LIMIT
    pool = pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    tracemalloc.start()
    try:
        with pytest.raises(LimitError):
            decode(reader(), body, media_type, LIMIT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + pool.total_bytes_allocated() - before < 10 * LIMIT


def test_what_is_within_the_limits_is_read():
    assert len(decode(reader(), nested(64), JSON, LIMIT)) == 1
    assert len(decode(reader(), as_json({"y": 1, "d": 0, "note": '"\\' + "[{" * 100_000}), JSON, LIMIT)) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"use_dictionary": False, "column_encoding": {"d": "DELTA_BYTE_ARRAY"}},
        {
            "use_dictionary": False,
            "column_encoding": {"d": "DELTA_LENGTH_BYTE_ARRAY"},
            "data_page_version": "2.0",
        },
        {
            "write_page_index": True,
            "write_page_checksum": True,
            "data_page_size": 100,
            "row_group_size": 1_500,
        },
        None,
    ],
)
def test_parquet_of_any_make_is_measured_and_read(options):
    table = pa.table({"extra": [{"a": 1, "b": [2]}] * 4_000, "y": np.arange(4_000), "d": ["0", "1"] * 2_000})
    written = io.BytesIO()
    pl.from_arrow(table).write_parquet(written)
    body = written.getvalue() if options is None else as_parquet(table, **options)
    assert decode(reader(), body, PARQUET, LIMIT).values.tolist() == [[y, y % 2] for y in range(4_000)]
    assert len(decode(reader(), as_parquet(table[:0]), PARQUET, LIMIT)) == 0


def test_mutated_bodies_are_read_or_refused():
    for tally in fuzz.run(bodies=300, seed=0).values():
        assert tally.failures == []
        assert tally.read > 0
        assert tally.refused > 0
