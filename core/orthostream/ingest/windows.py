"""The compiled loop behind `UnitLedger`. It looks at one event at a time, so batching cannot matter.

An exposure takes effect on arrival. So does an outcome whose fate nothing on time can change. Any other waits
in a heap until the watermark (the stream's time less the lateness) has passed it. Outcomes and stages take their
turns in order of time, so a unit that passes a stage has exactly the totals of the time up to it.
"""

import numpy as np

from orthostream.ingest import follow_up
from orthostream.ingest.books import (
    ANY,
    ARM_AT,
    COUNT,
    COUNTED,
    JUST_BEFORE,
    JUST_BEFORE_SECONDS,
    LATE_EXPOSURES,
    LATE_OUTCOMES,
    LATE_UNITS,
    MAX,
    MEAN,
    OUTCOMES_AT,
    OUTSIDE,
    ROUNDED,
    SEVERAL_ARMS,
    SUM,
    TIME_AT,
    TREATMENT_AT,
    UNEXPOSED,
    UNITS,
    Books,
    Passages,
)
from orthostream.ingest.heap import TIME, UNIT, pop, push
from orthostream.ingest.unit_arrays import (
    ARM,
    CLOSED,
    COLUMN,
    DEADLINES,
    EVENTS,
    HELD,
    IN_SEVERAL_ARMS,
    JOINED,
    LAST,
    LISTED,
    NEW,
    NEWEST,
    OLDER,
    OPEN,
    OWNER,
    ROWS,
    STAGE,
    START,
    STATE,
    VALUE,
    VALUES,
    WAITING,
)
from orthostream.numerics.arrays import Array, kernel

_ROUND_SECONDS = 1_800.0


@kernel(_nrt=False)
def _deadline(books: Books, start: float, stage: int) -> float:
    return start + books.ends[stage] - (0.0 if stage else books.lead)


@kernel(_nrt=False)
def _await_stage(books: Books, unit: int) -> None:
    entry = books.sizes[DEADLINES]
    books.deadlines[entry, TIME] = _deadline(books, books.times[unit, START], books.marks[unit, STAGE])
    books.deadlines[entry, UNIT] = unit
    books.sizes[DEADLINES] = push(books.deadlines, entry)


@kernel(_nrt=False, inline="always")
def _aggregate(books: Books, unit: int, column: int, value: float) -> None:
    row, at, how = books.row_of[unit], books.columns[OUTCOMES_AT] + column, books.aggregates[column]
    books.tallies[row, column] += 1
    total, count = books.rows[row, at], books.tallies[row, column]
    if how == SUM:
        total += value
    elif how == COUNT:
        total += 1
    elif how == MEAN:
        total += (value - total) / count
    elif how == ANY:
        total = 1.0 if value else total
    elif count == 1 or (value > total if how == MAX else value < total):
        total = value
    books.rows[row, at] = total
    if books.lists[column]:
        entry = books.listed[books.sizes[LISTED]]
        entry[OWNER], entry[COLUMN], entry[VALUE] = unit, column, value
        books.sizes[LISTED] += 1
        entry[OLDER], books.tallies[row, NEWEST] = books.tallies[row, NEWEST], books.sizes[LISTED]


@kernel(_nrt=False)
def _note_before(counters: Array, time: float, start: float) -> None:
    if start - JUST_BEFORE_SECONDS <= time < start:
        counters[JUST_BEFORE] += 1
        counters[ROUNDED] += time % _ROUND_SECONDS == 0 and start % _ROUND_SECONDS != 0


@kernel(_nrt=False, inline="always")
def _follow(books: Books, unit: int, time: float, which: int) -> None:
    """Write a row of `seen`, for the follow-up."""
    start, at = books.times[unit, START], books.seen_size[0]
    age = 0.0 if np.isnan(time) else time - start
    if which and books.marks[unit, STATE] >= OPEN and age <= books.followed_for:
        books.seen[at, follow_up.ARM], books.seen[at, follow_up.WHICH] = books.marks[unit, ARM], which
        books.seen[at, follow_up.EXPOSED_AT], books.seen[at, follow_up.OUTCOME_AT] = start, time
        books.seen_size[0] += 1


@kernel(_nrt=False, inline="always")
def _series_of(books: Books, values: Array) -> int:
    bits = 0
    for column in range(len(books.series)):
        bits |= (abs(values[column]) > 0) << books.series[column]
    return bits


