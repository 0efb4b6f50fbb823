"""Which events of a file a source lacks. It keeps no list of its files, but looks at the events that it has.

So a file that was half sent, or whose batch was taken back, needs no rule of its own.
"""

import asyncio
from collections.abc import Collection, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_digest

from orthostream_server.errors import StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.sources.archive import Archive
from orthostream_server.sources.copies import TELLING_EVENTS, Fate, Fates, Flags, compare
from orthostream_server.sources.log import Arrival, SourceLog
from orthostream_server.sources.nearby import nearby
from orthostream_server.sources.prints import DAY, PRINT, UNDATED, FilePrints, Prints
from orthostream_server.sources.state import SourceState, batch_of
from orthostream_server.sources.stretch import stretches
from orthostream_server.store.base import Store
from orthostream_server.streams.positions import Span, reached
from orthostream_server.uploads.fingerprints import Hashes, among, mixed
from orthostream_server.uploads.parts import UnclearFile, check_from_row

# It counts the commits of files' events. Of two senders who compared at the same count, one compares again.
_TURNS = "files"
_LONE_BATCHES = 200  # the largest are compared one by one, and the others as one
_SLACK = 500  # milliseconds, by which another format may round a time up


class Comparison(msgspec.Struct):
    """A `Fate` for each event, the key of the batch to bring the new ones, and the turn to send them at."""

    fates: bytes
    batch: str
    turn: int


def turn_span(turn: int, batch: str, text: bytes) -> Span:
    return Span(_TURNS, turn, turn + 1, batch.encode() + xxh3_64_digest(text))


def to_send(fates: Fates, from_row: int | None, skip_matches: bool) -> Flags:
    """Doubtful events are new from `from_row` on, and old with `skip_matches`. With neither, they are refused."""
    check_from_row(from_row, len(fates))
    doubtful = np.flatnonzero(fates == Fate.DOUBTFUL)
    if from_row is None and not skip_matches and len(doubtful):
        # A suggestion must not pass over an event that is surely new.
        first_new = int(np.append(fates < Fate.DOUBTFUL, True).argmax()) + 1
        raise UnclearFile(
            f"{len(doubtful):,} of the file's events, from row {doubtful[0] + 1:,} on, may be ones that the source"
            " has had, and there are no ids to tell by",
            first_new if doubtful[-1] + 1 < first_new else 1,
            "skip those that match",
        )
    send = fates < Fate.DOUBTFUL if skip_matches else fates <= Fate.DOUBTFUL
    send[: (from_row or 1) - 1] = False
    return send


async def compared(store: Store, settings: Settings, log: SourceLog, file: FilePrints) -> Comparison:
    """With everything that the source acknowledged before this call."""
    arrivals: list[Arrival] = []
    failed_at = None
    while True:
        reader = SourceLog(store, log.head)  # from its saved state on, which is all that the archive lacks
        await reader.refresh(lambda arrival: arrivals.append(arrival) if arrival else arrivals.clear())
        try:
            return await asyncio.to_thread(_comparison, settings, reader, arrivals, file)
        except (OSError, pa.ArrowInvalid):
            if failed_at == reader.state.edition:  # so it was not the worker, replacing a file
                raise StoreUnavailable("the archive cannot be read; check ORTHOSTREAM_ARCHIVE_URL") from None
            failed_at = reader.state.edition


def _comparison(
    settings: Settings, log: SourceLog, arrivals: Sequence[Arrival], file: FilePrints
) -> Comparison:
    state = log.state
    logged = stretches([each for each in arrivals if each.end.position > state.archived.position], ())
    batches = nearby(file, Archive(settings, log.ref), list(logged), state, log.source)
    # What fills the gap that a batch left has a key of its own, so that it can be taken back alone.
    keys = [f"file-{file.digest}-{count}" for count in range(state.retractions + 1)]
    fates = _fates(file, batches, {batch_of(key.encode()) for key in keys}, state)
    return Comparison(fates.tobytes(), keys[-1], reached(state.positions, _TURNS))


