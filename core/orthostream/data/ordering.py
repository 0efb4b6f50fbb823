"""The order in which a whole table's rows enter a stream. `fit`, `send` and uploads all use it.

A stream learns from earlier rows for later ones and closes windows by its clock, while a file is often
sorted by arm, by user or newest first.
"""

import numpy as np
from numpy.typing import NDArray

from orthostream.data.layout import Layout
from orthostream.data.misdating import Traffic

_ALWAYS_SHUFFLED = 20_000  # in a longer table, even an order too subtle to detect would matter
_SAMPLED_ROWS, _BLOCKS = 4_096, 8
_UNEVEN = 50  # a chi-square of 7 degrees of freedom passes this once in 70 million
_FEW_TIES = 16


def table_order(layout: Layout, values: NDArray[np.float64]) -> NDArray[np.intp]:
    """By `time` if there is one, and otherwise at random unless the rows already seem to be so.

    A long observational table is shuffled even so, as its nuisances must not lag behind a drift.
    """
    spec, is_long = layout.spec, len(values) > _ALWAYS_SHUFFLED
    if layout.time is not None and spec.unit and len(values):
        return _with_misdated_spread(layout, values, time_order(layout, values))
    if layout.time is not None and (spec.randomised or not is_long):
        return time_order(layout, values)
    if is_long or is_sorted(values):
        return np.random.default_rng(spec.seed).permutation(len(values))
    return np.arange(len(values))


def time_order(layout: Layout, values: NDArray[np.float64]) -> NDArray[np.intp]:
    """Long runs of one time are shuffled, by `seed`."""
    times = values[:, layout.time]
    order = times.argsort(kind="stable")
    in_order = times[order]
    if (in_order[_FEW_TIES:] > in_order[:-_FEW_TIES]).all():
        return order
    # Times as coarse as days leave long runs in the file's order. In each, exposures go before outcomes.
    order = np.random.default_rng(layout.spec.seed).permutation(len(values))
    if layout.unit is not None:
        order = order[(~layout.is_exposure(values)[order]).argsort(kind="stable")]
    return order[times[order].argsort(kind="stable")]


def _with_misdated_spread(
    layout: Layout, values: NDArray[np.float64], order: NDArray[np.intp]
) -> NDArray[np.intp]:
    """In a run at the end, the rows that are dated past it would move the stream's time. Among others they cannot."""
    times = values[order, layout.time]
    end = Traffic.of(times, layout.is_exposure(values)[order]).end()
    sound, misdated = np.split(order, [times.searchsorted(end, "right")])
    return np.insert(sound, np.linspace(0, len(sound), len(misdated), endpoint=False).astype(int), misdated)


def is_sorted(values: NDArray[np.float64]) -> bool:
    """Whether some column differs between stretches of the table by far more than chance allows."""
    size = min(len(values), _SAMPLED_ROWS) // _BLOCKS
    if not size:
        return False
    sample = values[np.linspace(0, len(values) - 1, size * _BLOCKS).astype(int)]
    middle = np.sort(sample, axis=0)[len(sample) // 2]
    for side in (sample > middle, sample < middle, np.isnan(sample)):
        shares = side.reshape(_BLOCKS, size, -1).mean(axis=1)
        if (len(sample) * shares.var(axis=0) > _UNEVEN * side.var(axis=0)).any():
            return True
    return False
