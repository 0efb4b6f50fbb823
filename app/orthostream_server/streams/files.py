"""Files into a stream. Each part of a file is an input with a position, whose note describes the part."""

import asyncio
from collections.abc import Sequence
from functools import partial

import msgspec

from orthostream.data.layout import Batch
from orthostream.data.readers.files import read_file
from orthostream.errors import InputError, LimitError
from orthostream_server.decoding import decode, open_body
from orthostream_server.errors import Conflict
from orthostream_server.streams.ingest import Ingest, refuse_if_sourced
from orthostream_server.streams.positions import Positions, Span
from orthostream_server.streams.replica import Replica
from orthostream_server.uploads.bundle import BundledFile, merged
from orthostream_server.uploads.parts import KnownPart, ParsedFile, Part, Task, UnclearFile

MAX_PARTS = 100_000
# It counts the parts. Opening one moves it, so of two senders who planned from the same list, one plans again.
_LIST = "files"
_PART = "file:"
_decode_part = msgspec.msgpack.Decoder(Part).decode


def known_parts(positions: Positions) -> list[KnownPart]:
    return [
        KnownPart(_decode_part(at.note), at.at) for name, at in positions.items() if name.startswith(_PART)
    ]


def _spans(part: Part, start: int, end: int) -> list[Span]:
    name = f"{_PART}{part.index}:{part.sequence}"
    if start:
        return [Span(name, start, end)]
    if part.index >= MAX_PARTS:
        raise LimitError(
            f"the stream has taken rows from files {MAX_PARTS:,} times; post further events to /events"
        )
    return [Span(_LIST, part.index, part.index + 1), Span(name, 0, end, msgspec.msgpack.encode(part))]


async def add_files(
    ingest: Ingest,
    replica: Replica,
    bundle: Sequence[BundledFile],
    media_type: str,
    from_row: int | None,
    sheet: str | None,
) -> tuple[int, int]:
    """Add the rows that the stream lacks, all or none. Gives their number, and that of all the files' rows."""

    def parse(file: BundledFile, limit: int) -> tuple[Batch, ParsedFile]:
        with file.named_in_errors():
            frame = open_body(file.body, media_type, replica.reader.rules, file.limit(limit), sheet)
            batch = read_file(replica.reader, frame)
        return batch, ParsedFile(replica.layout, batch.values, file.name)

    def plan(positions: Positions) -> tuple[list[Span], Sequence[Batch]]:
        known, spans, unsent = known_parts(positions), list[Span](), list[Batch]()
        for file, (batch, parsed) in zip(bundle, read, strict=True):
            for part, start, rows in _tasks(file, parsed, known, from_row):
                spans += _spans(part, start, part.rows)
                unsent += [] if rows is None else [Batch(batch.values[rows[start:]], batch.labels)]
                known[part.index : part.index + 1] = [KnownPart(part, part.rows)]  # for the next file
        return spans, [merged(replica.layout, unsent)] if len(bundle) > 1 and unsent else unsent

    refuse_if_sourced(replica)
    if from_row is not None and len(bundle) > 1:
        raise InputError("from_row is for one file; send that file by itself")
    read = await ingest.decoded(lambda limit: [parse(file, limit) for file in bundle])
    while True:
        spans, batches = await asyncio.to_thread(plan, replica.progress.positions)
        if not spans or await ingest.add_spans(replica, spans, batches):
            return sum(map(len, batches)), sum(len(batch) for batch, _ in read)


def _tasks(file: BundledFile, parsed: ParsedFile, known: list[KnownPart], from_row: int | None) -> list[Task]:
    try:
        return parsed.tasks(known, from_row)
    except UnclearFile as error:
        if file.alone:
            raise
        raise Conflict(f"file {file.name!r}: {error}. Send it by itself to do so") from None


async def add_rows(
    ingest: Ingest, replica: Replica, body: bytes, media_type: str, part: Part, start: int
) -> int | None:
    """Add a part's rows from `start` on and give their number, or None if the stream is somewhere else.

    With no body, the whole part is passed over.
    """
    batches = [await ingest.decoded(partial(decode, replica.reader, body, media_type))] if body else []
    end = start + len(batches[0]) if batches else part.rows
    if not start < end <= part.rows:
        raise InputError(f"the part has {part.rows} rows, and these would run from {start} to {end}")
    return (
        sum(map(len, batches)) if await ingest.add_spans(replica, _spans(part, start, end), batches) else None
    )
