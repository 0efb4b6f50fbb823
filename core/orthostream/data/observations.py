"""Observations as the models see them: arrays whose last axis counts rows."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from orthostream.data.layout import Layout
from orthostream.numerics.arrays import Array
from orthostream.numerics.scaling import centre_and_scale
from orthostream.storage import stored

# Stamps follow the layout's own columns. The first is there only if the outcomes' windows differ.
FIRST_VALUE = -3  # 1 if no earlier row of this unit had a value
PROBABILITY = -2  # of the arm that the event received, if known
VERSION = -1  # which of the allocations it was assigned under
TAUGHT = -1.0  # in the version column: this row only teaches the nuisances
MISSING_LEVEL = 0.0  # no label hashes to this


@stored("coordinates")
@dataclass
class Coordinates:
    """The coordinates that θ is kept in. Centred columns keep its sums accurate at any origin."""

    treatments: Array  # 2 × treatments: centres and scales
    modifiers: Array  # the same for the numeric modifiers
    # (column, level) for each categorical modifier's levels. A column's first is its baseline.
    levels: list[tuple[int, float]] = field(default_factory=list)
    centres_treatments: bool = True

    def __post_init__(self) -> None:
        self.levels = [(column, code) for column, code in self.levels]  # they are saved as lists

    @classmethod
    def measure(cls, layout: Layout, values: Array, labels: dict[float, str]) -> "Coordinates":
        coordinates = cls(_centres_and_scales(treatments_of(layout, values)), np.zeros(0))
        coordinates.modifiers = _centres_and_scales(values[:, layout.numeric_modifiers].T)
        for column in layout.level_modifiers:
            codes = np.unique(values[:, column]).tolist()
            coordinates.levels += [
                (column, code) for code in sorted(codes, key=lambda c: labels[c].casefold())
            ]
        return coordinates

    def add_levels(self, layout: Layout, values: Array) -> None:
        """Append new levels in order of arrival, so that the order does not depend on batch sizes."""
        new = []
        for column in layout.level_modifiers:
            known = {code for source, code in self.levels if source == column}
            codes, first = np.unique(values[:, column], return_index=True)
            new += [
                (row, column, code)
                for row, code in zip(first, codes.tolist(), strict=True)
                if code not in known
            ]
        self.levels += [(column, code) for _, column, code in sorted(new)]

    @property
    def contrasts(self) -> list[tuple[int, float]]:
        """The levels that have a coefficient: all but the baselines."""
        baselines = dict(reversed(self.levels))
        return [(column, code) for column, code in self.levels if code != baselines[column]]

    def design(self, layout: Layout, values: Array) -> Array:
        """v = (1, modifiers), as coefficients × rows."""
        centre, scale = self.modifiers[:, :, None]
        numeric = (values[:, layout.numeric_modifiers].T - centre) / scale
        return np.vstack(
            [np.ones(len(values)), numeric, *(values[:, c] == code for c, code in self.contrasts)]
        )


def _centres_and_scales(columns: Array) -> Array:
    pairs = [centre_and_scale(column) if len(column) else (0.0, 1.0) for column in np.sort(columns, axis=1)]
    return np.array([(centre, scale or 1.0) for centre, scale in pairs]).reshape(-1, 2).T


def treatments_of(layout: Layout, values: Array) -> Array:
    """The numeric treatments, or else an indicator of each arm but the control."""
    if layout.treatments.stop > layout.treatments.start:
        return np.ascontiguousarray(values[:, layout.treatments].T)
    return (values[:, layout.arm] == np.arange(1, layout.arms)[:, None]).astype(float)


def without_taught(layout: Layout, values: Array) -> Array:
    if layout.spec.schedule == "interleaved" or not (is_taught := values[:, VERSION] == TAUGHT).any():
        return values
    return values[~is_taught]


def counted_rows(layout: Layout, values: Array, allocations: Array) -> Array:
    """Of units' rows, those that bring their unit into an effect for the first time."""
    counted = values[:, FIRST_VALUE] > 0 if len(layout.window_ends) > 1 else np.ones(len(values), bool)
    if not allocations.all():
        running = allocations > 0
        compared = running & running[:, :1] & running[:, 1:].any(axis=1, keepdims=True)
        counted &= compared[values[:, VERSION].astype(np.int64), values[:, layout.arm].astype(np.int64)]
    return counted


