"""Ways of putting rows into groups: by a covariate's levels, its quantile bins or its calendar, alone or crossed."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from orthostream.learners import calendar
from orthostream.numerics.arrays import Array, kernel
from orthostream.numerics.keys import KeyIndex
from orthostream.numerics.scaling import centre_and_scale

MOST_BINS = 128
_SAMPLED_ROWS = 4096  # enough to place the bins and to tell what a column holds
_FEW_VALUES = 12
_TILE, _COLUMNS_AT_ONCE = 512, 8
_WIDEST_SLOPE = 8.0  # standard deviations
_CYCLES = 7, 12, 24  # in a count of days, months or hours
_CROSSED_CALENDAR = "weekday", "hour", "month"
_ROWS_PER_CROSSED_PERIOD = 20  # with fewer, a search of periods by levels finds mostly noise


class Axis(NamedTuple):
    source: int  # the covariate's column
    view: str  # "category", "value", "bins", "cycle", or a part of the calendar
    size: int = 0  # the number of bins, the cycle's length, or a time's units in a second


class Grouping(NamedTuple):
    """The cells of some axes. Each has a mean of its own or, if `slope` is a column, a slope in that column."""

    axes: tuple[Axis, ...]
    slope: int | None = None

    @property
    def exact(self) -> bool:
        """Whether its cells are the data's own, where bins only approximate a function."""
        return all(axis.view != "bins" for axis in self.axes)

    def finer(self, times: int) -> "Grouping":
        axes = [a._replace(size=min(a.size * times, MOST_BINS)) if a.view == "bins" else a for a in self.axes]
        axes = [a._replace(view="quarter hour") if a.view == "hour" else a for a in axes]
        return Grouping(tuple(axes), self.slope)

    def with_other_weeks(self) -> list["Grouping"]:
        """If it has weeks, the same with weeks that start on each other day."""
        each = [
            self._replace(axes=tuple(a._replace(view=week) if a.view == "week" else a for a in self.axes))
            for week in calendar.WEEKS
        ]
        return [grouping for grouping in each if grouping != self]


