"""Brings the service's own part of an old checkpoint up to date. The library migrates the rest."""

from typing import Any

_FORMAT_1 = b"ORTHOSTR\x01\x00\x00\x00"


def upgrade_activity(fields: dict[str, Any], stream: bytes) -> dict[str, Any]:
    """`stream` is the library's part of the same checkpoint."""
    # Receipts outlive the bodies that they were made from, so a stream keeps the hash that it began with.
    fields.setdefault("request_hash", "sha256" if stream.startswith(_FORMAT_1) else "xxh3")
    fields.setdefault("positions", {})
    return fields
