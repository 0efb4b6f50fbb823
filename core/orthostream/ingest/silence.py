"""Whether a log's units fell silent: their outcomes, against those of earlier units at the same age.

Times alone cannot tell a test that was ramped down from a log that ended and is followed by misdated rows. But in
the first, the units already enrolled go on having outcomes, and in the second they do not. The evidence is the
very outcomes that unfinished windows would lack, so it is strong wherever those would bias an estimate.
"""

import math
from typing import Any

import numpy as np

from orthostream.numerics.arrays import Array

# What is counted in each period and arm. A delayed outcome comes a period's length or more after its exposure.
# A preceding one is dated before its exposure, and is counted in that exposure's period.
EXPOSURES, OUTCOMES, DELAYED, DELAYED_BY_EXPOSURE, PRECEDING = range(5)
_MINORITY, _ALL_BUT_FEW = 1 / 3, 0.9
_FALLEN, _STOPPED = 1 / 2, 1 / 10  # of an earlier pace
# Shares of the usual outcomes. Against all of them, these are the likelier under about a half, a fifth and 85%.
_SILENT, _SILENT_NEWCOMERS, _PART_OF_DAY = 1 / 4, 1 / 200, 0.7
_NONE, _LOUDER = 1 / 500, 2
_DIFFERENT = 2.5  # standard errors
_SOUND = 3 / 4  # of the expected outcomes
_DISPERSION_OF_DATES = 20
_CONVINCING, _STEP, _AS_LIKELY, _HEARD = 7.0, 4.0, 3.0, -1.0  # log likelihood ratios


