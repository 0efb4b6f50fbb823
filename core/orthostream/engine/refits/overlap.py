"""Groups of rows that never received some arm, so that nothing in the data says what it would do to them."""

from collections.abc import Sequence

import numpy as np

from orthostream.data.observations import Rows
from orthostream.inference.allowance import LoneGroup
from orthostream.learners.axes import MOST_BINS, Axis, Grouping
from orthostream.learners.calendar import CYCLES
from orthostream.learners.encoder import Features
from orthostream.numerics.arrays import Array, kernel

_CHANCE = 1e-3  # of finding any such group if arms were assigned at random
_MOST_REPORTED, _MOST_CELLS = 8, 64
# A gap in an arm's values counts if it is so many times those beside it, or holds so many rows.
_NEIGHBOURS, _CLIFF, _SURELY_A_GAP = 10, 12, 500


class OverlapSearch:
    """Among some rows, for the groups that lack an arm."""

    def __init__(self, rows: Rows, features: Features) -> None:
        assert features.catalogue
        self._rows, self._features, self._catalogue = rows, features, features.catalogue
        self._shares, self._rarest = rows.in_arm.mean(axis=1), _rarest_by_weekday(rows, features)
        self._found: list[LoneGroup] = []

    def largest(self) -> list[LoneGroup]:
        return sorted(self._found, key=lambda group: -group.rows)[:_MOST_REPORTED]

    def along_covariates(self) -> None:
        """Their levels, their ranges and those of indexes."""
        features = self._features
        for axis, codes in zip(self._catalogue.axes, self._catalogue.codes, strict=True):
            cells = codes.take(features.places)
            if axis.view == "bins":
                near = np.flatnonzero(_thin_bins(_counts(self._rows, cells)).take(cells))
                self._in_ranges((axis,), features.values[features.places[near], axis.source], near)
            elif axis.view not in CYCLES:
                self._in_cells((axis,), cells)
        for feature in features.encoder.combined:
            axes = tuple(Axis(source, "index") for source in sorted(features.encoder.sources_of(feature)))
            self._in_ranges(axes, features.matrix[feature], np.arange(len(features)))

    def in_groupings(self, groupings: list[Grouping]) -> None:
        """Cells and cycles are too many to try, so only those that matter to the nuisances are."""
        for axes in (grouping.axes for grouping in groupings):
            if len(axes) > 1 or any(axis.view in CYCLES for axis in axes):
                self._in_cells(axes, self._catalogue.cells(Grouping(axes), self._features.places))

    def _in_ranges(self, axes: Sequence[Axis], column: Array, places: Array) -> None:
        """`column` has the values of the rows at `places`."""
        arms, fewest = self._rows.arm.take(places), self._fewest(axes)
        by_arm = [np.sort(column.compress(arms == arm)) for arm in range(len(fewest))]
        for arm in np.flatnonzero(fewest < len(places)).tolist():
            gaps = _gaps(column, by_arm[arm], by_arm[:arm] + by_arm[arm + 1 :], fewest[arm])
            self._report(arm, axes, [places[each] for each in gaps], fewest[arm])

    def _in_cells(self, axes: Sequence[Axis], cells: Array) -> None:
        counts = _counts(self._rows, cells)
        for arm, fewest in enumerate(self._fewest(axes)):
            lone = np.flatnonzero((counts[:, arm] == 0) & (counts.sum(axis=1) > fewest))
            self._report(arm, axes, [np.flatnonzero(cells == cell) for cell in lone[:_MOST_CELLS]], fewest)

    def _fewest(self, axes: Sequence[Axis]) -> Array:
        """Per arm: so many rows, or clusters, would not all have missed it by chance."""
        chances = np.min([self._shares, *(self._rarest.get(a.source, self._shares) for a in axes)], axis=0)
        tried = len(self._catalogue.axes) * MOST_BINS
        return np.asarray(np.log(_CHANCE / tried) / np.log1p(-np.clip(chances, 1e-9, 1 - 1e-9)))

    def _report(self, arm: int, axes: Sequence[Axis], members: list[Array], fewest: float) -> None:
        if groups := [each for each in members if _independent(self._rows, each) > fewest]:
            largest, count = max(groups, key=len), len(np.unique(np.concatenate(groups)))
            values = [self._features.take(largest).column(axis.source) for axis in axes]
            ranges = [[float(column.min()), float(column.max())] for column in values]
            self._found.append(LoneGroup(arm, list(axes), ranges, len(largest), count))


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


def _gaps(column: Array, had: Array, others: list[Array], fewest: float) -> list[Array]:
    """Masks of the rows between two of the values that an arm has `had`, or missing where the arm never is.

    Its values are sorted, as are those of the `others`.
    """
    lacks_missing = not np.isnan(had[-1:]).any() and any(np.isnan(other[-1:]).any() for other in others)
    had = np.concatenate([[-np.inf], had[: np.searchsorted(had, np.nan)], [np.inf]])
    gaps = np.sum([_between(had, other) for other in others], axis=0)
    ranges = []
    for at in np.flatnonzero(gaps > fewest)[:_MOST_CELLS]:
        # Where the arm merely grows rarer, as in the tail of a smooth propensity, gaps are to be expected.
        beside = np.r_[gaps[max(at - _NEIGHBOURS, 0) : at], gaps[at + 1 : at + 1 + _NEIGHBOURS]]
        if gaps[at] > min(_CLIFF * (1 + beside.mean() if len(beside) else 0), _SURELY_A_GAP):
            ranges.append((column > had[at]) & (column < had[at + 1]))
    return [*ranges, np.isnan(column)] if lacks_missing else ranges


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
