"""Keeps one worker process running beside the API."""

import logging
import subprocess
import sys
import threading
import time
from contextlib import suppress

from orthostream_server.settings import Settings

_STOP_SECONDS = 5
_LONGEST_BACKOFF = 10

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _supervise(self) -> None:
        backoff = 0.1
        while not self._stopping.is_set():
            started = time.monotonic()
            code = self._run_once()
            if not self._stopping.is_set():
                backoff = 0.1 if time.monotonic() - started > 30 else min(2 * backoff, _LONGEST_BACKOFF)
                log.warning("the worker exited with code %d; starting another", code)
                self._stopping.wait(backoff)

    def _run_once(self) -> int:
        # -P keeps the working folder off the import path.
        command = [sys.executable, "-P", "-m", "orthostream_server.worker"]
        with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE) as worker:
            assert worker.stdin is not None
            with suppress(BrokenPipeError):
                worker.stdin.write(self._settings.model_dump_json().encode() + b"\n")
            while worker.poll() is None and not self._stopping.wait(0.1):
                pass
            worker.terminate()
            with suppress(subprocess.TimeoutExpired):
                worker.wait(_STOP_SECONDS)
            worker.kill()
            return worker.wait()
