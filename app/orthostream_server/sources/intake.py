"""Events on their way into a source's log. Concurrent requests share a commit, and are answered once it is durable."""

import codecs
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_digest

from orthostream.data.readers import formats
from orthostream.errors import InputError, LimitError
from orthostream.sources import lines
from orthostream.sources.flat import Named, tidied, tidied_json
from orthostream.spec.source import Source
from orthostream_server import decoding
from orthostream_server.decoding.budget import Budget
from orthostream_server.errors import Conflict, NoSuchSource, Overloaded
from orthostream_server.settings import Settings
from orthostream_server.sources.log import SourceLog, source_head
from orthostream_server.sources.state import Posted, batch_of
from orthostream_server.sources.stretch import posted
from orthostream_server.store.base import Entry, Store
from orthostream_server.streams.positions import Span
from orthostream_server.streams.sharing import Batcher

MAX_EVENTS = 2_000_000  # in one request
_OBJECTS_AN_EVENT = 8
_UNCOUNTED_BYTES = 16 * 2**20
_COMMIT_BYTES = 4 * 2**20


class Post(NamedTuple):
    events: Posted
    digest: bytes | None  # of the request, if it has an idempotency key


def read_post(
    body: bytes,
    media_type: str,
    limit: int,
    source: Source | None,
    key: bytes,
    keyed: bool,
    spans: list[Span],
) -> Post:
    text, count = read_events(body, media_type, limit, source)
    return Post(
        posted(batch_of(key), text, count, spans), xxh3_64_digest(text) if keyed and not spans else None
    )


def read_events(
    body: bytes,
    media_type: str,
    limit: int,
    source: Source | None,
    sheet: str | None = None,
    whole_file: bool = False,
) -> tuple[bytes, int]:
    """A body as JSON Lines, and their number. It takes the `source` to read local styles in a table or a whole file."""
    plain, format_ = decoding.unpack(body, media_type, Budget.of(limit, 0))
    if format_ not in (formats.JSON, formats.NDJSON):
        named = Named.of(source) if source else Named([], [], [], [])
        frame = decoding.open_body(plain, format_, None, limit, sheet, named.paths or None)
        text, count = lines.from_table(tidied(frame, named, whole_file=whole_file), limit)
    else:
        if len(plain) > _UNCOUNTED_BYTES:
            _check_count(_count_events(plain))
        text, count = lines.from_json(plain, limit)
        if source and whole_file:
            _check_count(count)
            text = tidied_json(lines.ended(text), Named.of(source))[:-1]
    _check_count(count)
    return text, count


def _check_count(events: int) -> None:
    if events > MAX_EVENTS:
        raise LimitError(f"a request holds up to {MAX_EVENTS:,} events; send fewer at a time")


class _Skipped(msgspec.Struct, gc=False):
    pass


class _Counted(msgspec.Struct, gc=False):
    batch: list[_Skipped] | str | float | None = None


def _count_events(body: bytes) -> int:
    """Before each takes memory of its own, since a large body could hold a hundred million tiny values."""
    _check_count(body.count(b"{") // _OBJECTS_AN_EVENT)
    try:
        values = msgspec.json.Decoder(_Counted | list[_Skipped]).decode_lines(
            body.removeprefix(codecs.BOM_UTF8)
        )
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the body is not JSON objects ({error}); correct it") from None
    held = (value if isinstance(value, list) else value.batch for value in values)
    return sum(len(events) if isinstance(events, list) else 1 for events in held)


class _Keyed(msgspec.Struct, rename="camel"):
    write_key: str = ""


def write_key_of(body: bytes, limit: int) -> bytes:
    """Some of Segment's clients send their key in the body alone."""
    try:
        plain = decoding.unpack(body, formats.JSON, Budget.of(limit, 0))[0]
        return msgspec.json.decode(plain, type=_Keyed).write_key.encode()
    except (InputError, msgspec.DecodeError, RecursionError):
        return b""


class Intake:
    def __init__(self, store: Store, log: SourceLog, settings: Settings) -> None:
        self.log = log
        self._store, self._settings = store, settings
        self._batcher = Batcher(self._commit, _COMMIT_BYTES)

    async def add(self, post: Post) -> bool:
        """Whether its key was used before, so that it added nothing."""
        earlier = await self._batcher.submit(post, len(post.events.lines))
        if earlier not in (None, post.digest):
            raise Conflict(
                "this Idempotency-Key was used with another body; a retry must send the same events, and only"
                " new or corrected ones take a new key"
            )
        return earlier is not None

    async def _commit(self, posts: list[Post]) -> list[bytes | None]:
        """For each, the digest of the request that used its key first, if it did not."""
        head = await source_head(self._store, self.log.name)
        if head.ref != self.log.ref:
            raise NoSuchSource(self.log.name)
        if head.end.position - head.trimmed >= self._settings.max_log_bytes:
            raise Overloaded("this source's log is full; check that a worker is running, and retry shortly")
        used: dict[bytes, bytes] = {}
        while True:
            records, earlier, receipts = [], list[bytes | None](), dict[bytes, bytes]()
            for events, digest in posts:
                key = bytes.fromhex(events.batch)
                earlier.append(digest and (used.get(key) or receipts.get(key)))
                if earlier[-1] is None:
                    records.append(events)
                    receipts |= {key: digest} if digest else {}
            if not records or isinstance(answer := await self.log.writer.append(records, receipts), Entry):
                return earlier
            used |= answer
