"""Whether a log's units were still being observed: their outcomes, against those of earlier units at the same age.

Times alone cannot tell a test that was ramped down from a log that ended and is followed by misdated rows. But in
the first, the units already enrolled go on having outcomes, and in the second they fall silent. The evidence is the
very outcomes that unfinished windows would lack, so it is strong wherever those would bias an estimate.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.storage import stored

# A row of `seen`: a unit's arm and exposure, and the time of its outcome. Without one, it counts the exposure.
ARM, EXPOSED_AT, OUTCOME_AT, COUNT = range(4)
# What is counted in each period and arm. A delayed outcome comes a period's length or more after its exposure.
EXPOSURES, OUTCOMES, DELAYED, DELAYED_BY_EXPOSURE = range(4)
_DAY, _WEEK = 86_400.0, 7 * 86_400.0
_BATCH = 2_048
_MINORITY = 1 / 3
_FALLEN, _FALLEN_ALONE = (
    1 / 2,
    1 / 10,
)  # of the outcomes' pace, when the exposures' falls too, and when it does not
_SILENT = 1 / 4  # of the usual outcomes. Against all of them, this is the likelier under about a half.
_SILENT_NEWCOMERS = 1 / 200  # they may be another kind of user, so theirs must be under about a fifth
_SOUND = 3 / 4
_CONVINCING, _AS_LIKELY = 7.0, 3.0  # log likelihood ratios


@kernel(_nrt=False, inline="always")
def _row_of(periods: Array, period: float) -> int:
    middle = len(periods) // 2
    at = int(min(max(middle + period - periods[middle], 0), len(periods) - 1))  # right if none is skipped
    if periods[at] != period:
        at = min(int(np.searchsorted(periods, period)), len(periods) - 1)
    return at if periods[at] == period else -1


@kernel(_nrt=False)
def _tally(periods: Array, counts: Array, ages: Array, width: float, seen: Array) -> int:
    """Count the rows whose periods are known, and move the others to the front. Returns how many those are."""
    left = 0
    for index in range(len(seen)):
        arm, start, time = int(seen[index, ARM]), seen[index, EXPOSED_AT], seen[index, OUTCOME_AT]
        first = np.floor(start / width)
        own = first if np.isnan(time) else np.floor(time / width)
        cohort, row = _row_of(periods, first), _row_of(periods, own)
        if cohort < 0 or row < 0:
            for column in range(seen.shape[1]):
                seen[left, column] = seen[index, column]
            left += 1
            continue
        if np.isnan(time):
            counts[row, arm, EXPOSURES] += int(seen[index, COUNT])
            continue
        counts[row, arm, OUTCOMES] += 1
        if time - start < width:
            ages[arm, 0] += 1
        else:
            counts[row, arm, DELAYED] += 1
            counts[cohort, arm, DELAYED_BY_EXPOSURE] += 1
            ages[arm, int(own - first)] += 1
    return left


@stored("follow_up")
@dataclass
class FollowUp:
    """Counts of the exposures, and of the outcomes within `window` of them."""

    window: float
    width: float
    periods: Array  # the numbers of those with events, in order
    counts: Array  # periods × arms × kinds
    ages: Array  # arms × the periods since exposure: the outcomes, with all that are not delayed at 0
    seen: Array = field(default_factory=lambda: np.zeros((1, 4)))  # the ledger writes these, to be counted
    size: Array = field(default_factory=lambda: np.zeros(1, np.int64))  # of `seen`

    @classmethod
    def start(cls, window: float, arms: int) -> "FollowUp":
        width = max(min(max(window / 8, 300), 3_600), window / 720)
        ages = np.zeros((arms, int(window / width) + 3), np.int64)
        return cls(window, width, np.zeros(1), np.zeros((1, arms, 4), np.int64), ages)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.periods, self.counts, self.ages, self.seen))

    def make_room(self, rows: int) -> None:
        if self.size[0] >= _BATCH:
            self._count_seen()
        self.seen = with_room(self.seen, self.size[0] + rows)

    def merge(self, other: "FollowUp") -> None:
        other._count_seen()
        self._cover(other.periods)
        self.counts[self.periods.searchsorted(other.periods)] += other.counts
        self.ages += other.ages

    def break_off(self, end: float) -> float | None:
        """The time after which a log that reaches `end` was no longer observed, if there is one."""
        self._count_seen()
        log = _Log(self, end / self.width)
        cuts = log.falls()
        evidence = log.evidence(cuts, as_seasonal=False)
        chosen = np.flatnonzero(evidence > _CONVINCING)
        allowed = np.minimum(evidence[chosen], log.evidence(cuts[chosen], as_seasonal=True))
        if not (allowed > _CONVINCING).any():
            return None
        # Too early a time only leaves a few units out, so this is the start of the first period that it could be in.
        first = best = chosen[allowed.argmax()]
        while first and evidence[first - 1] > evidence[best] - _AS_LIKELY:
            first -= 1
        return float(cuts[first] - 1) * self.width

    def _count_seen(self) -> None:
        left = int(self.size[0])
        while left := _tally(self.periods, self.counts, self.ages, self.width, self.seen[:left]):
            times = self.seen[: left : 1 + left // _BATCH, [EXPOSED_AT, OUTCOME_AT]]  # most are in a sample
            self._cover(np.floor(times[~np.isnan(times)] / self.width))
        self.seen, self.size[0] = np.zeros((1, 4)), 0

    def _cover(self, periods: Array) -> None:
        periods = np.union1d(self.periods, periods)
        counts = np.zeros((len(periods), *self.counts.shape[1:]), np.int64)
        counts[periods.searchsorted(self.periods)] = self.counts
        self.periods, self.counts = periods, counts


class _Log:
    """The counts up to `end`. Times are in periods, and a cut is the end of one, at which the log may have ended."""

    def __init__(self, follow_up: FollowUp, end: float) -> None:
        kept = (follow_up.periods <= end) & follow_up.counts.any(axis=(1, 2))
        self._periods, self._counts = follow_up.periods[kept], follow_up.counts[kept]
        self._ages, self._end = follow_up.ages, end
        self._day, self._week = _DAY / follow_up.width, _WEEK / follow_up.width
        totals = self._counts.cumsum(axis=0)
        self._edges = np.column_stack([self._periods, np.minimum(self._periods + 1, end)]).ravel()
        self._totals = np.stack([totals - self._counts, totals], axis=1).reshape(-1, *totals.shape[1:])

    def falls(self) -> Array:
        """The cuts after which outcomes are a minority, and never again have a day at their pace, in any arm."""
        cuts = self._periods[self._periods + 1 < self._end] + 1
        if not len(cuts):
            return cuts
        age, left, totals = cuts - self._periods[0], self._end - cuts, self._totals[-1]
        enrolled = self._by_arm(EXPOSURES, cuts).sum(axis=0)
        still_enrols = (totals[:, EXPOSURES].sum() - enrolled) / left > _FALLEN * enrolled / age
        week_before, day_before, before, day_after = (
            self._by_arm(OUTCOMES, cuts + shift) for shift in (-self._week, -self._day, 0, self._day)
        )
        fallen = np.where(still_enrols, _FALLEN_ALONE, _FALLEN)
        paces = fallen * (before - day_before) / np.minimum(self._day, age)
        pace, after = paces.sum(axis=0), totals[:, OUTCOMES].sum() - before.sum(axis=0)
        has_fallen = after <= np.minimum(pace * left, _MINORITY * totals[:, OUTCOMES].sum())
        # An arm that breaks must not pass for the end of the log, and any other shows that it is not.
        # But one that acts at once has no pace of the day before, if enrolment had stopped.
        paces = np.maximum(paces, fallen * (before - week_before) / np.minimum(self._week, age) / 2)
        most, days = np.vstack([paces, pace]) * np.minimum(self._day, left), day_after - before
        busiest = np.maximum.accumulate(np.vstack([days, days.sum(axis=0)])[:, ::-1], axis=1)[:, ::-1]
        return np.asarray(cuts[has_fallen & (busiest <= most + 3 * np.sqrt(most + 1)).all(axis=0)])

    def evidence(self, cuts: Array, as_seasonal: bool) -> Array:
        """For each cut, the log likelihood ratio that outcomes stopped there."""
        arms = np.flatnonzero(self._ages.any(axis=1)).tolist()
        if not (arms and len(cuts)):
            return np.zeros(len(cuts))
        enrolled, newcomers = np.stack([self._ratios(arm, cuts, as_seasonal) for arm in arms], axis=1)
        # An arm that acts at once has nothing to lack, and is no evidence against another's silence.
        # Newcomers with no outcomes may be all that is misdated, if the others are still heard from.
        is_heard = enrolled.sum(axis=0) < -1
        return np.asarray(
            np.maximum(enrolled, 0).sum(axis=0) + ~is_heard * np.maximum(newcomers.sum(axis=0), 0)
        )

    def _ratios(self, arm: int, cuts: Array, as_seasonal: bool) -> Array:
        """An arm's evidence from the units exposed before each cut, and from the newcomers after it.

        Given how many outcomes come at each age, those of some of the units that reached it are binomial.
        """
        ages = np.flatnonzero(self._ages[arm])
        outcomes, reached = self._ages[arm, ages], np.maximum(self._exposed(arm, self._end - ages), 1)

        def ratio(units: Array, seen: Array, silent: float, kind: int) -> Array:
            rates = outcomes / reached * (ages > 0 if kind == DELAYED else 1)
            usual = self._season(arm, kind, cuts, ages, rates)[:, None] if as_seasonal else 1
            shares = np.clip(units / reached, 0, 1)
            lacking = np.log((1 - shares + usual * shares) / (1 - shares + silent * usual * shares))
            return np.asarray(lacking @ outcomes + seen * math.log(silent)) / self._dispersion(
                arm, kind, ages, rates
            )

        earlier = np.minimum(self._exposed(arm, cuts[:, None]), reached)
        seen = self._before(arm, DELAYED_BY_EXPOSURE, cuts) - self._before(arm, DELAYED, cuts)
        others = outcomes.sum() - self._before(arm, OUTCOMES, cuts) - seen
        return np.array(
            [
                ratio(earlier - self._exposed(arm, cuts[:, None] - ages), seen, _SILENT, DELAYED),
                ratio(reached - earlier, others, _SILENT_NEWCOMERS, OUTCOMES),
            ]
        )

    def _season(self, arm: int, kind: int, cuts: Array, ages: Array, rates: Array) -> Array:
        """The share of their expected outcomes that the hours after each cut have on other days and weeks, up to 1."""

        def share(starts: Array, ends: Array, doubt: int = 1) -> Array:
            edges = np.minimum([starts, ends], self._end)
            seen = np.diff(self._before(arm, kind, edges), axis=0)[0]
            expected = np.diff(self._exposed(arm, edges[..., None] - ages) @ rates, axis=0)[0]
            return np.asarray((seen + doubt * (np.sqrt(seen) + 1)) / (expected + 1))

        most_come_within = rates @ ages**2 / (rates @ ages + 1e-9) if kind == DELAYED else self._day
        length = np.minimum(self._end - cuts, most_come_within)
        starts = [cuts - cycle * np.ceil(length / cycle) for cycle in (self._day, self._week)]
        shares = [share(start, start + length) for start in starts]
        # A first weekend shows itself by the second, if the log is sound in between.
        is_sound = share(cuts + self._week / 2, cuts + self._week, doubt=0) > _SOUND
        shares.append(np.where(is_sound, share(cuts + self._week, cuts + self._week + length), 1))
        return np.asarray(np.min(shares, axis=0).clip(max=1))

    def _dispersion(self, arm: int, kind: int, ages: Array, rates: Array) -> float:
        """How much more than by Poisson's law neighbouring cohorts differ, as when some units have many outcomes."""
        cohorts = np.flatnonzero(self._counts[:, arm, EXPOSURES])
        counts, reached = self._counts[cohorts, arm].T, ages.searchsorted(self._end - self._periods[cohorts])
        seen = counts[DELAYED_BY_EXPOSURE] + counts[kind] - counts[DELAYED]
        expected = counts[EXPOSURES] * np.r_[0, rates.cumsum()][reached]
        pairs = expected[1:] + expected[:-1] + 1e-9
        differences = (seen[1:] * expected[:-1] - seen[:-1] * expected[1:]) / pairs
        return max(float(differences @ differences / (np.sum(expected[1:] * expected[:-1] / pairs) + 1)), 1.0)

    def _exposed(self, arm: int, times: Array) -> Array:
        return self._before(arm, EXPOSURES, times)

    def _by_arm(self, kind: int, times: Array) -> Array:
        return np.array([self._before(arm, kind, times) for arm in range(len(self._ages))])

    def _before(self, arm: int, kind: int, times: Array) -> Any:
        return np.interp(times, self._edges, self._totals[:, arm, kind])
