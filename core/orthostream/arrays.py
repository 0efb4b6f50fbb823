"""The array type, and the one way that loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile with numba, cached on disk and free of the GIL.

    The cache does not notice an edited callee in another file, so a kernel calls only its file's own.
    None uses fast math, under which cached code rounds differently from code that was just compiled.
    """
    # Left unset, `_nrt` comes from whichever caller compiles first, and a kernel may then be unable to allocate.
    compiler = numba.njit(cache=True, nogil=True, error_model="numpy", **{"_nrt": True} | options)
    return cast(Callable[[Function], Function], compiler)