@kernel(_nrt=False, inline="always")
def _attribute(books: Books, unit: int, time: float, values: Array) -> None:
    """Apply an outcome event to each column whose window holds it."""
    state, start = books.marks[unit, STATE], books.times[unit, START]
    fate = UNEXPOSED if state <= WAITING else OUTSIDE
    series = _series_of(books, values)
    _follow(books, unit, time, series)
    if state == WAITING:
        books.times[unit, START] = min(start, time)
        books.tallies[books.row_of[unit], EVENTS] += 1
    elif state != NEW and time < start:
        _note_before(books.counters, time, start)
    if state == WAITING or (state == OPEN and time < start):
        books.times[unit, LAST] = max(books.times[unit, LAST], time)
    for column in range(len(books.aggregates) if state != NEW else 0):
        if np.isnan(values[column]):
            continue
        if state != WAITING:
            if not start + books.windows[column, 0] <= time <= start + books.windows[column, 1]:
                continue
            if state == CLOSED or books.final_stages[column] < books.marks[unit, STAGE]:
                fate = LATE_OUTCOMES
                continue
            fate = fate if fate == LATE_OUTCOMES else COUNTED
        _aggregate(books, unit, column, values[column])
    books.counters[fate] += 1
    if fate == LATE_OUTCOMES and series:
        books.lost[books.marks[unit, ARM]] += 1


@kernel(_nrt=False)
def _claim(books: Books, unit: int, time: float) -> None:
    """Give a first exposure the outcomes that were merged while it was awaited, where they all fall in its window."""
    row, counters = books.row_of[unit], books.counters
    first, last, tallies = books.times[unit, START], books.times[unit, LAST], books.tallies[row]
    fate = OUTSIDE
    for column in range(len(books.aggregates)):
        opens, closes = time + books.windows[column, 0], time + books.windows[column, 1]
        if not tallies[column]:
            continue
        if opens <= first and last <= closes:
            fate = fate if fate == LATE_OUTCOMES else COUNTED
            continue
        if last >= opens and first <= closes:  # some do and some do not, and they cannot be parted
            fate = LATE_OUTCOMES
        books.rows[row, books.columns[OUTCOMES_AT] + column], tallies[column] = 0, 0
        place = tallies[NEWEST]
        while place:
            if books.listed[place - 1, COLUMN] == column:
                books.listed[place - 1, COLUMN] = -1
            place = int(books.listed[place - 1, OLDER])
    counters[UNEXPOSED] -= tallies[EVENTS]
    counters[fate] += 1 if fate == LATE_OUTCOMES else tallies[EVENTS]
    counters[OUTSIDE] += tallies[EVENTS] - 1 if fate == LATE_OUTCOMES else 0
    _note_before(counters, last, time)
    books.times[unit, LAST] = last if last < time else -np.inf


@kernel(_nrt=False)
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
    stage = mark[STAGE]
    while stage < len(books.ends) and _deadline(books, time, stage) < now - books.lateness:
        stage += 1
    if state == CLOSED or stage > books.first_final:
        counters[LATE_EXPOSURES] += 1
        if state != WAITING:
            return False
        if stage == len(books.ends):
            counters[LATE_UNITS] += 1
            mark[STATE], times[START], times[LAST] = CLOSED, time, now
            _follow(books, unit, np.nan, 1)
            return False

    if state == WAITING:
        _claim(books, unit, time)
        mark[JOINED] = stage
        counters[UNITS] += 1
    elif times[LAST] >= time:
        counters[LATE_OUTCOMES] += 1
    row = books.rows[books.row_of[unit]]
    for column in range(len(event)):
        if not 0 <= column - books.columns[OUTCOMES_AT] < len(books.aggregates):
            row[column] = event[column]
    for missed in range(mark[STAGE], stage):
        books.passed[missed] += 1
    _follow(books, unit, np.nan, -1)  # any later exposure that this one replaces
    mark[STATE], mark[ARM], mark[STAGE], times[START] = OPEN, arm, stage, time
    _follow(books, unit, np.nan, 1)
    if state == WAITING and times[LAST] > -np.inf:  # the last of the outcomes that preceded it
        _follow(books, unit, times[LAST], 1)
    if books.lateness < np.inf:
        _await_stage(books, unit)
    return state == WAITING


@kernel(_nrt=False)
def _take_outcome(books: Books, values: Array, unit: int, time: float, now: float) -> None:
    state, start = books.marks[unit, STATE], books.times[unit, START]
    in_turn = state == OPEN and start <= time <= start + books.ends[books.marks[unit, STAGE]]
    # An earlier exposure may yet move the windows back as far as the watermark.
    settled = start < now - books.lateness or time < max(now, start) - books.lateness + books.nearest_edge
    if state == CLOSED or (in_turn and settled):
        _attribute(books, unit, time, values)
        return
    entry = books.sizes[HELD]
    books.held[entry, TIME], books.held[entry, UNIT] = time, unit
    for column in range(len(values)):
        books.held[entry, VALUES + column] = values[column]
    books.sizes[HELD] = push(books.held, entry)


