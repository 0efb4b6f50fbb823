"""Groups of rows that never received some arm, so that nothing in the data says what it would do to them."""

from collections.abc import Iterator

import numpy as np

from orthostream.data.observations import Rows
from orthostream.inference.allowance import LoneGroup
from orthostream.learners.axes import MOST_BINS, Axis, Grouping
from orthostream.learners.encoder import Features
from orthostream.numerics.arrays import Array

_CHANCE = 1e-3  # of finding any such group if arms were assigned at random
_MOST_REPORTED = 8
# A gap in an arm's values counts if it is so many times those beside it, or holds so many rows.
_NEIGHBOURS, _CLIFF, _SURELY_A_GAP = 10, 12, 500


def lone_groups(rows: Rows, features: Features, groupings: list[Grouping]) -> list[LoneGroup]:
    """Among each covariate's levels and ranges, and the cells of `groupings`. The largest come first."""
    catalogue = features.catalogue
    assert catalogue
    crossed = [grouping.axes for grouping in groupings if len(grouping.axes) > 1]
    arms, found = rows.layout.arms, []
    shares = rows.in_arm.mean(axis=1)
    candidates = [(axis,) for axis in catalogue.axes] + crossed
    # So many rows, or clusters, would not all have missed the arm by chance.
    fewest = np.log(_CHANCE / (len(candidates) * MOST_BINS)) / np.log1p(-np.clip(shares, 1e-9, 1 - 1e-9))
    for at, axes in enumerate(candidates):
        cells = (
            catalogue.codes[at, features.places]
            if len(axes) == 1
            else catalogue.cells(Grouping(axes), features.places)
        )
        counts = np.bincount(
            cells.astype(np.int64) * arms + rows.arm, minlength=(int(cells.max()) + 1) * arms
        )
        counts = counts.reshape(-1, arms)
        for arm in np.flatnonzero(fewest < len(rows)).tolist():
            members = _members(axes, cells, counts, features, rows.in_arm[arm], arm, fewest[arm])
            groups = [each for each in members if _independent(rows, each) > fewest[arm]]
            if groups:
                largest = max(groups, key=len)
                values = [features.take(largest).column(axis.source) for axis in axes]
                ranges = [[float(column.min()), float(column.max())] for column in values]
                found.append(
                    LoneGroup(arm, list(axes), ranges, len(largest), len(np.unique(np.concatenate(groups))))
                )
    return sorted(found, key=lambda group: -group.rows)[:_MOST_REPORTED]


def _members(
    axes: tuple[Axis, ...],
    cells: Array,
    counts: Array,
    features: Features,
    in_arm: Array,
    arm: int,
    fewest: float,
) -> Iterator[Array]:
    """The rows of each cell, or each range of a number, that has none in the arm."""
    sizes = counts.sum(axis=1)
    if len(axes) > 1 or axes[0].view != "bins":
        return (
            np.flatnonzero(cells == cell)
            for cell in np.flatnonzero((counts[:, arm] == 0) & (sizes > fewest))[:64]
        )
    if not np.any(counts[:, arm] < 0.7 * sizes * in_arm.mean() - 2 * np.sqrt(sizes * in_arm.mean() / 4)):
        return iter([])
    # A range may be far narrower than a bin: it is a gap between the values that the arm has had.
    column = features.column(axes[0].source)
    had, ordered = np.sort(np.r_[-np.inf, column[in_arm & ~np.isnan(column)], np.inf]), np.sort(column)
    gaps = np.searchsorted(ordered, had[1:]) - np.searchsorted(ordered, had[:-1], "right")
    ranges = []
    for at in np.flatnonzero(gaps > fewest)[:64]:
        # Where the arm merely grows rarer, as in the tail of a smooth propensity, gaps are to be expected.
        beside = np.r_[gaps[max(at - _NEIGHBOURS, 0) : at], gaps[at + 1 : at + 1 + _NEIGHBOURS]]
        if gaps[at] > min(_CLIFF * (1 + beside.mean() if len(beside) else 0), _SURELY_A_GAP):
            ranges.append((column > had[at]) & (column < had[at + 1]))
    missing = [np.isnan(column)] if not np.isnan(column[in_arm]).any() else []
    return map(np.flatnonzero, ranges + missing)


def _independent(rows: Rows, members: Array) -> int:
    clusters = rows.take(members).clusters
    return len(members if clusters is None else np.unique(clusters))
