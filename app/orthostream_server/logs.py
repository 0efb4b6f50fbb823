"""Logs on standard error: a JSON object a line, or plain text on a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote

from orthostream_server.settings import Settings

_FIELDS = ("stream", "source", "method", "path", "status", "seconds", "events", "reading_seconds", "built")
_SHORTEST_SECRET = 4  # blotting out anything shorter would reveal it, by what is missing


def _secrets(settings: Settings) -> list[str]:
    url = settings.redis_url or ""
    password = url.partition("://")[2].rpartition("@")[0].partition(":")[2]
    found = [settings.api_key, *settings.admin_keys, *settings.ingest_keys, *settings.read_keys]
    found += [pair.partition("=")[2] for pair in (*settings.source_keys, *settings.stream_keys)]
    found += [settings.webhook_secret, *settings.webhook_urls, password, unquote(password)]
    found += [value for name, value in parse_qsl(url.partition("?")[2]) if "password" in name]
    return sorted((text for text in found if text and len(text) >= _SHORTEST_SECRET), key=len, reverse=True)


class _Formatter(logging.Formatter):
    def __init__(self, secrets: list[str], as_json: bool) -> None:
        super().__init__()
        self._secrets, self._as_json = secrets, as_json

    def _blot(self, value: object) -> object:
        """Nothing logs a secret on purpose, but a library's error or a request's path might hold one."""
        for secret in self._secrets:
            value = value.replace(secret, "***") if isinstance(value, str) else value
        return value

    def format(self, record: logging.LogRecord) -> str:
        message = self._blot(record.getMessage())
        fields = {name: self._blot(getattr(record, name)) for name in _FIELDS if hasattr(record, name)}
        trace = {"exception": self._blot(self.formatException(record.exc_info))} if record.exc_info else {}
        when, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        if self._as_json:
            head = {"time": when.isoformat(timespec="milliseconds"), "level": level, "logger": record.name}
            return json.dumps(head | {"pid": record.process, "message": message} | fields | trace)
        details = "".join(f" {name}={value!r}" for name, value in fields.items())
        line = f"{when.astimezone():%H:%M:%S} {level:7} {message}{details}"
        return "\n".join([line, *map(str, trace.values())])


def configure(settings: Settings) -> None:
    as_json = settings.log_format == "json" or (settings.log_format == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(_secrets(settings), as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("orthostream_server").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)
