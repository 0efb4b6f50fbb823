"""What to do about measured bias: remove what is clear, and widen the interval for the rest.

The constants were set by simulation on designs whose true bias is known; see docs/methods.md.
"""

from typing import NamedTuple

import numpy as np

from orthostream.arrays import Array

_CLUSTERED_NOISE = 0.7  # in standard errors, since a row's neighbours may all be of one other cluster
_VISIBLE, _CLEAR = np.array([2.0, 1.3])[:, None, None], 3.3  # in multiples of the noise
_SHARE_SEEN = 0.62  # neighbours are not identical, so they see only part of the bias
_DOUBT = 0.55  # in that share, and so in a correction, relative to its size
# Networks that remove bias also leave some in many dimensions, where neighbours are too far apart to see it.
# The allowance is half of what they removed, up to 0.9 standard errors; or 4% of it, if that is more.
_UNSEEN_SHARE, _UNSEEN_MOST, _UNSEEN_LEAST_SHARE = 0.5, 0.9, 0.04
NOVEL_BIAS = 0.25  # in the score of a row unlike any learned from, in the scores' standard deviations


class Bias(NamedTuple):
    """The measures of refitting/bias.py, summed over a stream's rows."""

    sums: Array  # 3 × θ's shape
    noise: Array  # 3 × the covariance within each block
    novel: float  # rows with values that no nuisance has learned from, over √n

    def share(self, fraction: float) -> "Bias":
        return Bias(self.sums * fraction, self.noise * fraction**2, self.novel * fraction**0.5)


def answer_bias(bias: Bias, pull: Array, sampling: Array, clustered: bool) -> tuple[Array, Array]:
    """What to add to each estimate, and the allowance for the bias that may then be left.

    `pull` takes a block's scores to its estimates, whose sampling errors are `sampling`.
    """
    measures = (pull * bias.sums.reshape(3, len(pull), 1, -1)).sum(axis=-1)
    variances = (pull @ bias.noise * pull).sum(axis=-1)
    seen, noise = (
        measures[:2],
        np.sqrt(np.maximum(variances[:2], (clustered * _CLUSTERED_NOISE * sampling) ** 2)),
    )
    removed = np.sqrt(np.maximum(measures[2] ** 2 - 2 * variances[2], 0))
    # Where the networks had much to remove, some bias is to be expected, and less evidence will do.
    scepticism = 1 - np.minimum(removed / sampling / 4, 0.5)
    chance = np.nan_to_num((scepticism * noise / seen) ** 2, nan=1)
    sure, visible = (np.maximum(1 - level**2 * chance, 0) for level in (_CLEAR, _VISIBLE))
    whole = seen / _SHARE_SEEN
    uncorrected = whole * (1 - sure) * np.sqrt(visible)
    doubt = sure * np.hypot(_DOUBT * whole, noise / _SHARE_SEEN)
    # Two views of one bias agree in sign, and the larger has seen more of it. Otherwise the first, which is
    # the more local, is believed, and the other is allowed for.
    strength = seen * visible
    conflict = strength[0] * strength[1] < 0
    first = conflict | (np.abs(strength[0]) > np.abs(strength[1]))

    def pick(both: Array) -> Array:
        return np.where(first, both[0], both[1])

    unseen = np.clip(_UNSEEN_MOST * sampling, _UNSEEN_LEAST_SHARE * removed, _UNSEEN_SHARE * removed)
    parts = pick(uncorrected), pick(doubt), conflict * strength[1], unseen, NOVEL_BIAS * bias.novel * sampling
    return pick(whole * sure), np.sqrt(np.square(parts).sum(axis=0))
