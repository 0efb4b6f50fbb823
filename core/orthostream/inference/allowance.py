"""What to do about measured bias: remove what is clear, and widen the interval for the rest.

The constants were set by simulation on designs whose true bias is known; see docs/methods.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.storage import stored

_CLUSTERED_NOISE = 0.7  # in standard errors, since a row's neighbours may all be of one other cluster
_VISIBLE, _CLEAR = np.array([2.0, 1.3])[:, None, None], 3.3  # in multiples of the noise
_SHARE_SEEN = 0.62  # neighbours are not identical, so they see only part of the bias
_DOUBT = 0.42  # in that share, and so in a correction, relative to its size
# Networks that remove bias also leave some in many dimensions, where neighbours are too far apart to see it.
# The allowance is half of what they removed, up to 0.9 standard errors. Where they removed much, what is left
# lies along boundaries too thin to see, and it is a third of that amount's root in standard errors, or 4% of it.
_UNSEEN_SHARE, _UNSEEN_MOST, _UNSEEN_ROOT_SHARE, _UNSEEN_LEAST_SHARE = 0.5, 0.9, 1 / 3, 0.04
NOVEL_BIAS = 0.25  # in the score of a row unlike any learned from, in the scores' standard deviations
CLEAR_MOVE = 2.5  # in multiples of its noise


@stored("doubt")
@dataclass
class Doubt:
    """The summed scores of rows that may hold confounding which the nuisances had not learned (drift.py)."""

    sums: Array  # θ's shape
    noise: Array  # their covariance within each block

    def padded(self, extra: int) -> "Doubt":
        """For more coefficients, in a model with one equation to a block."""
        none, more = (0, 0), (0, extra)
        return Doubt(np.pad(self.sums, [none, none, more]), np.pad(self.noise, [none, more, more]))

    def allowance(self, pull: Array) -> Array:
        """The whole of the move that they caused, once it is beyond chance."""
        move = (pull * self.sums.reshape(len(pull), 1, -1)).sum(axis=-1)
        return np.sqrt(np.maximum(move**2 - CLEAR_MOVE**2 * (pull @ self.noise * pull).sum(axis=-1), 0))


class Bias(NamedTuple):
    """The measures of refitting/bias.py, summed over a stream's rows."""

    sums: Array  # 3 × θ's shape
    noise: Array  # 3 × the covariance within each block
    novel: float  # rows with values that no nuisance has learned from, over √n
    doubt: Doubt | None = None

    def share(self, fraction: float) -> "Bias":
        """For some of the rows. They keep the whole doubt, since they may hold every doubted row."""
        return Bias(self.sums * fraction, self.noise * fraction**2, self.novel * fraction**0.5, self.doubt)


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

    most = np.maximum(_UNSEEN_MOST * sampling, _UNSEEN_ROOT_SHARE * np.sqrt(removed * sampling))
    unseen = np.clip(most, _UNSEEN_LEAST_SHARE * removed, _UNSEEN_SHARE * removed)
    parts = pick(uncorrected), pick(doubt), conflict * strength[1], unseen, NOVEL_BIAS * bias.novel * sampling
    moved = bias.doubt.allowance(pull) if bias.doubt else 0
    return pick(whole * sure), np.hypot(np.sqrt(np.square(parts).sum(axis=0)), moved)
