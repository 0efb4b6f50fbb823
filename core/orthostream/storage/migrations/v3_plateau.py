"""Format 3 lets a randomised stream rest from training once that no longer helps."""

from orthostream.storage.record import Record


def upgrade(root: Record) -> None:
    for fit in root.find("fit"):
        fit.fields["plateau"] = None
