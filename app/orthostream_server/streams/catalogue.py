"""Creating, deleting, exporting and importing streams."""

import asyncio
import logging
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from orthostream.errors import FormatError, InputError
from orthostream.spec import Spec
from orthostream.stream import Stream
from orthostream_server.errors import Conflict, NoSuchStream
from orthostream_server.store.base import Chunks, Cursor, Receipts, Ref
from orthostream_server.streams import exports
from orthostream_server.streams.limits import check_new
from orthostream_server.streams.origin import Origin
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.replicas import Replicas, is_name
from orthostream_server.streams.state import Activity, State

_NOWHERE = Cursor(0, "")

log = logging.getLogger(__name__)


async def create(
    replicas: Replicas, name: str, spec: Spec, origin: Origin | None = None
) -> tuple[Replica, bool]:
    """The stream, and whether it is new."""
    check_name(name)
    while True:
        with suppress(NoSuchStream):
            replica = await replicas.fresh(name)
            _check_same(name, shown_spec(replica), origin.spec if origin else spec.to_dict())
            return replica, False
        chunks = await asyncio.to_thread(_first_state, spec, origin)
        if await _create(replicas, name, replicas.store.now(), chunks, ()):
            return await replicas.fresh(name), True


def shown_spec(replica: Replica) -> dict[str, Any]:
    origin = replica.progress.activity.origin
    return origin.spec if origin else replica.spec.to_dict()


async def delete(replicas: Replicas, name: str) -> None:
    head = await replicas.head(name)
    with suppress(NoSuchStream):
        await replicas.store.delete(head.ref)
    replicas.drop(replicas.held(name))
    log.info("deleted a stream", extra={"stream": name})


async def export(replicas: Replicas, name: str) -> Chunks:
    # Receipts come first: one for an event that the export lacks would make its retry vanish.
    ref = (await replicas.head(name)).ref
    receipts = [exports.pack_receipts(page) async for page in replicas.store.receipts(ref)]
    replica = await replicas.fresh(name)
    return await asyncio.to_thread(
        exports.pack, replica.head.created, await replica.use(State.to_chunks), receipts
    )


async def restore(replicas: Replicas, name: str, exported: bytes) -> Replica:
    check_name(name)
    if not await _create(replicas, name, *await asyncio.to_thread(_unpack, exported, replicas.store.now())):
        raise Conflict(f"stream {name!r} exists; delete it first, or import under another name")
    return await replicas.fresh(name)


async def _create(
    replicas: Replicas, name: str, created: float, chunks: Chunks, receipts: Iterable[Receipts]
) -> bool:
    is_new = await replicas.store.create(Ref(name, secrets.token_hex(8)), created, chunks, receipts)
    if is_new:
        log.info("created a stream", extra={"stream": name})
    return is_new


def _first_state(spec: Spec, origin: Origin | None) -> Chunks:
    check_new(stream := Stream(spec))
    return State(stream, Activity(origin=origin), _NOWHERE).to_chunks()


def check_name(name: str) -> None:
    if not is_name(name):
        raise InputError(
            "a stream's name is up to 128 ASCII letters, digits, '_', '-' and '.', and starts with a letter"
            " or a digit; choose another"
        )


def _check_same(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    if different := sorted(field for field in ours | theirs if ours.get(field) != theirs.get(field)):
        raise Conflict(
            f"stream {name!r} exists with another spec (differing in {', '.join(different)});"
            " delete it first, or choose another name"
        )


def _unpack(exported: bytes, now: float) -> exports.Export:
    export = exports.unpack(exported)
    try:
        state = State.from_chunks(export.chunks, _NOWHERE)
        state.stream.result()  # only a stream that works is stored
        state.activity.changed = max(state.activity.changed, now)
        return export._replace(chunks=[state.header(), *export.chunks[1:]])
    except FormatError:
        raise
    except Exception as error:  # whatever else is wrong with the contents, it is the file's fault
        raise exports.damaged() from error
