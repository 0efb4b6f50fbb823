"""The compiled loop behind `UnitLedger`. It looks at one event at a time, so batching cannot matter.

An exposure takes effect on arrival. An outcome waits in a heap until the watermark (the stream's time less
the lateness) has passed it; by then every earlier exposure that is on time has arrived.
"""

from typing import Any, NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array, kernel

AGGREGATES = ("sum", "count", "max", "mean", "any")
SUM, COUNT, MAX, MEAN, ANY = range(5)

# The stream's time is the median of the latest times of this many units, so no few clocks can move it.
WITNESSES = 31

# A unit's row of `marks`, and its states. A waiting unit has had outcomes and no exposure.
STATE, ARM, IN_SEVERAL_ARMS = range(3)
NEW, WAITING, OPEN, CLOSED = range(4)
# A unit's row of `times`: its exposure (while waiting, its first outcome), and when it was last heard of.
# Until it closes, LAST is the time of its latest outcome that no exposure had preceded.
START, LAST = range(2)
# Where an event's values stand, or -1.
OUTCOMES_AT, TREATMENT_AT, ARM_AT, UNIT_AT, TIME_AT = range(5)
# A row of either heap. Held outcomes follow these with their values.
TIME, UNIT, VALUES = range(3)

COUNTERS = (
    "units",
    "several_arms",
    "outcome_events",
    "outcomes_outside_window",
    "outcomes_without_exposure",
    "late_outcomes",
    "late_exposures",
    "late_units",
)
UNITS, SEVERAL_ARMS, COUNTED, OUTSIDE, UNEXPOSED, LATE_OUTCOMES, LATE_EXPOSURES, LATE_UNITS = range(8)
# The used lengths of the growing arrays, and the next witness to replace.
ROWS, HELD, DEADLINES, NEXT_WITNESS = range(4)


class Books(NamedTuple):
    """What the loop reads and changes: a ledger's fields of the same names."""

    window: float
    lateness: float
    columns: Array
    aggregates: Array
    marks: Array
    times: Array
    row_of: Array
    rows: Array
    tallies: Array
    held: Array
    deadlines: Array
    witnesses: Array
    sizes: Array
    counters: Array


@kernel()
def _before(heap: Array, one: int, other: int) -> bool:
    if heap[one, TIME] != heap[other, TIME]:
        return heap[one, TIME] < heap[other, TIME]
    return heap[one, UNIT] < heap[other, UNIT]


@kernel()
def _swap(heap: Array, one: int, other: int) -> None:
    for column in range(heap.shape[1]):
        heap[one, column], heap[other, column] = heap[other, column], heap[one, column]