@kernel(_nrt=False)
def _pass_stage(books: Books, unit: int, passages: Passages, at: int) -> None:
    mark, times, row = books.marks[unit], books.times[unit], books.row_of[unit]
    for column in range(books.rows.shape[1]):
        passages.rows[at, column] = books.rows[row, column]
    for column in range(books.tallies.shape[1]):
        passages.tallies[at, column] = books.tallies[row, column]
    for column in range(len(mark)):
        passages.marks[at, column] = mark[column]
    passages.times[at, START], passages.times[at, LAST] = times[START], times[LAST]
    books.passed[mark[STAGE]] += 1
    mark[STAGE] += 1
    if mark[STAGE] < len(books.ends):
        _await_stage(books, unit)
    else:
        mark[STATE], times[LAST] = CLOSED, times[START] + books.ends[-1]


@kernel(_nrt=False)
def advance(
    books: Books, now: float, events: Array, units: Array, nows: Array, exposed: Array, passages: Passages
) -> tuple[int, int]:
    """Catch up with `now`, and then apply events, flagging first exposures in `exposed`.

    Returns the numbers of events applied and of passages. If those fill their arrays, there may be more to do.
    """
    marks, times, held, deadlines = books.marks, books.times, books.held, books.deadlines
    sizes, columns, count = books.sizes, books.columns, 0
    for index in range(len(events) + 1):
        while True:
            outcome_at = held[0, TIME] if sizes[HELD] else np.inf
            stage_at = deadlines[0, TIME] if sizes[DEADLINES] else np.inf
            if not min(outcome_at, stage_at) < now - books.lateness:
                break
            if outcome_at <= stage_at:
                sizes[HELD] = pop(held, sizes[HELD])
                _attribute(books, int(held[sizes[HELD], UNIT]), outcome_at, held[sizes[HELD], VALUES:])
                continue
            if count == len(passages.rows):
                return index, count
            sizes[DEADLINES] = pop(deadlines, sizes[DEADLINES])
            due = int(deadlines[sizes[DEADLINES], UNIT])
            # An earlier exposure leaves the later one's entry behind.
            if marks[due, STATE] == OPEN and stage_at == _deadline(
                books, times[due, START], marks[due, STAGE]
            ):
                _pass_stage(books, due, passages, count)
                count += 1
        if index == len(events):
            break

        event, unit, now = events[index], units[index], nows[index]
        time = event[columns[TIME_AT]] if columns[TIME_AT] >= 0 else 0.0
        if marks[unit, STATE] == NEW:
            marks[unit, STATE], books.row_of[unit] = WAITING, sizes[ROWS]
            times[unit, START], times[unit, LAST] = np.inf, -np.inf
            sizes[ROWS] += 1
        elif marks[unit, STATE] == CLOSED:
            times[unit, LAST] = max(times[unit, LAST], now)
        if not np.isnan(event[columns[TREATMENT_AT]]):
            exposed[index] = _expose(books, event, unit, time, now)
        values = event[columns[OUTCOMES_AT] : columns[OUTCOMES_AT] + len(books.aggregates)]
        for value in values:
            if not np.isnan(value) and books.lateness < np.inf:
                _take_outcome(books, values, unit, time, now)
                break
    return len(events), count


@kernel(_nrt=False)
def find_stages(books: Books, outcomes: Array, stages: Array) -> None:
    """For each held outcome, the first stage that it must be applied before."""
    for index in range(len(outcomes)):
        start, stage = books.times[int(outcomes[index, UNIT]), START], 0
        while stage + 1 < len(books.ends) and outcomes[index, TIME] > start + books.ends[stage]:
            stage += 1
        stages[index] = stage


@kernel(_nrt=False)
def attribute_all(books: Books, outcomes: Array, chosen: Array) -> None:
    for index in chosen:
        _attribute(books, int(outcomes[index, UNIT]), outcomes[index, TIME], outcomes[index, VALUES:])


@kernel(_nrt=False)
def follow_all(books: Books, outcomes: Array, until: float) -> None:
    for index in range(len(outcomes)):
        if outcomes[index, TIME] <= until:
            which = _series_of(books, outcomes[index, VALUES:])
            _follow(books, int(outcomes[index, UNIT]), outcomes[index, TIME], which)


@kernel(_nrt=False)
def set_aside(columns: Array, events: Array, units: Array, chosen: Array, outcomes: Array) -> None:
    """Write the chosen events as rows of `held`."""
    for at, index in enumerate(chosen):
        outcomes[at, UNIT] = units[index]
        outcomes[at, TIME] = events[index, columns[TIME_AT]] if columns[TIME_AT] >= 0 else 0.0
        for column in range(outcomes.shape[1] - VALUES):
            outcomes[at, VALUES + column] = events[index, columns[OUTCOMES_AT] + column]
