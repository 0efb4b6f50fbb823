"""A file as people save it, made ready for a source by the rules that read a stream's.

Any column may turn out to be a label, so no number is rewritten. A cell such as `12,50` keeps its text, and
gets a field beside it that holds the number.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.readers.arrays import is_text, matches, plain
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.local_dates import check_not_days, standardise_dates
from orthostream.data.readers.local_numbers import holds_numbers, standardise_numbers
from orthostream.data.readers.names import find_columns
from orthostream.errors import InputError
from orthostream.sources import fields, lines, values
from orthostream.sources.projection import number_paths, paths_of
from orthostream.spec.filters import JSON, NUMBER
from orthostream.spec.query import Query
from orthostream.spec.source import Source

UNCLEAR = "unclear whether it has decimals"  # which is not a number, should a later metric read it


class Named(NamedTuple):
    """The fields that specs name: all of them, and those that are read as names, times and numbers."""

    paths: list[str]
    names: list[str]
    times: list[str]
    numbers: list[str]

    @classmethod
    def of(cls, source: Source, queries: Iterable[Query] = ()) -> "Named":
        queries = list(queries)
        paths = [path for path in paths_of(source, queries) if not path.startswith(NUMBER)]
        return cls(paths, source.names, source.times, number_paths(source, queries))


def tidied(frame: Frame, named: Named, *, whole_file: bool) -> Any:
    """An Arrow table with the specs' spelling of names, ISO times, no stray spaces, and nulls for empty cells."""
    header = list(frame.columns)
    spelt = {header[at]: path for path, at in find_columns(named.paths, header).items()}
    columns = {spelt.get(name, name): _without_blanks(column) for name, column in frame.columns.items()}
    for path in (path for path in named.names if path in columns and is_text(columns[path].type)):
        columns[path] = pc.replace_substring(columns[path], "\N{NO-BREAK SPACE}", " ")
    columns |= _standardised(columns, named, frame.delimiter)
    for path in (path for path in named.times if path in columns):
        if not pa.types.is_temporal(columns[path].type):
            read = values.times(plain(fields.as_text(columns[path])))
            check_not_days(read[np.isfinite(read)], path, whole_file)
    return pa.table(columns)


def tidied_json(text: bytes, named: Named, *, every_field: bool = True) -> bytes:
    """JSON Lines, each with its line break, with the dates and numbers in quotes read by the same rules."""
    if not text:
        return text
    events, paths = pa.table({JSON: lines.as_column(text)}), [*named.times, *named.numbers]
    if every_field:
        names = fields.with_fields(events, named.names[:1])[named.names[0]]
        paths += fields.usable_paths(fields.field_names(events, names))
    changes = _standardised(fields.strings(events[JSON], dict.fromkeys(paths)), named, None)
    return lines.with_values(text, changes) if changes else text


def _standardised(columns: dict[str, Any], named: Named, delimiter: str | None) -> dict[str, Any]:
    """The columns to replace or add: times in ISO 8601, and plain numbers beside local ones."""
    times = [path for path in named.times if path in columns]
    changes = standardise_dates({path: columns[path] for path in times}, next(iter(times), None))
    changes = {path: _without_blanks(column) for path, column in changes.items()}
    texts = {name: c for name, c in columns.items() if name not in times and holds_numbers(c)}
    for name, numbers in _numbers(texts, named.numbers, delimiter).items():
        typed, numbers = columns[name].cast(pa.large_string()), numbers.cast(pa.large_string())
        if pc.any(differs := pc.not_equal(typed, numbers)).as_py():
            changes[NUMBER + name] = pc.if_else(differs, numbers, None)
    return changes


def _without_blanks(column: Any) -> Any:
    if not is_text(column.type):
        return column
    column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    return pc.if_else(pc.equal(column, ""), None, column)


def _numbers(texts: dict[str, Any], wanted: list[str], delimiter: str | None) -> dict[str, Any]:
    """Only a column that is read as numbers can settle another's decimal mark, or have the file refused."""
    sure = {name: column for name, column in texts.items() if name in wanted}
    found = standardise_numbers(sure, delimiter)
    for name in texts.keys() - sure.keys():
        column = plain(texts[name])
        found[name] = pc.if_else(matches(column, "[.,]"), UNCLEAR, column)
        with suppress(InputError):
            found[name] = standardise_numbers(sure | {name: column}, delimiter).get(name, column)
    return {name: found[name] for name in texts if name in found}
