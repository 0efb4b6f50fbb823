"""A table as parts that can be worked on separately, and the threads that do so on one machine."""

import os
import pickle
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import IO, Any, Protocol, TypeVar

import numpy as np

from orthostream.errors import LimitError
from orthostream.progress import OnProgress

Outcome = TypeVar("Outcome")
Work = Callable[[int, Iterator[Any]], Outcome]  # of a part's number and its items; it may run more than once
Dealing = Work[Iterable[tuple[int, Any]]]  # gives items, each with the number of its bucket

FOR_DRIVER = -1  # in place of a bucket, for what the dealer itself wants to hear of each part
_MOST_THREADS = 8  # each holds a part in memory, and more would wait for Python's lock
_KEPT_BYTES = 384 << 20


class Parts(Protocol):
    def map(self, work: Work[Outcome], activity: str) -> Iterator[Outcome]:
        """The outcome for each part, in order."""

    def deal(self, work: Dealing, count: int | None, activity: str) -> "Buckets":
        """Sort what the parts give into `count` buckets, or else into one for each part, with its number.

        A bucket keeps its items in the order of the parts.
        """

    def for_sample(self, share: float) -> "Parts":
        """The same, though rows that draw more than `share` may be left out."""


class Buckets(Protocol):
    def parts(self, buckets: range) -> Parts:
        """Some of the buckets, to be worked on where they are."""

    def fetch(self, buckets: range) -> Iterator[list[Any]]:
        """The items of each that has any, brought here one bucket at a time."""

    def for_driver(self) -> Iterator[Any]: ...


class Spool(ExitStack):
    """Keeps items for later passes: the first in memory, and the rest in a temporary file."""

    def __init__(self) -> None:
        super().__init__()
        self._room, self._lock = _KEPT_BYTES, Lock()
        self._file: IO[bytes] | None = None

    def expect(self, size: int) -> None:
        """Where only a small share of so many bytes would fit, the memory is better left free."""
        if size > 2 * _KEPT_BYTES:
            self._room = min(self._room, _KEPT_BYTES // 8)

    def put(self, item: Any) -> Callable[[], Any]:
        """Returns a function that gives the item back. Whoever takes it must not change it."""
        with self._lock:
            self._room -= getattr(item, "nbytes", 0)
            if self._room >= 0:
                return lambda: item
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        try:
            with self._lock:
                self._file = self._file or self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
                start, left = self._file.seek(0, os.SEEK_END), memoryview(data)
                while left:
                    left = left[self._file.write(left) :]
        except OSError as error:
            problem = f"cannot write a temporary file in {tempfile.gettempdir()!r}: {error.strerror}"
            raise LimitError(f"{problem}; set TMPDIR to a folder with room for the table") from None
        return partial(self._read, start, len(data))

    def _read(self, start: int, size: int) -> Any:
        assert self._file
        with self._lock:
            self._file.seek(start)
            data = self._file.read(size)
        return pickle.loads(data)  # no other process can open the file


@dataclass
class ThreadedParts:
    readers: Mapping[int, Callable[[], Iterator[Any]]]  # of each part's items, by its number
    spool: Spool
    progress: OnProgress

    def map(self, work: Work[Outcome], activity: str) -> Iterator[Outcome]:
        def on_part(number: int) -> Outcome:
            with np.errstate(all="ignore"):  # the caller's setting does not reach other threads
                return work(number, self.readers[number]())

        for done, outcome in enumerate(in_threads(on_part, self.readers), start=1):
            self.progress(done, len(self.readers), activity)
            yield outcome

    def deal(self, work: Dealing, count: int | None, activity: str) -> Buckets:
        def spooled(number: int, items: Iterator[Any]) -> list[tuple[int, Callable[[], Any]]]:
            return [(bucket, self.spool.put(item)) for bucket, item in work(number, items)]

        buckets = defaultdict(list)
        for dealt in self.map(spooled, activity):
            for bucket, get in dealt:
                buckets[bucket].append(get)
        return _SpooledBuckets(buckets, self)

    def for_sample(self, share: float) -> Parts:
        return self


@dataclass
class _SpooledBuckets:
    getters: Mapping[int, list[Callable[[], Any]]]
    origin: ThreadedParts

    def parts(self, buckets: range) -> Parts:
        readers = {
            bucket: partial(self._items, bucket) for bucket in sorted(self.getters) if bucket in buckets
        }
        return ThreadedParts(readers, self.origin.spool, self.origin.progress)

    def fetch(self, buckets: range) -> Iterator[list[Any]]:
        return (list(self._items(bucket)) for bucket in sorted(self.getters) if bucket in buckets)

    def for_driver(self) -> Iterator[Any]:
        return self._items(FOR_DRIVER)

    def _items(self, bucket: int) -> Iterator[Any]:
        return (get() for get in self.getters.get(bucket, []))


def gathered(
    items: Iterable[Outcome], size_of: Callable[[Outcome], int], least: int
) -> Iterator[list[Outcome]]:
    """Consecutive items, in lists that are just large enough. The last may be smaller."""
    waiting, size = [], 0
    for item in items:
        waiting.append(item)
        if (size := size + size_of(item)) >= least:
            yield waiting
            waiting, size = [], 0
    if waiting:
        yield waiting


def copied(value: Outcome) -> Outcome:
    """Like `deepcopy`, and several times faster for small arrays in dataclasses."""
    return pickle.loads(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def in_threads(function: Callable[[Any], Outcome], arguments: Iterable[Any]) -> Iterator[Outcome]:
    """Like `map`, and only a little ahead of its consumer, so that outcomes do not pile up."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    pool, running = ThreadPoolExecutor(threads), deque[Future[Outcome]]()
    try:
        for argument in arguments:
            running.append(pool.submit(function, argument))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
