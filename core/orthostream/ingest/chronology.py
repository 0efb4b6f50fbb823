"""How far a log has come in time, and where it ends. Its events' times and its units each have a say."""

import math
from dataclasses import dataclass, field

from orthostream.data.layout import Layout
from orthostream.ingest.follow_up import Ending
from orthostream.ingest.timeline import Timeline
from orthostream.ingest.units import UnitLedger


@dataclass(kw_only=True)
class Chronology:
    ledger: UnitLedger | None
    timeline: Timeline = field(default_factory=Timeline)
    until: float | None = None  # the time up to which the log is complete, once that is known
    fell_silent: bool = False  # whether the units did so, at `until`
    ending: Ending = field(default_factory=Ending)  # what else the default `until` was found to rest on

    def latest(self) -> float | None:
        """The time of the latest event, misdated ones aside."""
        return self._at_least_clock(self.timeline.latest())

    def end(self) -> float | None:
        """By the times alone. The clock has judged any jump past the log's end, but follows a trickle blindly."""
        latest = self.latest()
        return self.timeline.end() if self.ledger and latest == self.timeline.latest() else latest

    def find_until(self, layout: Layout, end: float | None = None, as_read: Timeline | None = None) -> None:
        """Set the default `until`: the log's `end`, or any earlier time at which its units fell silent.

        `as_read` is of the rows in their own order, if they were admitted in another.
        """
        self.until = end = self.end() if end is None else end
        if self.ledger and end is not None:
            self.ending = self.ledger.end(layout, end, self.outrun_at(as_read))
            self.until, self.fell_silent = self.ending.until, self.ending.until < end

    def now(self) -> float | None:
        """The stream's time: that of the events which are arriving."""
        return self._at_least_clock(self.timeline.now())

    def _at_least_clock(self, time: float | None) -> float | None:
        return max(time, self.ledger.clock.now) if time is not None and self.ledger else time

    def outrun_at(self, as_read: Timeline | None = None) -> float:
        """The time that the events reached in their order, if a minority is dated far past it."""
        ledger, timeline = self.ledger, as_read or self.timeline
        if ledger and math.isfinite(ledger.lateness):
            # Events that wait to move the clock, as on a Monday, are in turn. Not all of them have had a vote.
            return timeline.outrun_at(ledger.hold.reached, 2 * ledger.clock.votes)
        return timeline.outrun_at(timeline.last_in_order())

    def reached(self, ordered: bool) -> float | None:
        """The time up to which the test is known to have run."""
        latest = self.latest()
        if latest is None or self.until not in (None, latest):
            return self.until
        if self.ledger is None:
            return min(self.timeline.end() or latest, self.outrun_at())
        return min(latest, self.ledger.hold.at, self.outrun_at()) if ordered else latest

    def duration(self, ordered: bool) -> float | None:
        """The seconds from the first exposure to the latest event, with any that may be misdated set aside."""
        start, end = self.timeline.start(), self.reached(ordered)
        return None if start is None or end is None else max(end - start, 0)
