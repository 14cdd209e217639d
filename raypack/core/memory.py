"""Gives freed memory back to the system."""

import contextlib
import ctypes

import pyarrow as pa


def release_freed() -> None:
    """Arrow's allocator and glibc's keep what a thread has freed for that thread, even once it has ended."""
    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
