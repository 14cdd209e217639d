"""Memory for large arrays, and giving freed memory back to the system."""

import contextlib
import ctypes

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def pooled(count: int, dtype: npt.DTypeLike) -> np.ndarray:
    """Allocates an array as `np.empty` does, from Arrow's pool, which reuses the memory of arrays that were freed.

    NumPy would get each large array afresh from the system, which has to clear it first.
    """
    return np.frombuffer(pa.allocate_buffer(int(count) * np.dtype(dtype).itemsize), dtype)


def release_freed() -> None:
    """Returns freed memory to the operating system.

    Arrow's allocator and glibc's otherwise keep it for the thread that freed it, even after that thread has ended.
    """
    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed() -> None:
    """Has glibc reuse this process's freed arrays, which it would otherwise give back and have cleared again."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        for parameter, size in {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 128 << 20}.items():
            ctypes.CDLL(None).mallopt(parameter, size)
