"""From accepted events to the observations that take a step. Whatever is left out is counted."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.data.layout import Batch, Layout
from orthostream.data.observations import MISSING_LEVEL, PROBABILITY, TAUGHT, VERSION, treatments_of
from orthostream.experiment.assignment import Assignment
from orthostream.ingest.duplicates import Deduplicator
from orthostream.ingest.units import UnitLedger
from orthostream.numerics.arrays import Array
from orthostream.storage import stored

MAX_LEVELS = 50  # reported, per segment column and over all modifiers
_ENDS_KEPT = 3  # so that a wild timestamp or two do not set the duration


@stored("admission")
@dataclass
class Admission:
    assignment: Assignment
    deduplicator: Deduplicator | None
    ledger: UnitLedger | None
    unseen_covariates: list[int]
    labels: dict[float, str] = field(default_factory=lambda: {MISSING_LEVEL: "(missing)"})
    levels: dict[int, list[float]] = field(default_factory=dict)
    skips: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    # For rows with and without an outcome: their number, then sums of the treatments and of their squares.
    by_outcome_presence: Array = field(default_factory=lambda: np.zeros(0))
    event_times: Array = field(default_factory=lambda: np.zeros(0))  # the few earliest and latest
    observations: int = 0

    @classmethod
    def start(cls, layout: Layout, finished: bool) -> "Admission":
        return cls(
            Assignment.start(layout),
            None if layout.event_id is None else Deduplicator.start(layout, finished),
            None if layout.unit is None else UnitLedger.start(layout, finished),
            list(range(layout.covariates.stop)),
        )

    @property
    def parts(self) -> list[Deduplicator | UnitLedger]:
        return [part for part in (self.deduplicator, self.ledger) if part is not None]

    @property
    def skipped(self) -> int:
        return sum(self.skips.values()) + sum(part.skipped for part in self.parts)

    def admit(self, layout: Layout, batch: Batch) -> Array:
        values = _with_stamp_columns(batch)
        if self.deduplicator:
            values = self.deduplicator.admit(layout, values)
        self.assignment.stamp(layout, values)
        self._register_levels(layout, values, batch.labels)
        values, exposed = self.ledger.add(layout, values) if self.ledger else (values, values)
        self.assignment.count(layout, exposed)
        return self._observations(layout, values)

    def close(self, layout: Layout) -> Array:
        assert self.ledger
        return self._observations(layout, self.ledger.close(layout))

    def taught_rows(self, layout: Layout, batch: Batch) -> Array:
        """Rows for the nuisances alone, an observation each."""
        if layout.spec.schedule == "fixed" and self.observations:
            _tally(self.notes, "late_lessons", len(batch))
            return np.zeros((0, layout.width + 2))
        values = _with_stamp_columns(batch)
        shares = np.append(self.assignment.allocations[-1], 1)
        arm = 0 if layout.arm is None else np.nan_to_num(values[:, layout.arm], nan=-1).astype(int)
        values[:, PROBABILITY], values[:, VERSION] = np.maximum(shares[arm], 1e-3), TAUGHT
        self._register_levels(layout, values, batch.labels)
        values = values[~np.any(list(_gaps(layout, values).values()), axis=0)]
        _tally(self.notes, "lessons", len(values))
        return values

    def _register_levels(self, layout: Layout, values: Array, labels: dict[float, str]) -> None:
        """Name missing levels, and blank the levels that come after the limit."""
        for column in [*layout.level_modifiers, *range(layout.segments.start, layout.segments.stop)]:
            codes, known = values[:, column], self.levels.setdefault(column, [])
            exposure = True if layout.arm is None else ~np.isnan(values[:, layout.arm])
            codes[np.isnan(codes) & exposure] = MISSING_LEVEL
            new = np.flatnonzero(~np.isin(codes, known) & ~np.isnan(codes))
            if not len(new):
                continue
            room = (
                MAX_LEVELS // len(layout.level_modifiers) if column in layout.level_modifiers else MAX_LEVELS
            )
            first = np.sort(np.unique(codes[new], return_index=True)[1])
            for code in codes[new[first[: max(room, 2) - len(known)]]].tolist():
                known.append(code)
                self.labels.setdefault(code, labels.get(code, ""))
            surplus = new[~np.isin(codes[new], known)]
            codes[surplus] = np.nan
            _tally(self.notes, f"surplus_levels:{layout.columns[column].name}", len(surplus))

    def _observations(self, layout: Layout, values: Array) -> Array:
        gaps = _gaps(layout, values)
        self._compare_missingness(layout, values, gaps)
        left_out = np.zeros(len(values), bool)
        for cause, rows in gaps.items():
            _tally(self.skips, cause, np.count_nonzero(rows & ~left_out))
            left_out |= rows
        if left_out.any():
            values = values[~left_out]
        if self.unseen_covariates:
            unseen = np.isnan(values[:1].sum(axis=0)) | (len(values) == 0)
            self.unseen_covariates = [
                c for c in self.unseen_covariates if unseen[c] and np.isnan(values[:, c]).all()
            ]
        if layout.time is not None:
            times = np.sort(np.concatenate([self.event_times, values[:, layout.time]]))
            times = times[~np.isnan(times)]
            self.event_times = np.delete(times, slice(_ENDS_KEPT, max(len(times) - _ENDS_KEPT, _ENDS_KEPT)))
        self.observations += len(values)
        return values

    def _compare_missingness(self, layout: Layout, values: Array, gaps: dict[str, Array]) -> None:
        missing, known = gaps["missing_outcome"], ~gaps["missing_treatment"]
        sides = ~missing & known, missing & known
        if layout.arm is None:
            doses = np.nan_to_num(treatments_of(layout, values))
            sums = np.array(sides, float) @ np.vstack([known, doses, doses * doses]).T
        else:
            arm = values[:, layout.arm]
            counts = np.array(
                [np.bincount(arm[rows].astype(int), minlength=layout.arms) for rows in sides], float
            )
            sums = np.hstack([counts.sum(axis=1, keepdims=True), counts, counts])
        self.by_outcome_presence = sums + (self.by_outcome_presence if self.by_outcome_presence.size else 0)

    def duration(self) -> float | None:
        """The seconds that the observations' own times span."""
        ends = self.event_times
        return float(ends[_ENDS_KEPT] - ends[_ENDS_KEPT - 1]) if len(ends) == 2 * _ENDS_KEPT else None


def _with_stamp_columns(batch: Batch) -> Array:
    values = np.empty((len(batch), batch.values.shape[1] + 2))
    values[:, :-2], values[:, -2:] = batch.values, 0
    return values


def _gaps(layout: Layout, values: Array) -> dict[str, Array]:
    """The rows that cannot take a step, by cause."""
    treatments = [*range(layout.treatments.start, layout.treatments.stop)]
    treatments += [column for column in (layout.arm, layout.instrument) if column is not None]
    gaps = {
        "missing_treatment": np.isnan(values[:, treatments]).any(axis=1),
        "stopped_arm": values[:, PROBABILITY] == 0,
        "missing_outcome": np.isnan(values[:, layout.outcomes]).any(axis=1),
    }
    if layout.modifiers:
        gaps["missing_modifier"] = np.isnan(values[:, layout.modifiers]).any(axis=1)
    return gaps


def _tally(counts: dict[str, int], name: str, count: int | np.integer) -> None:
    if count:
        counts[name] = counts.get(name, 0) + int(count)
