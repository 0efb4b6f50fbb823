"""A file's rows into a stream, each exactly once, however often that is interrupted and rerun.

A batch's idempotency key is made of the file's path, its first row and the batch's position, and the
server checks the batch's content against it. So without the journal, while receipts last, a rerun
still repeats nothing, and a changed file is refused rather than counted again.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import replace

import click
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orthostream.client import Client, Refusal
from orthostream.errors import InputError
from orthostream_server.cli.journal import Entry, Journal, fingerprint

BATCH_ROWS = 20_000
_BATCH_CELLS = 500_000
_RECEIPT_SECONDS = 23 * 3600  # an hour short of the server's default
_SHORTEST_TELLING_PREFIX = 1_000  # fewer rows of zeros and ones may begin another file by chance


class Upload:
    """`values` are the table's rows as the estimator sees them, so a file saved anew is the same file."""

    def __init__(
        self, table: pa.Table, values: NDArray[np.float64], journal: Journal, from_row: int | None
    ) -> None:
        self._table = table
        self._values = values
        self._journal = journal
        self._hashed, self._hash = 0, hashlib.sha256()
        self.entry = self._resume() if from_row is None else self._restart(from_row)
        unanswered = self.entry.offered > self.entry.sent
        expired = time.time() - self.entry.offered_at > _RECEIPT_SECONDS
        if unanswered and expired and from_row != self.entry.sent + 1:
            first, last = self.entry.sent + 1, self.entry.offered
            raise InputError(
                f"rows {first} to {last} were sent with no answer, too long ago to repeat safely; check the "
                f"stream's count, then give --from-row {last + 1} if it has them or --from-row {first} if not"
            )

    def run(self, client: Client, stream: str, progress: Callable[[int, int], None]) -> None:
        total, width = self._values.shape
        size = min(BATCH_ROWS, _BATCH_CELLS // width)
        try:
            while self.entry.sent < total:
                progress(self.entry.sent, total)
                self._send_batch(client, stream, min(self.entry.sent + size, total))
        except KeyboardInterrupt:
            if self.entry.offered > self.entry.sent:
                click.echo("Finishing the batch in flight; Ctrl-C again stops at once.", err=True)
                self._send_batch(client, stream, self.entry.offered)
            raise

    def _send_batch(self, client: Client, stream: str, stop: int) -> None:
        before = self.entry
        repeated = before.offered > before.sent
        if not repeated:
            self._record(replace(before, offered=stop, digest=self._digest(stop), offered_at=time.time()))
        start, stop = self.entry.sent, self.entry.offered
        try:
            client.send(stream, self._table.slice(start, stop - start), key=f"{before.series}-{start}")
        except Refusal as refusal:
            if not repeated:
                self._record(before)
            if refusal.status != 409:
                raise
            if not repeated:
                raise _changed(f"from row {start + 1} on") from None
            # The digest shows that these are the rows it has; a longer file can encode them differently.
        self._record(replace(self.entry, sent=stop))

    def _record(self, entry: Entry) -> None:
        self._journal.save(entry)
        self.entry = entry

    def _resume(self) -> Entry:
        own = self._journal.own()
        # Another path's entry fits when the file was renamed or copied, and perhaps has grown since.
        shortest = max(1, min(len(self._values), _SHORTEST_TELLING_PREFIX))
        entries = [entry for entry in self._journal.others() if entry.offered >= shortest]
        entries = sorted([*entries, own] if own else entries, key=lambda entry: (entry.offered, entry.sent))
        fitting = [
            e for e in entries if e.offered <= len(self._values) and e.digest == self._digest(e.offered)
        ]
        if own and own not in fitting:
            raise _changed(f"in its first {own.offered} rows")
        if fitting:
            return fitting[-1]
        return Entry(fingerprint(self._journal.source, self._digest(1)), 0, 0, self._digest(0))

    def _restart(self, from_row: int) -> Entry:
        total = len(self._values)
        if from_row > total + 1:
            raise InputError(f"--from-row {from_row} is past the file's {total} rows")
        series = fingerprint(self._journal.source, self._digest(total), from_row)
        entry = self._journal.own()
        if entry is None or entry.series != series:  # otherwise this very command is being rerun
            entry = Entry(series, from_row - 1, from_row - 1, self._digest(from_row - 1))
            self._journal.save(entry)
        return entry

    def _digest(self, rows: int) -> str:
        """Of the leading rows. Asking for ever more of them reads each row once."""
        if rows < self._hashed:
            self._hashed, self._hash = 0, hashlib.sha256()
        self._hash.update(self._values[self._hashed : rows].reshape(-1).data)
        self._hashed = rows
        return self._hash.hexdigest()


def _changed(where: str) -> InputError:
    return InputError(
        f"the file differs {where} from what was sent before; to correct events, send it to a new stream; "
        "if it holds new events, say where they start, as in --from-row 1"
    )
