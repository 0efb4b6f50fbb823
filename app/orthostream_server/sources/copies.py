"""Which of a file's events repeat those of one earlier batch, where no ids tell.

Two events of one user, name and time, and alike in their other fields, are twins. Most twins are one event
sent twice. But a user may do a thing twice in a day, so where times are coarse it takes more to be sure: that
one file goes on where the other is cut, or that they share far more twins than each has within itself.
"""

from enum import IntEnum
from functools import reduce
from itertools import product

import numpy as np
from numpy.typing import NDArray

from orthostream_server.sources.chance import Ticks, expected_twins, poisson_tail, rare_twins_tail
from orthostream_server.sources.prints import DAY, UNDATED, Prints
from orthostream_server.uploads.fingerprints import Hashes, among, mixed

Flags = NDArray[np.bool_]
Fates = NDArray[np.uint8]

_SECOND, _MINUTE = 1_000, 60_000
_ZONE_STEP, _WIDEST_ZONE = 15 * _MINUTE, 14 * 60 * _MINUTE
_ZONE_SAMPLE = 2_000  # events that are tried in each zone
TELLING_EVENTS = 16  # fewer may agree, or all fall on whole minutes, by chance
_SURE, _SUSPECT = 1e-4, 1e-3  # the probability of such a likeness between unrelated files
_SUSPECT_FEW = 0.03  # higher, since an overlap of a few rows gives no stronger sign
_SUSPECT_SCORE = 3  # in standard errors
_FEW_BY_CHANCE, _SOME_BY_CHANCE = 0.1, 0.5  # twins expected of unrelated files
_COMMON_NAME = 50  # events. Fewer may well lack twins, and differ in their values, by chance.
_FEW_EDITS, _EDITED_SHARE = 3, 0.05


class Fate(IntEnum):
    NEW = 0
    ALIKE = 1  # new, though it has a twin, since users often do a thing twice
    DOUBTFUL = 2
    HAD = 3
    EDITED = 4  # had, with other values


def paired(ours: Hashes, theirs: Hashes) -> tuple[Flags, Flags]:
    """Which on each side have a partner on the other. Each serves once, the earliest first."""

    def partnered(keys: Hashes, others: Hashes) -> Flags:
        order, others, found = keys.argsort(kind="stable"), np.sort(others), np.empty(len(keys), np.bool_)
        keys = keys[order]
        rank = np.arange(len(keys)) - keys.searchsorted(keys)
        found[order] = rank < others.searchsorted(keys, "right") - others.searchsorted(keys)
        return found

    return partnered(ours, theirs), partnered(theirs, ours)


class _Side:
    """The events of the file or of the batch, with times as coarse as the coarser has them."""

    def __init__(self, prints: Prints, ticks: Ticks) -> None:
        self.prints, self.ticks = prints, ticks

    def __getitem__(self, rows: Flags | slice) -> "_Side":
        return _Side(self.prints[rows], self.ticks[rows])

    def shifted(self, ticks: int) -> "_Side":
        return _Side(self.prints, self.ticks + ticks)

    def during(self, other: "_Side") -> "_Side":
        return self[(self.ticks >= other.ticks.min()) & (self.ticks <= other.ticks.max())]

    def keys(self, *names: str) -> Hashes:
        parts = (self.ticks.view(np.uint64) if name == "time" else self.prints[name] for name in names)
        return reduce(mixed, parts, np.zeros(len(self.ticks), np.uint64))


_ACT = ("time", "user", "kind")
_WHOLE = (*_ACT, "rest")


def compare(file: Prints, batch: Prints, is_own: bool, has_grown: bool) -> Fates:
    """The fate of each of the file's events.

    A batch that `is_own` came from this very file. A file that `has_grown` is known to hold other batches.
    """
    ours, theirs, tick, is_blurred = _on_one_clock(file, batch)
    keys, held = ours.keys(*_WHOLE), theirs.keys(*_WHOLE)
    fates = np.zeros(len(file), np.uint8)
    twin, held_twin = paired(keys, held)
    if is_own or (held_twin.all() and (has_grown or twin.all()) and not is_blurred):
        fates[twin] = Fate.HAD
        return fates
    in_seam, held_in_seam, chance = _seam(keys, held)
    if chance < _SURE and in_seam.sum() > 1:
        fates[in_seam] = Fate.HAD
        fates[~in_seam] = _scattered(ours[~in_seam], theirs[~held_in_seam], tick)
    else:
        fates = _scattered(ours, theirs, tick)
        if chance < _SUSPECT_FEW:  # files are often cut with a row to spare
            fates[in_seam & (fates < Fate.DOUBTFUL)] = Fate.DOUBTFUL
    if tick < DAY and fates.max() < Fate.HAD:
        fates[_rezoned(ours, theirs, tick)] = Fate.DOUBTFUL
    return np.minimum(fates, Fate.DOUBTFUL).astype(np.uint8) if is_blurred else fates


