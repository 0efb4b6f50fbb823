"""Finding the spec's columns among a table's, whatever their spacing and letter case."""

import difflib
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from orthostream.data.readers.cells import shown
from orthostream.errors import InputError, LimitError

Wanted = Collection[str] | None  # the names of the columns to read, or None for all
MAX_COLUMNS = 20_000
MAX_TITLE_ROWS = 100  # above a header
_LISTED = 12


def name_key(name: str) -> str:
    """Makes one name of Order Value and order_value."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


class Header(NamedTuple):
    names: list[str]
    end: int  # where the data starts: a CSV's byte, or a sheet's row
    delimiter: str = ""

    def score(self, wanted: Wanted) -> tuple[int, int]:
        """How many of the wanted names it has, and how many in all."""
        _check_width(self.names)
        keys = set(map(name_key, self.names)) - {""}
        return len(keys if wanted is None else keys & set(map(name_key, wanted))), len(keys)


def likeliest_header(rows: Iterable[Header], wanted: Wanted) -> Header | None:
    """Of the rows at the top of a file, the first with all the wanted names, or else with the highest score."""
    scored = []
    for row in rows:
        scored.append((score := row.score(wanted), row))
        if wanted and score[0] == len(wanted):
            break
    return max(scored, key=itemgetter(0))[1] if scored else None


def _check_width(header: Sequence[str]) -> None:
    if len(header) > MAX_COLUMNS:
        raise LimitError(f"the table has over {MAX_COLUMNS:,} columns; keep only those that the spec names")


def find_columns(wanted: Wanted, header: Sequence[str]) -> dict[str, int]:
    """The position of each wanted name that the header has. An exact match wins."""
    _check_width(header)
    wanted = [name for name in header if name] if wanted is None else wanted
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


def lookalike(name: str, found: Collection[str], header: Sequence[str], likeness: float) -> str | None:
    """The unused column that may be a misspelling of `name`."""
    unused = [other for other in header[:2000] if other not in found and len(other) < 300]
    return next(iter(difflib.get_close_matches(name, unused, 1, likeness)), None)


def require_columns(wanted: Iterable[str], found: Collection[str], header: Sequence[str]) -> None:
    for name in wanted:
        if name not in found:
            close = lookalike(name, found, header, 0.6)
            listed = ", ".join(map(shown, header[:_LISTED])) + (", ..." if len(header) > _LISTED else "")
            mend = f"did you mean {close!r}?" if close else f"add it, or name one of: {listed}"
            raise InputError(f"the table has no such column; {mend}", column=name)
