"""A random order for a table's rows that any part can work out for itself, from the rows' numbers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orthostream.numerics.arrays import Array, kernel

PART_ROWS = 1 << 40  # where parts' sizes are not known, the rows of part k are numbered from k times this
_TILE = 64  # rows that draw side by side; with a small share, most tiles have none to keep


@kernel()
def _draw(first: int, count: int, seed: int, share: float) -> tuple[Array, Array]:
    """The mixing is SplitMix64's (Steele, Lea and Flood, 2014)."""
    places, draws, found = np.empty(count, np.intp), np.empty(count), 0
    tile = np.empty(_TILE)
    for start in range(0, count, _TILE):
        chosen = 0
        for at in range(len(tile)):
            bits = (np.uint64(first + start + at) + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
            bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            tile[at] = np.int64(bits >> np.uint64(11)) * 2.0**-53
            chosen += tile[at] <= share
        for at in range(min(_TILE, count - start) if chosen else 0):
            places[found], draws[found] = start + at, tile[at]
            found += tile[at] <= share
    return places[:found].copy(), draws[:found].copy()


def drawn(first: int, count: int, seed: int, share: float) -> tuple[Array, Array]:
    """Each row draws a number from 0 to 1. Returns the places of those up to `share`, and their draws."""
    return _draw(first, count, scrambled(seed), float(share))


def scrambled(seed: int) -> int:
    """Far from any seed that a user would choose, whose draws may be what assigned the arms."""
    return (seed + 1) * 0x2545F4914F6CDD1D % 2**63


@dataclass
class Drawn:
    values: Array
    draws: Array

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, rows: slice) -> "Drawn":
        return Drawn(self.values[rows], self.draws[rows])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.draws.nbytes

    @classmethod
    def in_order(cls, parts: list["Drawn"]) -> "Drawn":
        draws = np.concatenate([part.draws for part in parts])
        order = draws.argsort()
        return cls(np.concatenate([part.values for part in parts]).take(order, axis=0), draws[order])


def by_bucket(buckets: Array) -> tuple[Array, Iterator[tuple[int, slice]]]:
    """The order that sorts rows by bucket, and the stretch of that order which each bucket has."""
    ends = np.cumsum(sizes := np.bincount(buckets))
    stretches = ((int(at), slice(ends[at] - sizes[at], ends[at])) for at in np.flatnonzero(sizes))
    return buckets.astype(np.uint16).argsort(kind="stable"), stretches


def split_off(values: Array, places: Array) -> tuple[Array, Array]:
    """The rows at `places`, and the others. These stay in `values`, whose last rows fill the gaps."""
    taken, kept = values.take(places, axis=0), len(values) - len(places)
    gaps = np.searchsorted(places, kept)
    fills = np.ones(len(places), bool)
    fills[places[gaps:] - kept] = False
    values[places[:gaps]] = values[kept:][fills]
    return taken, values[:kept]


def checksum(values: Array) -> int:
    """The same for the same rows in any order. Checksums add, modulo 2⁶⁴."""
    bits = np.ascontiguousarray(values).view(np.uint64)
    rows = (bits ^ (bits >> np.uint64(32))) @ (2 * np.arange(values.shape[1], dtype=np.uint64) + 1)
    return int((rows * (rows >> np.uint64(17) | np.uint64(1))).sum())
