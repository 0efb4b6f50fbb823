"""The worker that `serve` starts. Its settings arrive on standard input, where other users cannot see."""

import os
import signal
import sys
import threading

from orthostream_server.settings import Settings
from orthostream_server.worker import run_worker

_NICENESS = 5  # someone is waiting for each request, so on shared cores the API and the store go first


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the pipe closes, however the parent ended
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during start-up needs no traceback
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    settings = Settings.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run_worker(settings)
