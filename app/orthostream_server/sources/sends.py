"""Which parts of a file a source has had, and in which batch, so that one which is taken back can be sent again.

Taking back a file's last part moves its position back. An earlier part leaves a gap, which becomes an input of
its own, named `FILE/START-END`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from orthostream.spec.source import Source
from orthostream_server.sources.copies import MARK, EventHashes, repeat_refusal
from orthostream_server.streams.positions import Position, Positions, Span

_FILE_PREFIX = "file:"
_DIGEST_BYTES = 16
_KEPT_SENDS = 1_000  # of one file


class Send(NamedTuple):
    batch: str
    start: Position
    end: int


Sends = dict[str, list[Send]]


def with_send(sends: Sends, before: Positions, batch: str, spans: Sequence[Span]) -> Sends:
    for span in spans:
        if span.input.startswith(_FILE_PREFIX):
            earlier, start = sends.get(span.input, []), before.get(span.input, Position())
            if earlier and (earlier[-1].batch, earlier[-1].end) == (batch, span.start):
                earlier, start = earlier[:-1], earlier[-1].start
            sends = sends | {span.input: [*earlier, Send(batch, start, span.end)][-_KEPT_SENDS:]}
    return sends


def without_batch(sends: Sends, positions: Positions, batch: str | None) -> tuple[Sends, dict[str, Position]]:
    moved = dict(positions)
    for input_, own in sends.items():
        for send in (send for send in reversed(own) if send.batch == batch):
            if send.end == moved[input_].at:
                moved[input_] = send.start
            else:
                moved[f"{input_.partition('/')[0]}/{send.start.at}-{send.end}"] = send.start
    kept = {input_: [send for send in own if send.batch != batch] for input_, own in sends.items()}
    return kept, moved


class Unsent(NamedTuple):
    """The bytes of a file that a source lacks, each stretch as its input, its start and its end."""

    stretches: list[tuple[str, int, int]]
    key: str  # of the batch that brings them
    edited: bool  # it starts like an earlier file but differs from it, so its ids will tell the repeats
    mark: bytes  # of its events, which goes after the digest in the note at the file's end


def unsent(positions: Mapping[str, tuple[int, bytes]], text: bytes, source: Source) -> Unsent:
    """A source remembers a file, as JSON Lines, by its first event and a digest of as much as it has had."""
    input_, edited = _FILE_PREFIX + xxh3_128_hexdigest(text[: text.find(b"\n")]), False
    start, digest = positions.get(input_, (0, b""))
    if start and digest[:_DIGEST_BYTES] != xxh3_128_digest(text[:start]):
        is_held = start > sum(end - at for _, at, end in _gaps(positions, input_))
        input_ = _FILE_PREFIX + xxh3_128_hexdigest(text)
        start = positions.get(input_, (0, b""))[0]
        edited = is_held and not start
    hashes = EventHashes(source, text)
    if not start:
        hashes.refuse_repeats(_marks(positions))
    if edited and not hashes.all_have_ids:
        raise repeat_refusal("a file that starts like this one but is longer or differs further on")
    taken_back = list(_gaps(positions, input_))
    # What fills gaps has a key of its own, so that it can be taken back without the rest.
    key = f"file-{xxh3_128_hexdigest(text, seed=sum(end for *_, end in taken_back))[:16]}"
    return Unsent(
        [*taken_back, *[(input_, start, len(text))] * (start < len(text))], key, edited, hashes.mark
    )


def _marks(positions: Mapping[str, tuple[int, bytes]]) -> Iterator[bytes]:
    """Of the files that have been sent to their end, and of which nothing has been taken back."""
    notes = {input_: note for input_, (_, note) in positions.items() if input_.startswith(_FILE_PREFIX)}
    gapped = {input_.partition("/")[0] for input_ in notes if "/" in input_}
    incomplete = {file for file in gapped if any(_gaps(positions, file))}
    for input_, note in notes.items():
        if input_.partition("/")[0] not in incomplete and len(note) == _DIGEST_BYTES + MARK.size:
            yield note[_DIGEST_BYTES:]


def _gaps(positions: Mapping[str, tuple[int, bytes]], file: str) -> Iterator[tuple[str, int, int]]:
    """Those of a file that are still open, each as its input, where that has got to, and its end."""
    for input_, (at, _) in positions.items():
        if input_.startswith(f"{file}/") and at < (end := int(input_.rpartition("-")[2])):
            yield input_, at, end
