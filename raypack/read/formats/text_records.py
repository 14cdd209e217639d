"""Slices of text as Arrow strings, and why a record cannot be one."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raypack.core.ragged import as_arrow
from raypack.read.formats.slices import TextBlock


def unreadable(text: TextBlock) -> dict[int, str]:
    """Why records cannot be parsed in any format, by index."""
    if text.fault:
        return {0: text.fault}
    try:
        _between(text.data, np.array([0, len(text.data)])).validate(full=True)
    except pa.ArrowInvalid:
        return invalid_utf8(text.records())
    return {}


def invalid_utf8(records: Sequence[bytes | memoryview | None]) -> dict[int, str]:
    faults = {}
    for index, record in enumerate(records):
        try:
            str(record or b"", "utf-8")
        except UnicodeDecodeError as error:
            lines = error.object.count(b"\n", 0, error.start)
            where = f"on its line {lines + 1}" if lines else f"at its byte {error.start + 1}"
            faults[index] = f"invalid UTF-8 {where}, or the file needs another input.encoding, such as cp1252"
    return faults


def as_strings(text: TextBlock, faults: dict[int, str]) -> pa.Array:
    """Each record as it is written. Those with a fault are empty."""
    bounds = np.column_stack([text.starts, text.ends])
    bounds[list(faults), 1] = text.starts[list(faults)]
    return _between(text.data, bounds.ravel()).take(as_arrow(np.arange(len(text)) * 2))


def _between(data: np.ndarray, offsets: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
