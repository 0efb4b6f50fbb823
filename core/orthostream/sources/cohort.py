"""One stream's units, and the rows that it takes: each unit's first exposure, and the outcomes after it.

An exposure is led by its unit's last earlier outcome in the test. That counts in no window, but it is how a
stream tells that a clock is wrong.

Asked once, after all the events, a cohort gives the rows with hindsight. Asked as events come, it gives the same
ones to count, unless a later event revises them: then it is `stale`, and its stream should be built again.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from orthostream.data.layout import Batch, Layout
from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.sources.exposures import ExposureReader
from orthostream.sources.identity import ABSORBED, ABSORBED_LATEST, KEPT, KEPT_LATEST, TIME
from orthostream.sources.register import Register
from orthostream.spec.query import Query

_PIECE = 1 << 15  # events measured at once
_EXTREMES = {"min": np.fmin, "max": np.fmax}


@kernel()
def _follow_joins(joins: Array, unit_of: Array, firsts: Array, times: Array) -> bool:
    """Move units to their users' new roots, and say whether that revises any. Unit 0 stands for none."""
    stale = False
    for join in joins:
        kept, absorbed = int(join[KEPT]), int(join[ABSORBED])
        one, other = unit_of[kept], unit_of[absorbed]
        if not (one or other):
            continue
        unit_of[kept] = min(one, other) if one and other else max(one, other)
        start = times[firsts[unit_of[kept]]]
        stale |= join[TIME] <= start
        if kept != absorbed:
            stale |= (one > 0 and other > 0) or join[ABSORBED_LATEST if one else KEPT_LATEST] >= start
    return stale


@kernel()
def _enrol(
    events: Array, roots: Array, times: Array, unit_of: Array, firsts: Array, openers: Array, size: int
) -> int:
    """Give exposed users their units, in order of arrival, and keep each unit's earliest exposure."""
    for row, event in enumerate(events):
        unit = unit_of[roots[row]]
        if not unit:
            unit_of[roots[row]], firsts[size], openers[size] = size, event, event
            size += 1
        elif times[event] < times[firsts[unit]]:
            firsts[unit] = event
    return size


@kernel()
def _in_order(units: Array, times: Array, latest: Array) -> bool:
    ordered = True
    for row, unit in enumerate(units):
        ordered &= times[row] >= latest[unit]
        latest[unit] = max(latest[unit], times[row])
    return ordered


