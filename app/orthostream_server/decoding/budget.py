"""What one body may expand to. docs/input.md states these limits."""

from dataclasses import dataclass

from orthostream.errors import LimitError

MAX_NESTING = 64
MAX_PARTS = 50_000  # Arrow batches or Parquet pages


@dataclass(frozen=True)
class Budget:
    size: int  # bytes after decompression
    rows: int

    @classmethod
    def of(cls, size: int, width: int) -> "Budget":
        # A value takes two bytes as CSV and eight in memory; sparser formats may not expand further.
        return cls(size, max(1, size // (2 * max(width, 8))))

    def check_size(self, size: int) -> None:
        if size > self.size:
            raise LimitError(f"the body holds over {self.size:,} bytes once decompressed; send it in parts")

    def check_rows(self, rows: int) -> None:
        if rows > self.rows:
            raise LimitError(f"the body holds over {self.rows:,} events; send it in parts")


def check_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise LimitError(f"the body has over {MAX_PARTS:,} batches or pages; write larger ones")