@dataclass
class Rows:
    layout: Layout
    values: Array
    coordinates: Coordinates
    caps: Array  # per outcome; infinite for none
    allocations: Array  # versions × arms

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: slice | Array) -> "Rows":
        """By a slice or by positions."""
        if isinstance(rows, slice):
            return Rows(self.layout, self.values[rows], self.coordinates, self.caps, self.allocations)
        return _Selection(self, rows)

    @cached_property
    def y(self) -> Array:
        """The outcome columns, capped, and NaN where missing. A ratio's two are scaled together."""
        y = self.values[:, self.layout.outcomes].T.copy()
        for outcome in np.flatnonzero(self.caps < np.inf):
            top, bottom = self.layout.outcome_columns[outcome]
            y[top : bottom + 1] *= self.caps[outcome] / np.maximum(np.abs(y[top]), self.caps[outcome])
        return y

    @cached_property
    def observed(self) -> Array | None:
        """Outcomes × rows: whether there is a value. None if there always is."""
        missing = np.isnan(self.y)
        return ~missing[self.layout.outcome_columns[:, 0]] if missing.any() else None

    @cached_property
    def counted(self) -> Array | None:
        """Which rows add one to the number of observations. None if all do."""
        return None if self.layout.unit is None else counted_rows(self.layout, self.values, self.allocations)

    def capped(self) -> Array | int:
        """Per outcome, how many of these values its cap changes."""
        if np.isinf(self.caps).all():
            return 0
        return (
            np.abs(self.values[:, self.layout.outcomes][:, self.layout.outcome_columns[:, 0]]) > self.caps
        ).sum(0)

    @property
    def clusters(self) -> Array | None:
        return None if self.layout.cluster is None else self.values[:, self.layout.cluster]

    @cached_property
    def weight(self) -> Array | None:
        return None if self.layout.weight is None else self.values[:, self.layout.weight].copy()

    @property
    def assigned(self) -> Array:
        """What was assigned: each arm but the control, or else the numeric treatments."""
        return self.d if self.layout.arm is None else self.in_arm[1:]

    @cached_property
    def d(self) -> Array:
        return treatments_of(self.layout, self.values)

    @cached_property
    def centred_d(self) -> Array:
        return (
            self.d - self.coordinates.treatments[0, :, None]
            if self.coordinates.centres_treatments
            else self.d
        )

    @cached_property
    def arm(self) -> Array:
        if self.layout.arm is None:
            return np.zeros(len(self), np.int64)
        return self.values[:, self.layout.arm].astype(np.int64)

    @cached_property
    def in_arm(self) -> Array:
        return self.arm == np.arange(self.layout.arms)[:, None]

    @cached_property
    def shares(self) -> Array:
        """The allocation under which each row was assigned, as arms × rows, with 0 for arms stopped since."""
        if len(self.allocations) == 1:
            return np.broadcast_to(self.allocations.T, (self.layout.arms, len(self)))
        return self.allocations.T[:, np.maximum(self.values[:, VERSION], 0).astype(np.int64)]

    @cached_property
    def sides(self) -> Array:
        """Comparisons × rows: 0 for the control, 1 for the arm, −1 for neither. Numeric treatments are low or high."""
        if self.layout.arm is None:
            return (self.d > self.coordinates.treatments[0, :, None]).astype(np.int8)
        sides = (2 * self.in_arm[1:].view(np.int8) + self.in_arm[0] - 1).astype(np.int8)
        return sides if self.comparing is None else np.where(self.comparing, sides, np.int8(-1))

    @cached_property
    def probability(self) -> Array | None:
        return self.values[:, PROBABILITY].copy() if self.layout.spec.randomised else None

    @cached_property
    def comparing(self) -> Array | None:
        """Per arm but the control, whether both were running. None if no arm was ever stopped."""
        if self.allocations.all():
            return None
        return (self.shares[1:] > 0) & (self.shares[0] > 0)

    @cached_property
    def v(self) -> Array:
        return self.coordinates.design(self.layout, self.values)


class _Selection(Rows):
    """Scattered rows. Their covariates, which may be thousands, are copied only if something asks for them."""

    def __init__(self, whole: Rows, places: Array) -> None:
        self.layout, self.coordinates, self.caps, self.allocations = (
            whole.layout,
            whole.coordinates,
            whole.caps,
            whole.allocations,
        )
        self._whole, self._places = whole, places

    def __len__(self) -> int:
        return len(self._places)

    def take(self, rows: slice | Array) -> Rows:
        return _Selection(self._whole, self._places[rows])

    @cached_property
    def values(self) -> Array:  # type: ignore[override]
        return self._whole.values.take(self._places, axis=0)

    @cached_property
    def y(self) -> Array:
        return self._whole.y.take(self._places, axis=1)

    @cached_property
    def d(self) -> Array:
        return self._whole.d.take(self._places, axis=1)

    @cached_property
    def arm(self) -> Array:
        return self._whole.arm[self._places]

    @cached_property
    def probability(self) -> Array | None:
        return None if self._whole.probability is None else self._whole.probability[self._places]

    @property
    def clusters(self) -> Array | None:
        return None if self._whole.clusters is None else self._whole.clusters[self._places]
