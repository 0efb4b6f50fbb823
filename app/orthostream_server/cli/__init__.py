"""The command line. A command imports what it needs when it runs, so that `--help` answers at once."""

import atexit
import gc
from typing import Any

import click

from orthostream.errors import InputError
from orthostream.result.terminal import printable
from orthostream_server.cli import fit, plan, remote, servers


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        """Whatever the user can mend is one line, without a traceback."""
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe leaves
        except (InputError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="orthostream")
def main() -> None:
    """Causal effects from a live stream, with intervals that survive constant peeking."""
    atexit.register(gc.freeze)  # or Python takes a third of a second to collect numba's objects as it exits


for _command in (
    plan.plan,
    fit.fit,
    remote.send,
    remote.consume,
    remote.export,
    remote.import_,
    servers.serve,
    servers.worker,
    servers.demo,
):
    main.add_command(_command)
