"""Bounds what waits for a worker. Senders are slowed to the pace of a live one, and refused without one."""

import asyncio
import time

from orthostream_server.errors import Overloaded
from orthostream_server.settings import Settings
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.state import Kind

# Just over the rows of a refit, which keeps a worker busy.
# More would only swell memory and checkpoints, so a sender is held briefly.
_AMPLE_BACKLOG = 80_000
_AMPLE_HOLD_SECONDS = 1
_FULL_HOLD_SECONDS = 20
_WORKER_SILENT_SECONDS = 3


def is_crowded(replica: Replica, kind: Kind, settings: Settings) -> bool:
    return replica.progress.backlog >= _AMPLE_BACKLOG or _is_full(replica, kind, settings)


def _is_full(replica: Replica, kind: Kind, settings: Settings, ahead: int = 0) -> bool:
    progress = replica.progress
    if progress.cursor.position + ahead - replica.head.saved >= settings.max_log_bytes:
        return True
    if kind is Kind.NUISANCE_EVENTS and not progress.refit_due:  # they are what the backlog is waiting for
        return False
    row_bytes = replica.layout.width * 8
    size = progress.backlog * row_bytes + ahead
    return size >= min(settings.max_pending * row_bytes, settings.max_pending_bytes)


def check_room(replica: Replica, kind: Kind, settings: Settings, ahead: int = 0) -> None:
    """`ahead` is the bytes of events that go before these in the same commit."""
    if _is_full(replica, kind, settings, ahead):
        raise Overloaded(
            f"this stream has reached its limit of work waiting for a worker ({replica.progress.backlog:,} events"
            " are pending); check that one is running, and retry shortly"
        )


async def await_room(replica: Replica, kind: Kind, settings: Settings, since: float | None = None) -> None:
    """`since` is when the request began to wait, by the monotonic clock."""
    start = since or time.monotonic()
    while True:
        await replica.refresh()
        if not is_crowded(replica, kind, settings):
            return None
        progress, full = replica.progress, _is_full(replica, kind, settings)
        working = progress.refit_due and progress.activity.worker_lag(replica.now()) < _WORKER_SILENT_SECONDS
        if working and time.monotonic() - start < (_FULL_HOLD_SECONDS if full else _AMPLE_HOLD_SECONDS):
            await asyncio.sleep(0.01)
        else:
            return check_room(replica, kind, settings)