def _fates(file: FilePrints, batches: dict[str, Prints], own: Collection[str], state: SourceState) -> Fates:
    prints = file.prints
    fates = _by_id(prints, np.concatenate([np.zeros(0, PRINT), *batches.values()]))
    fates[_is_erased(prints, state)] = Fate.HAD
    ids, unclear = np.sort(prints["id"][prints["id"] > 0]), []
    for is_own, batch in _in_turn(prints, batches, own):
        batch = batch[~_is_erased(batch, state) & ~among(batch["id"], ids)]
        for held in filter(len, (batch[batch["id"] == 0], batch[batch["id"] > 0])):
            found = _compare_rest(prints, fates, held, is_own, False)
            if found.max(initial=0) == Fate.DOUBTFUL:
                unclear.append(held)
            else:
                fates = np.maximum(fates, found)
    for held in unclear:  # which may be clear once the others' events are out of the way
        fates = np.maximum(fates, _compare_rest(prints, fates, held, False, bool((fates >= Fate.HAD).any())))
    # Expired events cannot be compared. A file that has those which came next is taken to have had them too.
    is_old = (fates < Fate.DOUBTFUL) & (prints["time"] <= state.expired_until * 1e3 + _SLACK)
    dated = prints["time"] != UNDATED
    is_old &= dated if dated.any() else True
    has_grown = dated.any() and (fates >= Fate.HAD).any() and is_old.sum() <= state.expired_events
    fates[is_old] = Fate.HAD if has_grown else Fate.DOUBTFUL
    return fates


def _compare_rest(prints: Prints, fates: Fates, held: Prints, is_own: bool, has_grown: bool) -> Fates:
    """`held` all have ids, or none has. Two events with different ids are different events."""
    rows = (fates < Fate.HAD) & ((prints["id"] == 0) | (held["id"][0] == 0))
    # Most batches of a long file lie whole in a few of its days, so those are tried first.
    near = (prints["time"] >= held["time"].min() - DAY) & (prints["time"] <= held["time"].max() + DAY)
    for tried in (rows & near, rows) if len(held) >= TELLING_EVENTS and not near.all() else (rows,):
        found = np.zeros(len(prints), np.uint8)
        if tried.any():
            found[tried] = compare(prints[tried], held, is_own, has_grown)
        if np.count_nonzero(found >= Fate.HAD) == len(held):
            break
    return found


def _by_id(prints: Prints, held: Prints) -> Fates:
    fates = np.zeros(len(prints), np.uint8)
    known = (prints["id"] > 0) & np.isin(prints["id"], held["id"])
    ours, theirs = (mixed(mixed(side["id"], side["user"]), side["rest"]) for side in (prints[known], held))
    fates[known] = np.where(np.isin(ours, theirs), Fate.HAD, Fate.EDITED)
    return fates


def _is_erased(prints: Prints, state: SourceState) -> Flags:
    """An export that was made before an erasure must not undo it."""
    users, until = np.array([*sorted(state.erased.items()), (np.inf, 0)]).T
    at = users.searchsorted(keys := np.nan_to_num(prints["user"].view(np.float64)))
    return (users[at] == keys) & (prints["time"] <= until[at] * 1e3 + _SLACK)


def _in_turn(
    prints: Prints, batches: dict[str, Prints], own: Collection[str]
) -> Iterator[tuple[bool, Prints]]:
    """The likeliest copies first, so that their events cannot pass for twins of another batch's."""
    yield from ((True, batch) for name, batch in batches.items() if name in own)
    others = {name: batch for name, batch in batches.items() if name not in own and len(batch)}
    lone = [others.pop(name) for name in sorted(others, key=lambda name: -len(others[name]))[:_LONE_BATCHES]]

    def keys(events: Prints) -> Hashes:
        return mixed(mixed(events["user"], events["rest"]), events["time"].view(np.uint64))

    marks = np.unique(keys(prints))
    yield from ((False, batch) for batch in sorted(lone, key=lambda batch: -among(keys(batch), marks).mean()))
    if others:
        yield False, np.concatenate(list(others.values()))
