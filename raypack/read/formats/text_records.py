"""Plain text: a record a line, a file, or a stretch between separators."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raypack.core.chunk import Column
from raypack.core.ragged import as_arrow
from raypack.read.formats.columns import strings
from raypack.read.formats.slices import Scan, Slice, scan_of
from raypack.read.inputs import InputFile

_SMILES_FILE = re.compile(r"\.smi(les)?(\.(gz|gzip|zst|zstd|bz2|xz))?($|\?)", re.I)
_WORDS = re.compile(rb"\S")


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


class SeparatedScanner:
    """Finds the documents between separator lines, without the blank lines at their ends."""

    def __init__(self, separator: str) -> None:
        self._line = re.compile(rb"^[ \t\r]*" + re.escape(separator.encode()) + rb"[ \t\r]*(?:\n|\Z)", re.M)

    def __call__(self, text: bytes, final: bool) -> Scan:
        lines = [match.span() for match in self._line.finditer(text) if final or match[0].endswith(b"\n")]
        starts, ends, used = [], [], 0
        for stop, following in [*lines, (len(text), len(text))] if final else lines:
            if words := _WORDS.search(text, used, stop):
                starts.append(max(text.rfind(b"\n", used, words.start()) + 1, used))
                ends.append(used + len(text[used:stop].rstrip()))
            used = following
        return scan_of(text, starts, ends, used)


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


def text_column(text: Slice, faults: dict[int, str], file: InputFile, arrow: bool) -> Column:
    is_smiles = file.format == "lines" and _SMILES_FILE.search(file.name)
    if is_smiles or file.format in ("documents", "separated"):
        records = [b"" if index in faults else bytes(record) for index, record in enumerate(text.records())]
        # In a SMILES file, what follows the first white space is the molecule's name.
        column = strings([b"".join(own.split()[:1]) if is_smiles else own.replace(b"\r\n", b"\n") for own in records])
    else:
        bounds = np.column_stack([text.starts, text.ends])
        bounds[list(faults), 1] = text.starts[list(faults)]
        column = _between(text.data, bounds.ravel()).take(as_arrow(np.arange(len(text)) * 2))
    return column if arrow else column.to_pylist()


def _between(data: np.ndarray, offsets: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
