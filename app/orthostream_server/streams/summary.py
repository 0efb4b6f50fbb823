"""A line about each stream. Workers leave these in the store, so that a list need not load every stream."""

import asyncio
from contextlib import suppress

import msgspec

from orthostream.result import Effect, Result, Verdict
from orthostream.result.claims import title
from orthostream_server.errors import BrokenStream, NoSuchStream, StoreUnavailable
from orthostream_server.store.base import Head
from orthostream_server.streams.origin import is_source
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import Activity, State
from orthostream_server.streams.views import view

SUMMARY_NOTE = "summary"
_UPDATING_SECONDS = 0.05  # spent on a list before settling for the workers' notes, a second or so old
_UNNOTED_SECONDS = 1  # spent on streams that no worker has seen yet
# A list never loads, folds or reads more than this of a stream.
_SMALL_BYTES, _SMALL_EFFECTS = 32 * 2**20, 1000
_STALLED_SECONDS = 30
_TROUBLES = {
    "broken": "Its stored data cannot be read. See the server's log.",
    "unavailable": "The part of the store that holds it is down.",
    "stalled": "A refit is overdue. Its events are safe; check that a worker is running.",
}


class Summary(msgspec.Struct):
    position: int
    model: str | None = None
    status: str = "warming_up"
    n: int | None = None
    pending: int | None = None
    leading: Effect | None = None
    verdict: Verdict | None = None
    activity: Activity = msgspec.field(default_factory=Activity)
    small: bool = False
    standing: str = ""
    attention: str | None = None
    leading_title: str | None = None
    closed: bool = False


def summarise(state: State, result: Result | None = None) -> Summary:
    result = result or state.stream.result()
    assert result.headline
    leading, effects = result.headline.effect, len(result.effects) * (1 + len(result.segments))
    return Summary(
        state.cursor.position,
        result.model,
        result.status,
        result.n,
        result.pending,
        leading,
        result.verdict,
        msgspec.structs.replace(state.activity),
        small=state.stream.nbytes <= _SMALL_BYTES and effects <= _SMALL_EFFECTS,
        standing=result.headline.standing,
        attention=result.headline.attention,
        leading_title=title(state.stream.spec, leading) if leading else None,
        closed=result.closed,
    )


def _in_trouble(summary: Summary, status: str) -> Summary:
    return msgspec.structs.replace(summary, status=status, standing=status, attention=_TROUBLES[status])


async def summaries(replicas: Replicas) -> list[tuple[Head, Summary]]:
    """From the workers' notes, brought up to date as far as that is quick."""
    noted = [pair for pair in await replicas.store.heads(SUMMARY_NOTE) if not is_source(pair[0].ref.name)]
    found = {head: _read(head, note) for head, note in noted}
    stale = [head for head, summary in found.items() if _is_worth_updating(replicas, head, summary)]
    unnoted = [head for head in stale if found[head] is None]
    for heads, seconds in ((unnoted, _UNNOTED_SECONDS), ([h for h in stale if found[h]], _UPDATING_SECONDS)):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):  # whatever was being loaded goes on, for the next list
                for head in heads:
                    try:
                        found[head] = await view(await replicas.at(head), SUMMARY_NOTE, summarise).get()
                    except NoSuchStream:
                        del found[head]
                    except BrokenStream:
                        found[head] = _in_trouble(Summary(head.end.position), "broken")
                    except StoreUnavailable:
                        continue
    return [(head, _current(replicas, head, summary)) for head, summary in found.items()]


def _read(head: Head, note: bytes | None) -> Summary | None:
    if not head.reachable:
        return _in_trouble(Summary(head.end.position), "unavailable")
    with suppress(msgspec.DecodeError):
        summary = msgspec.json.decode(note or b"", type=Summary)
        # A note from before streams had headlines serves until the stream next changes.
        decided = summary.verdict.decision if summary.verdict and summary.status == "ready" else None
        summary.standing = summary.standing or decided or summary.status
        return summary
    return None


def _is_worth_updating(replicas: Replicas, head: Head, summary: Summary | None) -> bool:
    if summary and (summary.position == head.end.position or not summary.small):
        return False
    if replica := replicas.peek(head.ref):
        behind = head.end.position - replica.progress.cursor.position
        return max(behind, replica.progress.nbytes) <= _SMALL_BYTES
    return head.end.position - head.saved <= _SMALL_BYTES


def _current(replicas: Replicas, head: Head, summary: Summary | None) -> Summary:
    """With the counts of any later copy in memory, and a status that says if they are not moving."""
    summary, replica = summary or Summary(0, standing="warming_up"), replicas.peek(head.ref)
    if summary.status in ("broken", "unavailable"):
        return summary
    if replica and (progress := replica.progress).cursor.position > summary.position:
        later = {"n": progress.n, "pending": progress.pending, "activity": progress.activity}
        summary = msgspec.structs.replace(summary, model=replica.spec.model, **later)
    if summary.activity.worker_lag(replicas.store.now()) > _STALLED_SECONDS:
        return _in_trouble(summary, "stalled")
    return summary
