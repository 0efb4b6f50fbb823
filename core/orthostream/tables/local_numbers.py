"""Numbers as spreadsheets write them: 1.234,5 or $1,234.50 or 12%."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orthostream.errors import InputError
from orthostream.tables.arrow_arrays import cast_or_none, flat, from_values, matches

_CURRENCY = "[$€£¥₹]"
_SPACE = "[ \u00a0\u202f\u2009'’]"


def _number(point: str, group: str) -> str:
    """Matches a cell that is a number when `point` is the decimal mark."""
    point, group = re.escape(point), f"(?:{re.escape(group)}|{_SPACE})"
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    digits = f"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"
    amount = f"(?:{_CURRENCY}{_SPACE}?)?[-+−]?{digits}{_SPACE}?(?:{_CURRENCY}|%)?"
    return rf"^\s*(?:[-+−]?{amount}|{_CURRENCY}?\({amount}\))\s*$"


_NUMBERS = {".": _number(".", ","), ",": _number(",", ".")}


def standardise_numbers(columns: dict[str, Any], delimiter: str) -> dict[str, Any]:
    """Rewrite the cells that are numbers in the file's own convention, and leave the others as they are."""
    texts = {name: flat(column.cast(pa.large_string())) for name, column in columns.items() if len(column)}
    plain = {name: cast_or_none(column, pa.float64()) for name, column in texts.items()}
    if delimiter != ";" and all(column is not None for column in plain.values()):
        return plain
    point = _decimal_mark(texts, delimiter)
    return {
        name: plain[name] if point == "." and plain[name] is not None else _rewrite(column, point)
        for name, column in texts.items()
    }


def _decimal_mark(texts: dict[str, Any], delimiter: str) -> str:
    """The mark that the file's unambiguous numbers use; failing those, the one that its delimiter implies."""
    votes = {".": 0, ",": 0}
    doubtful: dict[str, tuple[str, int]] = {}
    for name, column in texts.items():
        with_point, with_comma = (matches(column, _NUMBERS[mark]) for mark in ".,")
        if 2 * (with_point | with_comma).sum() < matches(column, "[0-9]").sum():
            continue  # text or dates
        votes["."] += int((with_point & ~with_comma).sum())
        votes[","] += int((with_comma & ~with_point).sum())
        if any(votes.values()):
            continue
        for mark in votes:
            either = with_point & with_comma & matches(column, re.escape(mark))
            if either.any():
                doubtful.setdefault(mark, (name, int(either.argmax())))
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    unclear = {";": ".", ",": ""}.get(delimiter, ",")
    if unclear in doubtful:
        name, index = doubtful[unclear]
        raise InputError(
            f"{texts[name][index].as_py()!r} could have decimals or a thousands separator, and no other number "
            "settles it; remove thousands separators, or save with commas between cells and decimal points",
            row=index + 1,
            column=name,
        )
    return "," if delimiter == ";" else "."


def _rewrite(column: Any, point: str) -> Any:
    group = "," if point == "." else "."
    is_number = matches(column, _NUMBERS[point])
    if point == "," and (stray := ~is_number & matches(column, _NUMBERS["."])).any():
        is_number &= ~stray
    if not is_number.any():
        return column
    plain = pc.replace_substring_regex(column, rf"[{group})\s]|{_CURRENCY}|{_SPACE}", "")
    for old, new in ((point, "."), ("−", "-"), ("(", "-"), ("%", "e-2")):
        if old != new and matches(plain, re.escape(old)).any():
            plain = pc.replace_substring(plain, old, new)
    return pc.if_else(from_values(is_number), plain, column)
