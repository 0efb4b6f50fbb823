"""Groups of rows that never received some arm, so that nothing in the data says what it would do to them."""

from collections.abc import Iterable, Sequence

import numpy as np

from orthostream.data.observations import Rows
from orthostream.inference.allowance import LoneGroup
from orthostream.learners.axes import MOST_BINS, Axis, Grouping
from orthostream.learners.encoder import Features
from orthostream.numerics.arrays import Array, kernel

_CHANCE = 1e-3  # of finding any such group if arms were assigned at random
_MOST_REPORTED, _MOST_CELLS = 8, 64
# A gap in an arm's values counts if it is so many times those beside it, or holds so many rows.
_NEIGHBOURS, _CLIFF, _SURELY_A_GAP = 10, 12, 500


def lone_groups(rows: Rows, features: Features, groupings: list[Grouping]) -> list[LoneGroup]:
    """Among covariates' levels, their ranges and those of indexes, and the cells of `groupings`. Largest first."""
    catalogue = features.catalogue
    assert catalogue
    crossed = [grouping.axes for grouping in groupings if len(grouping.axes) > 1]
    found, shares = list[LoneGroup](), rows.in_arm.mean(axis=1)
    candidates = [(axis,) for axis in catalogue.axes] + crossed
    rarest = _rarest_by_weekday(rows, features)

    def fewest(axes: Iterable[Axis]) -> Array:
        """Per arm: so many rows, or clusters, would not all have missed it by chance."""
        chances = np.min([shares, *(rarest.get(axis.source, shares) for axis in axes)], axis=0)
        return np.log(_CHANCE / (len(candidates) * MOST_BINS)) / np.log1p(-np.clip(chances, 1e-9, 1 - 1e-9))

    def report(arm: int, axes: Sequence[Axis], members: list[Array], least: float) -> None:
        if groups := [each for each in members if _independent(rows, each) > least]:
            largest, count = max(groups, key=len), len(np.unique(np.concatenate(groups)))
            values = [features.take(largest).column(axis.source) for axis in axes]
            ranges = [[float(column.min()), float(column.max())] for column in values]
            found.append(LoneGroup(arm, list(axes), ranges, len(largest), count))

    for at, axes in enumerate(candidates):
        cells = (
            catalogue.codes[at].take(features.places)
            if len(axes) == 1
            else catalogue.cells(Grouping(axes), features.places)
        )
        counts, least = _counts(rows, cells), fewest(axes)
        ranged = len(axes) == 1 and axes[0].view == "bins"
        if ranged:
            near = np.flatnonzero(_thin_bins(counts).take(cells))
            column = features.values[features.places[near], axes[0].source]
        for arm in np.flatnonzero(least < len(rows)).tolist():
            if ranged:
                members = [near[each] for each in _gaps(column, rows.in_arm[arm, near], least[arm])]
            else:
                lone = np.flatnonzero((counts[:, arm] == 0) & (counts.sum(axis=1) > least[arm]))
                members = [np.flatnonzero(cells == cell) for cell in lone[:_MOST_CELLS]]
            report(arm, axes, members, least[arm])
    for feature in features.encoder.combined:
        axes = tuple(Axis(source, "index") for source in sorted(features.encoder.sources_of(feature)))
        for arm, least in enumerate(fewest(axes)):
            gaps = _gaps(features.matrix[feature], rows.in_arm[arm], least)
            report(arm, axes, [np.flatnonzero(each) for each in gaps], least)
    return sorted(found, key=lambda group: -group.rows)[:_MOST_REPORTED]


def _counts(rows: Rows, cells: Array) -> Array:
    """Cells × arms."""
    counts = np.zeros((int(cells.max()) + 1, rows.layout.arms), np.int64)
    _tally(cells, rows.arm, counts)
    return counts


@kernel()
def _tally(cells: Array, arms: Array, counts: Array) -> None:
    for row, cell in enumerate(cells):
        counts[cell, arms[row]] += 1


def _rarest_by_weekday(rows: Rows, features: Features) -> dict[int, Array]:
    """For each date, each arm's least share on a weekday that has it. A few days without it may be just such days."""
    assert features.catalogue
    rarest = {}
    for axis in features.catalogue.axes:
        if axis.view == "weekday":
            counts = _counts(rows, features.catalogue.cells(Grouping((axis,)), features.places))
            rarest[axis.source] = np.where(counts, counts / counts.sum(axis=1, keepdims=True), 1).min(axis=0)
    return rarest


def _thin_bins(counts: Array) -> Array:
    """The bins worth searching for a gap: those at the ends, or with less of some arm than a neighbour has."""
    sizes = counts.sum(axis=1, keepdims=True)
    filled = np.flatnonzero(sizes)
    rates = counts[filled] / sizes[filled]
    expected = np.maximum(rates[:-2], rates[2:]) * sizes[filled[1:-1]]
    thin = np.ones(len(filled), bool)
    thin[1:-2] = (counts[filled[1:-1]] <= np.maximum(0.8 * expected - 2 * np.sqrt(expected), 0)).any(axis=1)[
        :-1
    ]
    searched = np.zeros(len(sizes), bool)
    searched[filled] = np.convolve(thin, np.ones(3))[1:-1] > 0
    return searched


def _gaps(column: Array, in_arm: Array, fewest: float) -> list[Array]:
    """Masks of the rows between two of the values that the arm has had, or missing where the arm never is."""
    had, others = np.sort(column[in_arm]), np.sort(column[~in_arm])
    lacks_missing = not (len(had) and np.isnan(had[-1]))
    had = np.concatenate([[-np.inf], had[: np.searchsorted(had, np.nan)], [np.inf]])
    gaps = _between(had, others)
    ranges = []
    for at in np.flatnonzero(gaps > fewest)[:_MOST_CELLS]:
        # Where the arm merely grows rarer, as in the tail of a smooth propensity, gaps are to be expected.
        beside = np.r_[gaps[max(at - _NEIGHBOURS, 0) : at], gaps[at + 1 : at + 1 + _NEIGHBOURS]]
        if gaps[at] > min(_CLIFF * (1 + beside.mean() if len(beside) else 0), _SURELY_A_GAP):
            ranges.append((column > had[at]) & (column < had[at + 1]))
    return [*ranges, np.isnan(column)] if lacks_missing and np.isnan(others[-1:]).any() else ranges


@kernel()
def _between(posts: Array, values: Array) -> Array:
    """How many of the values lie strictly between each post and the next. Both are sorted."""
    counts, at = np.zeros(len(posts) - 1, np.int64), 0
    for value in values:
        while posts[at + 1] <= value and at + 1 < len(counts):
            at += 1
        counts[at] += posts[at] < value < posts[at + 1]
    return counts


def _independent(rows: Rows, members: Array) -> int:
    key = rows.layout.fold_key
    return len(members if key is None else np.unique(rows.take(members).values[:, key]))
