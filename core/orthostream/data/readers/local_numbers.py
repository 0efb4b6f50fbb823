"""Numbers as spreadsheets write them: 1.234,5 or $1,234.50 or 12%."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.readers.arrays import Array, cast_or_none, is_text, matches, plain, sample
from orthostream.errors import InputError

_CURRENCY = "[$€£¥₹]"
_SPACE = "[ \u00a0\u202f\u2009'’]"
_OTHER_MARK = {".": ",", ",": "."}
# The mark to assume when no number settles it. It is not assumed against a 1.234 or 1,234 that shows `doubt`.
_USUAL_MARK_AND_DOUBT = {",": (".", None), ";": (",", ".")}
_IN_DOUBT = (
    "could have decimals or a thousands separator, and no other number settles it; "
    "save the file with commas between cells, decimal points and no thousands separators"
)
_SAMPLE_ROWS = 100


def _number_pattern(point: str) -> str:
    """Matches a cell that is a number when `point` is the decimal mark."""
    point, group = re.escape(point), f"(?:{re.escape(_OTHER_MARK[point])}|{_SPACE})"
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    digits = f"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)"
    amount = f"(?:{_CURRENCY}{_SPACE}?)?{digits}{_SPACE}?(?:{_CURRENCY}|%)?"
    signed = f"[-+−]?{amount}|{_CURRENCY}{_SPACE}?[-−]{digits}|{_CURRENCY}?\\({amount}\\)"
    return rf"^\s*(?:{signed}|[-+−]?{digits}[eE][+-]?[0-9]+)\s*$"


_NUMBERS = {mark: _number_pattern(mark) for mark in _OTHER_MARK}
_HAS_NUMBER = re.compile("|".join(_NUMBERS.values())).match


def holds_numbers(column: Array) -> bool:
    """Whether it is text with numbers in any style, by a sample."""
    return is_text(column.type) and any(map(_HAS_NUMBER, sample(column, _SAMPLE_ROWS)))


def standardise_numbers(columns: dict[str, Array], delimiter: str | None) -> dict[str, Array]:
    """Rewrite the cells of text columns that are numbers in a local style, and leave the others as they are.

    A column's own numbers tell its decimal mark; failing those, the file's; failing those, the delimiter.
    """
    columns = {name: plain(column) for name, column in columns.items() if holds_numbers(column)}
    if delimiter != ";" and all(
        cast_or_none(column, pa.float64()) is not None for column in columns.values()
    ):
        return {}
    fits = {name: {mark: matches(c, _NUMBERS[mark]) for mark in ".,"} for name, c in columns.items()}
    fits = {name: fit for name, fit in fits.items() if _is_mostly_numbers(columns[name], fit)}
    own = {name: _shown_mark(name, columns[name], fit) for name, fit in fits.items()}
    shown = {mark for mark in own.values() if mark}
    usual, doubt = _USUAL_MARK_AND_DOUBT.get(delimiter or "", (".", ","))
    rewritten = {}
    for name, fit in fits.items():
        point = own[name] or (min(shown) if len(shown) == 1 else None)
        if not point and doubt and (rows := fit[doubt] & matches(columns[name], re.escape(doubt))).any():
            row = int(rows.argmax())
            raise InputError(f"{columns[name][row].as_py()!r} {_IN_DOUBT}", row=row + 1, column=name)
        rewritten[name] = _rewrite(columns[name], point or usual, fit[point or usual])
    return rewritten


def guess_numbers(column: Array) -> Array:
    """Each cell by itself, with a decimal point where it could have either mark. Good for comparing only."""
    point, comma = (matches(column, _NUMBERS[mark]) for mark in ".,")
    return pc.if_else(point, _rewrite(column, ".", point), _rewrite(column, ",", comma))


def _is_mostly_numbers(column: Any, fit: dict[str, Any]) -> bool:
    numbers = int((fit["."] | fit[","]).sum())
    return 2 * numbers > len(column) or 2 * numbers > matches(column, "[0-9]").sum()


def _shown_mark(name: str, column: Any, fit: dict[str, Any]) -> str | None:
    only = {mark: fit[mark] & ~fit[other] for mark, other in _OTHER_MARK.items()}
    rare, common = sorted(only, key=lambda mark: only[mark].sum())
    if only[rare].any():
        index, example = int(only[rare].argmax()), column[int(only[common].argmax())].as_py()
        message = f"{column[index].as_py()!r} and {example!r} have different decimal marks; use one"
        raise InputError(message, row=index + 1, column=name)
    return common if only[common].any() else None


def _rewrite(column: Array, point: str, is_number: Any) -> Array:
    rewritten, dropped = column, rf"[{_OTHER_MARK[point]})\s]|{_CURRENCY}|{_SPACE}"
    for pattern, replacement in {dropped: "", ",": ".", "[−(]": "-", "%": "e-2"}.items():
        if matches(rewritten, pattern).any():
            rewritten = pc.replace_substring_regex(rewritten, pattern, replacement)
    return rewritten if is_number.all() else pc.if_else(is_number, rewritten, column)
