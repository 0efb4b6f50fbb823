"""Feeds damaged bodies to the readers. Each must be read into a valid batch, or refused with an InputError.

python -m benchmarks.fuzz --bodies 20000
"""

import argparse
import gzip
import io
import json
import random
import sys
import time
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet

from benchmarks.measuring import print_heading, print_row
from orthostream.data.layout import Layout
from orthostream.data.readers import Reader
from orthostream.data.readers.formats import ARROW, CSV, JSON, NDJSON, PARQUET
from orthostream.errors import InputError
from orthostream.spec import Spec
from orthostream_server.decoding import decode, decode_packed, infer_spec

LIMIT = 1 << 22
FIELDS = {
    "outcomes": ["y"],
    "treatment": "d",
    "control": "A",
    "covariates": ["x", "c", "day"],
    "segments": ["s"],
    "propensity": "p",
    "time": "t",
    "event_id": "id",
}
TOKENS = [
    *(bytes([byte]) for byte in b'{}[]",;:|\t\r\n\\ .-+%$(\0\xff\x80'),
    *b"NaN Infinity null true 1e999 1e-999 1,234 1.234,5 \\ud800 \xef\xbb\xbf \xe2\x88\x92 \xc5\xbf".split(),
    *b"9999-12-31 0000-01-01 31/02/2024 13/13/2024 T24:00 +99:99 \xff\xff\xff\x7f".split(),
    b"9" * 25,
    b"9" * 5_000,
    b"[" * 3_000,
]


@dataclass
class Tally:
    read: int = 0
    refused: int = 0
    slowest: float = 0
    failures: list[str] = field(default_factory=list)


def samples() -> dict[str, list[bytes]]:
    rows = [
        {"y": row * 401.25, "d": "AB"[row % 2], "x": row if row % 5 else None, "c": ["é", "a, b"][row % 2]}
        | {
            "day": f"2024-01-{row + 1:02}",
            "s": "web",
            "p": 0.5,
            "t": 1_700_000_000_000 + row,
            "id": f"e{row}",
        }
        for row in range(14)
    ]
    table = pa.Table.from_pylist(rows)
    coded = table.set_column(1, "d", table["d"].dictionary_encode())
    coded = coded.set_column(4, "day", table["day"].cast(pa.date32()))

    def written(write, *arguments, **options) -> bytes:
        sink = io.BytesIO()
        write(*arguments, sink, **options)
        return sink.getvalue()

    def write_stream(source, sink, **options) -> None:
        with pa.ipc.new_stream(sink, source.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(source, 8)

    text = written(pyarrow.csv.write_csv, table)
    local = text.replace(b",", b";").replace(b".", b",").replace(b"2024-01-", b"2024/01/")
    return {
        JSON: [json.dumps(rows).encode(), json.dumps(rows[0]).encode()],
        NDJSON: ["\n".join(map(json.dumps, rows)).encode()],
        CSV: [text, b"A title\n\n" + local, text.replace(b"2024-01-13", b"13 Sep 2024 1:00 PM")],
        ARROW: [
            written(write_stream, table),
            written(write_stream, coded, compression="zstd"),
            written(pyarrow.feather.write_feather, coded),
        ],
        PARQUET: [
            written(pyarrow.parquet.write_table, table, compression="none", store_schema=False),
            written(pyarrow.parquet.write_table, coded, row_group_size=8),
        ],
    }


def mutate(body: bytes, chance: random.Random) -> bytes:
    damaged = bytearray(gzip.compress(body, mtime=0) if chance.random() < 0.03 else body)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, length = chance.randrange(len(damaged) + 1), chance.choice([0, 1, 4, 40])
        token, source = chance.choice(TOKENS), chance.randrange(len(damaged) + 1)
        match chance.randrange(10):
            case 0:
                del damaged[at:]
            case 1:
                del damaged[at : at + length]
            case 2:
                damaged[at:at] = damaged[source : source + length]
            case 3 | 4:
                damaged[at : at + length] = token
            case 5 | 6:
                damaged[at : at + len(token)] = token
            case _:
                damaged[at : at + 1] = chance.randbytes(1)
    return bytes(damaged)


def try_body(reader: Reader, body: bytes, media_type: str, infer: bool) -> None:
    if infer:
        reader = Reader(Layout(infer_spec(body, media_type, FIELDS, LIMIT)))
    packed, rows = decode_packed(reader, body, media_type, LIMIT)
    batch = decode(reader, body, media_type, LIMIT)
    assert (packed, rows) == (batch.to_bytes(), len(batch)), "the two decoders disagree"
    assert not (np.abs(batch.values) > 1e100).any(), "a value is out of range"
    assert not np.isnan(batch.values[:, reader.layout.event_id]).any(), "an event has no id"
    assert not (batch.values[:, reader.layout.arm] >= len(reader.layout.spec.arms)).any(), "an arm is unknown"


def run(bodies: int, seed: int) -> dict[str, Tally]:
    reader = Reader(Layout(Spec.parse(FIELDS | {"arms": ["A", "B"], "categorical": ["c"]})))
    tallies = {media_type: Tally() for media_type in samples()}
    for media_type, originals in samples().items():
        tally, chance = tallies[media_type], random.Random(seed)
        for number in range(bodies):
            body = mutate(chance.choice(originals), chance)
            started = time.perf_counter()
            try:
                try_body(reader, body, media_type, infer=number % 4 == 0)
                tally.read += 1
            except InputError as refusal:
                str(refusal).encode()  # a server has to send it
                tally.refused += 1
            except Exception as error:
                tally.failures.append(f"{media_type}, body {number}: {error!r}"[:300])
            tally.slowest = max(tally.slowest, time.perf_counter() - started)
    return tallies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bodies", type=int, default=20_000, help="per format")
    parser.add_argument("--seed", type=int, default=0)
    tallies = run(**vars(parser.parse_args()))
    print_heading("format", "read", "refused", "failed", "slowest (s)")
    for media_type, tally in tallies.items():
        print_row(
            media_type,
            *(f"{n:,}" for n in (tally.read, tally.refused, len(tally.failures))),
            f"{tally.slowest:.2f}",
        )
    sys.exit("\n".join(failure for tally in tallies.values() for failure in tally.failures[:20]) or None)


if __name__ == "__main__":
    main()
