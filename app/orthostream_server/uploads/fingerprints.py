"""Hashes of a file's parsed rows, which are the same however the file was saved."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from orthostream.data.layout import Layout

Hashes = NDArray[np.uint64]

_BLOCK_ROWS = 4_096
_RUN_ROWS = 32
_SHORT_FILE = 256
_TRIED = 50_000  # of a long file's rows, as marks
_EXACT_KINDS = ("arm", "category", "level", "identifier")


def row_hashes(layout: Layout, values: NDArray[np.float64]) -> Hashes:
    """Part of the stored format. Numbers count to 7 digits and times to the millisecond, as tools round them."""
    hashes = np.zeros(len(values), np.uint64)
    for start in range(0, len(values), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        for column, block in zip(layout.columns, values[rows].T, strict=True):
            cells = bits(milliseconds(block) if column.kind == "time" else block)
            is_exact = column.kind in (*_EXACT_KINDS, "time")
            hashes[rows] = mixed(hashes[rows], cells if is_exact else rounded(cells))
    return hashes


def milliseconds(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.floor(seconds * 1e3 + 4e-4)


def bits(values: NDArray[np.float64]) -> Hashes:
    return np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64)  # adding 0 joins -0 to 0


def rounded(bits: Any) -> Hashes:
    """As a 32-bit float is."""
    return (bits + (1 << 28) - 1 + (bits >> 29 & 1)) >> 29


def mixed(first: Hashes, second: Hashes) -> Hashes:
    both = first * 0x9E3779B97F4A7C15 + second + 1
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
        both = (both ^ both >> 31) * multiplier
    return both ^ both >> 31


def digest(hashes: Hashes) -> str:
    """Of rows in their order."""
    return xxh3_128_hexdigest(np.ascontiguousarray(hashes, "<u8").data)


class Rarities:
    """The rows that occur just once in a file, and the same for runs of rows.

    A few of them are kept as marks. Another file that has far more of the marks than chance would give it is
    an edited, cut or overlapping copy. Runs serve where every row is common, as with an arm and a yes or no.
    A short file has too few of either, so a byte is kept for each of its rows as well.
    """

    def __init__(self, hashes: Hashes) -> None:
        self._is_short, self._start = len(hashes) <= _SHORT_FILE, hashes[:_SHORT_FILE].astype(np.uint8)
        runs, width = hashes, 1
        while width < _RUN_ROWS:
            runs, width = mixed(runs[:-width], runs[width:]), 2 * width
        self._candidates = hashes, runs[::_RUN_ROWS]  # runs that overlap would match together
        self._tallies = _tally(hashes), _tally(runs)

    def marks(self) -> list[bytes]:
        """Spread over the file, and dense at its ends, where a cut or an overlap leaves the least."""
        marks = []
        for items, (rare, _) in zip(self._candidates, self._tallies, strict=True):
            if len(items) > 3 * _TRIED:
                items = np.r_[items[:16], items[16 : -16 : len(items) // _TRIED], items[-16:]]
            once = items[among(items, rare)]
            if len(once):
                ends = np.geomspace(1, len(once), 24).astype(int)
                once = once[
                    np.unique(
                        np.r_[np.linspace(0, len(once) - 1, 48).astype(int), ends - 1, len(once) - ends]
                    )
                ]
            marks.append(once.astype("<u8").tobytes())
        return [*marks, self._start.tobytes() if self._is_short else b""]

    def resembles(self, marks: list[bytes]) -> bool:
        for (once, twice), kept in zip(self._tallies, marks[:2], strict=True):
            if kept and len(once):
                wanted = np.frombuffer(kept, "<u8", len(kept) // 8)
                shared = np.count_nonzero(among(wanted, once))
                # By Good and Turing, a rare item of an unrelated file occurs once here with this probability.
                chance = min(len(wanted), len(once)) * (2 * twice + 3) / len(once)
                if shared > chance + 4 * chance**0.5 + 2:
                    return True
        return self._starts_like(np.frombuffer(marks[2], np.uint8))

    def _starts_like(self, other: NDArray[np.uint8]) -> bool:
        size = min(len(self._start), len(other))
        start = self._start[:size]
        same = np.count_nonzero(start == other[:size])
        if same <= 0.8 * size:
            return False
        # Against itself, shifted, a file shows how often rows agree by chance: often, if arms are sorted or alternate.
        usual = max(
            np.count_nonzero(start == np.roll(start, shift)) for shift in range(1, min(size // 2, 20) + 2)
        )
        return bool(math.comb(size, same) * ((usual + 1) / (size + 2)) ** same < 1e-6)


def _tally(items: Hashes) -> tuple[Hashes, int]:
    """The items that occur once, sorted, and how many occur twice."""
    distinct, counts = np.unique(items, return_counts=True)
    return distinct[counts == 1], int((counts == 2).sum())


def among(items: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    return ordered.searchsorted(items, "right") > ordered.searchsorted(items)
