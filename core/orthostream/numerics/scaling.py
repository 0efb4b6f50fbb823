"""Centres, scales and limits that a few absurd values do not move."""

import numpy as np

from orthostream.numerics.arrays import Array


def plausible_range(ordered: Array) -> tuple[float, float]:
    """Limits that a long tail stays within and an absurd value does not. `ordered` is sorted."""
    skip = min(max(2, len(ordered) // 500), (len(ordered) - 1) // 2)
    low, high = float(ordered[skip]), float(ordered[-1 - skip])
    width = high - low
    if not width and ordered[0] < ordered[-1]:  # nearly constant: the rare values are the whole signal
        width = 5 * float(np.median(np.abs(ordered[ordered != low] - low)))
    return low - 2 * width, high + 2 * width


def tail_limits(ordered: Array) -> tuple[float, float]:
    """The plausible range, widened on a side whose tail is heavy enough to go on far beyond these values."""
    limits = list(plausible_range(ordered))
    middle = float(ordered[len(ordered) // 2])
    for side, values in enumerate((ordered, ordered[::-1])):
        near, far = (
            abs(float(values[at]) - middle)
            for at in (len(values) // 10, max(2, len(values) // 500) % len(values))
        )
        # A normal tail's ratio is about 2, and a log-normal one's may pass 10.
        if far > 3 * near > 0:
            reach = max(abs(limits[side] - middle), far * min(far / near, 20) ** 2)
            limits[side] = middle + reach * (2 * side - 1)
    return limits[0], limits[1]


def centre_and_scale(ordered: Array) -> tuple[float, float]:
    """A mean and a standard deviation that ignore absurd values; the scale is 0 for a constant."""
    low, high = plausible_range(ordered)
    usual = ordered[np.searchsorted(ordered, low) : np.searchsorted(ordered, high, "right")]
    if usual[0] == usual[-1]:
        return float(usual[0]), 0.0
    return float(usual.mean()), max(float(usual.std()), (high - low) / 100)


def standardised(series: Array) -> Array:
    """Each row at mean 0 and variance 1, or all 0 if it is constant, in single precision."""
    centred = series - series.mean(axis=1, keepdims=True)
    centred /= np.sqrt(np.einsum("sn,sn->s", centred, centred) / centred.shape[1])[:, None] + 1e-30
    return centred.astype(np.float32, copy=False)
