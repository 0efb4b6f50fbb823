"""A file's events into a source, each exactly once, however often that is interrupted and rerun."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from orthostream.client import Client, Refusal
from orthostream.sources import lines
from orthostream.sources.export import read_lines
from orthostream.sources.flat import Named
from orthostream.spec.source import Source
from orthostream_server.sources.copies import Fate, Fates
from orthostream_server.sources.files import Comparison, to_send, turn_span
from orthostream_server.sources.prints import FilePrints
from orthostream_server.uploads.parts import UnclearFile

BODY_BYTES = 8 * 2**20
_PRINT_BYTES = 128 * 2**20
_FEWEST_BYTES = 256


class SourceUpload:
    """Checks the whole file when it is made."""

    def __init__(self, client: Client, source: str, path: Path, sheet: str | None) -> None:
        fields, named = client.source_fields(source)
        self._client, self._source = client, source
        self._text = read_lines(path, Named(**named), sheet)
        self._file = FilePrints.of(self._text, Source.parse(fields))
        self.rows, self.sent, self.edited, self.alike = len(self._file.prints), 0, 0, 0
        self.batches: dict[str, None] = {}

    def run(self, from_row: int | None, skip_matches: bool, progress: Callable[[int, int], None]) -> None:
        size, shares = BODY_BYTES, 1 + len(self._file.data) // _PRINT_BYTES
        while True:
            fates = None
            try:
                fates, found = self._compare(shares)
                self.edited = int((fates == Fate.EDITED).sum())
                send = to_send(fates, from_row, skip_matches)
                self.alike = int((fates[send] == Fate.ALIKE).sum())
                return self._send(lines.chosen(self._text, send), found, size, progress)
            except UnclearFile as error:
                raise error.with_flags("; or --skip-matches if those are repeats") from None
            except Refusal as refusal:
                # The server has a low limit on bodies; or another file came first, or the store was restored.
                if refusal.status == 413 and fates is None and shares < self.rows:
                    shares *= 2
                elif refusal.status == 413 and fates is not None and size > _FEWEST_BYTES:
                    size //= 4
                elif refusal.status != 409:
                    raise

    def _compare(self, shares: int) -> tuple[Fates, Comparison]:
        """The first share's turn is the one to send at, since any file that came after it may have been missed."""
        prints, answers = self._file.prints, []
        fates = np.zeros(len(prints), np.uint8)
        for share in range(shares):
            part = replace(self._file, share=share, shares=shares)
            part.data = prints[rows := part.in_share(prints)].tobytes()
            answer = self._client.compare_file(self._source, msgspec.msgpack.encode(part))
            answers.append(msgspec.convert(answer, Comparison))
            fates[rows] = np.frombuffer(answers[-1].fates, np.uint8)
        return fates, answers[0]

    def _send(self, text: bytes, found: Comparison, size: int, progress: Callable[[int, int], None]) -> None:
        at, turn = 0, found.turn
        while at < len(text):
            body = text[at : text.find(b"\n", at + size) + 1 or None]
            span = turn_span(turn, found.batch, body)
            self.sent += self._client.send_span(self._source, body, [span], found.batch)
            self.batches[found.batch] = None
            at, turn = at + len(body), turn + 1
            progress(at, len(text))
