"""Who may make a request: by bearer key, or without keys, by where it comes from."""

import hashlib
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from orthostream.errors import InputError
from orthostream_server.errors import Forbidden, Unauthorized
from orthostream_server.settings import Settings

Headers = dict[bytes, bytes]

_PROBES = {"/healthz", "/readyz"}
_PAGES = {"/", "/docs", "/openapi.json", "/favicon.ico"}
_PAGE_FOLDERS = ("/static/", "/docs/")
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
    ("GET", "live"): _READ,
    ("POST", "predict"): _READ,
}
_OTHER_SCOPES = {("GET", "/v1/streams"): _READ, ("GET", "/metrics"): _READ}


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


class Access:
    def __init__(self, settings: Settings) -> None:
        self._scopes: dict[bytes, set[str]] = {}
        admin_keys = [*settings.admin_keys, *([settings.api_key] if settings.api_key else [])]
        for scope, keys in {
            "admin": admin_keys,
            "ingest": settings.ingest_keys,
            "read": settings.read_keys,
        }.items():
            for key in keys:
                if not (key.strip() and key.isascii() and key.strip().isprintable()):
                    raise InputError("an API key must be printable ASCII; try `openssl rand -hex 24`")
                self._scopes.setdefault(_digest(key.strip().encode()), set()).add(scope)
        if not self._scopes and not is_loopback(settings.host):
            raise InputError(
                f"without a key, anyone who can reach {settings.host!r} could read and delete every stream;"
                " set ORTHOSTREAM_API_KEY, or listen on 127.0.0.1"
            )

    def check(self, method: str, path: str, action: str | None, headers: Headers) -> None:
        """`action` is what follows the stream's name in the path, if there is one."""
        if action is None and (path in _PROBES or path in _PAGES or path.startswith(_PAGE_FOLDERS)):
            return
        if not self._scopes:
            _check_origin(headers)
            return
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        held = self._scopes.get(_digest(key.strip())) if scheme.lower() == b"bearer" else None
        if held is None:
            raise Unauthorized("the key is missing or wrong; send the header 'Authorization: Bearer KEY'")
        if "admin" not in held:
            enough = (
                _OTHER_SCOPES.get((method, path)) if action is None else _STREAM_SCOPES.get((method, action))
            )
            if held.isdisjoint(enough or ()):
                raise Forbidden(f"this needs a key with the {(enough or ['admin'])[0]} scope")


def _check_origin(headers: Headers) -> None:
    """Keeps other sites' pages from using the browser's access to loopback."""
    host = headers.get(b"host", b"localhost")
    if not _names_loopback(host):  # DNS rebinding: a site's own name, pointed at this machine
        raise Forbidden("without a key, the host must be localhost or 127.0.0.1; or set ORTHOSTREAM_API_KEY")
    origin = headers.get(b"origin")
    foreign = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
    if foreign or (origin is not None and origin.partition(b"://")[2] != host):
        raise Forbidden("a page on another origin cannot use a server without a key; set ORTHOSTREAM_API_KEY")
