"""A file's rows into a stream, each exactly once, however often that is interrupted and rerun.

Nothing is kept on this machine. The stream says which parts of files it has, and takes a batch only if it
starts where the stream has got to.
"""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from orthostream.client import Client, Refusal
from orthostream.data.readers import Reader
from orthostream.data.readers.arrays import plain
from orthostream.data.readers.files import read_file
from orthostream.data.readers.frames import Frame
from orthostream_server.cli.migrations import first_unsent_row
from orthostream_server.uploads.parts import KnownPart, ParsedFile, Task, UnclearFile

BATCH_ROWS = 20_000
_BATCH_CELLS = 500_000


class Upload:
    """Checks the whole file when it is made."""

    def __init__(self, reader: Reader, frame: Frame, path: Path) -> None:
        self._values = read_file(reader, frame).values
        self._reader, self._path = reader, path
        labelled = {field.name for field in reader.rules.fields if field.is_label}
        self._labels = {name: plain(column) for name, column in frame.columns.items() if name in labelled}
        self._others = [f for f in reader.rules.fields if f.name in frame.columns and f.name not in labelled]
        self._place = xxh3_64_hexdigest(ascii((socket.gethostname(), str(path.resolve()))).encode())
        name = path.name.encode(errors="replace").decode()
        self._file = ParsedFile(reader.layout, self._values, name, self._place)
        self.rows = len(self._values)
        self.sent = 0

    def run(
        self, client: Client, stream: str, from_row: int | None, progress: Callable[[int, int], None]
    ) -> None:
        size = min(BATCH_ROWS, _BATCH_CELLS // self._reader.layout.width)
        while tasks := self._plan(client, stream, from_row):
            total = self.sent + sum(len(rows) - start for _, start, rows in tasks if rows is not None)
            try:
                for part, first, rows in tasks:
                    described = msgspec.json.encode(part).decode()
                    if rows is None:
                        client.send_file_rows(stream, described, 0, None)
                        continue
                    for start in range(first, len(rows), size):
                        progress(self.sent, total)
                        self.sent += client.send_file_rows(
                            stream, described, start, self._table(rows[start:][:size])
                        )
            except Refusal as refusal:
                if refusal.status == 413 and size > 1:  # the server has a low limit on bodies
                    size //= 2
                elif refusal.status != 409:  # which is a retry that had arrived, another sender, or a restore
                    raise

    def _plan(self, client: Client, stream: str, from_row: int | None) -> list[Task]:
        known = msgspec.convert(client.files(stream), list[KnownPart])
        if from_row is None and not any(each.part.place == self._place for each in known):
            from_row = first_unsent_row(client.stream(stream), self._values, self._path)
        try:
            return self._file.tasks(known, from_row)
        except UnclearFile as error:
            raise error.with_flags() from None

    def _table(self, rows: Any) -> Any:
        """Numbers and times go as they were read, since how to read them may have taken the whole file."""
        columns = {}
        for name, column in self._labels.items():
            column = column.take(rows)
            if pa.types.is_dictionary(column.type):  # or each batch would carry all of it
                column = plain(column.dictionary).take(column.indices)
            columns[name] = column
        for field in self._others:
            values = self._values[rows, field.position]
            if field.kind == "time":
                columns[field.name] = pa.array(np.round(values * 1e6).astype("M8[us]"), from_pandas=True)
            columns.setdefault(field.name, values)
        return pa.table(columns)
