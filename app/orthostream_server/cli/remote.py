"""The commands that talk to a running server."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from orthostream.errors import SpecError
from orthostream.progress import progress_bar
from orthostream.result.terminal import printable
from orthostream_server.cli.output import result_flags, show_result
from orthostream_server.cli.sources import consume_topic, send_to_source
from orthostream_server.cli.spec_flags import FILE, require_essentials, sheet_flag, spec_fields, spec_flags

if TYPE_CHECKING:
    from orthostream.client import Client
    from orthostream.spec import Spec

_KEY_HINT = "ORTHOSTREAM_API_KEY holds the server's key, if it has one."
_url = click.option(
    "--url", envvar="ORTHOSTREAM_URL", default="http://127.0.0.1:8000", metavar="URL", help="The server."
)
_stream = click.option("--stream", required=True, metavar="NAME", help="The stream's name.")


@click.command(epilog=_KEY_HINT)
@click.argument("file", type=FILE)
@_url
@click.option("--stream", metavar="NAME", help="The stream's name.")
@click.option("--source", metavar="NAME", help="Or a source's, for a product's own events.")
@spec_flags
@click.option(
    "--from-row",
    type=click.IntRange(1),
    metavar="N",
    help="The first new row, for a file that was edited or replaced.",
)
@click.option("--skip-matches", is_flag=True, help="Take events that a source may have had for repeats.")
@sheet_flag
@click.option(
    "--wait",
    type=click.FloatRange(0, 300),
    default=20,
    metavar="SECONDS",
    help="How long to wait for the estimate to settle before showing it.",
)
@result_flags
def send(
    file: Path,
    url: str,
    stream: str | None,
    source: str | None,
    from_row: int | None,
    skip_matches: bool,
    sheet: str | None,
    wait: float,
    as_json: bool,
    interval: str,
    **flags: Any,
) -> None:
    """Send a file into a stream, and show its estimate.

    Spec flags create the stream; one that exists needs none. The whole file is checked first. It is safe
    to interrupt and rerun, and from a file that has grown only the new rows are sent, from any machine.
    """
    from orthostream.client import Client, Refusal

    if (stream is None) == (source is None):
        raise click.UsageError("give either --stream or --source")
    if source and spec_fields(flags):
        raise click.UsageError("a source takes the file as it is; leave out the spec flags")
    if stream and skip_matches:
        raise click.UsageError("--skip-matches is for a source; give a stream --from-row")
    with Client(url) as client:
        if stream is None:
            send_to_source(client, file, source or "", from_row, skip_matches, sheet, _say)
            return
        _send_file(client, file, stream, spec_fields(flags), from_row, sheet)
        try:
            with progress_bar("Settling"):
                result = client.estimate(stream, wait=wait)
        except Refusal as refusal:
            if refusal.status != 403:
                raise
            _say("This key may send events but not read the estimate.")
        else:
            show_result(result, as_json, interval)


@click.command(epilog=_KEY_HINT)
@_url
@click.option("--source", required=True, metavar="NAME", help="The source's name.")
@click.option("--brokers", required=True, metavar="HOST:PORT", help="Any of Kafka's, separated by commas.")
@click.option("--topic", required=True, metavar="NAME", help="Each of its messages is a JSON event.")
@click.option("--config", type=FILE, help="librdkafka's settings, such as for TLS, as NAME=VALUE lines.")
@click.option("--until-end", is_flag=True, help="Stop once every partition has been read to its end.")
def consume(url: str, source: str, brokers: str, topic: str, config: Path | None, until_end: bool) -> None:
    """Read a Kafka topic into a source.

    The source keeps the offsets with the events, so it is safe to stop and restart at any moment.
    """
    from orthostream.client import Client

    options = config.read_text(errors="replace").splitlines() if config else []
    with Client(url) as client:
        consume_topic(client, source, topic, [*options, f"bootstrap.servers={brokers}"], until_end, _say)


def _send_file(
    client: "Client", file: Path, stream: str, fields: dict[str, Any], from_row: int | None, sheet: str | None
) -> None:
    from orthostream.data.layout import Layout
    from orthostream.data.readers import Reader
    from orthostream.data.readers.completion import complete, draft_rules
    from orthostream.data.readers.files import open_frame
    from orthostream.data.readers.rules import Rules
    from orthostream_server.cli.upload import Upload

    existing = _existing_spec(client, stream, fields)
    with progress_bar("Checking"):
        rules = Rules(Layout(existing)) if existing else draft_rules(fields)
        frame = open_frame(file, rules, sheet)
        spec = existing or complete(fields, rules, frame)
        upload = Upload(Reader(Layout(spec)), frame, file)
    if existing is None and client.create(stream, spec.to_dict()):
        _say(f"Created the stream {stream}.")
    try:
        with progress_bar("Sending") as progress:
            upload.run(client, stream, from_row, progress)
    except (KeyboardInterrupt, ConnectionError):
        _say(f"Stopped after sending {upload.sent:,} rows. Run the same command to go on.")
        raise
    others = (
        f"; the other {upload.rows - upload.sent:,} were not sent again" if upload.sent < upload.rows else ""
    )
    _say(f"Sent {upload.sent:,} rows to {stream}{others}.")


def _existing_spec(client: "Client", stream: str, fields: dict[str, Any]) -> "Spec | None":
    """The stream's spec, which any flags must agree with; None if the flags are to create the stream."""
    from orthostream.client import Refusal
    from orthostream.spec import Spec

    try:
        shown = client.stream(stream)["spec"]
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        if not fields:
            raise SpecError(
                f"there is no stream {stream!r}; to create it, add --outcome and --treatment"
            ) from None
        require_essentials(fields)
        return None
    if source := shown.get("source"):
        raise SpecError(f"the stream {stream!r} reads a source; send the file with --source {source}")
    spec = Spec.parse(shown)
    # The file may have added categories to those that the flags name.
    added = (
        {"categorical": spec.categorical}
        if set(fields.get("categorical") or ()) <= {*spec.categorical}
        else {}
    )
    asked = Spec.parse(spec.to_dict() | fields | added)
    if differing := [name for name in Spec.model_fields if getattr(asked, name) != getattr(spec, name)]:
        raise SpecError(
            f"the stream {stream!r} was created with other {' and '.join(differing)}; "
            "leave the spec flags out to use its own spec, or name a new stream"
        )
    return spec


@click.command(epilog=_KEY_HINT)
@click.argument("file", type=click.Path(dir_okay=False, writable=True, path_type=Path))
@_url
@_stream
def export(file: Path, url: str, stream: str) -> None:
    """Save a stream to a file."""
    from orthostream.client import Client

    with Client(url) as client, progress_bar("Exporting"):
        data = client.export_stream(stream)
    draft = file.with_name(f"{file.name}.part")  # a full disk must not cost the previous backup
    draft.write_bytes(data)
    draft.replace(file)
    _say(f"Saved {stream} to {file} ({len(data):,} bytes).")


@click.command("import", epilog=_KEY_HINT)
@click.argument("file", type=FILE)
@_url
@_stream
def import_(file: Path, url: str, stream: str) -> None:
    """Create a stream from an exported file, on either store."""
    from orthostream.client import Client

    with Client(url) as client, progress_bar("Importing"):
        client.import_stream(stream, file.read_bytes())
    _say(f"Imported {file} as {stream}.")


def _say(message: str) -> None:
    click.echo(printable(message), err=True)