class Cohort:
    def __init__(self, query: Query, register: Register) -> None:
        self.query, self.layout = query, Layout(query.spec)
        self.reader = ExposureReader(query, self.layout)
        self.stale = False
        self.exposures = 0  # events, usable or not
        self.faults: Counter[tuple[str, str]] = Counter()  # of exposures, by cause and field
        # By outcome column and arm: the values that units had, and those that could not be read.
        self.values = np.zeros((2, len(query.outcomes), self.layout.arms), np.int64)
        self._register = register
        self._outcomes = register.columns(query.outcomes)
        self._before = register.columns(list(query.before.values()))
        self._before_at = [query.spec.covariates.index(name) for name in query.before]
        self._has_funnels = any(measure.aggregate == "first" for measure in query.outcomes)
        self._done = 0  # the register's events up to here have been given
        self._waiting: list[tuple[Array, Array]] = []  # the exposures since, and their rows
        self._unit_of = np.zeros(0, np.int32)  # by root
        self._size, self._began = 1, np.inf
        # By unit: its earliest exposure; the first to arrive, whose id names it; and the earliest one's arm.
        self._firsts, self._openers, self._arms = (
            np.zeros(1, np.int32),
            np.zeros(1, np.int32),
            np.zeros(1, np.int8),
        )
        # By unit, for funnels: the steps taken, and the time of its latest event.
        self._progress, self._latest = np.zeros((1, len(query.outcomes)), np.int8), np.zeros(1)

    @property
    def nbytes(self) -> int:
        arrays = self._unit_of, self._firsts, self._openers, self._arms, self._progress, self._latest
        return sum(array.nbytes for array in arrays)

    def follow(self, joins: Array) -> None:
        self._unit_of = with_room(self._unit_of, self._register.identities.index.size)
        if self._size > 1:
            self.stale |= _follow_joins(joins, self._unit_of, self._firsts, self._register.times)

    def expose(self, events: Array, matrix: Array) -> None:
        self._waiting.append((events.astype(np.int32), matrix))

    def rows(self) -> Iterator[Batch]:
        """The rows that the events since the last call give, in order of time but for the leads. Take them all."""
        register, known = self._register, self._size
        exposures, matrix, roots, first, arms = self._new_exposures()
        units = self._unit_of[roots]
        self.stale |= bool((units[first] < known).any())
        # A later exposure matters only as a sign that the unit is in several arms.
        given = np.flatnonzero(first | (arms != self._arms[units]))
        given = given[np.lexsort((~first[given], register.times[exposures[given]]))]

        events, owners, ages = self._events_of_units(roots[first & (units >= known)])
        earlier = np.flatnonzero((ages < 0) & (ages >= -self.query.lookback))
        if self._before_at:
            before = self._lookback(events[earlier], owners[earlier], known)
            matrix[:, self._before_at] = before[np.maximum(units - known + 1, 0)]
        preceding = np.flatnonzero((ages < 0) & (owners >= known) & (register.times[events] >= self._began))
        leads, led = self._last_outcomes(events[preceding], owners[preceding], known)
        # Each lead takes its exposure's turn, just ahead of it, so that it cannot set the stream's clock back.
        turns = register.times[np.r_[self._firsts[led], exposures[given]]]
        order = np.lexsort((np.r_[led, units[given]], turns))
        matrix = np.r_[leads, self._stamped(matrix[given], exposures[given], units[given])][order]
        self._done = register.size
        labels, self.reader.labels = self.reader.labels, {}

        later = np.flatnonzero(ages >= 0)
        events, owners, ages = events[later], owners[later], ages[later]
        if self._has_funnels:
            self.stale |= not _in_order(owners, ages, self._latest)
        taken, turns = 0, turns[order]
        for start in range(0, len(events) + 1, _PIECE):
            piece = slice(start, start + _PIECE)
            until = register.times[events[piece.stop - 1]] if piece.stop <= len(events) else np.inf
            stop = int(np.searchsorted(turns, until, "right"))
            outcomes = self._measured(events[piece], owners[piece], ages[piece])
            rows = np.concatenate([matrix[taken:stop], outcomes])
            order = np.argsort(np.r_[turns[taken:stop], outcomes[:, self.layout.time]], kind="stable")
            taken = stop
            if len(rows):
                yield Batch(rows[order], labels)

    def skip(self) -> None:
        """Pass over rows that the stream already has, keeping only the units and their steps in funnels."""
        known = self._size
        _, _, roots, first, _ = self._new_exposures()
        events, owners, ages = self._events_of_units(roots[first & (self._unit_of[roots] >= known)])
        self._done, self.reader.labels = self._register.size, {}
        events, owners, ages = events[ages >= 0], owners[ages >= 0], ages[ages >= 0]
        _in_order(owners, ages, self._latest)
        for start in range(0, len(events), _PIECE):
            piece = slice(start, start + _PIECE)
            measured, _ = self._register.measure(
                self._outcomes, events[piece], owners[piece], ages[piece], self._progress
            )
            _count_values(measured, self._arms[owners[piece]], self.values)

    def _new_exposures(self) -> tuple[Array, Array, Array, Array, Array]:
        """Enrol their users. Returns their events, rows and roots, which are units' earliest, and their arms."""
        register, waiting = self._register, [(np.zeros(0, np.int32), np.zeros((0, self.layout.width)))]
        exposures, matrix = map(np.concatenate, zip(*waiting, *self._waiting, strict=True))
        self._waiting, self._began = [], register.times[exposures].min(initial=self._began)
        room = self._size + len(exposures)
        self._firsts, self._openers = with_room(self._firsts, room), with_room(self._openers, room)
        roots = register.identities.roots(register.ids[exposures])
        size = _enrol(
            exposures, roots, register.times, self._unit_of, self._firsts, self._openers, self._size
        )
        self._arms, self._progress = with_room(self._arms, size), with_room(self._progress, size)
        self._latest, self._size = with_room(self._latest, size), size
        units = self._unit_of[roots]
        first = self._firsts[units] == exposures
        arms = np.zeros(len(units)) if self.layout.arm is None else matrix[:, self.layout.arm]
        self._arms[units[first]] = arms[first]
        return exposures, matrix, roots, first, arms

    def _events_of_units(self, new_roots: Array) -> tuple[Array, Array, Array]:
        """All units' new events, and new units' old ones, in order of time; whose they are; and their ages."""
        register = self._register
        events = np.arange(self._done, register.size, dtype=np.int32)
        if self._done and len(new_roots):
            events = np.concatenate([np.sort(register.identities.events_of(new_roots, self._done)), events])
        owners = self._unit_of[register.identities.roots(register.ids[events])]
        if self.query.exclude:
            owners[register.excluded[self.query.exclude][events]] = 0
        kept = np.flatnonzero(owners)
        kept = kept[np.argsort(register.times[events[kept]], kind="stable")]
        events, owners = events[kept], owners[kept]
        return events, owners, register.times[events] - register.times[self._firsts[owners]]

    def _was_known(self, events: Array, owners: Array) -> Array:
        """Logging in may be an effect of the treatment, so a join after the exposure must reveal no past."""
        register, exposures = self._register, self._firsts[owners]
        known_as, starts = register.identities.known_as, register.times[exposures]
        return np.asarray(known_as(register.ids[events], starts) == known_as(register.ids[exposures], starts))

    def _last_outcomes(self, events: Array, owners: Array, known: int) -> tuple[Array, Array]:
        """Of new units' earlier events, each one's last with an outcome as a row, and whose those are."""
        own = self._was_known(events, owners)
        events, owners = events[own], owners[own]
        progress = np.zeros((self._size - known, len(self.query.outcomes)), np.int8)
        measured, _ = self._register.measure(
            self._outcomes, events, owners - np.int32(known), np.full(len(events), np.inf), progress
        )
        newest_first = np.flatnonzero(np.isfinite(measured).any(axis=1))[::-1]
        last = newest_first[np.unique(owners[newest_first], return_index=True)[1]]
        matrix = np.full((len(last), self.layout.width), np.nan)
        matrix[:, self.layout.outcomes] = np.where(np.isinf(measured[last]), np.nan, measured[last])
        return self._stamped(matrix, events[last], owners[last]), owners[last]

    def _lookback(self, events: Array, owners: Array, known: int) -> Array:
        """Each measure's value before exposure: a row of zeros, then one for each new unit."""
        register, own = self._register, self._was_known(events, owners)
        self.stale |= bool((own & (owners < known)).any())
        own &= owners >= known
        events, units, count = events[own], owners[own] - np.int32(known - 1), self._size - known + 1
        before = np.zeros((count, len(self._before_at)))
        if not len(events):
            return before
        measured, _ = register.measure(
            self._before, events, units, np.zeros(len(events)), np.zeros(before.shape, np.int8)
        )
        for column, measure in enumerate(self.query.before.values()):
            present = np.flatnonzero(np.isfinite(measured[:, column]))
            who, values = units[present], measured[present, column]
            if measure.aggregate in _EXTREMES:
                before[who, column] = values
                _EXTREMES[measure.aggregate].at(before[:, column], who, values)
            else:
                before[:, column] = np.bincount(who, values, count)
            if measure.aggregate == "mean":
                before[:, column] /= np.maximum(np.bincount(who, minlength=count), 1)
        return before

    def _measured(self, events: Array, owners: Array, ages: Array) -> Array:
        measured, useful = self._register.measure(self._outcomes, events, owners, ages, self._progress)
        measured, events, owners = measured[useful], events[useful], owners[useful]
        _count_values(measured, self._arms[owners], self.values)
        matrix = np.full((len(events), self.layout.width), np.nan)
        matrix[:, self.layout.outcomes] = measured
        if self.values[1].any():
            kept = ~np.isnan(measured).all(axis=1)
            matrix, events, owners = matrix[kept], events[kept], owners[kept]
        return self._stamped(matrix, events, owners)

    def _stamped(self, matrix: Array, events: Array, units: Array) -> Array:
        register = self._register
        matrix[:, self.layout.unit] = register.identities.index.keys[register.ids[self._openers[units]]]
        matrix[:, self.layout.time] = register.times[events]
        return matrix


@kernel()
def _count_values(measured: Array, arms: Array, counts: Array) -> None:
    """Count each column's values by arm, and blank those that could not be read."""
    for row, arm in enumerate(arms):
        for column, value in enumerate(measured[row]):
            counts[0, column, arm] += not np.isnan(value)
            if np.isinf(value):
                counts[1, column, arm] += 1
                measured[row, column] = np.nan
