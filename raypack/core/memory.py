"""Memory for large arrays, and giving freed memory back to the system."""

import contextlib
import ctypes

import numpy as np
import numpy.typing as npt
import pyarrow as pa


def pooled(count: int, dtype: npt.DTypeLike) -> np.ndarray:
    """As `np.empty`, from Arrow's pool, which hands one chunk's memory on to the next.

    NumPy would get each large array afresh from the system, which has to clear it first.
    """
    return np.frombuffer(pa.allocate_buffer(int(count) * np.dtype(dtype).itemsize), dtype)


def release_freed() -> None:
    """Arrow's allocator and glibc's keep what a thread has freed for that thread, even once it has ended."""
    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
