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


def send_to_source(
    client: "Client",
    file: Path,
    source: str,
    from_row: int | None,
    skip_matches: bool,
    sheet: str | None,
    say: Callable[[str], None],
) -> None:
    from orthostream_server.cli.source_upload import SourceUpload

    with progress_bar("Checking"):
        upload = SourceUpload(client, source, file, sheet)
    try:
        with progress_bar("Sending") as progress:
            upload.run(from_row, skip_matches, progress)
    except (KeyboardInterrupt, ConnectionError):
        say(f"Stopped after sending {upload.sent:,} events. Run the same command to go on.")
        raise
    if upload.edited:
        say(
            f"The source has {upload.edited:,} of these events with other values, and keeps those. To correct"
            " them, take back the earlier batch and send this file again."
        )
    if upload.alike:
        say(
            f"{upload.alike:,} of the new events match earlier ones, as they do when users repeat an action. If"
            " the files overlap instead, take back this batch and send the file without the shared rows."
        )
    others = f"; the other {upload.rows - upload.sent:,} were not sent again" * (upload.sent < upload.rows)
    undo = "".join(f" To take them back: DELETE /v1/sources/{source}/batches/{key}" for key in upload.batches)
    say(f"Sent {upload.sent:,} events to {source}{others}.{undo}")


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
