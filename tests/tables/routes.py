"""Every way of handing a table to a Reader."""

import csv
import gzip
import io
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from orthostream.data.layout import Batch, Layout
from orthostream.data.readers import Reader
from orthostream.data.readers.formats import ARROW, CSV, JSON, NDJSON, PARQUET
from orthostream.spec import Spec
from orthostream_server.decoding import decode, decode_packed

LIMIT = 1 << 24


def reader(**fields):
    return Reader(Layout(Spec.parse({"outcomes": ["y"], "treatment": "d"} | fields)))


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *zip(*as_columns(rows).values(), strict=True)])
    return text.getvalue().encode()


def as_arrow(table, compression=None, rows=None):
    sink = io.BytesIO()
    with pa.ipc.new_stream(
        sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as writer:
        writer.write_table(table, rows)
    return sink.getvalue()


def as_parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def as_json(rows):
    return json.dumps(rows, default=str).encode()


def as_ndjson(rows):
    return b"\n".join(map(as_json, rows))


def _packed(reader, rows):
    parts = [decode_packed(reader, as_json(row), JSON, LIMIT)[0] for row in rows]
    return Batch.from_bytes(parts, reader.layout.width)


def _arrow(rows):
    return pa.table(as_columns(rows))


def _coded(rows):
    table = _arrow(rows)
    columns = [column.dictionary_encode() if column.type != pa.null() else column for column in table.columns]
    return pa.table(columns, table.column_names)


ROUTES = {
    "dicts": lambda reader, rows: reader.read(rows),
    "lists": lambda reader, rows: reader.read(as_columns(rows)),
    "pandas objects": lambda reader, rows: reader.read(pd.DataFrame(rows, dtype=object)),
    "pandas nullable": lambda reader, rows: reader.read(
        pd.DataFrame({name: pd.array(values) for name, values in as_columns(rows).items()})
    ),
    "polars": lambda reader, rows: reader.read(pl.DataFrame(as_columns(rows))),
    "arrow": lambda reader, rows: reader.read(_arrow(rows)),
    "arrow dictionaries": lambda reader, rows: reader.read(_coded(rows)),
    "arrow stream": lambda reader, rows: decode(reader, as_arrow(_arrow(rows), "zstd", 5), ARROW, LIMIT),
    "parquet": lambda reader, rows: decode(
        reader, as_parquet(_arrow(rows), row_group_size=7), PARQUET, LIMIT
    ),
    "json": lambda reader, rows: decode(reader, as_json(rows), JSON, LIMIT),
    "ndjson": lambda reader, rows: decode(reader, gzip.compress(as_ndjson(rows)), NDJSON, LIMIT),
    "csv": lambda reader, rows: decode(reader, as_csv(rows), CSV, LIMIT),
}
SINGLE_ROUTES = {"single json": _packed}
