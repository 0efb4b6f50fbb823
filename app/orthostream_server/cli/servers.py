"""The commands that run until they are stopped."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from orthostream.errors import InputError

if TYPE_CHECKING:
    from orthostream_server.settings import Settings

_SETTINGS_HINT = "Every flag is also an ORTHOSTREAM_* variable. ORTHOSTREAM_API_KEY sets the bearer key."
_port = click.option("--port", type=click.IntRange(0, 65535), help="The port to listen on.  [default: 8000]")
_data_dir = click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep streams in SQLite, in this folder.  [default: orthostream-data]",
)
_redis_url = click.option("--redis-url", metavar="URL", help="Keep streams in Redis instead.")


@click.command(epilog=_SETTINGS_HINT)
@click.option(
    "--host", help="The address to listen on; beyond loopback it needs a key.  [default: 127.0.0.1]"
)
@_port
@_data_dir
@_redis_url
@click.option("--no-worker", is_flag=True, default=None, help="Leave refits to `orthostream worker`.")
def serve(**flags: Any) -> None:
    """Run the API, the dashboard and a worker."""
    settings = _settings(flags)
    from orthostream_server.serve import serve

    serve(settings)


@click.command(epilog=_SETTINGS_HINT)
@_data_dir
@_redis_url
def worker(**flags: Any) -> None:
    """Run a worker alone."""
    settings = _settings(flags)
    from orthostream_server.worker import run_worker

    run_worker(settings)


@click.command()
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=8000,
    envvar="ORTHOSTREAM_PORT",
    help="The dashboard's port.",
)
def demo(port: int) -> None:
    """Watch two simulated streams close on their known truths.

    Runs a server on a scratch store, which Ctrl-C removes.
    """
    from orthostream_server.demo.run import run_demo

    run_demo(port)


def _settings(flags: dict[str, Any]) -> "Settings":
    """The environment's settings, overridden by the flags that were given."""
    from pydantic import ValidationError

    from orthostream_server.settings import Settings

    given = {name: value for name, value in flags.items() if value is not None}
    if "data_dir" in given:
        if "redis_url" in given:
            raise InputError("give either --data-dir or --redis-url, not both")
        given["redis_url"] = None
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]  # its full text would repeat the value, which may be a secret
        place = f"ORTHOSTREAM_{first['loc'][0]}: ".upper() if first["loc"] else ""
        raise InputError(place + first["msg"].removeprefix("Value error, ")) from None
