"""Compiles the loops of this package with numba."""

from collections.abc import Callable

import numba


def compile_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compiles on the first call. The disk cache is invalidated only by the function's own file."""
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # No cache directory is writable.
        return numba.njit(nogil=True, error_model="numpy")(function)
