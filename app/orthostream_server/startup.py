"""What the API and the worker both do before their first piece of work."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from uvicorn.loops.auto import auto_loop_factory

from orthostream_server.errors import StoreUnavailable
from orthostream_server.store.base import Store

_THREADS = 32
_PATIENCE_SECONDS = 10  # for a store that is starting at the same time

log = logging.getLogger(__name__)


def run(main: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:  # uvloop, where there is one
        # A busy stream holds one thread at most, and there are enough that the others need not wait for one.
        runner.get_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        runner.run(main)


async def open_store(store: Store) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            await store.open()
            break
        except StoreUnavailable as error:
            if time.monotonic() > deadline:
                raise ConnectionError(f"cannot open the store: {str(error).partition(';')[0]}") from None
            await asyncio.sleep(0.2)
    try:
        warnings = await store.check()
    except StoreUnavailable as error:  # a full store can still be read, and its streams deleted
        warnings = [str(error)]
    for warning in warnings:
        log.warning(warning)


def prepare_process() -> None:
    from threadpoolctl import threadpool_limits

    from orthostream.numerics.arrays import reuse_freed_memory
    from orthostream.stream import warm_up

    warm_up()
    reuse_freed_memory()
    threadpool_limits(1, "blas")  # its idle threads spin, on cores that the other processes need
    sys.setswitchinterval(0.001)  # how long the event loop can wait for a busy thread
    gc.freeze()  # or each full collection walks every imported object, and stalls requests
