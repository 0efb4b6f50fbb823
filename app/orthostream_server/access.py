"""Who may make a request: by bearer key, or without keys, by where it comes from."""

import base64
import hashlib
import ipaddress
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from orthostream.errors import InputError
from orthostream_server.errors import Forbidden, Unauthorized
from orthostream_server.settings import Settings

Headers = dict[bytes, bytes]

_PROBES = {"/healthz", "/readyz"}
_PAGES = {"/", "/docs", "/openapi.json", "/favicon.ico"}
_PAGE_FOLDERS = ("/static/", "/docs/")
_STREAMS, _SOURCES = "/v1/streams/", "/v1/sources/"
_READ, _INGEST = ("read",), ("ingest",)
# By method and what follows the stream's name. Whatever is not listed needs an admin key.
_STREAM_SCOPES: dict[tuple[str, str], tuple[str, ...]] = {
    ("POST", "events"): _INGEST,
    ("POST", "nuisance-events"): _INGEST,
    ("POST", "files"): _INGEST,
    ("POST", "files/rows"): _INGEST,
    ("GET", "files"): _INGEST,
    ("GET", ""): _READ + _INGEST,  # a sender needs the spec
    ("GET", "estimate"): _READ,
    ("GET", "diagnostics"): _READ,
    ("GET", "history"): _READ,
    ("GET", "report"): _READ,
    ("GET", "live"): _READ,
    ("POST", "predict"): _READ,
}
_SOURCE_SCOPES: dict[tuple[str, str], tuple[str, ...]] = {
    ("POST", "events"): _INGEST,
    ("POST", "v1/batch"): _INGEST,
    ("POST", "files"): _INGEST,
    ("POST", "files/compare"): _INGEST,
    ("GET", "positions"): _INGEST + _READ,
    ("GET", ""): _READ,
}
# The answer to a file tells whether the source has an event, so a key that may be public cannot send one.
_SOURCE_KEY_ACTIONS = ("events", "v1/batch", "positions")
_OTHER_SCOPES = {
    ("GET", "/v1/streams"): (*_READ, "some stream"),
    ("GET", "/v1/sources"): _READ,
    ("GET", "/v1/limits"): (*_READ, *_INGEST, "some stream", "some source"),
    ("GET", "/metrics"): _READ,
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@lru_cache(64)
def _names_loopback(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode('latin-1')}").hostname or "")
    except ValueError:
        return False


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so that the time taken says nothing about them."""
    return hashlib.sha256(key).digest()


class Grant(NamedTuple):
    """What a key may do: its scopes, of which `source NAME` and `stream NAME` are limited to that one."""

    scopes: frozenset[str]

    @property
    def admin(self) -> bool:
        return "admin" in self.scopes

    def reads(self, stream: str) -> bool:
        return not self.scopes.isdisjoint(("admin", "read", f"stream {stream}"))

    def require(self, enough: tuple[str, ...], limited: Iterable[str] = ()) -> None:
        if self.scopes.isdisjoint(("admin", *enough, *limited)):
            raise Forbidden(f"this needs a key with the {(*enough, 'admin')[0]} scope")


_EVERYTHING = Grant(frozenset({"admin"}))


class Access:
    def __init__(self, settings: Settings) -> None:
        self._grants: dict[bytes, Grant] = {}
        admin_keys = [*settings.admin_keys, *([settings.api_key] if settings.api_key else [])]
        for scope, keys in {
            "admin": admin_keys,
            "ingest": settings.ingest_keys,
            "read": settings.read_keys,
        }.items():
            for key in keys:
                self._allow(key, scope)
        for kind, pairs in {"source": settings.source_keys, "stream": settings.stream_keys}.items():
            for name, equals, key in (pair.partition("=") for pair in pairs):
                if not (name and equals and key):
                    raise InputError(
                        f"ORTHOSTREAM_{kind.upper()}_KEYS lists NAME=KEY pairs, separated by commas"
                    )
                self._allow(key, f"{kind} {name}", f"some {kind}")
        if not self._grants and not is_loopback(settings.host):
            raise InputError(
                f"without a key, anyone who can reach {settings.host!r} could read and delete every stream;"
                " set ORTHOSTREAM_API_KEY, or listen on 127.0.0.1"
            )

    def _allow(self, key: str, *scopes: str) -> None:
        if not (key.strip() and key.isascii() and key.strip().isprintable()):
            raise InputError("an API key must be printable ASCII; try `openssl rand -hex 24`")
        digest = _digest(key.strip().encode())
        self._grants[digest] = Grant(self._grants.get(digest, Grant(frozenset())).scopes | set(scopes))

    def check(self, method: str, path: str, headers: Headers) -> Grant | None:
        """None where no key is needed, or where the route is to find one in the body."""
        if path in _PROBES or path in _PAGES or path.startswith(_PAGE_FOLDERS):
            return None
        if not self._grants:
            _check_origin(headers)
            return _EVERYTHING
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        key = key if scheme.lower() == b"bearer" else _user_name(key) if path.startswith(_SOURCES) else b""
        if path.startswith(_SOURCES):
            name, _, action = path.removeprefix(_SOURCES).partition("/")
            enough = _SOURCE_SCOPES.get((method, action), ())
            if (method, action) == ("POST", "v1/batch") and not scheme:
                return None
            # A browser repeats basic credentials by itself, so they serve for sending alone.
            grant = self._grant(key if scheme.lower() == b"bearer" or enough == _INGEST else b"")
            grant.require(enough, [f"source {name}"] if enough and action in _SOURCE_KEY_ACTIONS else [])
        elif path.startswith(_STREAMS):
            name, _, action = path.removeprefix(_STREAMS).partition("/")
            grant, enough = self._grant(key), _STREAM_SCOPES.get((method, action), ())
            grant.require(enough, [f"stream {name}"] if "read" in enough else [])
        else:
            grant = self._grant(key)
            grant.require(_OTHER_SCOPES.get((method, path), ()))
        return grant

    def check_write_key(self, source: str, key: bytes) -> None:
        self._grant(key).require(_INGEST, [f"source {source}"])

    def _grant(self, key: bytes) -> Grant:
        if grant := self._grants.get(_digest(key.strip())):
            return grant
        raise Unauthorized("the key is missing or wrong; send the header 'Authorization: Bearer KEY'")


def _user_name(credentials: bytes) -> bytes:
    """Segment's clients send their key as the user name of basic authentication."""
    try:
        return base64.b64decode(credentials).removesuffix(b":")
    except ValueError:
        return b""


def _check_origin(headers: Headers) -> None:
    """Keeps other sites' pages from using the browser's access to loopback."""
    host = headers.get(b"host", b"localhost")
    if not _names_loopback(host):  # DNS rebinding: a site's own name, pointed at this machine
        raise Forbidden("without a key, the host must be localhost or 127.0.0.1; or set ORTHOSTREAM_API_KEY")
    origin = headers.get(b"origin")
    foreign = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
    if foreign or (origin is not None and origin.partition(b"://")[2] != host):
        raise Forbidden("a page on another origin cannot use a server without a key; set ORTHOSTREAM_API_KEY")
