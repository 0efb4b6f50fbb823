"""The bias that formats 1 and 2 measured, with the rule by which they answered it.

Their rows are gone and cannot be checked again, so a stream that is opened keeps this correction and allowance for
them. The constants are part of those formats, and must not change.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthostream.storage.codec import stored

Array = NDArray[Any]


@stored("format_2_bias")
@dataclass
class Format2Bias:
    rows: int
    means: Array  # 3 × θ's shape: the score's bias by two kinds of neighbour, and what the networks removed
    noise: Array  # 3 × their covariance per row within each block
    clustered: bool
    novel: int  # rows with values that no nuisance had met

    def answer(
        self, n: int, shape: tuple[int, ...], share: float, pull: Array, sampling: Array
    ) -> tuple[Array, Array]:
        """The correction and the allowance for a `share` of the first `n` rows."""
        size = shape[1] * shape[2]
        means, noise = (
            np.pad(array, [(0, new - old) for old, new in zip(array.shape, wanted, strict=True)])
            for array, wanted in ((self.means, (3, *shape)), (self.noise, (3, shape[0], size, size)))
        )
        measures = (pull * means.reshape(3, len(pull), 1, -1)).sum(axis=-1) * n * share
        variances = (pull @ noise * pull).sum(axis=-1) * n * max(n / max(self.rows, 1), 1) * share**2
        seen, error = measures[:2], np.sqrt(np.maximum(variances[:2], (self.clustered * 0.7 * sampling) ** 2))
        removed = np.sqrt(np.maximum(measures[2] ** 2 - 2 * variances[2], 0))
        chance = np.nan_to_num(((1 - np.minimum(removed / sampling / 4, 0.5)) * error / seen) ** 2, nan=1)
        sure = np.maximum(1 - 3.3**2 * chance, 0)
        visible = np.maximum(1 - np.array([2.0, 1.3])[:, None, None] ** 2 * chance, 0)
        whole, strength = seen / 0.62, seen * visible
        conflict = strength[0] * strength[1] < 0
        first = conflict | (np.abs(strength[0]) > np.abs(strength[1]))
        correction, uncorrected, uncertain = (
            np.where(first, *both)
            for both in (
                whole * sure,
                whole * (1 - sure) * np.sqrt(visible),
                sure * np.hypot(0.42 * whole, error / 0.62),
            )
        )
        unseen = np.clip(
            np.maximum(0.9 * sampling, np.sqrt(removed * sampling) / 3), 0.04 * removed, removed / 2
        )
        novel = 0.25 * self.novel * (share / max(n, 1)) ** 0.5 * sampling
        parts = uncorrected, uncertain, conflict * strength[1], unseen, novel
        return correction, np.sqrt(np.square(parts).sum(axis=0))
