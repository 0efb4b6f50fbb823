"""A line about each stream. Workers leave these in the store, so that a list need not load every stream."""

import time
from contextlib import suppress

import msgspec

from orthostream.result import Effect, Result, Verdict
from orthostream.spec import Spec
from orthostream_server.errors import BrokenStream, NoSuchStream
from orthostream_server.store.base import Head
from orthostream_server.streams.origin import is_source
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import Activity, State
from orthostream_server.streams.views import view

SUMMARY_NOTE = "summary"
_UPDATING_SECONDS = 0.05  # spent on a list before settling for the workers' notes, a second or so old


class Summary(msgspec.Struct):
    position: int
    model: str | None
    status: str
    n: int | None = None
    pending: int | None = None
    leading: Effect | None = None
    verdict: Verdict | None = None
    activity: Activity = msgspec.field(default_factory=Activity)


def summarise(state: State, result: Result | None = None) -> Summary:
    result = result or state.stream.result()
    facts = (result.model, result.status, result.n, result.pending, _leading(state.stream.spec, result))
    return Summary(state.cursor.position, *facts, result.verdict, msgspec.structs.replace(state.activity))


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
    found = []
    noted = await replicas.store.heads(SUMMARY_NOTE)
    deadline = time.monotonic() + _UPDATING_SECONDS
    for head, note in noted:
        if is_source(head.ref.name):
            continue
        if not head.reachable:
            found.append((head, Summary(0, None, "unavailable")))
            continue
        summary = None
        with suppress(msgspec.DecodeError):
            summary = msgspec.json.decode(note or b"", type=Summary)
        try:
            if summary is None or (summary.position != head.end.position and time.monotonic() < deadline):
                summary = await view(await replicas.at(head), SUMMARY_NOTE, summarise).get()
        except NoSuchStream:
            continue
        except BrokenStream:
            summary = Summary(head.end.position, summary.model if summary else None, "broken")
        found.append((head, summary))
    return found
