"""Plain text: a record a line, or a record a file."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raypack.core.chunk import Column
from raypack.read.formats.columns import arrow_indices, strings
from raypack.read.formats.slices import Scan, Slice, scan_of


class DocumentScanner:
    """Finds one record in a file, even in an empty one."""

    def __init__(self) -> None:
        self._found = False

    def __call__(self, text: bytes, final: bool) -> Scan:
        if self._found or not final:
            return scan_of(b"", [], [], 0)
        self._found = True
        zero = np.zeros(1, np.int64)
        return Scan(zero, zero + len(text), zero, len(text), 0)


def unreadable(text: Slice) -> dict[int, str]:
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


def text_column(text: Slice, faults: dict[int, str], is_document: bool, as_arrow: bool) -> Column:
    if is_document:
        column = strings([None if faults else text.data.tobytes().replace(b"\r\n", b"\n")])
    else:
        bounds = np.column_stack([text.starts, text.ends])
        bounds[list(faults), 1] = text.starts[list(faults)]
        column = _between(text.data, bounds.ravel()).take(arrow_indices(np.arange(len(text)) * 2))
    return column if as_arrow else column.to_pylist()


def _between(data: np.ndarray, offsets: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
