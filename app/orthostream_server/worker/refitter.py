"""The process for costly refits. Its worker sends jobs on standard input, and reads the refits from its output."""

import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

_NICENESS = 3  # below its worker, whose ordinary refits go first


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _serve() -> None:
    from orthostream import storage
    from orthostream.engine.refits.refit import steady_arithmetic

    refits = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the refits
    with suppress(EOFError, BrokenPipeError):
        while True:
            job = pickle.load(sys.stdin.buffer)
            with steady_arithmetic():
                pickle.dump(storage.dumps(job()), refits, protocol=5)
            refits.flush()
            del job


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the worker, which ends this
    os.nice(_NICENESS)
    with suppress(OSError):  # if memory runs out, Linux is to end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()
    _serve()
