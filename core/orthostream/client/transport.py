"""Requests to a server: retried while that is safe and may help, and refusals raised as errors."""

import os
import random
import time
from collections.abc import Iterator
from typing import Any

import httpx

from orthostream.errors import InputError

_NOT_TAKEN = {429, 503}
_LOST_BEHIND_A_PROXY = {502, 504}
_PIECE_BYTES = 2**20  # httpx copies a body's remainder after each write, which for a large one is quadratic
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_PATIENCE_WITH_A_SILENT_ADDRESS = 3.0  # one that has never answered is more often wrong than restarting


class Refusal(InputError):
    """The server refused a request, which changed nothing. `status` is the HTTP status."""

    def __init__(self, response: httpx.Response) -> None:
        details = _details(response)
        if response.status_code == 401:  # the server's own advice is about headers
            details["message"] = "the key is missing or wrong; set ORTHOSTREAM_API_KEY to the server's key"
        super().__init__(details["message"])  # which already names the row and the column
        self.status = response.status_code
        self.row = details.get("row")
        self.column = details.get("column")


class Unavailable(ConnectionError):
    """The server failed, or stayed busy or out of reach. The request may have been taken."""


class Transport:
    def __init__(self, url: str, api_key: str | None, timeout: float, retry_for: float) -> None:
        api_key = (api_key or os.environ.get("ORTHOSTREAM_API_KEY", "")).strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key must be printable ASCII")
        self.http = httpx.Client(
            base_url=_address(url),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=timeout,
        )
        self.timeout = timeout
        self.retry_for = retry_for
        self._has_answered = False

    def request(
        self, method: str, path: str, *, repeatable: bool = True, stream: bool = False, **options: Any
    ) -> httpx.Response:
        """A successful answer. Unless it is `repeatable`, a request that may have arrived is not retried."""
        if len(content := options.get("content", b"")) > _PIECE_BYTES:
            options["content"] = [
                content[at : at + _PIECE_BYTES] for at in range(0, len(content), _PIECE_BYTES)
            ]
            options["headers"] = options["headers"] | {"Content-Length": str(len(content))}
        request = self.http.build_request(method, path, **options)
        failing_since = None
        pauses = _pauses()
        while True:
            pause = next(pauses)
            try:
                response = self.http.send(request, stream=stream)
                self._has_answered = True
                if response.is_success and "html" not in response.headers.get("Content-Type", ""):
                    return response
                response.read()
            except httpx.TransportError as error:
                cause = str(error) or type(error).__name__
                retry = repeatable or isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            else:
                status = response.status_code
                if status < 500 and status not in _NOT_TAKEN:
                    raise Refusal(response)
                cause = _details(response)["message"]
                retry = status in _NOT_TAKEN or (repeatable and status in _LOST_BEHIND_A_PROXY)
                asked = response.headers.get("Retry-After", "")
                pause += int(asked) if asked.isdecimal() else 0
            failing_since = failing_since or time.monotonic()
            if not retry or time.monotonic() + pause - failing_since > self._patience():
                hint = (
                    "" if self._has_answered else "; check the URL, and that `orthostream serve` is running"
                )
                raise Unavailable(f"{self.http.base_url.netloc.decode()} is unavailable: {cause}{hint}")
            time.sleep(pause)

    def _patience(self) -> float:
        return self.retry_for if self._has_answered else min(self.retry_for, _PATIENCE_WITH_A_SILENT_ADDRESS)


def _address(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError("the server's URL must look like http://127.0.0.1:8000")
    return address


def _pauses() -> Iterator[float]:
    """Doubling, with jitter so that senders who failed together do not return together."""
    pause = _FIRST_PAUSE
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _details(response: httpx.Response) -> dict[str, Any]:
    """The error's JSON. A proxy or another program at the address answers in its own way."""
    try:
        details = response.json()
    except ValueError:
        details = None
    if isinstance(details, dict) and isinstance(details.get("message"), str):
        return details
    answer = f"{response.status_code} {response.reason_phrase}"
    return {"message": f"the answer ({answer}) did not come from Orthostream; check the URL and any proxy"}
