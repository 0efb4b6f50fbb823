"""Recognises a file's events in another format or order, where they have no ids to tell repeats by."""

import struct
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from orthostream.errors import InputError
from orthostream.sources import lines, values
from orthostream.sources.fields import with_fields
from orthostream.spec.filters import JSON
from orthostream.spec.source import Source

MARK = struct.Struct("<QQ")  # how many events were hashed, and the sum of their hashes
_ODD = np.uint64(0x9E3779B97F4A7C15)


class EventHashes:
    """Of the user, the name, the experiment and the minute of each event that has a time and no id."""

    def __init__(self, source: Source, text: bytes) -> None:
        paths = [*source.unit, source.event, source.exposure.experiment]
        wanted = dict.fromkeys([*paths, source.time, source.event_id])
        events = with_fields(pa.table({JSON: lines.as_column(text)}), wanted)
        columns = {path: events[path].combine_chunks() for path in wanted}
        minutes = np.floor(
            values.times(columns[source.time]).round(3) / 60
        )  # Excel saves no seconds in a CSV
        hashes = np.zeros(len(minutes), np.uint64)
        for column in (minutes, *(values.keys(columns[path]) for path in paths)):
            hashes = (hashes ^ column.view(np.uint64)) * _ODD
            hashes ^= hashes >> np.uint64(32)
        lacks_id = np.isnan(values.keys(columns[source.event_id]))
        self.all_have_ids = not lacks_id.any()
        self._hashes = hashes[np.isfinite(minutes) & lacks_id]
        self.mark = MARK.pack(len(self._hashes), self._hashes.sum())

    def refuse_repeats(self, marks: Iterable[bytes]) -> None:
        """Refuse a file that starts or ends with all the events of one that left any of these marks."""
        ends = {"first": self._hashes.cumsum(), "last": self._hashes[::-1].cumsum()}
        for count, total in map(MARK.unpack, marks):
            for end, sums in ends.items():
                if 0 < count <= len(sums) and sums[count - 1] == total:
                    which = "these events" if count == len(sums) else f"the {end} {count:,} of these events"
                    raise repeat_refusal(f"{which} from a file that was written differently")


def repeat_refusal(what: str) -> InputError:
    return InputError(
        f"the source has had {what}, and the events have no ids to tell repeats by; nothing was added. Send"
        " only the new events, or take back the earlier batch first"
    )
