"""The limits on input. docs/input.md states them."""

import sys
from dataclasses import dataclass

from orthostream.errors import LimitError

MAX_NUMBER = 1e100  # squares and their sums stay finite
MAX_COLUMNS = 20_000
MAX_NESTING = 64
MAX_PARTS = 50_000  # Arrow batches or Parquet pages in one body
MAX_FOOTER_BYTES = 1 << 22
MAX_TITLE_LINES = 100


@dataclass(frozen=True)
class Budget:
    """What one body may expand to: `size` bytes after decompression, and `rows` events."""

    size: int = sys.maxsize
    rows: int = sys.maxsize

    @classmethod
    def of(cls, size: int, width: int) -> "Budget":
        # A value takes two bytes as CSV and eight in memory; sparser formats may not expand further.
        return cls(size, max(1, size // (2 * max(width, 8))))

    @property
    def is_limited(self) -> bool:
        return self.size < sys.maxsize

    def check_size(self, size: int) -> None:
        if size > self.size:
            raise LimitError(f"the body holds over {self.size:,} bytes once decompressed; send it in parts")

    def check_rows(self, rows: int) -> None:
        if rows > self.rows:
            raise LimitError(f"the body holds over {self.rows:,} events; send it in parts")


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise LimitError(f"the table has over {MAX_COLUMNS:,} columns; keep only those that the spec names")


def check_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise LimitError(f"the body has over {MAX_PARTS:,} batches or pages; write larger ones")
