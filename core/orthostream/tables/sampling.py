"""A sample of a table's rows, held with the random numbers that they drew."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orthostream.numerics.arrays import Array

PART_ROWS = 1 << 40  # where parts' sizes are not known, the rows of part k are numbered from k times this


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
