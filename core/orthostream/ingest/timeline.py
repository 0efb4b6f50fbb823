"""When a stream's events happened, hour by hour. It gives the log's first and latest time, misdated rows aside."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.data.misdating import HOUR, Traffic
from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.storage import stored

# A row of the table: the period's number, its events' first and last times, the same of its exposures, and
# how many exposures and other events it has.
PERIOD, FIRST, LAST, FIRST_EXPOSURE, LAST_EXPOSURE, EXPOSURES, OTHERS = range(7)
_MOST_PERIODS = 8_192  # beyond this they double in length
_RECENT, _DAY = 31, 86_400.0


@kernel(_nrt=False)
def _enter(table: Array, size: int, width: float, times: Array, exposed: Array) -> tuple[int, int]:
    """The rows entered, which are fewer than all if the table fills, and its new size."""
    known, its_period = 0, table[0, PERIOD]  # the place that the last search found
    for row, time in enumerate(times):
        if np.isnan(time):
            continue
        period = np.floor(time / width)
        at = int(min(max(known + period - its_period, 0), max(size - 1, 0)))  # right if none is skipped
        if not size or table[at, PERIOD] != period:
            at, high = 0, size
            while at < high:
                middle = (at + high) // 2
                at, high = (middle + 1, high) if table[middle, PERIOD] < period else (at, middle)
            if at == size or table[at, PERIOD] != period:
                if size == len(table):
                    return row, size
                for later in range(size, at, -1):
                    for column in range(table.shape[1]):
                        table[later, column] = table[later - 1, column]
                for column, value in enumerate((period, time, time, np.inf, -np.inf, 0.0, 0.0)):
                    table[at, column] = value
                size += 1
            known, its_period = at, period
        table[at, FIRST], table[at, LAST] = min(table[at, FIRST], time), max(table[at, LAST], time)
        table[at, EXPOSURES if exposed[row] else OTHERS] += 1
        if exposed[row]:
            table[at, FIRST_EXPOSURE] = min(table[at, FIRST_EXPOSURE], time)
            table[at, LAST_EXPOSURE] = max(table[at, LAST_EXPOSURE], time)
    return len(times), size


@stored("timeline")
@dataclass
class Timeline:
    """Times are None until there is an event to give them."""

    table: Array = field(default_factory=lambda: np.zeros((1, 7)))
    size: int = 0
    width: float = HOUR
    recent: Array = field(default_factory=lambda: np.zeros(0))  # the times of the last events to arrive
    opening: Array = field(default_factory=lambda: np.zeros(0))  # and of the first exposures
    steps_back: int = 0  # the events that came after one dated over an hour later

    def add(self, times: Array, exposed: Array) -> None:
        times, done = times.copy(), 0
        while done < len(times):
            entered, self.size = _enter(self.table, self.size, self.width, times[done:], exposed[done:])
            done += entered
            if done < len(times) and self.size < _MOST_PERIODS:
                self.table = with_room(self.table, self.size + 16)
            elif done < len(times):
                self._coarsen()
        self._note_order(times, exposed)

    def take_order(self, times: Array, exposed: Array) -> None:
        """Of a table's rows as they were read, when they were added in another."""
        self.recent, self.opening, self.steps_back = np.zeros(0), np.zeros(0), 0
        self._note_order(times, exposed)

    def _note_order(self, times: Array, exposed: Array) -> None:
        self.steps_back += int(np.count_nonzero(times[:-1] - times[1:] > HOUR))
        if len(times) and len(self.recent):
            self.steps_back += int(self.recent[-1] - times[0] > HOUR)
        if len(self.opening) < _RECENT:
            self.opening = np.r_[self.opening, times[exposed & ~np.isnan(times)][:_RECENT]][:_RECENT]
        if np.isnan(last := times[-_RECENT:]).any():
            last = times[~np.isnan(times)][-_RECENT:]
        self.recent = np.concatenate([self.recent, last])[-_RECENT:]

    def merge(self, other: "Timeline") -> None:
        width, tables = max(self.width, other.width), []
        for timeline in (self, other):
            tables.append(timeline.table[: timeline.size].copy())
            tables[-1][:, PERIOD] //= width / timeline.width
        if other.size:
            self._combine(np.concatenate(tables), width)
            self.opening = np.r_[self.opening, other.opening][:_RECENT]
            self.recent, self.steps_back = other.recent, self.steps_back + other.steps_back
        while self.size > _MOST_PERIODS:
            self._coarsen()

    def latest(self) -> float | None:
        return self._traffic().latest() if self.size else None

    def end(self) -> float | None:
        """The time up to which the log is complete, if no more of it is to come."""
        return self._traffic().end() if self.size else None

    def now(self) -> float | None:
        """The time of the events that are arriving."""
        latest = self.latest()
        return latest if latest is None or not len(self.recent) else min(latest, middle_of(self.recent))

    def last_in_order(self) -> float:
        """Where the events end, if they are in order of time but for later ones among them. Otherwise −∞."""
        if len(self.recent) < _RECENT:
            return -np.inf
        low, middle, high = np.quantile(self.recent, [1 / 4, 1 / 3, 1 / 2], method="lower").tolist()
        table = self.table[: self.size]
        nearby = table[(table[:, FIRST] > low) & (table[:, LAST] < high), EXPOSURES:].sum()
        is_in_order = nearby <= _RECENT and self.events_after(middle) < 2 * self.steps_back
        return middle if is_in_order else -np.inf

    def outrun_at(self, reached: float, arrived_last: float = 0) -> float:
        """The time that the events in order have `reached`, if a thin minority runs over a day past it. Otherwise ∞.

        That minority is more than could have been the last to arrive.
        """
        table = self.table[: self.size]
        if not (self.steps_back and table[-1, LAST] - _DAY > reached > -np.inf):
            return np.inf
        traffic = self._traffic()
        first, latest = traffic.earliest(), traffic.latest()
        table = table[table[:, LAST] <= latest]
        totals, after = (
            rows[:, EXPOSURES:].sum(axis=0) for rows in (table, table[table[:, FIRST] > reached])
        )
        is_thin = 2 * after.sum() * (reached - first) < (totals - after).sum() * (latest - reached)
        is_minority = after.sum() > _RECENT + arrived_last and (3 * after <= totals).all()
        return reached if is_thin and is_minority and latest - _DAY > reached else np.inf

    def enrolment(self) -> tuple[float, float] | None:
        """The times of the first and the latest exposure."""
        table = self.table[np.flatnonzero(self.table[: self.size, EXPOSURES])]
        if not len(table):
            return None
        exposures = Traffic(table[:, FIRST_EXPOSURE], table[:, LAST_EXPOSURE], table[:, [EXPOSURES]])
        return exposures.earliest(), exposures.latest()

    def start(self) -> float | None:
        """When exposures began in earnest. It is their `end`, or where they were outrun, with time run backwards."""
        table = self.table[np.flatnonzero(self.table[: self.size, EXPOSURES])[::-1]]
        if not len(table):
            return None
        table[:, [FIRST, LAST]], table[:, OTHERS] = -table[:, [LAST_EXPOSURE, FIRST_EXPOSURE]], 0
        backwards = Timeline(table, len(table), recent=-self.opening, steps_back=self.steps_back)
        traffic = backwards._traffic()
        start, first = traffic.end(), traffic.latest()
        # A soft launch is a trickle too, but seldom outlasts the rest of the test.
        start = first if first - start < start - traffic.earliest() else start
        return -min(start, backwards.outrun_at(backwards.last_in_order()))

    def share_after(self, time: float) -> float:
        return self.events_after(time) / max(self.events_after(-np.inf), 1)

    def pace_after(self, time: float) -> float:
        """As a share of the earlier pace. If rows were moved ahead, it is about the share that were."""
        traffic, table = self._traffic(), self.table[: self.size]
        first, latest = traffic.earliest(), traffic.latest()
        after = self.events_after(time)
        before, after = table[:, EXPOSURES:].sum() - after, after - self.events_after(latest)
        return float(after * (time - first) / max(before * max(latest - time, HOUR), 1))

    def events_after(self, time: float) -> int:
        table = self.table[: self.size]
        return int(table[table[:, FIRST] > time, EXPOSURES:].sum())

    def exposures_before_enrolment(self) -> int:
        table, enrolment = self.table[: self.size], self.enrolment()
        return int(table[table[:, LAST_EXPOSURE] < enrolment[0], EXPOSURES].sum()) if enrolment else 0

    def exposures_since(self, time: float) -> int:
        """Those of the period that `time` falls in are taken to be evenly spread."""
        table = self.table[np.flatnonzero(self.table[: self.size, LAST_EXPOSURE] >= time)]
        first, last = table[:, FIRST_EXPOSURE], table[:, LAST_EXPOSURE]
        shares = np.where(first >= time, 1, (last - time) / np.maximum(last - first, 1e-9))
        return round(float(shares @ table[:, EXPOSURES]))

    def _traffic(self) -> Traffic:
        table = self.table[: self.size]
        return Traffic(table[:, FIRST], table[:, LAST], table[:, EXPOSURES:])

    def _coarsen(self) -> None:
        table = self.table[: self.size]
        table[:, PERIOD] //= 2
        self._combine(table, 2 * self.width)

    def _combine(self, table: Array, width: float) -> None:
        """Take a table in which a period may have several rows."""
        table = table[table[:, PERIOD].argsort(kind="stable")]
        starts = np.unique(table[:, PERIOD], return_index=True)[1]
        merges = np.minimum, np.minimum, np.maximum, np.minimum, np.maximum, np.add, np.add
        merged = [merge.reduceat(column, starts) for merge, column in zip(merges, table.T, strict=True)]
        self.table, self.size, self.width = np.column_stack(merged), len(starts), width


def middle_of(times: Array) -> float:
    """The median, as one of the times themselves."""
    return float(np.sort(times)[len(times) // 2])
