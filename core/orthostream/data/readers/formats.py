"""The formats of bodies and files, and gzip around any of them."""

import gzip
import io
import zlib

from orthostream.data.readers.frames import Frame
from orthostream.data.readers.limits import Budget
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError

JSON = "application/json"
NDJSON = "application/x-ndjson"
CSV = "text/csv"
ARROW = "application/vnd.apache.arrow.stream"
PARQUET = "application/vnd.apache.parquet"
MEDIA_TYPES = (JSON, NDJSON, CSV, ARROW, PARQUET)
FORMAT_OF = {name: name for name in MEDIA_TYPES} | {"text/tab-separated-values": CSV}

_GZIP_MAGIC = b"\x1f\x8b"
_INFLATE_BYTES = 1 << 20


def known_format(media_type: str) -> str:
    name = media_type.partition(";")[0].strip().lower()
    if name not in FORMAT_OF:
        raise InputError(f"cannot read the media type {name[:80]!r}; use one of {', '.join(MEDIA_TYPES)}")
    return FORMAT_OF[name]


def decompress(body: bytes, budget: Budget) -> bytes:
    budget.check_size(len(body))
    if body[:2] != _GZIP_MAGIC:
        return body
    plain = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as packed:
            while part := packed.read(_INFLATE_BYTES):
                plain.write(part)
                budget.check_size(plain.tell())
    except (OSError, EOFError, zlib.error):
        raise InputError("the gzip data is damaged or cut short; send all of it") from None
    return plain.getvalue()


def read_table(body: bytes, media_type: str, rules: Rules, budget: Budget) -> Frame:
    """The columns of CSV, Arrow or Parquet that the rules name."""
    # Imported here, so that a program which only sees dicts and JSON does not load pyarrow.
    if media_type == CSV:
        from orthostream.data.readers.delimited import read_delimited

        return read_delimited(body, rules, budget)
    from orthostream.data.readers.binary import read_arrow, read_parquet

    return (read_arrow if media_type == ARROW else read_parquet)(body, rules.names, budget)
