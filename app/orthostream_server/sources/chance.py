"""How many twins two unrelated files would share, if each tick's events were dealt to them at random.

Twins have the same key. Each array covers both files, and the first `ours` events are those of the first.
"""

import math

import numpy as np
from numpy.typing import NDArray

from orthostream_server.uploads.fingerprints import Hashes

Ticks = NDArray[np.int64]
Counts = NDArray[np.float64]

_RAREST_TWINS = 16


def poisson_tail(count: int, expected: float) -> float:
    """About the probability of a count that is so high."""
    if not 0 < expected < count:
        return float(expected > 0)
    return math.exp(count * math.log(expected) - expected - math.lgamma(count + 1))


def expected_twins(keys: Hashes, ticks: Ticks, ours: int) -> tuple[float, float, float]:
    """Also what one more twin within a file would add to that, and by how many standard errors these share more."""
    _, ticks = np.unique(ticks, return_inverse=True)
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    (n, m), (a, b) = _counts(ticks, ours), _counts(kinds, ours)
    within = (_pairs(a) + _pairs(b)).sum()
    expected = min(within, (n @ m) * within / max((_pairs(n) + _pairs(m)).sum(), 1))
    unseen = np.minimum(n, m).sum() / len(keys)
    surplus = a * b - _pairs(a + b) * (n * m / np.maximum(_pairs(n + m), 1))[ticks[firsts]]
    return float(expected), float(unseen), float(surplus.sum() / max(np.linalg.norm(surplus), 1))


def rare_twins_tail(keys: Hashes, ticks: Ticks, ours: int, frequency: Counts) -> float:
    """About the probability that so many of the rarest pairs of twins are split between the files.

    Chance gives twins to busy users and common acts, whose `frequency` is high. An overlap gives them to any.
    """
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    (n, m), (a, b) = _counts(np.unique(ticks, return_inverse=True)[1], ours), _counts(kinds, ours)
    split, together = (np.sort(frequency[firsts[(a + b == 2) & (a * b == across)]]) for across in (1, 0))
    as_rare = together.searchsorted(split[:_RAREST_TWINS], "right").tolist()
    share = float(n @ m / _pairs(n + m).sum())
    return min((math.comb(k + others, k) * share**k for k, others in enumerate(as_rare, 1)), default=1)


def _counts(codes: Ticks, ours: int) -> list[Counts]:
    parts = codes[:ours], codes[ours:]
    return [np.bincount(part, minlength=codes.max() + 1).astype(np.float64) for part in parts]


def _pairs(sizes: Counts) -> Counts:
    return sizes * (sizes - 1) / 2
