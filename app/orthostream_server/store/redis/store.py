"""The Redis store. A stream's keys share one hash tag, so a cluster keeps them together."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from itertools import chain
from typing import Any

from orthostream.errors import InputError
from orthostream_server.errors import LeaseLost, NoSuchStream, StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.store import base
from orthostream_server.store.base import Chunks, Commit, Cursor, Entry, Head, Receipts, Ref
from orthostream_server.store.redis import scripts
from orthostream_server.store.redis.link import Link
from orthostream_server.store.redis.node import Denied, Node, StoreFull
from orthostream_server.store.redis.topology import answers

_FORMAT_KEY = "orthostream:format"
_INDEX_KEY = "orthostream:streams"  # "name/incarnation" for every stream: KEYS would see only one node
_HEAD_FIELDS = ("incarnation", "created", "position", "token", "saved", "trimmed")
_ABANDONED_SECONDS = 3600
_PAGE = 1000
_COPIED_BYTES = 64 * 1024


def _key(name: str, part: str) -> str:
    return f"orthostream:{{{name}}}:{part}"


def _keys(ref: Ref, extra: Sequence[str]) -> list[str]:
    return [*(_key(ref.name, part) for part in scripts.KEY_NAMES), *extra]


def _new_upload(ref: Ref) -> str:
    return _key(ref.name, f"upload:{secrets.token_hex(8)}")


def _unless_refused(ref: Ref, answer: Any) -> Any:
    if answer == scripts.GONE:
        raise NoSuchStream(ref.name)
    if answer == scripts.FENCED:
        raise LeaseLost
    if answer in (scripts.INCOMPLETE, scripts.SUPERSEDED):
        raise StoreUnavailable("a write reached Redis too late; retry")
    return answer


def _head(name: str, fields: list[Any]) -> Head:
    incarnation, created, position, token, saved, trimmed = fields
    end = Cursor(int(position), token.decode())
    return Head(Ref(name, incarnation.decode()), float(created), end, int(saved), int(trimmed))


class RedisStore(base.Store):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._receipts_ms = round(settings.idempotency_seconds * 1000)
        self._link = Link(settings)
        self._enrolled: dict[Ref, float] = {}  # the index, as last read

    async def _command(self, method: str, key: str, *args: Any, size: int = 0, **options: Any) -> Any:
        return await self._link.call(key, lambda client: getattr(client, method)(key, *args, **options), size)

    async def _evaluate(
        self, script: str, keys: Sequence[str], *args: Any, size: int = 0, durable: bool = False
    ) -> Any:
        command = "EVAL", script, len(keys), *keys, *args
        if durable:
            return await self._link.commit(keys[0], command, size)
        return await self._link.call(keys[0], lambda client: client.execute_command(*command), size)

    async def _run(
        self, script: str, ref: Ref, holder: str, *args: Any, extra: Sequence[str] = (), **options: Any
    ) -> Any:
        answer = await self._evaluate(script, _keys(ref, extra), ref.incarnation, holder, *args, **options)
        return _unless_refused(ref, answer)

    async def _fields(self, ref: Ref, *fields: str) -> list[Any]:
        incarnation, *values = await self._command("hmget", _key(ref.name, "head"), "incarnation", *fields)
        if incarnation != ref.incarnation.encode():
            raise NoSuchStream(ref.name)
        return values

    async def open(self) -> None:
        await self._link.open()
        # A shard that is down must not keep the others from use. Each stream's state names its format too.
        with suppress(StoreUnavailable):
            found = await self._command("get", _FORMAT_KEY)
            if found is None:
                await self._command("set", _FORMAT_KEY, base.STORE_FORMAT, nx=True)
            base.check_format(int(found or base.STORE_FORMAT))

    async def close(self) -> None:
        await self._link.close()

    async def check(self, everywhere: bool = False) -> list[str]:
        return await self._link.check(everywhere)

    def now(self) -> float:
        return self._link.now()

    async def _upload(self, key: str, version: str, state: Chunks, even_if_full: bool = False) -> None:
        """Chunks go under a key that expires unless it is adopted. Their names tell checkpoints apart."""
        for number, chunk in enumerate(state):
            field = f"{version}:{number}"
            if number and not even_if_full:
                await self._command("hset", key, field, chunk, size=len(chunk))
            else:
                await self._evaluate(scripts.UPLOAD, [key], field, chunk, _ABANDONED_SECONDS, size=len(chunk))

    async def _download(self, key: str, version: str, count: int) -> list[bytes]:
        """The chunks up to the first that is missing."""
        chunks: list[bytes] = []
        while len(chunks) < count:
            chunk = await self._command("hget", key, f"{version}:{len(chunks)}", size=base.CHUNK_BYTES)
            if chunk is None:
                break
            chunks.append(chunk)
        return chunks

    async def create(self, ref: Ref, created: float, state: Chunks, receipts: Iterable[Receipts]) -> bool:
        member, limit = "/".join(ref), self._settings.max_streams
        if await self._command("exists", _key(ref.name, "head")):
            return False
        if not await self._evaluate(scripts.ENROL, [_INDEX_KEY], member, limit, self.now(), durable=True):
            raise base.too_many_streams(limit)
        uploads = [_key(ref.name, f"upload:{ref.incarnation}:{part}") for part in ("state", "receipts")]
        start = base.first_cursor(ref)
        try:
            await self._upload(uploads[0], start.token, state)
            for page in receipts:
                await self._command("hset", uploads[1], mapping=page)
                await self._command("expire", uploads[1], _ABANDONED_SECONDS)
            fields = (ref.name, repr(created), start.position, len(state), self._receipts_ms)
            made = await self._run(scripts.CREATE, ref, "", *fields, extra=uploads, durable=True)
        except (StoreFull, InputError):
            await self._abandon(member, uploads)
            raise
        if not made:
            await self._abandon(member, uploads)
        return bool(made)

    async def _abandon(self, member: str, uploads: list[str]) -> None:
        await self._command("zrem", _INDEX_KEY, member)
        await self._command("unlink", *uploads)

    async def delete(self, ref: Ref) -> None:
        try:
            await self._run(scripts.DELETE, ref, "", durable=True)
        except NoSuchStream:  # perhaps by this very call, sent twice
            await self._command("zrem", _INDEX_KEY, "/".join(ref))
            raise
        await self._command("zrem", _INDEX_KEY, "/".join(ref))

    async def head(self, name: str) -> Head:
        fields = await self._command("hmget", _key(name, "head"), _HEAD_FIELDS)
        if fields[0] is None:
            raise NoSuchStream(name)
        return _head(name, fields)

    async def heads(self, note: str = "") -> list[tuple[Head, bytes | None]]:
        names = {ref.name for ref in await self._index()}
        shards: dict[Node, list[str]] = {}
        for name in names:
            with suppress(StoreUnavailable):  # no node serves its slot
                shards.setdefault(self._link.primary(_key(name, "head")), []).append(name)
        found: dict[str, list[Any]] = {}
        for part in await answers(
            _read_heads(node, shards.get(node, []), note) for node in self._link.primaries
        ):
            found |= part
        for ref, when in list(self._enrolled.items()):
            gone = ref.name in found and found[ref.name][0] != ref.incarnation.encode()
            if gone and when < self.now() - _ABANDONED_SECONDS:  # left by a crash
                with suppress(StoreUnavailable):
                    await self._command("zrem", _INDEX_KEY, "/".join(ref))
        return [
            (_head(name, found[name][:-1]), found[name][-1])
            if name in found
            else (base.out_of_reach(name), None)
            for name in sorted(names)
            if name not in found or found[name][0]
        ]

    async def _index(self) -> list[Ref]:
        try:
            members = await self._command("zrange", _INDEX_KEY, 0, -1, withscores=True)
        except StoreUnavailable:  # its shard is down, so the others are searched, which is slower
            if len(self._link.primaries) == 1:
                raise
            found = await answers(node.call(_scan_heads) for node in self._link.primaries)
            return [*self._enrolled, *chain.from_iterable(found)]
        self._enrolled = {Ref(*member.decode().split("/")): when for member, when in members}
        return list(self._enrolled)

    async def append(self, ref: Ref, commit: Commit, holder: str = "") -> Entry | dict[bytes, bytes]:
        if len(commit.data) <= base.CHUNK_BYTES:
            # redis-py sends a view as it is, where it would copy bytes twice.
            data = memoryview(commit.data) if commit.size > _COPIED_BYTES else commit.data
            return await self._append(ref, commit, holder, data)
        # Redis serves nobody else while it runs a command, so a large commit goes ahead of its entry in chunks.
        upload, chunks = _new_upload(ref), base.in_chunks(commit.data)
        try:
            await self._upload(upload, commit.token, chunks)
            return await self._append(ref, commit, holder, len(chunks), upload)
        finally:
            with suppress(StoreUnavailable):  # it expires anyway
                await self._command("unlink", upload)

    async def _append(
        self, ref: Ref, commit: Commit, holder: str, data: bytes | memoryview | int, *upload: str
    ) -> Entry | dict[bytes, bytes]:
        fields = ref.name, commit.sequence, commit.token, commit.size, self._receipts_ms, data
        receipts = chain.from_iterable(commit.receipts.items())
        keys = [_key(ref.name, f"writer:{commit.writer}"), *upload]
        outcome, *answer = await self._run(
            scripts.APPEND, ref, holder, *fields, *receipts, extra=keys, size=commit.size, durable=True
        )
        if outcome == scripts.KEY_USED:
            return dict(zip(answer[::2], answer[1::2], strict=True))
        return Entry(answer[1].decode(), Cursor(int(answer[0]), commit.token), commit.data)

    async def read(self, ref: Ref, after: int, until: int) -> list[Entry]:
        key, entries = _key(ref.name, "log"), []
        read = partial(self._command, "xrange", key, after + 1)
        found = await read(until, size=until - after)
        for at, entry in found or await read("+", count=1, size=self._settings.max_body_bytes):
            end = Cursor(int(at[:-2]), entry[b"token"].decode())
            if count := int(entry.get(b"chunks", 0)):
                chunks = await self._download(f"{key}:{end.position}", end.token, count)
                if len(chunks) < count:  # trimmed meanwhile
                    break
                entry[b"data"] = await asyncio.to_thread(b"".join, chunks)
            entries.append(Entry(entry[b"previous"].decode(), end, entry[b"data"]))
        return entries

    async def load(self, ref: Ref) -> tuple[Cursor, list[bytes]]:
        key, attempted = _key(ref.name, "checkpoint"), None
        while True:
            position, token, count = await self._fields(ref, "saved", "saved_token", "chunks")
            at = Cursor(int(position), token.decode())
            chunks = await self._download(key, at.token, int(count))
            # If some are missing, it was replaced meanwhile, or else is damaged, which the caller will find.
            if len(chunks) == int(count) or at == attempted:
                return at, chunks
            attempted = at

    async def receipts(self, ref: Ref) -> AsyncIterator[Receipts]:
        for part in ("receipts", "old_receipts"):
            cursor = None
            while cursor != 0:
                cursor, page = await self._command("hscan", _key(ref.name, part), cursor or 0, count=_PAGE)
                yield page
        await self._fields(ref)

    async def has_receipt(self, ref: Ref, key: bytes) -> bool:
        await self._fields(ref)
        for part in ("receipts", "old_receipts"):  # in the order that a receipt moves
            if await self._command("hexists", _key(ref.name, part), key):
                return True
        return False

    async def note(self, ref: Ref, key: str) -> bytes | None:
        return (await self._fields(ref, f"note:{key}"))[0]

    async def changes(self) -> AsyncGenerator[set[str], None]:
        async with aclosing(self._link.listen(scripts.CHANNEL)) as messages:
            async for name in messages:
                yield {name.decode()} if name else set()

    async def lease(self, ref: Ref, holder: str, seconds: float) -> float:
        return await self._run(scripts.LEASE, ref, "", holder, round(seconds * 1000)) / 1000

    async def set_note(self, ref: Ref, holder: str, key: str, value: bytes) -> None:
        await self._run(scripts.SET_NOTE, ref, holder, key, value)

    async def save(self, ref: Ref, holder: str, at: Cursor, state: Chunks) -> None:
        upload = _new_upload(ref)
        # A full Redis could never recover if it refused a checkpoint that frees more than it takes.
        frees_memory = at.position - int((await self._fields(ref, "trimmed"))[0]) > sum(map(len, state))
        try:
            try:
                await self._upload(upload, at.token, state)
            except StoreFull:
                if not frees_memory:
                    raise
                await self._upload(upload, at.token, state, even_if_full=True)
            size = self._settings.max_body_bytes  # the script reads the entry at the checkpoint
            await self._run(scripts.SAVE, ref, holder, *at, len(state), extra=[upload], size=size)
        finally:
            await self._command("unlink", upload)

    async def trim(self, ref: Ref, holder: str, position: int) -> None:
        await self._run(scripts.TRIM, ref, holder, position)

    async def scrub(self) -> None:
        for node in self._link.primaries:
            with suppress(Denied):  # a hosted Redis rewrites its files in its own time
                await node.command("BGREWRITEAOF")


async def _read_heads(node: Node, names: list[str], note: str) -> dict[str, list[Any]]:
    async def fetch(page: list[str], client: Any) -> list[Any]:
        pipeline = client.pipeline(transaction=False).ping()
        for name in page:
            pipeline.execute_command("HMGET", _key(name, "head"), *_HEAD_FIELDS, f"note:{note}")
        return (await pipeline.execute())[1:]

    found: dict[str, list[Any]] = {}
    for offset in range(0, max(len(names), 1), _PAGE):
        page = names[offset : offset + _PAGE]
        found |= zip(page, await node.call(partial(fetch, page)), strict=True)
    return found


async def _scan_heads(client: Any) -> list[Ref]:
    before, after = _key("\0", "head").split("\0")
    keys = [key.decode() async for key in client.scan_iter(f"{before}*{after}", count=_PAGE)]
    return [Ref(key.removeprefix(before).removesuffix(after), "") for key in keys]
