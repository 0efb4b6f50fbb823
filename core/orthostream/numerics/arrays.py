"""The array type, arrays that grow, and the one way that loops are compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile with numba, cached on disk and free of the GIL.

    The cache does not notice an edited callee in another file, so a kernel calls only its file's own.
    None uses fast math, under which cached code rounds differently from code that was just compiled.
    """
    # Left unset, `_nrt` comes from whichever caller compiles first, and a kernel may then be unable to allocate.
    compiler = partial(numba.njit, nogil=True, error_model="numpy", **{"_nrt": True} | options)

    def compiled(function: Function) -> Function:
        try:
            return cast(Function, compiler(cache=True)(function))
        except RuntimeError:  # no folder can be written, so each process compiles for itself
            return cast(Function, compiler()(function))

    return compiled


def reuse_freed_memory() -> None:
    """Keep glibc from handing freed arrays back to the system, only to fault their pages in again for the next batch.

    It keeps twice the largest block that has been freed, if that was under 32 MiB. This one is never touched.
    """
    np.empty(31 << 20, np.uint8)


def with_room(array: Array, length: int) -> Array:
    """`array`, or a longer copy padded with zeros. It grows by a share, so appending costs O(1)."""
    if length <= len(array):
        return array
    grown = np.zeros((max(length, len(array) * 5 // 4), *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


def widened(array: Array, length: int, axis: int = -1) -> Array:
    """A copy padded with zeros along one axis."""
    shape = list(array.shape)
    shape[axis] = length
    wider = np.zeros(shape, array.dtype)
    wider[tuple(map(slice, array.shape))] = array
    return wider
