"""Format 2 keeps the running sums of the bias check. Format 1 also pads a network's heads, which does no harm."""

from orthostream.storage.record import Record


def upgrade(root: Record) -> None:
    for progress in root.find("Progress"):
        progress.fields.setdefault("doubt", None)