def _on_one_clock(file: Prints, batch: Prints) -> tuple[_Side, _Side, int, bool]:
    """Also the tick in milliseconds, and whether only one of the two has lost the time of day."""
    ticks = [next(t for t in (DAY, _MINUTE, _SECOND, 1) if not (p["time"] % t).any()) for p in (file, batch)]
    fine, tick = sorted(ticks)

    def clock(tick: int, shift: int = 0) -> list[_Side]:
        return [_Side(side, (side["time"] + shift) // tick) for side in (file, batch)]

    def likeness(sides: list[_Side]) -> int:
        return int(paired(sides[0].keys(*_ACT), sides[1].keys(*_ACT))[0].sum())

    sides, coarser = clock(tick), len((file, batch)[ticks.index(tick)])
    if fine < _SECOND <= tick < DAY:  # Excel cuts seconds off, but rounds their fractions
        sides = max(sides, clock(tick, _SECOND // 2), key=likeness)
    if coarser < TELLING_EVENTS and not 1 < likeness(sides) == min(len(file), len(batch)):
        sides, tick = clock(fine), fine
    return sides[0], sides[1], tick, fine < tick == DAY


def _rezoned(ours: _Side, theirs: _Side, tick: int) -> Flags:
    """The events that match on the clock of another time zone, if half do in the time that both sides cover."""
    step, widest = _ZONE_STEP // tick, _WIDEST_ZONE // tick
    held = np.sort(theirs.keys(*_WHOLE))
    tried = ours[(ours.ticks >= theirs.ticks.min() - widest) & (ours.ticks <= theirs.ticks.max() + widest)]
    tried = tried[:: 1 + len(tried.ticks) // _ZONE_SAMPLE]
    shifts = [shift for shift in range(-widest, widest + 1, step) if shift]
    *_, (runner_up, _), (best, shift) = sorted(
        (among(tried.shifted(shift).keys(*_WHOLE), held).sum(), shift) for shift in shifts
    )
    ours = ours.shifted(shift)
    found = paired(ours.keys(*_WHOLE), held)[0]
    # Events that recur by the clock match at many shifts, so then half of a whole side must match.
    sides = (ours, theirs) if 2 * runner_up > best else (ours.during(theirs), theirs.during(ours))
    return found & (found.sum() >= max(TELLING_EVENTS, min(len(side.ticks) for side in sides) // 2))


def _seam(ours: Hashes, theirs: Hashes) -> tuple[Flags, Flags, float]:
    """The longest run in which one starts inside the other, and the chance of it between unrelated files."""
    best = np.zeros(len(ours), np.bool_), np.zeros(len(theirs), np.bool_)
    for step, swap in product((1, -1), repeat=2):  # either may come first, and both may be newest first
        first, second = (ours[::step], theirs[::step])[::swap]
        start, size = _start_within(first, second)
        if size > best[0].sum():
            inside, leading = np.zeros(len(first), np.bool_), np.arange(len(second)) < size
            inside[start : start + size] = True
            found = (inside[::step], leading[::step])[::swap]
            best = found[0], found[1]
    again = sum(np.count_nonzero(keys[1:] == keys[:-1]) for keys in (ours, theirs))
    return *best, float((again + 1) / (len(ours) + len(theirs))) ** int(best[0].sum())


def _start_within(first: Hashes, second: Hashes) -> tuple[int, int]:
    """Where in the first the second starts, and how many they share before one of them ends."""
    starts = np.flatnonzero(first == second[0])
    for at, key in enumerate(second[:TELLING_EVENTS]):
        starts = starts[(starts + at >= len(first)) | (first.take(starts + at, mode="clip") == key)]
    for start in starts[:TELLING_EVENTS].tolist():
        size = min(len(first) - start, len(second))
        is_anchored = start in (0, len(first) - size) or size >= TELLING_EVENTS
        if is_anchored and np.array_equal(first[start : start + size], second[:size]):
            return start, size
    return 0, 0


def _scattered(ours: _Side, theirs: _Side, tick: int) -> Fates:
    """The fates of events whose order tells nothing."""
    fates = np.zeros(len(ours.ticks), np.uint8)
    twin, held_twin = paired(ours.keys(*_WHOLE), theirs.keys(*_WHOLE))
    as_twins = _judged(ours, theirs, _WHOLE, tick)
    fates[twin] = max(as_twins, Fate.ALIKE)
    alike, held_alike = twin.copy(), held_twin.copy()
    alike[~twin], held_alike[~held_twin] = paired(ours[~twin].keys(*_ACT), theirs[~held_twin].keys(*_ACT))
    differs = alike & ~twin
    # Files that are cut within a tick may share a few acts there, as with the items of one order.
    is_cut = differs.sum() < TELLING_EVENTS and len(set(ours.ticks[differs])) == 1
    if differs.any() and (as_twins or alike.all() or held_alike.all() or not is_cut):
        as_acts = _judged(ours, theirs, _ACT, tick)
        is_edit = as_twins == as_acts == Fate.HAD and differs.sum() < twin.sum()
        fates[differs] = Fate.EDITED if is_edit else min(as_acts, Fate.DOUBTFUL)
    if as_twins:
        fates[np.flatnonzero(~alike)[_moved(ours, theirs, alike, held_alike)]] = Fate.DOUBTFUL
    return fates


def _moved(ours: _Side, theirs: _Side, alike: Flags, held_alike: Flags) -> Flags:
    """Where a copy lacks a few events, which of its others are those with another time, user or name."""
    lacking, few = ~held_alike, _FEW_EDITS + _EDITED_SHARE * alike.sum()
    if lacking.sum() > _FEW_EDITS:  # so the copy has been cut, and only a gap within it is a sign
        lacking &= (theirs.ticks > ours.ticks.min()) & (theirs.ticks < ours.ticks.max())
    moved = np.zeros(np.count_nonzero(~alike), np.bool_)
    for changed in _ACT if lacking.sum() <= few else ():
        kept = [name for name in _WHOLE if name != changed]
        moved |= paired(ours[~alike].keys(*kept), theirs[lacking].keys(*kept))[0]
    return moved


def _judged(ours: _Side, theirs: _Side, names: tuple[str, ...], tick: int) -> Fate:
    """The fate of the events that the two sides share, when compared by these fields."""
    keys, held = ours.keys(*names), theirs.keys(*names)
    shared, held_shared = paired(keys, held)
    if not shared.any():
        return Fate.NEW
    ticks, count = np.unique(ours.ticks[shared]), len(np.unique(keys[shared]))
    first, last = max(ours.ticks.min(), theirs.ticks.min()), min(ours.ticks.max(), theirs.ticks.max())
    unpaired = ours[~shared], theirs[~held_shared]
    extra, lacking = (np.isin(ticks, side.ticks) for side in unpaired)
    # Where one side has all that the other has, pairing them cannot take a new event for an old one.
    is_nested = not (extra & lacking).any()
    gaps = min(np.count_nonzero((side.ticks > first) & (side.ticks < last)) for side in unpaired)
    if is_nested and len(ticks) > 1 and not gaps:
        return Fate.HAD
    strays = (side[(side.ticks >= first) & (side.ticks <= last)].prints["user"] for side in unpaired)
    has_whole_users = len(ticks) > 1 and not any(
        np.isin(ours.prints["user"][shared], own).any() for own in strays
    )
    expected, unseen, score = expected_twins(np.r_[keys, held], np.r_[ours.ticks, theirs.ticks], len(keys))
    possible = expected + unseen * (tick > _SECOND)
    if poisson_tail(count, possible) < _SURE:
        # Sides that each have much else in the same days may have been dealt the two halves of a double click.
        is_copy = gaps <= _EDITED_SHARE * count or tick == 1 or (has_whole_users and count >= TELLING_EVENTS)
        is_nested &= len(ticks) > 1 or (count >= TELLING_EVENTS and first != UNDATED // tick)
        return Fate.HAD if is_copy and (is_nested or possible < _FEW_BY_CHANCE) else Fate.DOUBTFUL
    signs = (
        names == _WHOLE and (tick <= _SECOND or expected < _SOME_BY_CHANCE),
        count > 1 and poisson_tail(count, expected) < _SUSPECT,
        score >= _SUSPECT_SCORE,
        shared.all() or held_shared.all(),
        not (extra | lacking).any(),  # both have the same days, or minutes, whole
        has_whole_users,
        names == _WHOLE and _has_rare_twins(ours, theirs, shared),
    )
    return Fate.DOUBTFUL if any(signs) else Fate.NEW


def _has_rare_twins(ours: _Side, theirs: _Side, shared: Flags) -> bool:
    """Whether the sides share events of a sort that neither has twice."""
    both, size = _Side(np.r_[ours.prints, theirs.prints], np.r_[ours.ticks, theirs.ticks]), len(shared)

    def frequency(side: _Side, *names: str) -> NDArray[np.int64]:
        _, codes, counts = np.unique(side.keys(*names), return_inverse=True, return_counts=True)
        return counts[codes]

    kinds, of_values = both.prints["kind"], frequency(both, "kind", "rest")
    twinned = kinds[np.r_[frequency(ours, *_WHOLE), frequency(theirs, *_WHOLE)] > 1]
    # Such as an order, with a total that no other has.
    is_unique = (of_values == 2) & (frequency(both, "kind") >= _COMMON_NAME) & ~np.isin(kinds, twinned)
    usual = (frequency(both, "user") - 1.5) * (of_values - 1.5)  # less the pair itself, but above 0
    tail = rare_twins_tail(both.keys(*_WHOLE), both.ticks, size, usual)
    return bool(is_unique[:size][shared].any()) or tail < _SUSPECT_FEW
