"""Reads a Redis URL, which may name several hosts."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import parse_url

from orthostream.errors import InputError

Address = tuple[str, int]  # a Unix socket is its path and 0

_FORMS = "redis://HOST:PORT/DB, rediss://..., unix://PATH or redis+sentinel://HOST:PORT,HOST:PORT/NAME"


class RedisUrl(NamedTuple):
    addresses: list[Address]
    options: dict[str, Any]  # for a connection to a server that holds data
    sentinel_name: str | None
    sentinel_options: dict[str, Any]


def read_url(text: str) -> RedisUrl:
    try:
        url = _read(text)
        pool: Any = ConnectionPool(**url.options)
        pool.make_connection()  # unconnected, but it refuses an unknown option
    except (ValueError, TypeError):
        raise InputError(f"the Redis URL cannot be read; write it as {_FORMS}") from None
    return url


def _read(text: str) -> RedisUrl:
    url = urlsplit(text)
    if url.scheme == "unix":
        options: dict[str, Any] = dict(parse_url(text))
        return RedisUrl([(options["path"], 0)], options, None, {})
    scheme = url.scheme.removesuffix("+sentinel")
    login, _, hosts = url.netloc.rpartition("@")
    name, database, default_port = None, url.path.strip("/"), 6379
    if scheme != url.scheme:
        (name, _, database), default_port = database.partition("/"), 26379
        if not name:
            raise ValueError("the primary has no name")
    options = dict(parse_url(f"{scheme}://{login}@host/{database}?{url.query}"))
    for_sentinels = {key: value for key, value in options.items() if key.startswith(("ssl", "connection_"))}
    for_sentinels |= {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    places = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(place.hostname or "localhost", place.port or default_port) for place in places]
    return RedisUrl(addresses, options, name, for_sentinels)
