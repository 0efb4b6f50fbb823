"""Caps on outliers. A percentile is of the non-zero values of all arms, so a rare outcome is never erased."""

from dataclasses import dataclass

import numpy as np

from orthostream.data.layout import Layout
from orthostream.numerics.arrays import Array
from orthostream.storage import stored

_ENOUGH_BEYOND, _MOST_KEPT = 30, 30_000  # a percentile is fixed for good at either of these


@stored("caps")
@dataclass
class Caps:
    limits: Array  # per outcome; infinite while there is none
    samples: dict[int, Array]  # the sizes seen, for each outcome whose percentile is still open

    @classmethod
    def start(cls, layout: Layout) -> "Caps":
        caps = [outcome.cap for outcome in layout.spec.outcomes]
        limits = np.array([(cap and cap.value) or np.inf for cap in caps], float)
        return cls(limits, {index: np.zeros(0) for index, cap in enumerate(caps) if cap and cap.percentile})

    def updated(self, layout: Layout, parts: list[Array]) -> "Caps":
        caps = Caps(self.limits.copy(), {})
        for index, earlier in self.samples.items():
            cap = layout.spec.outcomes[index].cap
            assert cap
            assert cap.percentile
            column = layout.outcomes.start + layout.outcome_columns[index, 0]
            sizes = np.abs(np.concatenate([values[:, column] for values in parts]))
            sizes = np.concatenate([earlier, sizes[sizes > 0]])
            beyond = len(sizes) * (1 - cap.percentile / 100)
            if beyond > 0.999 or len(sizes) >= _MOST_KEPT:
                caps.limits[index] = np.percentile(sizes, cap.percentile)
            if beyond < _ENOUGH_BEYOND and len(sizes) < _MOST_KEPT:
                caps.samples[index] = sizes
        return caps
