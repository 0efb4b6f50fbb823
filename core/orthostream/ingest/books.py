"""What a ledger hands to the compiled loop in `windows`, and what it gets back."""

from typing import NamedTuple

from orthostream.numerics.arrays import Array

AGGREGATES = ("sum", "count", "max", "mean", "any", "min")
SUM, COUNT, MAX, MEAN, ANY, MIN = range(6)

# Where an event's values stand, or -1.
OUTCOMES_AT, TREATMENT_AT, ARM_AT, UNIT_AT, TIME_AT = range(5)

COUNTERS = (
    "units",
    "several_arms",
    "outcome_events",
    "outcomes_outside_window",
    "outcomes_without_exposure",
    "late_outcomes",
    "late_exposures",
    "late_units",
    "outcomes_just_before_exposure",
    "outcomes_with_rounded_times",  # of those, the ones on the hour or half hour, unlike their exposure
)
UNITS, SEVERAL_ARMS, COUNTED, OUTSIDE, UNEXPOSED, LATE_OUTCOMES, LATE_EXPOSURES, LATE_UNITS = range(8)
JUST_BEFORE, ROUNDED = range(8, 10)
JUST_BEFORE_SECONDS = 86_400.0


class Books(NamedTuple):
    """What the loop reads and changes. From `lateness` on they are a ledger's fields of the same names."""

    ends: Array
    lead: float
    windows: Array
    nearest_edge: float
    final_stages: Array
    first_final: int
    followed_for: float  # after exposure; below 0 if nothing is to be written to `seen`
    series: Array
    lost: Array
    seen: Array
    seen_size: Array
    lateness: float
    columns: Array
    aggregates: Array
    lists: Array
    marks: Array
    times: Array
    row_of: Array
    rows: Array
    tallies: Array
    listed: Array
    held: Array
    deadlines: Array
    sizes: Array
    counters: Array
    passed: Array


class Passages(NamedTuple):
    """Units as they stood when they passed a stage."""

    rows: Array
    tallies: Array
    marks: Array
    times: Array
