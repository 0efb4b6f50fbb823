"""Where a refit runs. Ordinary ones share a few threads; costly ones take turns in a process of their own.

That process can be killed when its stream is deleted, and running out of memory there ends nothing else.
It also makes the refits of a crowd of small streams, which would otherwise fight the worker for its interpreter.
"""

import asyncio
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from orthostream import storage

Job = Callable[[], object]  # what `Stream.plan_refit` gives

SMALL_STREAM = 1_000  # rows; such refits are mostly Python, and two at once only fight for the interpreter
SPARE_THREADS = 2  # for refits that turn out slow, so that the rest need not wait for them
_SMALL_TURN_SECONDS = 0.5
_IDLE_SECONDS = 30  # after which the process ends, and gives its memory back


class RefitFailed(Exception):
    pass


class RefitThreads:
    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count + SPARE_THREADS, "refit")
        self._small_turn = asyncio.Lock()

    async def run(self, job: Job, rows: int) -> bytes:
        def start() -> asyncio.Future[bytes]:
            return asyncio.wrap_future(self._threads.submit(lambda: storage.dumps(job())))

        if rows >= SMALL_STREAM:
            return await start()
        async with self._small_turn:
            await asyncio.wait([running := start()], timeout=_SMALL_TURN_SECONDS)
        return await running


class RefitProcess:
    """Whoever calls `run` holds the `turn`."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.stream: str | None = None  # whose refit is running
        self._since = 0.0  # when that began
        self._process: subprocess.Popen[bytes] | None = None
        self._retiring: asyncio.TimerHandle | None = None

    async def run_unless_busy(self, job: Job, stream: str) -> bytes | None:
        """Wait for a small refit to end, and give None rather than wait for a slow one."""
        running_for = time.monotonic() - self._since if self.stream else 0
        try:
            async with asyncio.timeout(_SMALL_TURN_SECONDS - running_for):
                await self.turn.acquire()
        except TimeoutError:
            return None
        try:
            return await self.run(job, stream)
        finally:
            self.turn.release()

    async def run(self, job: Job, stream: str) -> bytes:
        if self._retiring:
            self._retiring.cancel()
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", "orthostream_server.worker.refitter"]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.stream, self._since = stream, time.monotonic()
        try:
            return await asyncio.to_thread(_exchange, self._process, job)
        except BaseException:
            self.stop()
            raise
        finally:
            self.stream = None
            self._retiring = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.stop)

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            asyncio.get_running_loop().run_in_executor(None, process.wait)


def _exchange(process: "subprocess.Popen[bytes]", job: Job) -> bytes:
    assert process.stdin
    assert process.stdout
    with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
        pickle.dump(job, process.stdin, protocol=5)
        process.stdin.flush()
        return pickle.load(process.stdout)
    with suppress(BrokenPipeError):
        process.stdin.close()
    raise RefitFailed(
        f"a refit's process ended with code {process.wait()}; -9 usually means too little memory"
    )
