"""Formats 1 and 2 name each record after its class. Format 3 gives it a tag of its own."""

import re

from orthostream.storage.record import Record

_RENAMED = {
    "Account": "accumulator",
    "Census": "outcome_counts",
    "Frame": "coordinates",
    "Intake": "admission",
    "Progress": "estimation",
    "State": "stream_state",
    "Trail": "history_log",
}
_RENAMED_FIELDS = {
    "Account": {"census": "outcome_counts"},
    "Progress": {"frame": "coordinates"},
    "State": {"intake": "admission", "trail": "history_log", "progress": "estimation"},
}


def upgrade(root: Record) -> None:
    for record in root.find():
        record.rename(**_RENAMED_FIELDS.get(record.tag, {}))
        record.tag = _RENAMED.get(record.tag) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", record.tag).lower()
