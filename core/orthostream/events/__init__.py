"""From raw events to observations: repeats dropped, and a unit's events rolled up into one row."""

from orthostream.events.duplicates import Deduplicator
from orthostream.events.ledger import UnitLedger

__all__ = ["Deduplicator", "UnitLedger"]
