"""What a stream remembers of its files, and which rows of a file are therefore left to send.

Each sending of new rows is a part, so a file that has grown twice is three parts. A part's rows go in an
order that follows from the rows alone, and the stream's position in the part says how many have arrived.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from orthostream.data.layout import Layout
from orthostream.data.ordering import table_order
from orthostream.errors import InputError
from orthostream_server.uploads.fingerprints import Rarities, digest, row_hashes

Rows = NDArray[np.intp]
_Text = Annotated[str, msgspec.Meta(max_length=255)]
_Sum = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
_Marks = Annotated[
    list[Annotated[bytes, msgspec.Meta(max_length=1024)]], msgspec.Meta(min_length=3, max_length=3)
]

_TELLING_ROWS = 32  # fewer rows that recur in a file may begin another file by chance
_TELLING_VALUES = 16  # and with fewer distinct rows, two files may have the same rows in another order


class Part(msgspec.Struct, frozen=True):
    """Rows that one file added. The stream keeps this, so it is part of the stored format."""

    index: int  # among the stream's parts
    name: _Text  # the file's
    place: _Text  # a digest of the machine and the path, if those are known
    rows: Annotated[int, msgspec.Meta(ge=1, le=2**53)]
    digest: _Text  # of the rows, in the file's order
    sequence: _Text  # and in the order of sending
    total: _Sum  # the sum of their hashes, which no order changes
    after: _Sum  # the same for the file's rows that the stream already had
    marks: _Marks


class KnownPart(msgspec.Struct):
    """`taken` counts the rows that the stream has, or was told to pass over."""

    part: Part
    taken: int


class Task(NamedTuple):
    """A part's rows from `start` on are to be sent, in this order. Without `rows` they are to be passed over."""

    part: Part
    start: int
    rows: Rows | None


class UnclearFile(InputError):
    """It takes the user to say which rows are new. `first_new` is the likeliest answer."""

    def __init__(self, reason: str, first_new: int, otherwise: str = "use a new stream") -> None:
        super().__init__(
            f"{reason}; nothing was added. Say which is its first new row (1 if all are), or {otherwise}"
        )
        self.first_new = first_new

    def with_flags(self, more: str = "") -> InputError:
        """As the command line words it."""
        others = ", or --from-row 1 if all are new" if self.first_new > 1 else " if all are new"
        return InputError(f"{self}. Give --from-row {self.first_new}{others}{more}")


def check_from_row(from_row: int | None, rows: int) -> None:
    if from_row is not None and from_row > rows + 1:
        raise InputError(f"the first new row cannot be {from_row}, since the file has {rows} rows")


