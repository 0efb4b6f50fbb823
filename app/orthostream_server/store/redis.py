"""The Redis store. A stream's keys share one hash tag, so a cluster keeps them together."""

import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Any

from orthostream.errors import InputError
from orthostream_server.errors import LeaseLost, NoSuchStream, StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.store import base
from orthostream_server.store import redis_scripts as scripts
from orthostream_server.store.base import Chunks, Commit, Cursor, Entry, Head, Receipts, Ref
from orthostream_server.store.redis_link import Link, StoreFull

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
        self._link = Link(settings.redis_url or "", settings.store_timeout)

    async def _command(self, method: str, *args: Any, size: int = 0, **options: Any) -> Any:
        return await self._link.call(partial(getattr(self._link.client, method), *args, **options), size)

    async def _evaluate(self, script: str, keys: Sequence[str], *args: Any, size: int = 0) -> Any:
        return await self._command("eval", script, len(keys), *keys, *args, size=size)

    async def _run(
        self, script: str, ref: Ref, holder: str, *args: Any, extra: Sequence[str] = (), size: int = 0
    ) -> Any:
        answer = await self._evaluate(script, _keys(ref, extra), ref.incarnation, holder, *args, size=size)
        return _unless_refused(ref, answer)

    async def _fields(self, ref: Ref, *fields: str) -> list[Any]:
        incarnation, *values = await self._command("hmget", _key(ref.name, "head"), "incarnation", *fields)
        if incarnation != ref.incarnation.encode():
            raise NoSuchStream(ref.name)
        return values

    async def _replicate(self, ref: Ref) -> None:
        if self._settings.redis_wait_replicas:
            await self._link.await_replicas(_key(ref.name, "wait"), self._settings.redis_wait_replicas)

    async def open(self) -> None:
        await self._link.open()
        for facts in await self._configurations():
            if int(str(facts.get("redis_version", 7)).partition(".")[0]) < 7:
                raise InputError(
                    f"Redis {facts['redis_version']} is too old; use Redis 7 or later, or Valkey"
                )
            if problem := _eviction(facts):
                raise InputError(problem)
        found = await self._command("get", _FORMAT_KEY)
        if found is None:
            await self._command("set", _FORMAT_KEY, base.STORE_FORMAT, nx=True)
        base.check_format(int(found or base.STORE_FORMAT))

    async def close(self) -> None:
        await self._link.close()

    async def _configurations(self) -> list[dict[str, Any]]:
        """What each primary will tell of itself. Hosted services hide CONFIG, and some of INFO."""
        infos = await self._link.on_every_primary("INFO")
        configs = await self._link.on_every_primary("CONFIG GET", "appendfsync", "maxmemory-policy")
        return [(info or {}) | (config or {}) for info, config in zip(infos, configs, strict=False)]

    async def check(self) -> list[str]:
        await self._command("get", _FORMAT_KEY)
        found = (check(facts) for facts in await self._configurations() for check in (_eviction, _durability))
        return sorted({warning for warning in found if warning})

    async def _upload(self, key: str, version: str, state: Chunks, even_if_full: bool = False) -> None:
        """Chunks go under a key that expires unless it is adopted. Their names tell checkpoints apart."""
        for number, chunk in enumerate(state):
            field = f"{version}:{number}"
            if number and not even_if_full:
                await self._command("hset", key, field, chunk, size=len(chunk))
            else:
                await self._evaluate(scripts.UPLOAD, [key], field, chunk, _ABANDONED_SECONDS, size=len(chunk))

    async def create(self, ref: Ref, created: float, state: Chunks, receipts: Receipts) -> bool:
        member, limit = "/".join(ref), self._settings.max_streams
        if await self._command("exists", _key(ref.name, "head")):
            return False
        if not await self._evaluate(scripts.ENROL, [_INDEX_KEY], member, limit, time.time()):
            raise base.too_many_streams(limit)
        uploads = [_key(ref.name, f"upload:{ref.incarnation}:{part}") for part in ("state", "receipts")]
        start, pairs = base.first_cursor(ref), list(receipts.items())
        try:
            await self._upload(uploads[0], start.token, state)
            for offset in range(0, len(pairs), _PAGE):
                await self._command("hset", uploads[1], mapping=dict(pairs[offset : offset + _PAGE]))
                await self._command("expire", uploads[1], _ABANDONED_SECONDS)
            fields = (ref.name, repr(created), start.position, len(state), self._receipts_ms)
            made = await self._run(scripts.CREATE, ref, "", *fields, extra=uploads)
        except StoreFull:
            await self._abandon(member, uploads)
            raise
        if not made:
            await self._abandon(member, uploads)
        await self._replicate(ref)
        return bool(made)

    async def _abandon(self, member: str, uploads: list[str]) -> None:
        await self._command("zrem", _INDEX_KEY, member)
        await self._command("unlink", *uploads)

    async def delete(self, ref: Ref) -> None:
        try:
            await self._run(scripts.DELETE, ref, "")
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
        async def fetch(refs: list[Ref]) -> list[Any]:
            pipeline = self._link.client.pipeline(transaction=False)
            for ref in refs:
                pipeline.execute_command("HMGET", _key(ref.name, "head"), *_HEAD_FIELDS, f"note:{note}")
            return await pipeline.execute()

        members = await self._command("zrange", _INDEX_KEY, 0, -1, withscores=True)
        enrolled = {Ref(*member.decode().split("/")): when for member, when in members}
        refs, heads = sorted(enrolled), []
        for offset in range(0, len(refs), _PAGE):
            page = refs[offset : offset + _PAGE]
            for ref, fields in zip(page, await self._link.call(partial(fetch, page)), strict=True):
                if fields[0] == ref.incarnation.encode():
                    heads.append((_head(ref.name, fields[:-1]), fields[-1]))
                elif enrolled[ref] < time.time() - _ABANDONED_SECONDS:  # left by a crash
                    await self._command("zrem", _INDEX_KEY, "/".join(ref))
        return heads

    async def append(self, ref: Ref, commit: Commit, holder: str = "") -> Entry | dict[bytes, bytes]:
        keys = _keys(ref, [_key(ref.name, f"writer:{commit.writer}")])
        fields = (
            ref.incarnation,
            holder,
            ref.name,
            commit.sequence,
            commit.token,
            commit.size,
            self._receipts_ms,
        )
        receipts = [*chain.from_iterable(commit.receipts.items())]
        # redis-py sends a view as it is, where it would copy bytes twice.
        data = memoryview(commit.data) if commit.size > _COPIED_BYTES else commit.data
        reply = await self._evaluate(scripts.APPEND, keys, *fields, data, *receipts, size=commit.size)
        outcome, *answer = _unless_refused(ref, reply)
        await self._replicate(ref)  # also for a used key: its first attempt may not have been confirmed
        if outcome == scripts.KEY_USED:
            return dict(zip(answer[::2], answer[1::2], strict=True))
        return Entry(answer[1].decode(), Cursor(int(answer[0]), commit.token), commit.data)

    async def read(self, ref: Ref, after: int, until: int) -> list[Entry]:
        read = partial(self._command, "xrange", _key(ref.name, "log"), after + 1)
        found = await read(until, size=until - after)
        found = found or await read("+", count=1, size=self._settings.max_body_bytes)
        return [
            Entry(entry[b"previous"].decode(), Cursor(int(at[:-2]), entry[b"token"].decode()), entry[b"data"])
            for at, entry in found
        ]

    async def load(self, ref: Ref) -> tuple[Cursor, list[bytes]]:
        key, attempted = _key(ref.name, "checkpoint"), None
        while True:
            position, token, count = await self._fields(ref, "saved", "saved_token", "chunks")
            at = Cursor(int(position), token.decode())
            chunks: list[bytes] = []
            while len(chunks) < int(count):
                chunk = await self._command("hget", key, f"{at.token}:{len(chunks)}", size=base.CHUNK_BYTES)
                if chunk is None:  # replaced meanwhile, or else damaged, which the caller will find
                    break
                chunks.append(chunk)
            if len(chunks) == int(count) or at == attempted:
                return at, chunks
            attempted = at

    async def receipts(self, ref: Ref) -> dict[bytes, bytes]:
        receipts: dict[bytes, bytes] = {}
        for part in ("receipts", "old_receipts"):
            cursor = None
            while cursor != 0:
                cursor, page = await self._command("hscan", _key(ref.name, part), cursor or 0, count=_PAGE)
                receipts |= page
        await self._fields(ref)
        return receipts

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
        upload = _key(ref.name, f"upload:{secrets.token_hex(8)}")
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


def _eviction(facts: dict[str, Any]) -> str | None:
    # The volatile policies count too: receipts have an expiry.
    policy = facts.get("maxmemory-policy") or facts.get("maxmemory_policy", "noeviction")
    if policy == "noeviction":
        return None
    return f"Redis can evict stored events (maxmemory-policy is {policy}); set it to noeviction"


def _durability(facts: dict[str, Any]) -> str | None:
    mend = "set appendonly yes and appendfsync always"
    if facts.get("aof_enabled") == 0 or facts.get("appendfsync", "always") != "always":
        return f"Redis does not fsync every write, so a crash can lose acknowledged events; {mend}"
    if "appendfsync" not in facts:
        return f"Redis hides its configuration, so it may not fsync every write; if you can, {mend}"
    return None
