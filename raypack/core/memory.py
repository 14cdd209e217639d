"""Memory for large arrays, and giving freed memory back to the system."""

import contextlib
import ctypes

import numpy as np
import numpy.typing as npt
import pyarrow as pa


def pooled(count: int, dtype: npt.DTypeLike) -> np.ndarray:
    """As `np.empty`, from Arrow's pool, which reuses the memory of arrays that were freed.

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
