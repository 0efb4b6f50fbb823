"""The only code that knows older formats. A step rewrites records in place, and imports nothing that may change."""

from collections.abc import Callable

from orthostream.storage.migrations import (
    v2_doubt,
    v3_bias,
    v3_life,
    v3_models,
    v3_plateau,
    v3_quantiles,
    v3_sums,
    v3_tags,
)
from orthostream.storage.record import Record

# The steps that lead to each format from the one before it, in order.
STEPS: dict[int, list[Callable[[Record], None]]] = {
    2: [v2_doubt.upgrade],
    3: [
        v3_tags.upgrade,
        v3_sums.upgrade,
        v3_bias.upgrade,
        v3_life.upgrade,
        v3_plateau.upgrade,
        v3_models.upgrade,
        v3_quantiles.upgrade,
    ],
}