@kernel()
def _push(heap: Array, size: int) -> int:
    """Take in the entry written at `size`."""
    child = size
    while child and _before(heap, child, (child - 1) // 2):
        _swap(heap, child, (child - 1) // 2)
        child = (child - 1) // 2
    return size + 1


@kernel()
def _pop(heap: Array, size: int) -> int:
    """Move the earliest entry just past the end, and return that position, which is the new size."""
    size -= 1
    parent: Any = np.int64(0)  # for a literal 0, numba would compile the helpers a second time
    _swap(heap, parent, size)
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _before(heap, child + 1, child):
            child += 1
        if not _before(heap, child, parent):
            break
        _swap(heap, child, parent)
        parent = child
    return size


@kernel()
def _witness(witnesses: Array, sizes: Array, key: float, time: float) -> float:
    """Note an event and return the stream's time. The rows are units, their times, and those times sorted."""
    seat = 0
    while seat < WITNESSES and witnesses[0, seat] != key:
        seat += 1
    if seat == WITNESSES:
        seat = sizes[NEXT_WITNESS]
        sizes[NEXT_WITNESS] = (seat + 1) % WITNESSES
    rank = 0
    while witnesses[2, rank] != witnesses[1, seat]:
        rank += 1
    while rank + 1 < WITNESSES and witnesses[2, rank + 1] < time:
        witnesses[2, rank] = witnesses[2, rank + 1]
        rank += 1
    while rank and witnesses[2, rank - 1] > time:
        witnesses[2, rank] = witnesses[2, rank - 1]
        rank -= 1
    witnesses[0, seat], witnesses[1, seat], witnesses[2, rank] = key, time, time
    return witnesses[2, WITNESSES // 2]


@kernel()
def _aggregate(totals: Array, tallies: Array, aggregates: Array, values: Array) -> None:
    tallies[-1] += 1
    for outcome, how in enumerate(aggregates):
        value = values[outcome]
        if np.isnan(value):
            continue
        tallies[outcome] += 1
        if how == SUM:
            totals[outcome] += value
        elif how == COUNT:
            totals[outcome] += 1
        elif how == MEAN:
            totals[outcome] += (value - totals[outcome]) / tallies[outcome]
        elif how == ANY:
            totals[outcome] = 1 if value else totals[outcome]
        elif tallies[outcome] == 1 or value > totals[outcome]:
            totals[outcome] = value


@kernel()
def _expose(books: Books, event: Array, unit: int, time: float, now: float) -> bool:
    """Apply an exposure, and say whether it opened its unit."""
    mark, times, counters = books.marks[unit], books.times[unit], books.counters
    state = mark[STATE]
    arm = int(event[books.columns[ARM_AT]]) if books.columns[ARM_AT] >= 0 else 0
    if state == WAITING:
        mark[ARM] = arm
    elif arm != mark[ARM] and not mark[IN_SEVERAL_ARMS]:
        mark[IN_SEVERAL_ARMS] = 1
        counters[SEVERAL_ARMS] += 1
    if state != WAITING and time >= times[START]:
        return False
    if state == CLOSED or time + books.window < now - books.lateness:
        counters[LATE_EXPOSURES] += 1
        if state == WAITING:
            counters[LATE_UNITS] += 1
            mark[STATE], times[START], times[LAST] = CLOSED, time, now
        return False

    row, tallies = books.rows[books.row_of[unit]], books.tallies[books.row_of[unit]]
    # Only an exposure past the lateness can find that outcomes from after its own time went before it.
    claims = state == WAITING and time <= times[START] and times[LAST] <= time + books.window
    if claims:
        counters[UNEXPOSED] -= tallies[-1]
        counters[COUNTED] += tallies[-1]
        times[LAST] = -np.inf
    elif times[LAST] >= time:
        counters[LATE_OUTCOMES] += 1
    for column in range(len(event)):
        outcome = column - books.columns[OUTCOMES_AT]
        if not 0 <= outcome < len(books.aggregates):
            row[column] = event[column]
        elif state == WAITING and not claims:
            row[column], tallies[outcome] = 0, 0
    mark[STATE], mark[ARM], times[START] = OPEN, arm, time
    entry = books.sizes[DEADLINES]
    books.deadlines[entry, TIME], books.deadlines[entry, UNIT] = time, unit
    books.sizes[DEADLINES] = _push(books.deadlines, entry)
    counters[UNITS] += state == WAITING
    return state == WAITING


@kernel()
def _attribute(books: Books, outcome: Array) -> None:
    """Apply an outcome that the watermark has passed."""
    time, unit = outcome[TIME], int(outcome[UNIT])
    state, times, row = books.marks[unit, STATE], books.times[unit], books.row_of[unit]
    if state == WAITING:
        times[START] = min(times[START], time)
        fate = UNEXPOSED
    elif times[START] <= time <= times[START] + books.window:
        fate = COUNTED if state == OPEN else LATE_OUTCOMES
    else:
        fate = OUTSIDE
    books.counters[fate] += 1
    if state == WAITING or (state == OPEN and time < times[START]):
        times[LAST] = max(times[LAST], time)
    if fate == COUNTED or state == WAITING:
        totals = books.rows[row, books.columns[OUTCOMES_AT] :]
        _aggregate(totals, books.tallies[row], books.aggregates, outcome[VALUES:])


@kernel()
def advance(books: Books, events: Array, units: Array, exposed: Array, closed: Array) -> int:
    """Apply events, flagging first exposures in `exposed` and listing units in `closed`; return how many.

    Without events, time runs out: every held outcome is applied and every open unit closes.
    """
    marks, times, held, deadlines = books.marks, books.times, books.held, books.deadlines
    sizes, columns = books.sizes, books.columns
    closings = 0
    for index in range(max(len(events), 1)):
        watermark = np.inf
        if len(events):
            event, unit = events[index], units[index]
            time = event[columns[TIME_AT]] if columns[TIME_AT] >= 0 else 0.0
            now = _witness(books.witnesses, sizes, event[columns[UNIT_AT]], time)
            watermark = now - books.lateness
            if marks[unit, STATE] == NEW:
                marks[unit, STATE], books.row_of[unit] = WAITING, sizes[ROWS]
                times[unit, START], times[unit, LAST] = np.inf, -np.inf
                sizes[ROWS] += 1
            elif marks[unit, STATE] == CLOSED:
                times[unit, LAST] = max(times[unit, LAST], now)
            if not np.isnan(event[columns[TREATMENT_AT]]):
                exposed[index] = _expose(books, event, unit, time, now)
            entry, has_outcome = sizes[HELD], False
            held[entry, TIME], held[entry, UNIT] = time, unit
            for outcome in range(len(books.aggregates)):
                held[entry, VALUES + outcome] = event[columns[OUTCOMES_AT] + outcome]
                has_outcome |= not np.isnan(held[entry, VALUES + outcome])
            if has_outcome:
                sizes[HELD] = _push(held, entry)

        while sizes[HELD] and held[0, TIME] < watermark:
            sizes[HELD] = _pop(held, sizes[HELD])
            _attribute(books, held[sizes[HELD]])

        while sizes[DEADLINES] and (deadlines[0, TIME] + books.window < watermark or not len(events)):
            sizes[DEADLINES] = _pop(deadlines, sizes[DEADLINES])
            due = int(deadlines[sizes[DEADLINES], UNIT])
            if marks[due, STATE] == OPEN:  # an earlier exposure leaves the later one's entry behind
                marks[due, STATE], times[due, LAST] = CLOSED, times[due, START] + books.window
                closed[closings] = due
                closings += 1
    return closings
