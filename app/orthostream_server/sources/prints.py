"""An event as five numbers, which are the same in any format. A file's are compared with a source's."""

import re
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from orthostream.data.readers import cells
from orthostream.data.readers.arrays import matches, plain
from orthostream.data.readers.local_numbers import guess_numbers
from orthostream.errors import InputError
from orthostream.sources import fields, lines, values
from orthostream.sources.flat import UNCLEAR
from orthostream.spec.filters import JSON, NUMBER
from orthostream.spec.source import Source
from orthostream_server.uploads.fingerprints import Hashes, bits, milliseconds, mixed, rounded

Prints = NDArray[np.void]
# `time` is in milliseconds, or UNDATED. `user` and `id` are hashes, or 0. `kind` is a hash of the name and the
# experiment, and `rest` of the other fields.
PRINT = np.dtype([("time", "<i8"), ("user", "<u8"), ("kind", "<u8"), ("rest", "<u8"), ("id", "<u8")])
DAY = 86_400_000
UNDATED = -DAY * 10**9

_ROWS = 1 << 16  # whose fields are in memory at once
_NUMBER = f"^{cells.NUMBER_PATTERN}$"
_GAP = "|".join(map(re.escape, sorted(cells.NO_VALUE)))
# Each format spells gaps, lists and dates in its own way, and a date may be that of the export.
_UNTELLING = rf"^(?:(?:{_GAP})$|[\[{{]|\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{2,4}})"


class FilePrints(msgspec.Struct):
    """Those of a file's events whose `user` leaves `share` when divided by `shares`, in the file's order."""

    digest: str  # of the whole file
    others: list[str]  # the fields in `rest`
    data: bytes
    share: int = 0
    shares: int = 1

    def __post_init__(self) -> None:
        if len(self.data) % PRINT.itemsize or not 0 <= self.share < self.shares < 2**32:
            raise InputError("these are not a file's events; use `orthostream send`")
        self.others = fields.usable_paths(self.others)

    @property
    def prints(self) -> Prints:
        return np.frombuffer(self.data, PRINT)

    @classmethod
    def of(cls, text: bytes, source: Source) -> "FilePrints":
        """From JSON Lines, each with its line break."""
        events, named = pa.table({JSON: lines.as_column(text)}), naming_paths(source)
        others, prints = [], np.zeros(0, PRINT)
        if len(events):
            events = fields.with_fields(events, named)
            others = fields.usable_paths(set(fields.field_names(events, events[source.event])) - set(named))
            parts = (events[at : at + _ROWS] for at in range(0, len(events), _ROWS))
            prints = np.concatenate([prints_of(part, source, others) for part in parts])
        return cls(f"{xxh3_64_intdigest(prints.tobytes()):016x}", others, prints.tobytes())

    def in_share(self, prints: Prints) -> NDArray[np.bool_]:
        return prints["user"] % self.shares == self.share


def naming_paths(source: Source) -> list[str]:
    """The fields that say who did what, and when."""
    paths = [*source.ids, *source.times, *source.names, source.exposure.experiment, source.event_id]
    return list(dict.fromkeys(paths))


def prints_of(events: Any, source: Source, others: list[str]) -> Prints:
    """From a table with the events' JSON, or with a column for each field."""
    paths = dict.fromkeys([*naming_paths(source), *others, *(NUMBER + path for path in others)])
    events = fields.with_fields(events, paths)
    columns = {path: plain(events[path]) for path in paths}
    prints = np.zeros(len(events), PRINT)
    prints["time"], prints["id"] = _times(events, source), ids_of(events, source)
    for path in reversed(source.ids):
        prints["user"] = np.where(ids := _hashes(columns[path]), ids, prints["user"])
    names = pc.coalesce(*(columns[path] for path in source.names))
    prints["kind"] = mixed(_hashes(names), _hashes(columns[source.exposure.experiment]))
    for path in others:
        number = columns[NUMBER + path]
        texts = pc.if_else(pc.equal(number, UNCLEAR).fill_null(True), columns[path], number)
        prints["rest"] = mixed(prints["rest"], _value_hashes(texts))
    return prints


def ids_of(events: Any, source: Source) -> Hashes:
    return _hashes(plain(events[source.event_id]))


def days_of(events: Any, source: Source) -> NDArray[np.int64]:
    return _times(events, source) // DAY


def seconds_of(events: Any, source: Source) -> NDArray[np.float64]:
    """Each event's own time, which is not finite if it is missing or cannot be read."""
    return values.times(pc.coalesce(*(plain(events[path]) for path in source.times)))


def _times(events: Any, source: Source) -> NDArray[np.int64]:
    times = seconds_of(events, source)
    return np.where(np.isfinite(times), milliseconds(times), UNDATED).astype(np.int64)


def _hashes(texts: Any) -> Hashes:
    return np.nan_to_num(values.keys(texts)).view(np.uint64)


def _value_hashes(texts: Any) -> Hashes:
    coded = texts.dictionary_encode()
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(coded.dictionary))  # TRUE and True are true
    if not matches(texts, _NUMBER).all():  # events that came one by one have no plain number beside `12,50`
        texts = guess_numbers(texts)
    hashes, is_number = _hashes(texts), matches(texts, _NUMBER)
    hashes[is_number] = rounded(bits(np.asarray(texts.filter(is_number).cast(pa.float64())))) + 1
    hashes[matches(texts, _UNTELLING)] = 0
    return np.append(hashes, np.uint64(0))[coded.indices.fill_null(-1).to_numpy()]
