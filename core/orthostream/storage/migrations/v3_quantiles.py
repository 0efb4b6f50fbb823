"""Format 3 has quantile outcomes. No earlier stream has one."""

from orthostream.storage.record import Record


def upgrade(root: Record) -> None:
    for state in root.find("stream_state"):
        state.fields["quantiles"] = None
        state.fields["early"].fields["quantiles"] = {}
