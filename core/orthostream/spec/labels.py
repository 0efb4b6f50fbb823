"""Labels are compared as text, whatever type they arrive in."""

import math
import re
import unicodedata
from collections.abc import Iterable

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_TRUTH_VALUES = {"false": "0", "true": "1"}


def label_text(value: object) -> str:
    """How a label is shown: 0, 0.0 and " 0 " are all "0"."""
    text = str(value).strip()
    if text.lower() in _TRUTH_VALUES:
        return text.lower()
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def label_key(value: object) -> str:
    """What a label is matched by: its text without case, spacing or Unicode form, with false and true as 0 and 1."""
    text = " ".join(unicodedata.normalize("NFKC", label_text(value)).casefold().split())
    return _TRUTH_VALUES.get(text, text)


def natural_order(text: str) -> tuple[float, list[int | str]]:
    """A key that sorts numbers by size, and then text with "v2" before "v10"."""
    size = float(text) if _NUMBER.fullmatch(text) else math.inf
    parts = re.split("([0-9]+)", text.casefold())
    return size, [int(part) if index % 2 else part for index, part in enumerate(parts)]


def listed(names: Iterable[object]) -> str:
    """The first few, for a message."""
    distinct = [repr(name) for name in dict.fromkeys(names)]
    return ", ".join(distinct[:5]) + (f" and {len(distinct) - 5} more" if len(distinct) > 5 else "")
