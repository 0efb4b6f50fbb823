"""Python values as text. The readers and the client share this, so it imports neither NumPy nor Arrow."""

from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

_NULL_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")


def is_null(value: Any) -> bool:
    if isinstance(value, Decimal):
        return value.is_nan()
    return type(value).__name__ in _NULL_TYPES or (not hasattr(value, "__len__") and bool(value != value))


def moment_text(moment: date) -> str:
    """In UTC, and without the time if that is midnight. Stored categories are hashes of this text."""
    if not isinstance(moment, datetime):
        return moment.isoformat()
    if moment.tzinfo:
        moment = moment.astimezone(UTC)
    return str(datetime.combine(moment.date(), moment.time())).removesuffix(" 00:00:00")
