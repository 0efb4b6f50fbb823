"""The rows that the next refit will learn from, and any that wait behind them; and when refits happen."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.storage import stored

SHORT_STREAM = 20_000  # up to here, each refit cross-fits every row from scratch
LONGEST_BLOCK = 65_000  # not a power of two, whose strides would collide in the cache
_SMALL_CHUNK = 256


def next_refit(rows: int) -> int:
    """The count at which the refit after the one at `rows` must happen."""
    return SHORT_STREAM if rows < SHORT_STREAM else rows + min(rows // 2, LONGEST_BLOCK)


@stored("reservoir")
@dataclass
class Reservoir:
    """Rows `start` to `end` of the stream. Chunks never change, so a refit may read them in another thread."""

    start: int = 0
    end: int = 0
    chunks: list[Array] = field(default_factory=list)

    def append(self, values: Array) -> None:
        if not len(values):
            return
        self.end += len(values)
        if self.chunks and len(self.chunks[-1]) + len(values) <= _SMALL_CHUNK:
            values = np.concatenate([self.chunks.pop(), values])
        self.chunks.append(values)

    def between(self, start: int, end: int) -> list[Array]:
        parts, chunk_end = [], self.end
        for chunk in reversed(self.chunks):
            if chunk_end <= start:
                break
            chunk_start = chunk_end - len(chunk)
            if chunk_start < end:
                parts.append(chunk[max(start - chunk_start, 0) : end - chunk_start])
            chunk_end = chunk_start
        return parts[::-1]

    def spread(self, start: int, end: int, most: int) -> Array:
        """Up to `most` evenly spaced rows, the same ones however they are chunked."""
        stride, offset, parts = -(-(end - start) // most), 0, []
        for part in self.between(start, end):
            parts.append(part[offset::stride])
            offset = (offset - len(part)) % stride
        return np.concatenate(parts)

    def forget_before(self, start: int) -> None:
        self.chunks, self.start = self.between(start, self.end), start

    @property
    def nbytes(self) -> int:
        return (self.end - self.start) * self.chunks[0][0].nbytes if self.chunks else 0


def joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
