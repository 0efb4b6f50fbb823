"""A binary heap for compiled code. Its entries are an array's rows, and the earliest comes first."""

from typing import Any

import numpy as np

from orthostream.numerics.arrays import Array, kernel

TIME, UNIT = range(2)  # how an entry starts


@kernel(_nrt=False)
def _before(heap: Array, one: int, other: int) -> bool:
    if heap[one, TIME] != heap[other, TIME]:
        return heap[one, TIME] < heap[other, TIME]
    return heap[one, UNIT] < heap[other, UNIT]


@kernel(_nrt=False)
def _swap(heap: Array, one: int, other: int) -> None:
    for column in range(heap.shape[1]):
        heap[one, column], heap[other, column] = heap[other, column], heap[one, column]


@kernel(_nrt=False)
def push(heap: Array, size: int) -> int:
    """Take in the entry written at `size`."""
    child = size
    while child and _before(heap, child, (child - 1) // 2):
        _swap(heap, child, (child - 1) // 2)
        child = (child - 1) // 2
    return size + 1


@kernel(_nrt=False)
def pop(heap: Array, size: int) -> int:
    """Move the earliest entry just past the end, and return that position, which is the new size."""
    size -= 1
    parent: Any = np.int64(0)  # for a literal 0, numba would compile the helpers a second time
    _swap(heap, parent, size)
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _before(heap, child + 1, child):
            child += 1
        if not _before(heap, child, parent):
            break
        _swap(heap, child, parent)
        parent = child
    return size
