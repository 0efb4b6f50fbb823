"""The commands' ways into a source: a file, and a Kafka topic."""

import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from orthostream.errors import InputError
from orthostream.progress import progress_bar

if TYPE_CHECKING:
    from orthostream.client import Client

_BODY_BYTES = 8 * 2**20


def send_to_source(
    client: "Client", file: Path, source: str, sheet: str | None, say: Callable[[str], None]
) -> None:
    from xxhash import xxh3_128

    from orthostream.sources.export import read_lines
    from orthostream.spec.source import Source
    from orthostream_server.sources.sends import unsent

    with progress_bar("Checking"):
        spec = Source.parse(client.source_fields(source))
        text = read_lines(file, spec, sheet)
        (stretches, key, edited, mark), sent = unsent(client.source_positions(source), text, spec), 0
    if edited:
        say(
            "This file starts like an earlier one but differs from it. Events whose ids the source has are"
            " dropped, even if they were edited. To correct them, take back the earlier batch first."
        )
    with progress_bar("Sending") as progress:
        for part, at, last in stretches:
            so_far = xxh3_128(text[:at])
            while at < last:
                end = text.find(b"\n", at + _BODY_BYTES, last) + 1 or last
                so_far.update(text[at:end])
                note = so_far.digest() + mark * (end == len(text))
                sent += client.send_span(source, text[at:end], [(part, at, end, note)], key)
                progress(at := end, len(text))
    undo = f" To take them back: DELETE /v1/sources/{source}/batches/{key}" if sent else ""
    say(f"Sent {sent:,} events to {source}.{undo}")


def consume_topic(
    client: "Client",
    source: str,
    topic: str,
    options: list[str],
    until_end: bool,
    say: Callable[[str], None],
) -> None:
    from orthostream_server.cli.kafka import TopicReader

    pairs = [line.partition("=") for line in map(str.strip, options) if line and not line.startswith("#")]
    if not all(equals for _, equals, _ in pairs):
        raise InputError("each line of --config must be NAME=VALUE, as in security.protocol=SASL_SSL")
    reader = TopicReader(
        client, source, topic, {name.strip(): value.strip() for name, _, value in pairs}, say
    )
    if not until_end:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        reader.run(until_end)
    say(f"Sent {reader.sent:,} events to {source}.")
