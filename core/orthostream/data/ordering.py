"""The order in which a whole table's rows enter a stream. `fit`, `send` and uploads all use it.

A stream learns from earlier rows for later ones and closes windows by its clock, while a file is often
sorted by arm, by user or newest first.
"""

import numpy as np
from numpy.typing import NDArray

from orthostream.data.layout import Layout
from orthostream.data.misdating import Traffic

SMALL_TABLE = 200_000  # rows, which `fit` gives to one stream whole
_ALWAYS_SHUFFLED = 20_000  # in a longer table, even an order too subtle to detect would matter
_SAMPLED_ROWS, _BLOCKS = 4_096, 8
_UNEVEN = 50  # a chi-square of 7 degrees of freedom passes this once in 70 million
_FEW_TIES = 16


def table_order(layout: Layout, values: NDArray[np.float64]) -> NDArray[np.intp]:
    """By `time` if there is one, and otherwise at random unless the rows already seem to be so."""
    if is_always_shuffled(layout, len(values)):
        return random_order(layout, values)
    if layout.time is not None and layout.spec.unit and len(values):
        return _with_misdated_spread(layout, values, time_order(layout, values))
    if layout.time is not None:
        return time_order(layout, values)
    if len(values) > _ALWAYS_SHUFFLED or is_sorted(values):
        return random_order(layout, values)
    return np.arange(len(values))


def is_always_shuffled(layout: Layout, rows: int) -> bool:
    """A long observational table is, as its nuisances must not lag behind a drift."""
    return rows > _ALWAYS_SHUFFLED and not (layout.spec.randomised or layout.spec.unit)


def random_order(layout: Layout, values: NDArray[np.float64]) -> NDArray[np.intp]:
    """The one in which `fit` learns from a table. In any other, each row would be scored by other nuisances."""
    seed, column = layout.spec.seed, drawing_column(layout)
    if len(values) <= SMALL_TABLE:
        return np.random.default_rng(seed).permutation(len(values))
    from orthostream.numerics.draws import drawn, draws_of  # which load numba

    draws = drawn(0, len(values), seed, 1)[1] if column is None else draws_of(values[:, column], seed)
    return draws.argsort(kind="stable")


def drawing_column(layout: Layout) -> int | None:
    """Rows that each have an id of their own draw by it, since dropping repeats changes their numbers."""
    return None if layout.spec.unit or layout.spec.surrogates else layout.event_id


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
    sides = np.hstack([sample > middle, sample < middle, np.isnan(sample)])
    shares = sides.reshape(_BLOCKS, size, -1).sum(axis=1) / size
    share = shares.sum(axis=0) / _BLOCKS
    return bool((size * ((shares - share) ** 2).sum(axis=0) > _UNEVEN * share * (1 - share)).any())
