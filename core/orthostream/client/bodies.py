"""Rows as a request's content and headers. Checking them is left to the server, which knows the spec."""

import math
import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

import msgspec

from orthostream.data.spelling import is_null, moment_text
from orthostream.errors import InputError

_PLAIN = (str, int, float, type(None))
_RESPELT = re.compile(
    rb"null|P(?:T[0-9]|[0-9]+D)|T[0-9]{2}:"
)  # as msgspec writes infinities, durations and times


def rows_body(rows: Any) -> dict[str, Any]:
    """Dicts travel as JSON, and tables as Arrow."""
    if isinstance(rows, Iterator) and not hasattr(rows, "__arrow_c_stream__"):
        rows = list(rows)
    if isinstance(rows, list | tuple) or (isinstance(rows, Mapping) and not _holds_columns(rows)):
        return json_body(rows)
    import pyarrow as pa

    from orthostream.data.readers.frames import named_columns

    names, column_at = named_columns(rows, None)
    try:  # not by way of a dict, which would hide a repeated name from the server
        table = pa.Table.from_arrays(
            [_arrow_column(name, column_at(at)) for at, name in enumerate(names)], names
        )
    except pa.ArrowException as error:
        raise InputError(f"the columns do not make a table: {error}") from None
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    headers = {"Content-Type": "application/vnd.apache.arrow.stream"}
    return {"content": sink.getvalue().to_pybytes(), "headers": headers}


def json_body(value: object) -> dict[str, Any]:
    plain = msgspec.to_builtins(
        value, builtin_types=(timedelta, datetime), enc_hook=_plain_value, str_keys=True
    )
    content = msgspec.json.encode(plain)
    if _RESPELT.search(content):
        content = msgspec.json.encode(_respell(plain))
    return {"content": content, "headers": {"Content-Type": "application/json"}}


def _holds_columns(rows: Mapping[Any, Any]) -> bool:
    if not rows or any(isinstance(value, _PLAIN) for value in rows.values()):
        return False
    from orthostream.data.readers.arrays import is_column  # a sender of plain dicts never loads NumPy

    return all(map(is_column, rows.values()))


def _arrow_column(name: str, column: Any) -> Any:
    from orthostream.data.readers.arrays import is_text, plain, to_array

    try:
        array = to_array(name, column)
        # A slice of views would carry the text of the whole column.
        return plain(array) if is_text(array.type) else array
    except InputError:  # which matters only if the spec names the column
        return to_array(name, [None if is_null(value) else [str(value)] for value in column])


def _plain_value(value: Any) -> Any:
    """NumPy's and pandas' values, as found in a table's rows."""
    from orthostream.data.readers.cells import as_text, number

    if is_null(value):
        return None
    if isinstance(value, timedelta) or type(value).__name__ == "timedelta64":
        return number(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime) or type(value).__name__ == "datetime64":
        return as_text(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _respell(value: Any) -> Any:
    """Durations as seconds, and times as the library spells them, since one may be a category.

    Infinities go as text, which is refused: JSON's null would pass for a missing value.
    """
    if isinstance(value, dict):
        return {name: _respell(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_respell(item) for item in value]
    if isinstance(value, timedelta):
        return _plain_value(value)
    if isinstance(value, datetime):
        return None if is_null(value) else moment_text(value)
    return str(value) if isinstance(value, float) and math.isinf(value) else value
