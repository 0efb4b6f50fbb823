"""Creating, deleting, exporting and importing streams."""

import asyncio
import hashlib
import logging
import secrets
import struct
import time
from contextlib import suppress

import msgspec

from orthostream.errors import FormatError, InputError
from orthostream.spec import Spec
from orthostream.stream import Stream
from orthostream_server.errors import Conflict, NoSuchStream
from orthostream_server.store.base import Chunks, Cursor, Receipts, Ref
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.replicas import Replicas, is_name
from orthostream_server.streams.state import Activity, State, as_chunks

EXPORT_FORMAT = 1
_MAGIC = b"ORTHOEXP"
_HEADER = struct.Struct("<8sIQ32s")  # magic, format, the preamble's size, SHA-256 of all that follows
_Preamble = tuple[float, dict[bytes, bytes], bytes]  # when it was created, its receipts, its activity
_NOWHERE = Cursor(0, "")

log = logging.getLogger(__name__)


async def create(replicas: Replicas, name: str, spec: Spec) -> tuple[Replica, bool]:
    """The stream, and whether it is new."""
    _check_name(name)
    while True:
        with suppress(NoSuchStream):
            replica = await replicas.fresh(name)
            _check_same(name, replica.spec, spec)
            return replica, False
        chunks = await asyncio.to_thread(lambda: State(Stream(spec), Activity(), _NOWHERE).to_chunks())
        if await _create(replicas, name, time.time(), chunks, {}):
            return await replicas.fresh(name), True


async def delete(replicas: Replicas, name: str) -> None:
    head = await replicas.head(name)
    with suppress(NoSuchStream):
        await replicas.store.delete(head.ref)
    replicas.drop(replicas.held(name))
    log.info("deleted a stream", extra={"stream": name})


async def export(replicas: Replicas, name: str) -> Chunks:
    # Receipts come first: one for an event that the export lacks would make its retry vanish.
    receipts = await replicas.store.receipts((await replicas.head(name)).ref)
    replica = await replicas.fresh(name)
    return await asyncio.to_thread(_pack, replica.head.created, await replica.use(State.to_chunks), receipts)


async def restore(replicas: Replicas, name: str, exported: bytes) -> Replica:
    _check_name(name)
    if not await _create(replicas, name, *await asyncio.to_thread(_unpack, exported)):
        raise Conflict(f"stream {name!r} exists; delete it first, or import under another name")
    return await replicas.fresh(name)


async def _create(replicas: Replicas, name: str, created: float, chunks: Chunks, receipts: Receipts) -> bool:
    is_new = await replicas.store.create(Ref(name, secrets.token_hex(8)), created, chunks, receipts)
    if is_new:
        log.info("created a stream", extra={"stream": name})
    return is_new


def _check_name(name: str) -> None:
    if not is_name(name):
        raise InputError(
            "a stream's name is up to 128 ASCII letters, digits, '_', '-' and '.', and starts with a letter"
            " or a digit; choose another"
        )


def _check_same(name: str, stored: Spec, given: Spec) -> None:
    ours, theirs = stored.to_dict(), given.to_dict()
    if different := sorted(field for field in ours | theirs if ours.get(field) != theirs.get(field)):
        raise Conflict(
            f"stream {name!r} exists with another spec (differing in {', '.join(different)});"
            " delete it first, or choose another name"
        )


def _pack(created: float, chunks: Chunks, receipts: Receipts) -> Chunks:
    parts = [msgspec.msgpack.encode((created, receipts, chunks[0])), *chunks[1:]]
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return [_HEADER.pack(_MAGIC, EXPORT_FORMAT, len(parts[0]), checksum.digest()), *parts]


def _unpack(exported: bytes) -> tuple[float, Chunks, Receipts]:
    if len(exported) < _HEADER.size or not exported.startswith(_MAGIC):
        raise FormatError("this is not an export; send the file from GET /v1/streams/NAME/export, unchanged")
    _, version, size, checksum = _HEADER.unpack_from(exported)
    if version > EXPORT_FORMAT:
        raise FormatError(f"the export has format {version}, newer than {EXPORT_FORMAT}; upgrade Orthostream")
    body = memoryview(exported)[_HEADER.size :]
    damaged = FormatError("the export is damaged or cut short; export it again")
    if hashlib.sha256(body).digest() != checksum:
        raise damaged
    try:
        created, receipts, activity = msgspec.msgpack.decode(body[:size], type=_Preamble)
        state = State.from_chunks(as_chunks(activity, body[size:]), _NOWHERE)
        state.stream.result()  # only a stream that works is stored
        state.activity.note_import(time.time())
        return created, as_chunks(state.header(), body[size:]), receipts
    except FormatError:
        raise
    except Exception as error:  # whatever else is wrong with the contents, it is the file's fault
        raise damaged from error
