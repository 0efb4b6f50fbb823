"""A unit's events as observations: its first exposure, and the outcomes within each window."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from orthostream.data.layout import Layout
from orthostream.errors import SpecError
from orthostream.ingest import windows
from orthostream.ingest.books import AGGREGATES, COUNTERS, LATE_UNITS, UNITS, Books, Passages
from orthostream.ingest.clock import LONG_JUMP, Clock
from orthostream.ingest.follow_up import Ending, FollowUp
from orthostream.ingest.heap import TIME, UNIT
from orthostream.ingest.hold import Hold
from orthostream.ingest.presence import Presence
from orthostream.ingest.rollup import Rollup, roll_up
from orthostream.ingest.stages import DEFAULT_LATENESS, Stages, lateness_of, nearest_edge
from orthostream.ingest.unit_arrays import (
    ARM,
    CLOSED,
    DEADLINES,
    HELD,
    JOINED,
    LAST,
    LISTED,
    OPEN,
    STAGE,
    START,
    STATE,
    VALUES,
    UnitArrays,
)
from orthostream.numerics.arrays import Array, with_room
from orthostream.storage import stored

DEFAULT_RETENTION = 90 * 86_400.0
_RUN_EVENTS = 1 << 14  # the most events in one call of the loop, and the fewest between sweeps
_OWN_BOOKS = attrgetter(*Books._fields[Books._fields.index("lateness") :])
_FOLLOWED = attrgetter("window", "series", "lost", "seen", "size")
_UNFOLLOWED = -1.0, np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((1, 4)), np.zeros(1, np.int64)
_UNDEFINED_WHEN_EMPTY = ("mean", "min", "max")


@stored("unit_ledger")
@dataclass
class UnitLedger(UnitArrays):
    lateness: float
    retention: float
    columns: Array
    aggregates: Array
    empty: Array  # per outcome column, the total of a unit with no value
    lists: Array  # per outcome column, whether its single values are kept until the window ends
    passed: Array  # per stage, the units that have passed it or missed it
    until_sweep: int
    follow_up: FollowUp | None  # if windows end in time
    presence: Presence
    hold: Hold = field(default_factory=Hold)
    clock: Clock = field(default_factory=Clock)
    set_aside: list[Array] = field(default_factory=list)  # a finished table's outcomes, as rows of `held`
    counters: Array = field(default_factory=lambda: np.zeros(len(COUNTERS), np.int64))
    released: int = 0  # the units that have given a row, or never will
    unfinished: int = 0  # those with a window that had not ended when the log did
    out_of_range: int = 0
    events: int = 0
    empty_events: int = 0  # with neither a treatment nor an outcome

    @classmethod
    def start(cls, layout: Layout, finished: bool) -> "UnitLedger":
        """For a `finished` table, nothing is late and no unit gives a row before `finish`."""
        spec = layout.spec
        if not finished and (spec.time is None or math.isinf(layout.window_ends[-1])):
            raise SpecError(
                "spec: a stream with unit needs time (a column) and window (how long after exposure outcomes "
                'count, such as "14d"), to know when a unit is complete; for a finished table, use fit'
            )
        columns = [layout.outcomes.start, layout.assigned, layout.arm, layout.unit, layout.time]
        outcomes = [outcome for outcome in spec.outcomes for _ in outcome.columns]
        lateness = math.inf if finished else lateness_of(layout)
        stages = Stages.of(layout, lateness)
        ends = stages.ends[np.isfinite(stages.ends)]
        return cls(
            follow_up=FollowUp.start(layout, float(ends[-1])) if spec.time and len(ends) else None,
            presence=Presence(np.zeros((2, layout.arms, len(outcomes)), np.int64)),
            stages=stages,
            lateness=lateness,
            retention=spec.retention or DEFAULT_RETENTION,
            columns=np.array([-1 if column is None else column for column in columns], np.int64),
            aggregates=np.array([AGGREGATES.index(o.aggregate) for o in outcomes], np.int64),
            empty=np.array(
                [np.nan if o.quantile or o.aggregate in _UNDEFINED_WHEN_EMPTY else 0.0 for o in outcomes]
            ),
            lists=np.array([outcome.quantile is not None for outcome in outcomes]),
            passed=np.zeros(len(stages.ends), np.int64),
            rows=np.zeros((0, layout.width + layout.stamps)),
            tallies=np.zeros((0, len(outcomes) + 2), np.int32),
            held=np.zeros((0, VALUES + len(outcomes))),
            until_sweep=_RUN_EVENTS,
        )

    def add(self, layout: Layout, values: Array, arrived: float | None = None) -> tuple[list[Rollup], Array]:
        """The rows of the units that pass a stage, in order of time; and the events that opened a unit.

        `values` has the layout's columns and their stamps. `arrived` is the real time.
        """
        if values.shape[1] != self.rows.shape[1]:
            raise ValueError(f"events must have {self.rows.shape[1]} columns, not {values.shape[1]}")
        treated = layout.is_exposure(values)
        has_outcome = ~np.asarray(np.isnan(values[:, layout.outcomes]).all(axis=1))
        self.empty_events += len(values) - int((treated | has_outcome).sum())
        self.events += len(values)
        if math.isinf(self.lateness):
            return [], self._set_aside(layout, values, np.flatnonzero(treated), np.flatnonzero(has_outcome))
        rollups, exposed, start = list[Rollup](), np.zeros(len(values), np.bool_), 0
        flags = np.column_stack([np.abs(values[:, layout.outcomes]) > 0, treated])
        while start < len(values):
            # Sweeps come at fixed counts of events, so what is forgotten does not depend on the batches.
            events, before = values[start : start + min(_RUN_EVENTS, self.until_sweep)], self.clock.now
            free = max(self.stages.ends[-1] + self.lateness, LONG_JUMP), max(self.lateness, DEFAULT_LATENESS)
            nows = self.clock.read(
                events[:, layout.unit], events[:, layout.time], (float(free[0]), float(free[1]))
            )
            events = events[: len(nows)]
            units = self.index.add(events[:, layout.unit])
            rollups += self._watched(
                layout, before, events, units, nows, flags[start:], exposed[start:], arrived
            )
            if (target := self.clock.jump) is not None:
                self.clock.needs(
                    self.windows_ending(target - self.lateness),
                    self.stages.ends[-1],
                    self.counters[UNITS],
                )
                rollups += self._catch_up(layout, arrived)
            self.until_sweep -= len(events)
            start += len(events)
            if not self.until_sweep:
                self.sweep(
                    min(self.clock.now - self.lateness, self.hold.at), self.retention, self.stages.ends[-1]
                )
                self.until_sweep = max(_RUN_EVENTS, self.index.size // 4)
        return rollups, values[exposed]

    def pass_time(self, layout: Layout, time: float, arrived: float | None = None) -> list[Rollup]:
        """Move the clock on to a time that is known from other events than these."""
        if not -math.inf < self.clock.now < time:
            return []
        self.clock.move_to(time)
        return self._catch_up(layout, arrived)

    def end(self, layout: Layout, latest: float, outrun_at: float = math.inf) -> Ending:
        """How far a log that reaches `latest` has observed its units. The present has truly come."""
        follow_up = self._followed(layout, latest)
        ending = follow_up.end(latest, outrun_at) if follow_up else Ending(latest)
        if ending.until < self.hold.present or ending.lull < self.hold.present:
            return Ending(min(latest, max(ending.until, self.hold.present)))
        return ending

    def finish(self, layout: Layout, until: float) -> tuple[list[Rollup], Array]:
        """The log is complete up to `until`, and every unit closes.

        Returns the rows of the stages that were over by then, and the exposures of the units that never gave one.
        """
        stages, units = self.stages, np.flatnonzero(self.marks[:, STATE] == OPEN)
        units = units[np.argsort(self.times[units, START], kind="stable")]
        starts, reached = self.times[units, START], self.marks[units, STAGE]
        over = [(starts + end <= until) | math.isinf(end) for end in stages.ends.tolist()]
        is_final = stages.is_final
        any_unfinished = not all(over[stage].all() for stage in np.flatnonzero(is_final))
        held = self.held[: self.sizes[HELD]]
        parts = [*self.set_aside, held[np.lexsort((held[:, UNIT], held[:, TIME]))]]
        self._make_room_to_list(sum(map(len, parts)))
        self.follow_up = self._followed(layout, until)
        books = self._books(layout, None)
        # A window picks its own events. Only early horizons need them stage by stage.
        turns = [np.zeros(len(part), np.int8) for part in parts]
        for part, turn in zip(parts, turns, strict=True):
            if any_unfinished and stages.early.any():
                windows.find_stages(books, part, turn)
        finals_before = np.r_[0, np.cumsum(is_final)]
        rollups, silent = [], finals_before[reached] == finals_before[self.marks[units, JOINED]]
        for stage in range(len(stages.ends)):
            for part, turn in zip(parts, turns, strict=True):
                windows.attribute_all(books, part, np.flatnonzero(turn == stage))
            passing = over[stage] & (reached <= stage)
            self.passed[stage] += np.count_nonzero(passing)
            if is_final[stage] or any_unfinished:
                rollups.append(self._roll_up(layout, self._as_they_stand(units[passing], stage)))
                silent &= ~(passing & is_final[stage])
        self.released += int(silent.sum())
        self.unfinished += int((~np.all(over, axis=0)).sum())
        exposures = self.rows[self.row_of[units[silent]]]
        self.marks[units, STATE], self.times[units, LAST] = CLOSED, starts + stages.ends[-1]
        self.set_aside, self.sizes[[HELD, DEADLINES]] = [], 0
        self.free_rows()
        return rollups, exposures

    def merge(self, other: "UnitLedger") -> None:
        """Add the counts of one that had other units, and has finished."""
        if self.follow_up and other.follow_up:
            self.follow_up.merge(other.follow_up)
        self.presence.merge(other.presence)
        self.counters += other.counters
        self.passed += other.passed
        self.released += other.released
        self.unfinished += other.unfinished
        self.out_of_range += other.out_of_range
        self.events += other.events
        self.empty_events += other.empty_events

    def take_back(self, until: float) -> tuple[Array, Array]:
        """Count the units that closed after `until` as unfinished. Gives the times and arms of later exposures."""
        state, starts = self.marks[:, STATE], self.times[:, START]
        self.unfinished += int(
            ((state == CLOSED) & (starts <= until) & (starts + self.stages.ends[-1] > until)).sum()
        )
        later = (state >= OPEN) & (starts > until)
        return starts[later], self.marks[later, ARM]

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self.follow_up.nbytes if self.follow_up else 0)

    @property
    def pending(self) -> int:
        """The units that have yet to give a row."""
        return int(self.counters[UNITS]) - self.released

    def open_windows(self) -> Array:
        """Per outcome column, the units whose window has not ended."""
        return self.counters[UNITS] - self.passed[self.stages.of_columns]

    @property
    def skipped(self) -> int:
        return int(self.counters[LATE_UNITS])

    def counts(self) -> dict[str, int]:
        return dict(zip(COUNTERS, self.counters.tolist(), strict=True)) | {
            "open_units": max(int(self.open_windows().max()) - self.unfinished, 0),
            "unfinished_units": self.unfinished,
            "held_outcomes": int(self.sizes[HELD]),
            "empty_events": self.empty_events,
        }

    def _books(self, layout: Layout, follow_up: FollowUp | None) -> Books:
        stages, finals = self.stages, self.stages.of_columns
        fixed = (
            stages.ends,
            float(stages.lead),
            layout.windows,
            nearest_edge(layout),
            finals,
            int(finals.min()),
        )
        followed = _FOLLOWED(follow_up) if follow_up else _UNFOLLOWED
        return Books(*fixed, *followed, *_OWN_BOOKS(self))

    def _followed(self, layout: Layout, until: float) -> FollowUp | None:
        """A copy of the follow-up, with the outcomes up to `until` that have yet to be applied."""
        if follow_up := deepcopy(self.follow_up):
            for part in (*self.set_aside, self.held[: self.sizes[HELD]]):
                follow_up.make_room(len(part))
                windows.follow_all(self._books(layout, follow_up), part, until)
        return follow_up

    def _break_off(self, layout: Layout, end: float) -> float:
        follow_up = self._followed(layout, end)
        return max(follow_up.break_off(end).until, self.hold.present) if follow_up else math.inf

    def _watched(
        self,
        layout: Layout,
        now: float,
        events: Array,
        units: Array,
        nows: Array,
        flags: Array,
        exposed: Array,
        arrived: float | None,
    ) -> list[Rollup]:
        """Apply events, with a stop wherever the hold is to be decided anew."""
        rollups, start, is_live = list[Rollup](), 0, self.clock.agrees_with(arrived)
        while True:
            end = start + self.hold.watch(nows[start:], flags[start:], is_live, self.follow_up)
            own, limit = slice(start, end), self.hold.at + self.lateness
            rollups += self._advance(
                layout, min(now, limit), events[own], units[own], np.minimum(nows[own], limit), exposed[own]
            )
            if end == len(nows):
                return rollups
            self.hold.at = self._break_off(layout, nows[end])
            start, now = end, nows[end - 1] if end else now

    def _catch_up(self, layout: Layout, arrived: float | None) -> list[Rollup]:
        """End the windows that the clock has passed with no event."""
        now, no_flags = self.clock.now, np.zeros((1, len(self.aggregates) + 1), np.bool_)
        if not self.hold.watch(np.array([now]), no_flags, self.clock.agrees_with(arrived), self.follow_up):
            self.hold.at = self._break_off(layout, now)
        now = min(now, self.hold.at + self.lateness)
        return self._advance(layout, now, self.rows[:0], np.zeros(0, np.int64), np.zeros(0), no_flags[0])

    def _set_aside(self, layout: Layout, values: Array, exposures: Array, outcomes: Array) -> Array:
        """Apply a finished table's exposures, and keep its outcomes until they are all known."""
        units = self.index.add(values[:, layout.unit])
        events, exposed = values.take(exposures, axis=0), np.zeros(len(exposures), np.bool_)
        self._advance(layout, -math.inf, events, units[exposures], np.full(len(events), -math.inf), exposed)
        part = np.empty((len(outcomes), self.held.shape[1]))
        windows.set_aside(self.columns, np.ascontiguousarray(values), units, outcomes, part)
        self.set_aside.append(part)
        return events[exposed]

    def _advance(
        self, layout: Layout, now: float, events: Array, units: Array, nows: Array, exposed: Array
    ) -> list[Rollup]:
        self.make_room(len(events))
        self._make_room_to_list(self.sizes[HELD] + len(events))
        if self.follow_up:
            self.follow_up.make_room(self.sizes[HELD] + 4 * len(events))
        books = self._books(layout, self.follow_up)
        found = list(self._passages(books, now, np.ascontiguousarray(events), units, nows, exposed))
        if not found:
            return []
        return [self._roll_up(layout, Passages(*map(np.concatenate, zip(*found, strict=True))))]

    def _passages(
        self, books: Books, now: float, events: Array, units: Array, nows: Array, exposed: Array
    ) -> Iterator[Passages]:
        done, room = 0, 64 + len(events)
        while True:
            parts = self.rows, self.tallies, self.marks, self.times
            passages = Passages(*(np.empty((room, part.shape[1]), part.dtype) for part in parts))
            rest = events[done:], units[done:], nows[done:], exposed[done:]
            applied, count = windows.advance(books, nows[done - 1] if done else now, *rest, passages)
            done += applied
            if count:
                yield Passages(*(part[:count] for part in passages))
            if count < room:
                return
            room *= 2

    def _as_they_stand(self, units: Array, stage: int) -> Passages:
        rows, marks = self.row_of[units], self.marks.take(units, axis=0)
        marks[:, STAGE] = stage
        return Passages(
            self.rows.take(rows, axis=0),
            self.tallies.take(rows, axis=0),
            marks,
            self.times.take(units, axis=0),
        )

    def _roll_up(self, layout: Layout, passages: Passages) -> Rollup:
        rollup = roll_up(layout, self.stages, self.empty, passages, self.listed[: self.sizes[LISTED]])
        self.released += int(rollup.is_first.sum())
        self.presence.add(self.stages, passages)
        # A model may need a total within a range; single events are free to be refunds.
        if layout.spec.declaration.outcome != "number":
            low, high = layout.spec.declaration.outcome_range
            outcomes = rollup.complete.values[:, layout.outcomes]
            outside = (outcomes < low) | (outcomes > high)
            outcomes[outside] = np.nan
            self.out_of_range += int(outside.any(axis=1).sum())
        return rollup

    def _make_room_to_list(self, events: int) -> None:
        self.listed = with_room(self.listed, self.sizes[LISTED] + events * np.count_nonzero(self.lists))
