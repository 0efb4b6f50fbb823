"""A line about each stream. Workers leave these in the store, so that a list need not load every stream."""

import asyncio
from contextlib import suppress

import msgspec

from orthostream.result import Effect, Result, Verdict
from orthostream.spec import Spec
from orthostream_server.errors import BrokenStream, NoSuchStream, StoreUnavailable
from orthostream_server.store.base import Head
from orthostream_server.streams.origin import is_source
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import Activity, State
from orthostream_server.streams.views import view

SUMMARY_NOTE = "summary"
_UPDATING_SECONDS = 0.05  # spent on a list before settling for the workers' notes, a second or so old
_UNNOTED_SECONDS = 1  # spent on streams that no worker has seen yet
_SMALL_BYTES, _SMALL_EFFECTS = (
    32 * 2**20,
    1000,
)  # a list never loads, folds or reads more than this of a stream
_STALLED_SECONDS = 30


class Summary(msgspec.Struct):
    position: int
    model: str | None
    status: str
    n: int | None = None
    pending: int | None = None
    leading: Effect | None = None
    verdict: Verdict | None = None
    activity: Activity = msgspec.field(default_factory=Activity)
    small: bool = False


def summarise(state: State, result: Result | None = None) -> Summary:
    result = result or state.stream.result()
    facts = (result.model, result.status, result.n, result.pending, _leading(state.stream.spec, result))
    effects = len(result.effects) * (1 + len(result.segments))
    small = state.stream.nbytes <= _SMALL_BYTES and effects <= _SMALL_EFFECTS
    return Summary(
        state.cursor.position, *facts, result.verdict, msgspec.structs.replace(state.activity), small
    )


def _leading(spec: Spec, result: Result) -> Effect | None:
    """The first goal's first term, in the arm that the verdict names or else the one that does best."""
    goal = next((outcome for outcome in spec.outcomes if outcome.role == "goal"), spec.outcomes[0])
    known = [
        effect for effect in result.effects if effect.outcome == goal.name and effect.estimate is not None
    ]
    named = result.verdict.arm if result.verdict else None
    sign = 1 if goal.direction == "up" else -1
    return max(
        (effect for effect in known if effect.term == known[0].term),
        key=lambda effect: (effect.arm == named, sign * (effect.estimate or 0)),
        default=None,
    )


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
                        found[head] = Summary(head.end.position, None, "broken")
                    except StoreUnavailable:
                        continue
    return [(head, _current(replicas, head, summary)) for head, summary in found.items()]


def _read(head: Head, note: bytes | None) -> Summary | None:
    if not head.reachable:
        return Summary(head.end.position, None, "unavailable")
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(note or b"", type=Summary)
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
    summary, replica = summary or Summary(0, None, "warming_up"), replicas.peek(head.ref)
    if summary.status in ("broken", "unavailable"):
        return summary
    if replica and (progress := replica.progress).cursor.position > summary.position:
        later = {"n": progress.n, "pending": progress.pending, "activity": progress.activity}
        summary = msgspec.structs.replace(summary, model=replica.spec.model, **later)
    if summary.activity.worker_lag(replicas.store.now()) > _STALLED_SECONDS:
        return msgspec.structs.replace(summary, status="stalled")
    return summary
