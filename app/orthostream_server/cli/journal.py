"""What `send` has sent from this machine: one small file for each stream and source file.

The server's receipts expire, and know nothing of files. This is what lets a rerun skip the rows
that a stream has, a month later or after the file has grown.
"""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from orthostream.errors import FormatError

_CLOCK_SLACK_SECONDS = 5


@dataclass
class Entry:
    series: str  # begins the idempotency key of each batch
    sent: int  # leading rows that the stream has, in the order of sending
    offered: int  # leading rows that it may have: more than `sent` while a batch is unanswered
    digest: str  # of the `covered` rows, in the file's order
    offered_at: float = 0
    # The file's rows in this range go in time order, and the others in the file's.
    sorted_from: int = 0
    sorted_to: int = 0
    taken_at: float = 0  # by the server's clock, when the stream had the `sent` rows
    imported_at: float = 0  # tells the copy of the stream that had them; 0 is the original

    @property
    def covered(self) -> int:
        """The file's leading rows that must not change."""
        return max(self.offered, self.sorted_to)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Journal:
    def __init__(self, stream: str, created: object, source: Path) -> None:
        # Not named by the URL: replicas share a stream, and a recreated stream has received nothing.
        self._folder = Path(click.get_app_dir("orthostream"), "sent", fingerprint(stream, created))
        self.source = str(source.resolve())
        self._file = self._folder / f"{fingerprint(self.source)}.json"

    def own(self) -> Entry | None:
        return _read(self._file) if self._file.exists() else None

    def others(self) -> list[Entry]:
        return [_read(file) for file in sorted(self._folder.glob("*.json")) if file != self._file]

    def save(self, entry: Entry) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as draft:
            json.dump(asdict(entry), draft)
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(draft.name, self._file)


def _read(file: Path) -> Entry:
    try:
        fields = json.loads(file.read_bytes())
        # Format 1 has only this machine's clock.
        if "taken_at" not in fields and fields["sent"] == fields["offered"]:
            fields["taken_at"] = fields["offered_at"] - _CLOCK_SLACK_SECONDS
        return Entry(**fields)
    except (ValueError, TypeError, KeyError):
        raise FormatError(f"the record {file} is damaged; delete it, and resume with --from-row") from None
