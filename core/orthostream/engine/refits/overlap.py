"""Groups of rows that never received some arm, so that nothing in the data says what it would do to them."""

import numpy as np

from orthostream.data.observations import Rows
from orthostream.inference.allowance import LoneGroup
from orthostream.learners.axes import MOST_BINS, Grouping
from orthostream.learners.encoder import Features
from orthostream.numerics.arrays import Array

_CHANCE = 1e-3  # of finding any such group if arms were assigned at random
_MOST_REPORTED, _MOST_CELLS = 8, 64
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
            catalogue.codes[at].take(features.places).astype(np.int64)
            if len(axes) == 1
            else catalogue.cells(Grouping(axes), features.places)
        )
        counts = np.bincount(cells * arms + rows.arm, minlength=(int(cells.max()) + 1) * arms)
        counts = counts.reshape(-1, arms)
        ranged = len(axes) == 1 and axes[0].view == "bins"
        if ranged:
            near = np.flatnonzero(_thin_bins(counts).take(cells))
            column = features.values[features.places[near], axes[0].source]
        for arm in np.flatnonzero(fewest < len(rows)).tolist():
            if ranged:
                members = [near[each] for each in _gaps(column, rows.in_arm[arm, near], fewest[arm])]
            else:
                lone = np.flatnonzero((counts[:, arm] == 0) & (counts.sum(axis=1) > fewest[arm]))
                members = [np.flatnonzero(cells == cell) for cell in lone[:_MOST_CELLS]]
            groups = [each for each in members if _independent(rows, each) > fewest[arm]]
            if groups:
                largest = max(groups, key=len)
                values = [features.take(largest).column(axis.source) for axis in axes]
                ranges = [[float(column.min()), float(column.max())] for column in values]
                found.append(
                    LoneGroup(arm, list(axes), ranges, len(largest), len(np.unique(np.concatenate(groups))))
                )
    return sorted(found, key=lambda group: -group.rows)[:_MOST_REPORTED]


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
    had, ordered = np.sort(np.r_[-np.inf, column[in_arm & ~np.isnan(column)], np.inf]), np.sort(column)
    gaps = np.searchsorted(ordered, had[1:]) - np.searchsorted(ordered, had[:-1], "right")
    ranges = []
    for at in np.flatnonzero(gaps > fewest)[:_MOST_CELLS]:
        # Where the arm merely grows rarer, as in the tail of a smooth propensity, gaps are to be expected.
        beside = np.r_[gaps[max(at - _NEIGHBOURS, 0) : at], gaps[at + 1 : at + 1 + _NEIGHBOURS]]
        if gaps[at] > min(_CLIFF * (1 + beside.mean() if len(beside) else 0), _SURELY_A_GAP):
            ranges.append((column > had[at]) & (column < had[at + 1]))
    missing = [np.isnan(column)] if not np.isnan(column[in_arm]).any() else []
    return ranges + missing


def _independent(rows: Rows, members: Array) -> int:
    key = rows.layout.fold_key
    return len(members if key is None else np.unique(rows.take(members).values[:, key]))
