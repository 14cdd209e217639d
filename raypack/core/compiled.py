"""Loops that NumPy cannot express, compiled by numba on first use."""

from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def compiled(loop: Callable[..., Any]) -> Callable[..., Any]:
    # Imported late: most jobs never get here, and numba takes long to load.
    import numba

    try:
        return numba.njit(loop, cache=True, nogil=True)
    except RuntimeError:
        # Neither the package's folder nor the user's cache can be written, so each process compiles for itself.
        return numba.njit(loop, nogil=True)
