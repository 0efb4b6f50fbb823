"""Rows as a request's content and headers. Checking them is left to the server, which knows the spec."""

import math
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import msgspec

from orthostream.errors import InputError

_PLAIN = (str, int, float, type(None))
_ISO_DURATION = re.compile(rb"P(?:T[0-9]|[0-9]+D)")  # as msgspec writes a timedelta


def rows_body(rows: Any) -> dict[str, Any]:
    """Dicts travel as JSON, and tables as Arrow."""
    if isinstance(rows, Iterator) and not hasattr(rows, "__arrow_c_stream__"):
        rows = list(rows)
    if isinstance(rows, list | tuple) or (isinstance(rows, Mapping) and not _holds_columns(rows)):
        return json_body(rows)
    import pyarrow as pa

    try:
        if isinstance(rows, Mapping) or hasattr(rows, "iloc"):
            # Not by way of a dict, which would hide a repeated name from the server.
            names = [str(name) for name in rows]
            table = pa.Table.from_arrays([_arrow_column(column) for _, column in rows.items()], names)
        else:
            table = pa.table(rows)
    except (pa.ArrowException, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the rows are not a dict, a list of dicts or a table: {error}") from None
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    headers = {"Content-Type": "application/vnd.apache.arrow.stream"}
    return {"content": sink.getvalue().to_pybytes(), "headers": headers}


def json_body(value: object) -> dict[str, Any]:
    plain = msgspec.to_builtins(value, builtin_types=(timedelta,), enc_hook=_plain_value, str_keys=True)
    content = msgspec.json.encode(plain)
    if b"null" in content or _ISO_DURATION.search(content):
        content = msgspec.json.encode(_respell(plain))
    return {"content": content, "headers": {"Content-Type": "application/json"}}


def _holds_columns(rows: Mapping[Any, Any]) -> bool:
    if not rows or any(isinstance(value, _PLAIN) for value in rows.values()):
        return False
    from orthostream.data.readers.frames import is_column  # a sender of plain dicts never loads NumPy

    return all(map(is_column, rows.values()))


def _arrow_column(column: Any) -> Any:
    """A column of mixed types goes as text, which the server reads cell by cell."""
    import pyarrow as pa

    from orthostream.data.readers.cells import is_null
    from orthostream.data.readers.frames import name_bins

    column = name_bins(column)
    try:
        return pa.array(column)
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.array([None if is_null(value) else str(value) for value in column], pa.string())


def _plain_value(value: Any) -> Any:
    """NumPy's and pandas' values, as found in a table's rows."""
    from orthostream.data.readers.cells import is_null, number

    if is_null(value):
        return None
    if isinstance(value, timedelta) or type(value).__name__ == "timedelta64":
        return number(value)
    if isinstance(value, Mapping):
        return dict(value)
    is_time = type(value).__name__ == "datetime64"
    return value.tolist() if hasattr(value, "tolist") and not is_time else str(value)


def _respell(value: Any) -> Any:
    """Durations as seconds. Infinities as text, which is refused: JSON's null would pass for a missing value."""
    if isinstance(value, dict):
        return {name: _respell(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_respell(item) for item in value]
    if isinstance(value, timedelta):
        return _plain_value(value)
    return str(value) if isinstance(value, float) and math.isinf(value) else value
