"""Several files in one body, so that their rows can be merged. Sent in turn, a log's outcomes would come too late."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from orthostream.data.layout import Batch, Layout
from orthostream.data.ordering import table_order
from orthostream.errors import InputError, LimitError

MAX_FILES = 100
_UNNAMED = "an earlier file"  # as a later message will call it


class BundledFile(NamedTuple):
    name: str
    body: bytes
    share: float  # of the limit on unpacked bytes
    alone: bool

    def limit(self, of_request: int) -> int:
        return int(self.share * of_request)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self.alone:
                raise
            raise error.moved(error.row, self.name) from None


def unbundle(body: bytes, names: Sequence[str], sizes: Sequence[int]) -> list[BundledFile]:
    """The files follow each other in the body. Without sizes, it is one file."""
    if not sizes:
        return [BundledFile(names[0] if names else _UNNAMED, body, 1, True)]
    if len(sizes) > MAX_FILES:
        raise LimitError(f"a request holds up to {MAX_FILES} files; send fewer at a time")
    if len(names) != len(sizes) or min(sizes) < 0 or sum(sizes) != len(body):
        raise InputError("give each file's name and size, with sizes that add up to the body's")
    return [
        BundledFile(
            name, body[end - size : end], max(size / (len(body) or 1), 1 / len(sizes)), len(sizes) == 1
        )
        for name, size, end in zip(names, sizes, accumulate(sizes), strict=True)
    ]


def merged(layout: Layout, batches: Sequence[Batch]) -> Batch:
    """Their rows, in the order that one file with all of them would have."""
    values = np.concatenate([batch.values for batch in batches])
    labels = {code: text for batch in reversed(batches) for code, text in batch.labels.items()}
    return Batch(values[table_order(layout, values)], labels)
