"""Arrow and Parquet. A few bytes of either can describe gigabytes, so sizes are checked before reading."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyarrow as pa

from orthostream.errors import InputError
from orthostream.tables.frames import Frame, to_frame
from orthostream.tables.limits import Budget
from orthostream.tables.names import find_columns

ARROW_FILE_MAGIC = b"ARROW1"


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, EOFError, LookupError) as error:
        raise InputError(
            f"the {name} data is damaged or cut short ({str(error)[:200]}); send all of it"
        ) from None


def read_arrow(body: bytes, wanted: Collection[str], budget: Budget) -> Frame:
    with _refusing_damage("Arrow"):
        opener = pa.ipc.open_file if body.startswith(ARROW_FILE_MAGIC) else pa.ipc.open_stream
        frame = to_frame(opener(body).read_all(), wanted)
        budget.check_rows(frame.rows)
        for column in frame.columns.values():
            column.validate(full=True)
        return frame


def read_parquet(body: bytes, wanted: Collection[str], budget: Budget) -> Frame:
    import pyarrow.parquet as pq

    with _refusing_damage("Parquet"):
        file = pq.ParquetFile(pa.BufferReader(body))
        header = file.schema_arrow.names
        budget.check_rows(file.metadata.num_rows)
        found = find_columns(wanted, header)
        table = file.read([header[at] for at in found.values()])
        return Frame({name: table.column(header[at]) for name, at in found.items()}, table.num_rows, header)
