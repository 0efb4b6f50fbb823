"""The only code that knows older formats. A step rewrites records in place, and imports nothing that may change."""

from collections.abc import Callable

from orthostream.storage.migrations import v3_tags
from orthostream.storage.record import Record

# The steps that lead to each format from the one before it, in order.
STEPS: dict[int, list[Callable[[Record], None]]] = {
    2: [],  # format 1 only pads a network's heads with unused ones, which do no harm
    3: [
        v3_tags.upgrade,
    ],
}
