"""Finding the spec's columns among a table's, whatever their spacing and letter case."""

import difflib
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from orthostream.data.readers.cells import shown
from orthostream.data.readers.limits import check_columns
from orthostream.errors import InputError

_LISTED = 12


def name_key(name: str) -> str:
    """Makes one name of Order Value and order_value."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_columns(wanted: Collection[str], header: Sequence[str]) -> dict[str, int]:
    """The position of each wanted name that the header has. An exact match wins."""
    check_columns(len(header))
    exact: dict[str, list[int]] = {}
    for position, name in enumerate(header):
        exact.setdefault(name, []).append(position)
    loose: dict[str, list[int]] = {}
    if any(name not in exact for name in wanted):
        for name in exact.keys() - set(wanted):
            loose.setdefault(name_key(name), []).extend(exact[name])
    found = {}
    for name in wanted:
        positions = exact.get(name) or loose.get(name_key(name), [])
        if len(positions) > 1:
            raise InputError(f"the table has {len(positions)} columns of this name; keep one", column=name)
        if positions:
            found[name] = positions[0]
    return found


def require_columns(wanted: Iterable[str], found: Collection[str], header: Sequence[str]) -> None:
    for name in wanted:
        if name not in found:
            others = [other for other in header if other not in found and len(other) < 300]
            close = difflib.get_close_matches(name, others[:2000], n=1)
            listed = ", ".join(map(shown, header[:_LISTED])) + (", ..." if len(header) > _LISTED else "")
            mend = f"did you mean {close[0]!r}?" if close else f"add it, or name one of: {listed}"
            raise InputError(f"the table has no such column; {mend}", column=name)
