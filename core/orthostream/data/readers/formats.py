"""Which format some bytes have, and the library call that reads each."""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa

from orthostream.data.readers.delimited import read_delimited
from orthostream.data.readers.frames import Frame, from_table
from orthostream.data.readers.json_text import read_json_file
from orthostream.data.readers.names import Wanted, find_columns
from orthostream.data.readers.rules import Rules
from orthostream.data.readers.workbooks import read_workbook
from orthostream.errors import InputError
from orthostream.spec.labels import listed

JSON = "application/json"
NDJSON = "application/x-ndjson"
CSV = "text/csv"
ARROW = "application/vnd.apache.arrow.stream"
PARQUET = "application/vnd.apache.parquet"
WORKBOOK = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
MEDIA_TYPES = (JSON, NDJSON, CSV, ARROW, PARQUET, WORKBOOK)
ARROW_FILE_MAGIC = b"ARROW1"

_LAYERS = 3  # of packing, as in UTF-16 text that is compressed and then zipped
_PACKING = re.compile(
    rb"(?P<zip>PK\x03\x04)|(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<bz2>BZh[1-9]1AY)"
    rb"|(?P<UTF16>\xff\xfe|\xfe\xff)"
)
TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".xlsx", ".xls", ".gz"}
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
_SIGNATURES = {
    PARQUET: re.compile(rb"PAR1"),
    ARROW: re.compile(rb"ARROW1|\xff\xff\xff\xff"),
    WORKBOOK: re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    JSON: re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*["}]|\[\s*[\[{\]])'),
}
# What people try that is not read: how it starts, and what to do about it.
_FOREIGN = {
    "a Stata file": (rb"<stata_dta>|[\x6e-\x73][\x01\x02]\x01\x00", "save it with `export delimited`"),
    "an SPSS file": (rb"\$FL[23]", "in SPSS, export it as CSV with value labels"),
    "a SAS file": (rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}", "save it as CSV with PROC EXPORT"),
    "an R data file": (rb"(?:RD[XA][23]\n)?X\n\0\0", "save the data frame with write.csv"),
    "a Python pickle": (rb"\x80[\x02-\x05]", "load it, and save the table with to_parquet"),
    "a SQLite or DuckDB database": (rb"SQLite format 3\0|(?s:.{8})DUCK[^ -~]", "export one table as CSV"),
    "an Avro, ORC or HDF5 file": (rb"Obj\x01|ORC[^ -~]|\x89HDF", "convert it to Parquet"),
    "an xz, 7z or RAR archive": (rb"\xfd7zXZ|7z\xbc\xaf|Rar!\x1a", "unpack it first"),
    "a tar archive": (rb"(?s:.{257})ustar[\0 ]", "unpack it first"),
    "a PDF": (rb"%PDF-", "export the table itself as CSV"),
    "a web page or XML": (rb"(?i:\s*<(?:!doctype|html|\?xml|table))", "open it, and save the table as CSV"),
}
_SIGNS_OF_DAMAGE = (
    *(pa.ArrowException, zipfile.BadZipFile, zlib.error, struct.error, OSError, EOFError),
    *(ValueError, LookupError, TypeError, AttributeError, RuntimeError),
)


@contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        reason = ascii(str(error).strip()[:200])[1:-1]
        raise InputError(f"the {name} data is damaged or cut short ({reason}); send all of it") from None


def unpack(body: bytes, most: int = -1) -> bytes:
    """What a zip archive or a compressed file holds, or its first `most` bytes. UTF-16 text becomes UTF-8."""
    for _ in range(_LAYERS):  # one at a time, so that each is bounded and an archive within can be searched
        if len(body) == most or not (packing := _PACKING.match(body)):
            break
        with refusing_damage(str(packing.lastgroup)):
            body = unpacked(io.BufferedReader(io.BytesIO(body)), 1).read(most)
    return body


def unpacked(file: Any, layers: int = _LAYERS) -> IO[bytes]:
    """The same for an open file, as it is read."""
    for _ in range(layers):
        if not (packing := _PACKING.match(file.peek(8))):
            break
        if packing.lastgroup == "zip":
            file = _only_table(file)
        elif packing.lastgroup == "UTF16":
            file = io.BufferedReader(pa.transcoding_input_stream(pa.input_stream(file), "utf-16", "utf-8"))
        else:
            file = io.BufferedReader(pa.input_stream(file, packing.lastgroup))
    return file


def _only_table(file: IO[bytes]) -> IO[bytes]:
    """The one table that an archive holds, unless the archive is itself a workbook."""
    archive = zipfile.ZipFile(file)
    if not _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
        file.seek(0)
        return file
    paths = [PurePosixPath(member.filename) for member in archive.infolist() if not member.is_dir()]
    paths = [path for path in paths if not path.name.startswith(".")]  # such as macOS adds
    names = [str(path) for path in paths if path.suffix.lower() in TABLE_SUFFIXES] or list(map(str, paths))
    if len(names) != 1:
        raise InputError(f"the zip archive holds {listed(names) or 'no file'}; unzip it, and give one table")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise InputError("the zip archive has a password; unzip it first")
    return archive.open(names[0])


def format_of(body: bytes, default: str) -> str:
    """The format that unpacked bytes show themselves to have."""
    for name, start in _SIGNATURES.items():
        if start.match(body):
            return name
    for name, (magic, mend) in _FOREIGN.items():
        if re.match(magic, body):
            raise InputError(f"this is {name}, which cannot be read; {mend}")
    return default


def parse(
    body: bytes, format_: str, rules: Rules | None, sheet: str | None = None, hints: Wanted = None
) -> Frame:
    """The columns of an unpacked file that the rules name, or else all, under the header that has most `hints`."""
    wanted = rules.names if rules else None
    if format_ == CSV:
        return read_delimited(body, wanted, set(rules.number_names if rules else ()), wanted or hints)
    if format_ == WORKBOOK:
        return read_workbook(body, wanted, sheet, wanted or hints)
    if format_ in (JSON, NDJSON):
        return read_json_file(body, rules)
    with refusing_damage("Arrow" if format_ == ARROW else "Parquet"):
        if format_ == ARROW:
            frame = from_table(open_arrow(body, body).read_all(), wanted)
        else:
            import pyarrow.parquet as pq

            file = pq.ParquetFile(pa.BufferReader(body))
            header = file.schema_arrow.names
            table = file.read([header[at] for at in find_columns(wanted, header).values()])
            frame = replace(from_table(table, wanted), header=header)
        for column in frame.columns.values():
            column.validate(full=True)
        return frame


def open_arrow(head: bytes, source: Any) -> Any:
    return (pa.ipc.open_file if head.startswith(ARROW_FILE_MAGIC) else pa.ipc.open_stream)(source)
