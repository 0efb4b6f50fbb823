"""One webhook address, signed for as Standard Webhooks lays out. An address is a secret, as Slack's are."""

import asyncio
import base64
import hmac
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from orthostream.errors import InputError

TIMEOUT = 10
_ENCODED = "whsec_"


@dataclass
class Failure:
    reason: str  # safe to log
    retry_after: float = 0
    refused: bool = False  # the receiver objects to this very message


def check_destinations(urls: list[str], secret: str | None) -> None:
    """Raise InputError for settings that cannot work, without repeating an address or the secret."""
    for position, url in enumerate(urls, 1):
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise InputError(f"webhook URL {position} is not an http:// or https:// address")
    if urls:
        _signing_key(secret or "")


def _signing_key(secret: str) -> bytes:
    """Receivers' libraries read a secret as base64, each in its own way if it is not quite that."""
    with suppress(ValueError):
        if secret.startswith(_ENCODED) and (key := base64.b64decode(secret[len(_ENCODED) :], validate=True)):
            return key
    raise InputError(
        f"webhooks are signed: set ORTHOSTREAM_WEBHOOK_SECRET to {_ENCODED} and a key in base64, as in"
        f' "{_ENCODED}$(openssl rand -base64 32)"'
    )


class Destination:
    def __init__(self, position: int, url: str, secret: str) -> None:
        import httpx

        for library in ("httpx", "httpcore"):  # below this level they log every address
            logging.getLogger(library).setLevel(logging.WARNING)
        self.position = position  # how logs name it
        self.fingerprint = hmac.digest(b"destination", url.encode(), "sha256").hex()[:16]  # and the store
        self.gone = False  # it has answered 410, which asks for no more
        self._url = url
        self._key = _signing_key(secret)
        self._client = httpx.AsyncClient(timeout=None)  # its own pool: a slow receiver holds up no other

    async def send(self, alert_id: str, body: str) -> Failure | None:
        timestamp = str(int(time.time()))
        signature = hmac.digest(self._key, f"{alert_id}.{timestamp}.{body}".encode(), "sha256")
        headers = {
            "Content-Type": "application/json",
            "Webhook-Id": alert_id,
            "Webhook-Timestamp": timestamp,
            "Webhook-Signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            request = self._client.stream("POST", self._url, content=body, headers=headers)
            async with asyncio.timeout(TIMEOUT), request as response:
                status, retry_after = response.status_code, response.headers.get("Retry-After", "")
        except Exception as error:  # only its type is kept, as its message may hold the address
            return Failure(type(error).__name__)
        if 200 <= status < 300:
            return None
        self.gone |= status == 410
        wait = float(retry_after) if retry_after.isdecimal() else 0
        return Failure(f"status {status}", wait, refused=status in (400, 413, 422))

    async def aclose(self) -> None:
        await self._client.aclose()