class ParsedFile:
    def __init__(self, layout: Layout, values: NDArray[np.float64], name: str, place: str = "") -> None:
        self._layout, self._values, self._name, self._place = layout, values, name[-255:], place
        self._hashes = row_hashes(layout, values)

    def tasks(self, known: Sequence[KnownPart], from_row: int | None) -> list[Task]:
        """What is left to do. `from_row` declares that the rows before it are to be passed over, and no others."""
        size = len(self._hashes)
        check_from_row(from_row, size)
        parts = [each.part for each in known]
        found = self._find(parts)
        is_new = np.ones(size, bool)
        for rows in found.values():
            is_new[rows] = False
        if self._may_be_chance(found, parts, is_new):
            if from_row is None:
                had = size - int(is_new.sum())
                raise UnclearFile(
                    f"{had} of the file's rows match an earlier file, perhaps by chance", had + 1
                )
            found, is_new[:] = {}, True
        tasks = [self._resume(known[at], rows) for at, rows in found.items() if known[at].taken < len(rows)]
        if from_row is None and is_new.any():
            self._refuse_changed([part for part in parts if part.index not in found], parts, is_new)
        index = len(parts)
        for send, limit in ((False, (from_row or 1) - 1), (True, size)):
            if len(rows := np.flatnonzero(is_new[:limit])):
                part, ordered = self._describe(index, rows, ~is_new)
                tasks.append(Task(part, 0, ordered if send else None))
                is_new[rows], index = False, index + 1
        return tasks

    def _find(self, parts: Sequence[Part]) -> dict[int, Rows]:
        """The rows of each part, by its index, for as many parts as the file begins with."""
        best: dict[int, Rows] = {}
        for order in self._orders() if parts else ():
            found = dict(self._leading_parts(parts, order))
            best = max(best, found, key=lambda each: sum(map(len, each.values())))
            if sum(map(len, best.values())) == len(order):
                break
        return best

    def _orders(self) -> Iterator[Rows]:
        """A file may grow at its end, at its top, or anywhere if it is sorted by something other than time."""
        rows = np.arange(len(self._hashes))
        yield from (rows, rows[::-1])
        if self._layout.time is not None:
            yield self._values[:, self._layout.time].argsort(kind="stable")

    def _leading_parts(self, parts: Sequence[Part], order: Rows) -> Iterator[tuple[int, Rows]]:
        sums = np.r_[np.uint64(0), self._hashes[order].cumsum()]
        lengths = np.array([part.rows for part in parts])
        totals = np.array([int(part.total, 16) for part in parts], np.uint64)
        following: dict[int, list[int]] = {}
        for part in sorted(parts, key=lambda part: -part.rows):
            following.setdefault(int(part.after, 16), []).append(part.index)
        unused, at = np.ones(len(parts), bool), 0

        def fitting(indices: Rows) -> Iterator[tuple[int, Rows]]:
            ends = at + lengths[indices]
            fits = (ends <= len(order)) & (sums.take(ends, mode="clip") - sums[at] == totals[indices])
            for index in indices[fits & unused[indices]].tolist():
                if self._holds(parts[index], rows := np.sort(order[at : at + lengths[index]])):
                    yield index, rows

        longest_first = (-lengths).argsort(kind="stable")
        while at < len(order):
            # A part that once followed these very rows needs no other evidence.
            found = next(fitting(np.array(following.get(int(sums[at]), []), np.intp)), None)
            found = found or next(
                (each for each in fitting(longest_first) if self._is_telling(each[1])), None
            )
            if found is None:
                return
            yield found
            unused[found[0]], at = False, at + len(found[1])

    def _holds(self, part: Part, rows: Rows) -> bool:
        """Given that the rows' hashes have the part's total."""
        hashes = self._hashes[rows]
        return digest(hashes) == part.digest or len(np.unique(hashes)) >= _TELLING_VALUES

    def _is_telling(self, rows: Rows) -> bool:
        return (
            len(rows) >= _TELLING_ROWS or not np.isin(np.delete(self._hashes, rows), self._hashes[rows]).any()
        )

    def _may_be_chance(
        self, found: dict[int, Rows], parts: Sequence[Part], is_new: NDArray[np.bool_]
    ) -> bool:
        same_place = self._place and any(parts[index].place == self._place for index in found)
        return bool(found) and not same_place and not self._is_telling(np.flatnonzero(~is_new))

    def _resume(self, known: KnownPart, rows: Rows) -> Task:
        ordered = self._in_order(rows)
        if digest(self._hashes[ordered]) != known.part.sequence:
            raise InputError(
                f"the sending of {known.part.name!r} stopped part of the way, and this file has those rows in"
                " another order; send that file again as it was, and then this one"
            )
        return Task(known.part, known.taken, ordered)

    def _refuse_changed(
        self, absent: Sequence[Part], parts: Sequence[Part], is_new: NDArray[np.bool_]
    ) -> None:
        """Refuse a file that is an earlier one, but does not begin with all of its rows."""
        hashes, had = self._hashes[is_new], int((~is_new).sum())
        latest = next((part for part in reversed(parts) if self._place and part.place == self._place), None)
        total = _hex(hashes.sum())
        # Files may overlap where events have ids, since a repeated id is dropped.
        rarities = Rarities(hashes) if absent and self._layout.event_id is None else None
        for part in absent:
            reordered = part.total == total and part.rows >= 4 * _TELLING_ROWS
            if part is latest or reordered or (rarities and rarities.resembles(part.marks)):
                end = had + sum(
                    each.rows for each in absent if (each.name, each.place) == (part.name, part.place)
                )
                raise UnclearFile(
                    f"the file is not {part.name!r} as the stream had it, nor that with more rows: it seems to have"
                    " been edited, cut or replaced",
                    end + 1 if end <= len(is_new) else 1,
                )

    def _in_order(self, rows: Rows) -> Rows:
        return rows[
            table_order(self._layout, self._values if len(rows) == len(self._values) else self._values[rows])
        ]

    def _describe(self, index: int, rows: Rows, earlier: NDArray[np.bool_]) -> tuple[Part, Rows]:
        hashes, ordered = self._hashes[rows], self._in_order(rows)
        digests = digest(hashes), digest(self._hashes[ordered])
        totals = _hex(hashes.sum()), _hex(self._hashes[earlier].sum())
        return Part(
            index, self._name, self._place, len(rows), *digests, *totals, Rarities(hashes).marks()
        ), ordered


def _hex(total: np.uint64) -> str:
    return f"{total:016x}"