class Silence:
    """Some outcomes' counts up to `end`. Times are in periods. A cut is the end of one, where the log may end."""

    def __init__(self, periods: Array, counts: Array, ages: Array, end: float, day: float) -> None:
        """`counts` are periods × arms × kinds, and `ages` are arms × the periods since exposure."""
        kept = (periods < end) & counts.any(axis=(1, 2))
        self._periods, self._counts = periods[kept], counts[kept]
        self._ahead = counts[periods + 1 > end, :, DELAYED].sum()  # a stream's events run ahead of its clock
        self._ages, self._end, self._day, self._week = ages, end, day, 7 * day
        self._is_dates = len(self._periods) > 1 and np.diff(self._periods).min() >= max(day - 1, 2)
        totals = self._counts.cumsum(axis=0)
        self._edges = np.column_stack([self._periods, np.minimum(self._periods + 1, end)]).ravel()
        self._totals = np.stack([totals - self._counts, totals], axis=1).reshape(-1, *totals.shape[1:])

    def start(self, must_stop: bool) -> float | None:
        """The first period that a silence could have begun in, if there is one. Too early a time is the safer."""
        cuts = self._falls(_STOPPED if must_stop else _FALLEN)
        if len(cuts):
            cuts = cuts[(cuts >= self._last_recovery(cuts[0])) & ~self._is_fading(cuts)]
        evidence = self._evidence(cuts, as_seasonal=False)
        chosen = np.flatnonzero(evidence > _CONVINCING)
        allowed = np.minimum(evidence[chosen], self._evidence(cuts[chosen], as_seasonal=True))
        if not (allowed > _CONVINCING).any():
            return None
        first = best = chosen[allowed.argmax()]
        while first and evidence[first - 1] > evidence[best] - _AS_LIKELY:
            first -= 1
        return float(cuts[first] - 1)

    def is_heard_after(self, cut: float) -> bool:
        """Whether the units exposed before it are seen to go on having outcomes."""
        return bool(self._by_group(np.array([cut]), False, _SILENT)[0].sum() < _HEARD)

    def has_stopped(self, cut: float) -> bool:
        """Whether outcomes stopped outright, as they do not on a holiday or as a campaign fades."""
        return bool(self._by_group(np.array([cut]), True, _NONE, _NONE).sum() > _CONVINCING)

    def is_felt_by_newcomers(self, cut: float) -> bool:
        """Whether the units exposed after it have outcomes, but as few, as at the end of a sale.

        The outcomes of a misdated unit move with it, and those of a misdated exposure precede it.
        """
        if self._surplus_preceding(self._periods[0], cut, self._end) > 0:
            return False
        cuts = np.array([cut])
        lacking, none = (self._by_group(cuts, False, _SILENT, left)[1].sum() for left in (_SILENT, _NONE))
        return bool(lacking > max(none, 0) + _AS_LIKELY)

    def follows_one_mailing(self, cut: float) -> bool:
        """Then all units reach an age at the same time of day, and a night would pass for a silence."""
        exposures = self._totals[..., EXPOSURES].sum(axis=1)
        first, last = np.interp(exposures[-1] * np.array([1 / 4, 3 / 4]), exposures, self._edges)
        is_over = self.exposed_by(cut) > _ALL_BUT_FEW * exposures[-1]
        return bool(is_over and last - first < min(self._day, self._ages.shape[1]) / 6)

    def shows_misdating(self, cut: float) -> bool:
        """Whether the exposures after it are dated after their own outcomes far more often than those before it."""
        span = max(self._day, (cut - self._periods[0]) / 4)
        return self._surplus_preceding(cut - span, cut, cut + span) > 3

    def differs_in_timing(self) -> bool:
        """Whether an arm's outcomes come sooner after exposure than the control's, or later."""
        ages = np.arange(self._ages.shape[1])
        reached = np.array([self._exposed(arm, self._end - ages) for arm in range(len(self._ages))])
        for arm in range(1, len(self._ages)):
            own, both = self._ages[arm], self._ages[arm] + self._ages[0]
            # The arm's share of the outcomes at each age, if its rate is a fixed multiple of the control's.
            units, others = reached[[arm, 0]] + 1e-9
            multiple = 1.0
            for _ in range(5):
                shares = multiple * units / (multiple * units + others)
                multiple *= (own.sum() + 0.5) / (both @ shares + 0.5)
                multiple /= (self._ages[0].sum() + 0.5) / (both @ (1 - shares) + 0.5)
            weights, ranks = both * shares * (1 - shares), both.cumsum() - both / 2
            ranks -= weights @ ranks / (weights.sum() + 1e-9)
            if abs(ranks @ (own - both * shares)) > _DIFFERENT * math.sqrt(weights @ ranks**2) + 1:
                return True
        return False

    def exposed_by(self, time: float) -> float:
        return float(self._by_arm(EXPOSURES, np.array([time])).sum())

    def lacks_part_of_last_day(self) -> bool:
        """In a log of dates, the last may have only begun."""
        if not self._is_dates:
            return False
        return bool(self._by_group(self._periods[-1:], False, _PART_OF_DAY)[0].sum() > _AS_LIKELY)

    def _surplus_preceding(self, *times: float) -> float:
        """In standard errors, the second span's preceding outcomes beyond twice the rate of the first."""
        (earlier, later), (usual, seen) = (
            np.diff(self._by_arm(kind, np.array(times)).sum(axis=0)) for kind in (EXPOSURES, PRECEDING)
        )
        most = 2 * (usual + 1) * later / max(earlier, 1)
        return float((seen - most) / math.sqrt(most + 1))

    def _last_recovery(self, since: float) -> float:
        """The last cut after which the units have more outcomes than others had at their age, as on a Monday."""
        cuts = self._periods[(self._periods >= since) & (self._periods + 1 < self._end)] + 1
        evidence = self._by_group(cuts, False, _LOUDER)[0].sum(axis=0) - self._ahead * math.log(_LOUDER)
        is_louder = evidence > _AS_LIKELY
        return float(cuts[is_louder].max(initial=-np.inf))

    def _is_fading(self, cuts: Array) -> Array:
        """Whether outcomes had already halved before each cut, and go on falling with no clear step at it."""
        edges = np.array(
            [self._by_arm(OUTCOMES, cuts + days * self._day).sum(axis=0) for days in range(-2, 2)]
        )
        earlier, before, after = np.diff(edges, axis=0)
        ends = self._periods + 1
        daily = (self._by_arm(OUTCOMES, ends) - self._by_arm(OUTCOMES, ends - self._day)).sum(axis=0)
        busiest = np.maximum.accumulate(daily)[ends.searchsorted(cuts)]
        odds = np.clip((before + 1) / (earlier + 1), _FALLEN, 1) * np.minimum(
            (self._end - cuts) / self._day, 1
        )
        step = after * math.log(_SILENT) + (before + after) * np.log((1 + odds) / (1 + _SILENT * odds))
        return np.asarray((before < _FALLEN * busiest) & (step < _STEP))

    def _falls(self, fallen: float) -> Array:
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
        paces = fallen * (before - day_before) / np.minimum(self._day, age)
        pace, after = paces.sum(axis=0), totals[:, OUTCOMES].sum() - before.sum(axis=0)
        has_fallen = after <= np.minimum(pace * left, _MINORITY * totals[:, OUTCOMES].sum())
        # Where exposures go on, a fall may be the end of a sale. Then the newcomers have outcomes too.
        of_enrolled = self._by_arm(DELAYED_BY_EXPOSURE, cuts) - self._by_arm(DELAYED, cuts)
        has_fallen &= ~still_enrols | (after - of_enrolled.sum(axis=0) <= _STOPPED / fallen * pace * left)
        # An arm that breaks must not pass for the end of the log, and any other shows that it is not.
        # But one that acts at once has no pace of the day before, if enrolment had stopped.
        paces = np.maximum(paces, fallen * (before - week_before) / np.minimum(self._week, age) / 2)
        most, days = np.vstack([paces, pace]) * np.minimum(self._day, left), day_after - before
        busiest = np.maximum.accumulate(np.vstack([days, days.sum(axis=0)])[:, ::-1], axis=1)[:, ::-1]
        return np.asarray(cuts[has_fallen & (busiest <= most + 3 * np.sqrt(most + 1)).all(axis=0)])

    def _evidence(self, cuts: Array, as_seasonal: bool) -> Array:
        """For each cut, the log likelihood ratio that outcomes stopped there."""
        enrolled, newcomers = self._by_group(cuts, as_seasonal, _SILENT)
        # Newcomers with no outcomes may be all that is misdated, if the others are still heard from.
        of_newcomers = np.maximum(newcomers.sum(axis=0), 0) * (enrolled.sum(axis=0) >= _HEARD)
        # An arm that acts at once has nothing to lack, and is no evidence against another's silence.
        return np.asarray(np.maximum(enrolled, 0).sum(axis=0) + of_newcomers)

    def _by_group(
        self, cuts: Array, as_seasonal: bool, silent: float, silent_newcomers: float = _SILENT_NEWCOMERS
    ) -> Array:
        ratios = np.zeros((2, len(self._ages), len(cuts)))
        if len(cuts) and len(self._periods):
            for arm in np.flatnonzero(self._ages.any(axis=1)).tolist():
                ratios[:, arm] = self._ratios(arm, cuts, as_seasonal, silent, silent_newcomers)
        return ratios

    def _ratios(
        self, arm: int, cuts: Array, as_seasonal: bool, silent: float, silent_newcomers: float
    ) -> Array:
        """An arm's evidence from the units exposed before each cut, and from the newcomers after it.

        Given how many outcomes come at each age, those of some of the units that reached it are binomial.
        """
        ages = np.flatnonzero(self._ages[arm])
        outcomes, reached = self._ages[arm, ages], np.maximum(self._exposed(arm, self._end - ages), 1)

        def ratio(units: Array, seen: Array, left: float, kind: int) -> Array:
            rates = outcomes / reached * (ages > 0 if kind == DELAYED else 1)
            usual = self._season(arm, kind, cuts, ages, rates)[:, None] if as_seasonal else 1
            shares = np.clip(units / reached, 0, 1)
            lacking = np.log((1 - shares + usual * shares) / (1 - shares + left * usual * shares))
            dispersion = self._dispersion(arm, kind, ages, rates)
            return np.asarray(lacking @ outcomes + seen * math.log(left)) / dispersion

        earlier = np.minimum(self._exposed(arm, cuts[:, None]), reached)
        seen = self._before(arm, DELAYED_BY_EXPOSURE, cuts) - self._before(arm, DELAYED, cuts)
        others = outcomes.sum() - self._before(arm, OUTCOMES, cuts) - seen
        return np.array(
            [
                ratio(earlier - self._exposed(arm, cuts[:, None] - ages), seen, silent, DELAYED),
                ratio(reached - earlier, others, silent_newcomers, OUTCOMES),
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
        dispersion = differences @ differences / (np.sum(expected[1:] * expected[:-1] / pairs) + 1)
        # A log of dates has so few cohorts that a silence itself would pass for dispersion.
        return float(np.clip(dispersion, 1, _DISPERSION_OF_DATES if self._is_dates else np.inf))

    def _exposed(self, arm: int, times: Array) -> Array:
        return self._before(arm, EXPOSURES, times)

    def _by_arm(self, kind: int, times: Array) -> Array:
        return np.array([self._before(arm, kind, times) for arm in range(len(self._ages))])

    def _before(self, arm: int, kind: int, times: Array) -> Any:
        return np.interp(times, self._edges, self._totals[:, arm, kind])