@kernel()
def bins_of(values: Array, edges: Array) -> Array:
    """How many edges lie below each value. There is one edge fewer than a power of two, and NaN is a bin apart."""
    bins = np.zeros(len(values), np.uint64)
    for start in range(0, len(values), _TILE):
        own, places = values[start : start + _TILE], bins[start : start + _TILE]
        step = np.uint64((len(edges) + 1) // 2)
        while step:  # a bisection of many rows at once, which needs no branch
            above = edges[step - np.uint64(1) :]
            for row in range(len(own)):
                places[row] += step * np.uint64(own[row] > above[places[row]])
            step >>= np.uint64(1)
        for row in range(len(own)):
            places[row] = np.uint64(len(edges) + 1) if np.isnan(own[row]) else places[row]
    return bins.view(np.int64)


@kernel()
def _columns(values: Array, start: int, out: Array) -> None:
    """A few neighbouring columns, which memory delivers together."""
    for row in range(len(values)):
        for column in range(len(out)):
            out[column, row] = values[row, start + column]


def labels_on(axis: Axis, values: Array, edges: Array) -> Array:
    """Each value's place on the axis, as 64 bits."""
    if axis.view == "bins":
        return bins_of(values, edges)
    if axis.view in ("category", "value"):
        return np.where(np.isnan(values), np.nan, values + 0.0).view(np.int64)
    if axis.view == "cycle":
        known = np.abs(values) < 1e14
        return np.where(known, np.floor(np.where(known, values, 0)).astype(np.int64) % axis.size, -1)
    return calendar.part_of(values, axis.view, axis.size)


def hashed(labels: list[Array]) -> Array:
    """A key for each combination of labels, mixed as a `KeyIndex` needs."""
    keys = np.zeros(len(labels[0]), np.uint64)
    for each in labels:
        keys ^= each.view(np.uint64)
        for _ in range(2):
            keys ^= keys >> np.uint64(32)
            keys *= np.uint64(0x9E3779B97F4A7C15)
    return (keys >> np.uint64(2)).view(np.float64)


def numbered(*labels: Array) -> Array:
    """Each row's combination of labels as 0, 1, 2, ... in order of first appearance."""
    return KeyIndex().add(hashed([each.astype(np.int64, copy=False) for each in labels]))


def slope_of(values: Array, scaling: Array) -> Array:
    standardised = np.nan_to_num(np.clip((values - scaling[0]) / scaling[1], -_WIDEST_SLOPE, _WIDEST_SLOPE))
    return (np.rint(standardised * 1024) / 1024).astype(np.float32)  # the same numbers in any units


class Catalogue:
    """The axes that some rows' covariates offer, and each row's place on them. It never reads an outcome."""

    def __init__(self, values: Array, categorical: list[bool], clusters: Array | None = None) -> None:
        self._values, self.categorical, self.clusters = values, categorical, clusters
        self.suggested: list[Grouping] = []  # by the bias check, for the learners to try
        self._slopes: dict[int, Array] = {}
        sample = np.sort(values[:: -(-len(values) // _SAMPLED_ROWS), : len(categorical)].T, axis=1)
        self._ordered = [column[: np.searchsorted(column, np.nan)] for column in sample]

    @cached_property
    def axes(self) -> list[Axis]:
        """Bins are listed at their finest."""
        return [axis for source in range(len(self.categorical)) for axis in self._axes_of(source)]

    @cached_property
    def codes(self) -> Array:
        """Axes × rows. Beyond 65,536 levels some share a code, which only blurs a search."""
        codes = np.empty((len(self.axes), len(self._values)), np.uint16)
        columns, start = np.empty((0, 0)), 0
        for at, axis in enumerate(self.axes):
            if axis.source >= start + len(columns):
                start = axis.source
                columns = np.empty((min(_COLUMNS_AT_ONCE, len(self.categorical) - start), len(self._values)))
                _columns(self._values, start, columns)
            labels = labels_on(axis, columns[axis.source - start], self.edges(axis))
            codes[at] = labels if axis.view == "bins" else numbered(labels)
        return codes

    @cached_property
    def _places(self) -> dict[Axis, int]:
        return {axis: at for at, axis in enumerate(self.axes)}

    def locate(self, axis: Axis) -> tuple[int, int] | None:
        """The axis's row of `codes`, and how many of the last bits to drop from them."""
        if axis.view != "bins":
            return (self._places[axis], 0) if axis in self._places else None
        place = self._places.get(axis._replace(size=MOST_BINS))
        return None if place is None else (place, (MOST_BINS // axis.size).bit_length() - 1)

    def cells(self, grouping: Grouping, places: Array) -> Array:
        """Each row's cell, as 0, 1, 2, ..."""
        labels = []
        for axis in grouping.axes:
            at = self.locate(axis)
            labels.append(self.codes[at[0], places] >> at[1] if at else self._labels(axis)[places])
        return numbered(*labels)

    def slope(self, source: int | None, places: Array) -> Array | None:
        if source is None:
            return None
        if source not in self._slopes:
            self._slopes[source] = slope_of(self._values[:, source], self.scaling(source))
        return self._slopes[source][places]

    def edges(self, axis: Axis) -> Array:
        if axis.view != "bins":
            return np.zeros(0)
        ordered = self._ordered[axis.source] if len(self._ordered[axis.source]) else np.zeros(1)
        return ordered[np.arange(1, axis.size) * len(ordered) // axis.size]

    def scaling(self, source: int | None) -> Array:
        if source is None or not len(self._ordered[source]):
            return np.array([0.0, 1.0])
        centre, scale = centre_and_scale(self._ordered[source])
        return np.array([centre, scale or 1.0])

    def crossable(self, bins: int) -> list[Axis]:
        """The axes that a search crosses with each other: one to a covariate, and the main parts of a calendar."""
        binned = {axis.source for axis in self.axes if axis.view == "bins"}
        return [
            axis._replace(size=bins) if axis.view == "bins" else axis
            for axis in self.axes
            if axis.view in ("bins", *_CROSSED_CALENDAR)
            or axis.source not in binned
            or self._has_full_periods(axis)
        ]

    def _has_full_periods(self, axis: Axis) -> bool:
        if axis.view not in calendar.PERIODS:
            return False
        periods = int(self.codes[self._places[axis]].max()) + 1
        return len(self._values) >= _ROWS_PER_CROSSED_PERIOD * periods

    def _labels(self, axis: Axis) -> Array:
        return labels_on(axis, np.ascontiguousarray(self._values[:, axis.source]), self.edges(axis))

    def _axes_of(self, source: int) -> list[Axis]:
        ordered = self._ordered[source]
        distinct = 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
        if self.categorical[source] or distinct <= _FEW_VALUES:
            return [Axis(source, "category" if self.categorical[source] else "value")]
        axes = [Axis(source, "bins", MOST_BINS)]
        if parts := calendar.parts_of(ordered):
            return axes + [Axis(source, *part) for part in parts]
        if distinct < 0.8 * len(ordered):  # repeated numbers may be the codes of shops or plans
            axes.append(Axis(source, "value"))
        if distinct > 2 * max(_CYCLES) and np.all(ordered == np.floor(ordered)):
            axes += [Axis(source, "cycle", length) for length in _CYCLES]
        return axes
