"""The service's processes as forks of a warm one, which start in a tenth of the time. For runs that kill hundreds."""

import multiprocessing
import os
import subprocess
from contextlib import suppress
from multiprocessing import forkserver
from unittest.mock import patch

from tests.processes import Server, Worker

_FORKS = multiprocessing.get_context("forkserver")


def prepare():
    """Call it before the first fork."""
    _FORKS.set_forkserver_preload(["benchmarks.warm"])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ORTHOSTREAM_")}
    # OpenMP's threads do not survive a fork.
    with patch.dict(os.environ, inherited | {"OMP_NUM_THREADS": "1"}, clear=True):
        forkserver.ensure_running()


def _run_command(arguments, environment, log):
    from orthostream_server.cli import main

    os.environ.update(environment)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 2)
    main(arguments)


class Fork(_FORKS.Process):
    """One `orthostream` command, with as much of `subprocess.Popen` as `tests.processes` uses."""

    def __init__(self, arguments, environment, log):
        super().__init__(target=_run_command, args=(arguments, environment, log))
        self.start()

    @property
    def returncode(self):
        return self.exitcode

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.is_alive():
            raise subprocess.TimeoutExpired(self.name, timeout)

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)


class _Forked:
    def launch(self, log):
        return Fork(self.command[-1:], self.environment, self.log_path)


class ForkedServer(_Forked, Server):
    pass


class ForkedWorker(_Forked, Worker):
    pass
