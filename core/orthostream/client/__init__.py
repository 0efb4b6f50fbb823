"""The HTTP API, called with the library's specs and tables and answering with its results."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

import httpx
import msgspec

from orthostream.client.bodies import json_body, rows_body
from orthostream.client.transport import Refusal, Transport, Unavailable
from orthostream.errors import InputError
from orthostream.result import Diagnostics, History, Prediction, Result

if TYPE_CHECKING:
    from orthostream.spec.keywords import Moment

__all__ = ["Client", "Receipt", "Refusal", "Unavailable"]

_RECONNECT_PAUSE = 0.25
_COMPARING_SECONDS = 3_600
_LIVE_SILENCE = 60.0  # the server pings an idle connection several times within this


@dataclass
class Receipt:
    """The answer to a request whose events are now durable."""

    accepted: int
    n: int
    pending: int
    theta: list[float | None]
    replayed: bool = False  # the stream had these events already, under the same key


class Client:
    """A connection to a server, which threads may share.

    While the server is busy or out of reach, a call is retried for `retry_for` seconds and then raises
    `Unavailable`; retried events count once. Bad input raises `Refusal`, an `InputError`.
    `api_key` defaults to ORTHOSTREAM_API_KEY.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float = 60,
        retry_for: float = 120,
    ) -> None:
        self._transport = Transport(url, api_key, timeout, retry_for)
        self._request = self._transport.request

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._transport.http.close()

    def create(self, name: str, spec: Mapping[str, Any] | None = None, /, **fields: Any) -> bool:
        """Create a stream from a spec or its fields. False if it already exists with the same spec."""
        return self._request("PUT", _path(name), **json_body({**(spec or {}), **fields})).status_code == 201

    def infer_spec(self, rows: object, **fields: Any) -> dict[str, Any]:
        """A spec with its `arms` and `categorical` completed from a table."""
        query = {"spec": json_body(fields)["content"].decode()}
        return self._request("POST", "/v1/specs/infer", params=query, **rows_body(rows)).json()

    def streams(self) -> list[dict[str, Any]]:
        return self._request("GET", "/v1/streams").json()["streams"]

    def stream(self, name: str) -> dict[str, Any]:
        """A stream's spec, when it was created, and its recent traffic."""
        return self._request("GET", _path(name)).json()

    def delete(self, name: str) -> None:
        self._request("DELETE", _path(name), repeatable=False)

    def set_allocation(self, name: str, allocation: Mapping[Any, float], at: "Moment | None" = None) -> None:
        """Declare the split. With a time column it applies from `at`, by default the stream's time."""
        when = {} if at is None else {"at": str(at)}
        self._request("PATCH", _path(name), **json_body({"allocation": allocation, **when}))

    def revise(self, name: str, **fields: Any) -> None:
        """Change the spec's fields, such as `min_size`, or the roles and margins in `outcomes`."""
        self._request("PATCH", _path(name), **json_body(fields))

    def send(self, name: str, rows: object, *, key: str | None = None) -> Receipt:
        """Add a dict, a list or generator of dicts, or a table, whole or not at all.

        Give a `key` of your own to make the call safe to repeat after this program restarts.
        """
        response = self._post_once(_path(name, "events"), rows, key)
        receipt = msgspec.json.decode(response.content, type=Receipt)
        receipt.replayed = "Idempotent-Replayed" in response.headers
        return receipt

    def files(self, name: str) -> list[dict[str, Any]]:
        """What the stream remembers of its files: a `part` each time that one added rows, and how many are `taken`."""
        return self._request("GET", _path(name, "files")).json()["parts"]

    def send_file_rows(self, name: str, part: str, start: int, rows: object) -> int:
        """For `orthostream send`: rows of a part, or None to pass over it. A 409 says that `start` is out of date."""
        body = {} if rows is None else rows_body(rows)
        query = {"part": part, "start": start}
        return self._request("POST", _path(name, "files/rows"), params=query, **body).json()["accepted"]

    def teach(self, name: str, rows: object, *, key: str | None = None) -> None:
        """Add events that train the nuisances and stay out of the estimate."""
        self._post_once(_path(name, "nuisance-events"), rows, key)

    def close_units(self, name: str, until: "Moment | None" = None) -> None:
        """End the test for good. Its log is complete up to `until`, by default its latest event."""
        self._request("POST", _path(name, "close"), params={} if until is None else {"until": str(until)})

    def estimate(self, name: str, *, wait: float = 0) -> Result:
        """The result, after waiting up to `wait` seconds for the stream to settle."""
        query = {"wait": wait} if wait else {}
        timeout = self._transport.timeout + max(wait, 0)
        response = self._request("GET", _path(name, "estimate"), params=query, timeout=timeout)
        return msgspec.json.decode(response.content, type=Result)

    def history(self, name: str) -> History:
        return msgspec.json.decode(self._request("GET", _path(name, "history")).content, type=History)

    def diagnostics(self, name: str) -> Diagnostics:
        return msgspec.json.decode(self._request("GET", _path(name, "diagnostics")).content, type=Diagnostics)

    def predict(self, name: str, rows: object) -> list[Prediction]:
        """The effects at each row of modifiers."""
        answer = self._request("POST", _path(name, "predict"), **rows_body(rows)).content
        return msgspec.json.decode(answer, type=dict[str, list[Prediction]])["predictions"]

    def live(self, name: str) -> Iterator[Result]:
        """The current result and then each new one, through restarts of the server."""
        while True:
            response = self._request("GET", _path(name, "live"), stream=True, timeout=_LIVE_SILENCE)
            try:
                # Not iter_lines, which also splits at Unicode line breaks inside labels.
                unfinished = b""
                for chunk in response.iter_bytes():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:"):
                            yield msgspec.json.decode(line.removeprefix(b"data:"), type=Result)
            except httpx.TransportError:
                pass
            finally:
                response.close()
            time.sleep(_RECONNECT_PAUSE)

    def export_stream(self, name: str) -> bytes:
        """The whole stream, for `import_stream` on any server."""
        return self._request("GET", _path(name, "export")).content

    def import_stream(self, name: str, data: bytes) -> None:
        headers = {"Content-Type": "application/octet-stream"}
        self._request("POST", _path(name, "import"), repeatable=False, content=data, headers=headers)

    def create_source(self, name: str, spec: Mapping[str, Any]) -> bool:
        """False if it already exists with the same spec."""
        return self._request("PUT", _source_path(name), **json_body(spec)).status_code == 201

    def source(self, name: str) -> dict[str, Any]:
        """A source's spec and streams, what it has seen, and what was unusable."""
        return self._request("GET", _source_path(name)).json()

    def change_source(self, name: str, **fields: Any) -> None:
        self._request("PATCH", _source_path(name), **json_body(fields))

    def delete_source(self, name: str) -> None:
        self._request("DELETE", _source_path(name), repeatable=False)

    def send_to_source(self, name: str, events: object, *, key: str | None = None) -> str:
        """Add events, nested or flat, as `send` does. Returns the key that `retract` takes."""
        key = key or uuid.uuid4().hex
        self._post_once(_source_path(name, "events"), events, key)
        return key

    def erase(self, source: str, unit: object) -> None:
        """Remove the events of the user who has this id."""
        self._request("DELETE", _source_path(source, "units", _segment(str(unit))))

    def retract(self, source: str, key: str) -> None:
        """Take back the events that were sent with this key."""
        self._request("DELETE", _source_path(source, "batches", _segment(quote(key))))

    def source_fields(self, name: str) -> tuple[dict[str, Any], dict[str, list[str]]]:
        """Where a source finds an event's user, time, name and id, and all that it reads. An ingest key may ask."""
        answer = self._request("GET", _source_path(name, "positions")).json()
        return answer["fields"], answer["named"]

    def compare_file(self, source: str, prints: bytes) -> dict[str, Any]:
        """For `send`: which of a file's events the source has. It reads its archive to tell."""
        path, headers = _source_path(source, "files", "compare"), {"Content-Type": "application/msgpack"}
        return self._request("POST", path, content=prints, headers=headers, timeout=_COMPARING_SECONDS).json()

    def source_positions(self, name: str) -> dict[str, tuple[int, bytes]]:
        """How far the source has got in each input, such as a Kafka partition, with the note that it keeps there."""
        answer = self._request("GET", _source_path(name, "positions")).json()
        return msgspec.convert(answer["positions"], dict[str, tuple[int, bytes]])

    def send_span(self, source: str, lines: bytes, spans: Sequence[object], key: str | None = None) -> int:
        """For `send` and `consume`: JSON Lines that cover each (input, start, end). A 409 says that they do not."""
        headers = {"Content-Type": "application/x-ndjson"} | ({"Idempotency-Key": key} if key else {})
        path, query = _source_path(source, "events"), {"spans": msgspec.json.encode(spans).decode()}
        return self._request("POST", path, params=query, content=lines, headers=headers).json()["accepted"]

    def ready(self) -> dict[str, Any]:
        """What /readyz says, once the server and its store can take events."""
        return self._request("GET", "/readyz").json()

    def metrics(self) -> str:
        return self._request("GET", "/metrics").text

    def _post_once(self, path: str, rows: object, key: str | None) -> httpx.Response:
        body = rows_body(rows)
        body["headers"]["Idempotency-Key"] = quote(key or uuid.uuid4().hex)
        return self._request("POST", path, **body)


def _segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")  # or ".." would address something else


def _source_path(name: str, *rest: str) -> str:
    return _path(name, *rest, kind="source")


def _path(name: str, *rest: str, kind: str = "stream") -> str:
    if "/" in name or not name.strip("."):  # either would address something else
        raise InputError(f"{name!r} cannot name a {kind}; use letters, digits, hyphens and underscores")
    return "/".join([f"/v1/{kind}s", quote(name, safe=""), *rest])
