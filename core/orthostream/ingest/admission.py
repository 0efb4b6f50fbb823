"""From accepted events to the observations that take a step. Whatever is left out is counted."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from orthostream.data.layout import Batch, Layout
from orthostream.data.observations import MISSING_LEVEL, PROBABILITY, TAUGHT, VERSION, counted_rows
from orthostream.experiment.assignment import Assignment, balance_features
from orthostream.experiment.balance import BalanceColumns, BalanceTest
from orthostream.ingest.chronology import Chronology
from orthostream.ingest.duplicates import Deduplicator
from orthostream.ingest.levels import register_levels
from orthostream.ingest.missingness import Missingness
from orthostream.ingest.rollup import Rollup, UnitRows
from orthostream.ingest.units import UnitLedger
from orthostream.numerics.arrays import Array
from orthostream.storage import stored

# One number, which is 0 or 1.
PRIOR_OUTCOME = BalanceColumns(np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0))


class Admitted(NamedTuple):
    complete: UnitRows  # the observations
    early: UnitRows | None = None  # of units that have passed an early horizon


@stored("admission")
@dataclass
class Admission(Chronology):
    assignment: Assignment
    deduplicator: Deduplicator | None
    unseen_covariates: list[int]
    unseen_outcomes: list[int]  # the outcome columns that no event has had a value for
    uncounted: Array  # per arm, the units that are in no effect and no longer pending
    closed: bool = False
    periods: int = 0  # with different splits, if a finished table was found to have them
    complete_cases: bool = False  # whether a row that lacks one outcome is left out of all
    labels: dict[float, str] = field(default_factory=lambda: {MISSING_LEVEL: "(missing)"})
    levels: dict[int, list[float]] = field(default_factory=dict)
    skips: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    missingness: Missingness = field(default_factory=Missingness)
    prior_outcomes: BalanceTest = field(
        default_factory=BalanceTest
    )  # whether a unit had one just before exposure
    observations: int = 0

    @classmethod
    def start(cls, layout: Layout, finished: bool) -> "Admission":
        return cls(
            Assignment.start(layout),
            None if layout.event_id is None else Deduplicator.start(layout, finished),
            list(range(layout.covariates.stop)),
            list(range(layout.outcomes.start, layout.outcomes.stop)),
            np.zeros(layout.arms, np.int64),
            ledger=None if layout.unit is None else UnitLedger.start(layout, finished),
        )

    @property
    def parts(self) -> list[Deduplicator | UnitLedger]:
        return [part for part in (self.deduplicator, self.ledger) if part is not None]

    @property
    def skipped(self) -> int:
        return sum(self.skips.values()) + sum(part.skipped for part in self.parts)

    def admit(self, layout: Layout, batch: Batch, now: float | None = None) -> list[Admitted]:
        if self.closed:
            _tally(self.skips, "after_close", len(batch))
            return []
        values = _with_stamps(layout, batch)
        if self.until is not None:
            later = values[:, layout.time] > self.until
            _tally(self.skips, "after_close", np.count_nonzero(later))
            values = values[~later]
        if self.deduplicator:
            values = self.deduplicator.admit(layout, values)
        if self.periods or (layout.propensity is None and self.assignment.has_changed):
            untimed = np.isnan(values[:, layout.time])  # these could have come under any of the splits
            _tally(self.skips, "missing_time", np.count_nonzero(untimed))
            values = values[~untimed] if untimed.any() else values
        if layout.time is not None:
            self.timeline.add(values[:, layout.time], layout.is_exposure(values))
        self.unseen_outcomes = _still_empty(self.unseen_outcomes, values)
        self.assignment.stamp(layout, values)
        self._register_levels(layout, values, batch.labels)
        if self.ledger is None:
            self.assignment.count(layout, values)
            return [Admitted(self._observations(layout, UnitRows(values, np.zeros(len(values)))))]
        rollups, exposed = self.ledger.add(layout, values, now)
        self.assignment.count(layout, exposed)
        return [self._rolled_up(layout, rollup) for rollup in rollups]

    def pass_time(self, layout: Layout, time: float, now: float | None) -> list[Admitted]:
        rollups = self.ledger.pass_time(layout, time, now) if self.ledger and not self.closed else []
        return [self._rolled_up(layout, rollup) for rollup in rollups]

    def end_windows(self, layout: Layout, until: float) -> list[Admitted]:
        """Take the log as complete up to `until`. A window that had not ended by then gives no observation."""
        if self.ledger is None:
            return []
        rollups, exposures = self.ledger.finish(layout, until)
        if layout.time is not None:
            later = exposures[:, layout.time] > until
            _tally(self.skips, "after_close", np.count_nonzero(later))
            exposures = exposures[~later]
        self._note_uncounted(layout, exposures[self._eligible(layout, exposures, np.True_)], 1)
        return [self._rolled_up(layout, rollup) for rollup in rollups]

    def expect(self, layout: Layout, sample: Batch) -> None:
        """Learn a table's levels from a sample, so that copies of this admission can take its parts, and merge."""
        values = sample.values.copy()
        self._register_levels(layout, values, sample.labels)
        self.notes.clear()
        if features := balance_features(layout):
            self.assignment.balance.expect(features, values, layout.arms)

    def merge(self, other: "Admission") -> None:
        """Add the counts of another part of a finished table. The two share no id, unit or cluster."""
        self.assignment.merge(other.assignment)
        for own, theirs in zip(self.parts, other.parts, strict=True):
            own.merge(theirs)  # type: ignore[arg-type]
        self.timeline.merge(other.timeline)
        self.missingness.merge(other.missingness)
        self.prior_outcomes.merge(other.prior_outcomes)
        self.unseen_covariates = [at for at in self.unseen_covariates if at in other.unseen_covariates]
        self.unseen_outcomes = [at for at in self.unseen_outcomes if at in other.unseen_outcomes]
        self.uncounted += other.uncounted
        self.observations += other.observations
        for counts, more in ((self.skips, other.skips), (self.notes, other.notes)):
            for name, count in more.items():
                _tally(counts, name, count)

    def change_split(self, layout: Layout, shares: Array, at: float | None) -> tuple[float, int]:
        """Returns the time from which it applies, and how many pending units it has stamped anew."""
        assignment, now = self.assignment, self.now()
        if at is None:  # the events that have come keep their stamps, even if they have the same time
            at = -math.inf if now is None else max(now, assignment.starts[assignment.in_force(self.latest())])
            assignment.change(shares, at)
            return at, 0
        earlier = assignment.copy_of_schedule()
        assignment.change(shares, at)
        before, latest = earlier.shares_at(at), self.latest()
        if latest is None or not -math.inf < at <= latest or np.array_equal(before, shares):
            return at, 0
        counted, restamped = self.timeline.exposures_since(at), 0
        if self.ledger:
            places, counted = self.ledger.exposed_between(at, latest)  # any later ones are misdated
            if before[shares == 0].any():
                counted = self.ledger.completed_since(at)
            if len(places) and layout.cluster is None:
                rows, restamped = self.ledger.rows[places], len(places)
                assignment.restamp(layout, rows, earlier)
                self.ledger.rows[places] = rows
            counted += len(places) - restamped
        if layout.propensity is None or before[shares == 0].any():
            _tally(self.notes, "counted_before_their_split", counted)
        return at, restamped

    def note_counted_after(self, until: float) -> None:
        """For a test that is closed at a time which it had passed, when its rows cannot be taken back."""
        if self.ledger:
            counted = self.ledger.completed_since(until)
        else:
            counted = self.timeline.exposures_since(math.nextafter(until, math.inf))
        _tally(self.notes, "counted_after_the_end", counted)

    def take_back(self, layout: Layout, until: float, rows: Array, is_first: Array, is_later: Array) -> None:
        """Count as if the log had ended at `until`. Of all the observations' `rows`, some were complete later."""
        too_late = rows[:, layout.time] > until
        exposures = rows[too_late]
        if self.ledger:
            times, arms = self.ledger.take_back(until)
            exposures = np.zeros((len(times), rows.shape[1]))
            exposures[:, layout.time] = times
            if layout.arm is not None:
                exposures[:, layout.arm] = arms
        self.assignment.uncount(layout, exposures, rows[is_first & ~too_late])
        self.observations -= int(is_later.sum())
        self._note_uncounted(layout, rows[is_first & is_later & ~too_late], 1)
        _tally(self.skips, "after_close", np.count_nonzero(is_first & too_late))
        _tally(self.notes, "taken_back", np.count_nonzero(is_later))

    def taught_rows(self, layout: Layout, batch: Batch) -> Array:
        """Rows for the nuisances alone, an observation each."""
        if self.closed or (layout.spec.schedule == "fixed" and self.observations):
            _tally(
                self.skips if self.closed else self.notes,
                "after_close" if self.closed else "late_lessons",
                len(batch),
            )
            return np.zeros((0, layout.width + layout.stamps))
        values = _with_stamps(layout, batch)
        shares = np.append(self.assignment.shares(self.latest()), 1)
        arm = 0 if layout.arm is None else np.nan_to_num(values[:, layout.arm], nan=-1).astype(int)
        values[:, PROBABILITY], values[:, VERSION] = np.maximum(shares[arm], 1e-3), TAUGHT
        self._register_levels(layout, values, batch.labels)
        values = values[
            self._eligible(layout, values, np.False_) & self._has_outcome(_missing(layout, values))
        ]
        _tally(self.notes, "lessons", len(values))
        return values

    def _register_levels(self, layout: Layout, values: Array, labels: dict[float, str]) -> None:
        for name, count in register_levels(layout, Batch(values, labels), self.levels, self.labels).items():
            _tally(self.notes, name, count)

    def _rolled_up(self, layout: Layout, rollup: Rollup) -> Admitted:
        assignment, complete, early = self.assignment, rollup.complete, rollup.early
        if len(early):
            assignment.cut_short(layout, early.values, early.ends)
            usable = self._eligible(layout, early.values, np.False_)
            early = early.where(usable & self._has_outcome(_missing(layout, early.values)))
        if not len(complete):
            return Admitted(complete, early)
        assignment.cut_short(layout, complete.values, complete.ends)
        entering = rollup.is_first & self._eligible(layout, complete.values, np.False_)
        first = complete.where(entering).values
        if (
            layout.spec.randomised
            and layout.cluster is None
            and (layout.arms == 2 or layout.propensity is None)
        ):
            had_outcome, arms = (
                rollup.had_outcome[entering, None] * 1.0,
                first[:, layout.arm].astype(np.int64),
            )
            self.prior_outcomes.add(PRIOR_OUTCOME, had_outcome, arms, assignment.chances(layout, first))
        self._note_uncounted(layout, first, 1)
        complete = self._observations(layout, complete, rollup.is_first)
        counted = counted_rows(layout, complete.values, assignment.allocations)
        self._note_uncounted(layout, complete.where(counted).values, -1)
        return Admitted(complete, early)

    def _note_uncounted(self, layout: Layout, units: Array, sign: int) -> None:
        arm = np.zeros(len(units)) if layout.arm is None else units[:, layout.arm]
        self.uncounted += sign * np.bincount(arm.astype(np.int64), minlength=layout.arms)

    def _observations(
        self, layout: Layout, rows: UnitRows, is_first: Array | np.bool_ = np.True_
    ) -> UnitRows:
        rows = rows.where(self._eligible(layout, rows.values, is_first))
        missing = _missing(layout, rows.values)
        ends = layout.windows[layout.outcome_columns[:, 0], 1]
        due = rows.ends[:, None] == ends if len(layout.window_ends) > 1 else None
        self.missingness.add(layout, rows.values, missing, due, self.assignment.allocations)
        has_outcome = self._has_outcome(missing)
        if layout.unit is None or self.complete_cases:  # otherwise the unit stays enrolled
            _tally(self.skips, "missing_outcome", len(rows) - np.count_nonzero(has_outcome))
        rows = rows.where(has_outcome)
        self.unseen_covariates = _still_empty(self.unseen_covariates, rows.values)
        self.observations += len(rows)
        return rows

    def _has_outcome(self, missing: Array) -> Array:
        return ~np.asarray(missing.any(axis=1) if self.complete_cases else missing.all(axis=1))

    def _eligible(self, layout: Layout, values: Array, tallied: Array | np.bool_) -> Array:
        """The rows that could take a step. Of the others, those that are `tallied` count as skipped."""
        treatments = [*range(layout.treatments.start, layout.treatments.stop)]
        treatments += [column for column in (layout.arm, layout.instrument) if column is not None]
        causes = {"missing_treatment": np.isnan(values[:, treatments]).any(axis=1)}
        if not self.assignment.allocations.all():
            never_shared = np.flatnonzero(~self.assignment.allocations.any(axis=0))
            causes["holdout"] = np.isin(values[:, layout.arm], never_shared)
            causes["stopped_arm"] = values[:, PROBABILITY] == 0
        if layout.weight is not None:
            causes["zero_weight"] = values[:, layout.weight] == 0
        if layout.modifiers:
            causes["missing_modifier"] = np.isnan(values[:, layout.modifiers]).any(axis=1)
        left_out = np.zeros(len(values), bool)
        for cause, rows in causes.items():
            _tally(self.skips, cause, np.count_nonzero(rows & ~left_out & tallied))
            left_out |= rows
        return ~left_out


def _with_stamps(layout: Layout, batch: Batch) -> Array:
    values, row = np.zeros((len(batch), layout.width + layout.stamps)), f"V{8 * layout.width}"
    # As one item each, since NumPy is slow to start on every short row.
    values[:, : layout.width].view(row)[:] = np.ascontiguousarray(batch.values, float).view(row)
    return values


def _missing(layout: Layout, values: Array) -> Array:
    """Rows × outcomes. A ratio that lacks one of its columns loses the other too."""
    outcomes = values[:, layout.outcomes]
    missing = np.isnan(outcomes)
    if len(layout.spec.outcomes) == outcomes.shape[1]:
        return missing
    missing = missing[:, layout.outcome_columns[:, 0]] | missing[:, layout.outcome_columns[:, 1]]
    outcomes[np.repeat(missing, [len(outcome.columns) for outcome in layout.spec.outcomes], axis=1)] = np.nan
    return missing


def _still_empty(columns: list[int], values: Array) -> list[int]:
    return [at for at in columns if np.isnan(values[:1, at]).all() and np.isnan(values[:, at]).all()]


def _tally(counts: dict[str, int], name: str, count: int | np.integer) -> None:
    if count:
        counts[name] = counts.get(name, 0) + int(count)
