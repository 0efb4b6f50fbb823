"""A file's rows into a stream, each exactly once, however often that is interrupted and rerun.

A batch's idempotency key is made of the file's path, its first row and the batch's position, and the
server checks the batch's content against it. So without the journal, while receipts last, a rerun
still repeats nothing, and a changed file is refused rather than counted again.
"""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import click
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orthostream.client import Client, Refusal
from orthostream.data.readers.arrow_arrays import from_values
from orthostream.errors import InputError
from orthostream_server.cli.journal import Entry, Journal, fingerprint

BATCH_ROWS = 20_000
_BATCH_CELLS = 500_000
_RECEIPT_SECONDS = 23 * 3600  # an hour short of the server's default
_SHORTEST_TELLING_PREFIX = 1_000  # fewer rows of zeros and ones may begin another file by chance


class Upload:
    """`values` are the table's rows as the estimator sees them, so a file saved anew is the same file.

    With a `time_column`, the unsent rows go in time order, so that the stream finds none of them late.
    `stream` is the server's description of the stream.
    """

    def __init__(
        self,
        table: pa.Table,
        values: NDArray[np.float64],
        journal: Journal,
        from_row: int | None,
        *,
        time_column: int | None,
        stream: Mapping[str, Any],
    ) -> None:
        self._table = table
        self._values = values
        self._journal = journal
        self._time_column = time_column
        self._stream = stream
        self._order, self._order_of = np.zeros(0, np.int64), (0, 0)
        self.replayed = 0  # rows that were sent, and that the stream already had
        self._hashed, self._hash = 0, hashlib.sha256()
        self.entry = self._resume() if from_row is None else self._restart(from_row)
        unanswered = self.entry.offered > self.entry.sent
        expired = time.time() - self.entry.offered_at > _RECEIPT_SECONDS
        if unanswered and expired and from_row != self.entry.sent + 1:
            first, last = self.entry.sent + 1, self.entry.offered
            order = " in time order" if self.entry.sorted_to >= last else ""
            raise InputError(
                f"rows {first} to {last}{order} were sent with no answer, too long ago to repeat safely; "
                f"check the stream's count, then give --from-row {last + 1} if it has them "
                f"or --from-row {first} if not"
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
            self._record(self._offer(stop))
        start, stop = self.entry.sent, self.entry.offered
        try:
            replayed = client.send(stream, self._batch(), key=f"{before.series}-{start}").replayed
        except Refusal as refusal:
            if not repeated:
                self._record(before)
            if refusal.status != 409:
                raise
            if not repeated:
                raise _changed(f"from row {start + 1} on") from None
            # The digest shows that these are the rows it has; a longer file can encode them differently.
            replayed = True
        self.replayed += (stop - start) * replayed
        self._stream = client.stream(stream)
        if self._is_ahead(before):  # replaced while this was sending
            raise _restored()
        imported_at = self._stream["gaps"][-1][1] if self._stream["gaps"] else 0
        self._record(
            replace(self.entry, sent=stop, taken_at=self._stream["last_event"], imported_at=imported_at)
        )

    def _offer(self, stop: int) -> Entry:
        entry = self.entry
        if self._time_column is not None:
            if entry.sent >= entry.sorted_to:
                entry = replace(entry, sorted_from=entry.sent, sorted_to=len(self._values))
            stop = min(stop, entry.sorted_to)
        entry = replace(entry, offered=stop, offered_at=time.time())
        return replace(entry, digest=self._digest(entry.covered))

    def _batch(self) -> pa.Table:
        """The rows on offer."""
        entry = self.entry
        if self._time_column is None:
            return self._table.slice(entry.sent, entry.offered - entry.sent)
        first, last = entry.sorted_from, entry.sorted_to
        if self._order_of != (first, last):
            self._order = self._values[first:last, self._time_column].argsort(kind="stable")
            self._order_of = first, last
        rows = first + self._order[entry.sent - first : entry.offered - first]
        return self._table.take(from_values(rows))

    def _record(self, entry: Entry) -> None:
        self._journal.save(entry)
        self.entry = entry

    def _fitting(self, own: Entry | None) -> list[Entry]:
        """The entries that this file begins with, the furthest last.

        Another path's entry fits when the file was renamed or copied, and perhaps has grown since.
        """
        entries = [entry for entry in self._journal.others() if entry.covered] + ([own] if own else [])
        entries.sort(key=lambda entry: (entry.covered, entry.offered, entry.sent))
        return [e for e in entries if e.covered <= len(self._values) and e.digest == self._digest(e.covered)]

    def _is_ahead(self, entry: Entry) -> bool:
        """Whether the stream lacks a batch that it once took, as when restored from an older export."""
        gaps = self._stream["gaps"]
        if entry.imported_at not in (0, *(imported_at for _, imported_at in gaps)):
            return True  # it went to a copy that this one does not come from
        exports = [last_event for last_event, imported_at in gaps if imported_at > entry.imported_at]
        return entry.taken_at > min([self._stream["last_event"] or 0, *exports])

    def _resume(self) -> Entry:
        own = self._journal.own()
        fitting = self._fitting(own)
        if own and own not in fitting:
            raise _changed(f"in its first {own.covered} rows")
        if not fitting:
            return Entry(fingerprint(self._journal.source, self._digest(1)), 0, 0, self._digest(0))
        entry = fitting[-1]
        if self._is_ahead(entry):
            raise _restored()
        if entry is not own and entry.covered < min(len(self._values), _SHORTEST_TELLING_PREFIX):
            raise InputError(
                f"the first {entry.covered} rows match a file that was sent before; give "
                f"--from-row {entry.sent + 1} if this is a longer copy of it, or --from-row 1 if all are new"
            )
        return entry

    def _restart(self, from_row: int) -> Entry:
        total = len(self._values)
        if from_row > total + 1:
            raise InputError(f"--from-row {from_row} is past the file's {total} rows")
        series = fingerprint(self._journal.source, self._digest(total), from_row)
        entry = self._journal.own()
        if entry and entry.series == series and not self._is_ahead(entry):
            return entry  # this very command is being rerun
        sent = from_row - 1
        fitting = self._fitting(entry)
        entry = Entry(series, sent, sent, self._digest(sent))
        if fitting and sent < fitting[-1].sorted_to and sent in (fitting[-1].sent, fitting[-1].offered):
            # A sending in time order broke off here, so no row of the file parts the sent from the unsent.
            entry = replace(
                fitting[-1], series=series, sent=sent, offered=sent, offered_at=0, taken_at=0, imported_at=0
            )
        self._journal.save(entry)
        return entry

    def _digest(self, rows: int) -> str:
        """Of the leading rows. Asking for ever more of them reads each row once."""
        if rows < self._hashed:
            self._hashed, self._hash = 0, hashlib.sha256()
        self._hash.update(self._values[self._hashed : rows].reshape(-1).data)
        self._hashed = rows
        return self._hash.hexdigest()


def _restored() -> InputError:
    return InputError(
        "the stream lacks rows that were sent, as if restored from an export; "
        "check its count, then give --from-row with the first row that it lacks"
    )


def _changed(where: str) -> InputError:
    return InputError(
        f"the file differs {where} from what was sent before; to correct events, send it to a new stream; "
        "if it holds new events, say where they start, as in --from-row 1"
    )
