"""Loops that NumPy cannot express, compiled by numba on first use."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any


@cache
def compiled(loop: Callable[..., Any]) -> Callable[..., Any]:
    """The loop as machine code. Where numba's cache cannot be read or written, each process compiles for itself."""
    # Imported late: most jobs never get here, and numba takes long to load.
    import numba
    from numba.core.caching import FunctionCache

    class OptionalCache(FunctionCache):
        """numba's cache, without its errors. A damaged file can raise almost any error as it is unpickled."""

        def load_overload(self, *arguments: Any) -> Any:
            with suppress(Exception):
                return super().load_overload(*arguments)
            with suppress(OSError):
                self.flush()  # so that the code is saved anew
            return None

        def save_overload(self, *arguments: Any) -> None:
            with suppress(Exception):
                super().save_overload(*arguments)

    dispatcher = numba.njit(loop, nogil=True)
    with suppress(RuntimeError, OSError):  # no folder can be written
        dispatcher._cache = OptionalCache(loop)  # as `cache=True` does with numba's own class  # type: ignore[attr-defined]
    return dispatcher
