"""Arrow string arrays seen as bytes with offsets, without copies."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from raypack.core.ragged import Ragged, offsets_of


def bytes_of(texts: pa.Array) -> Ragged:
    """A view of the bytes of a large_string or large_binary array."""
    _, offsets, data = texts.buffers()
    if len(texts) == 0 or data is None:
        return Ragged(np.zeros(0, np.uint8), np.zeros(len(texts) + 1, np.int64))
    offsets = np.frombuffer(offsets, np.int64, count=len(texts) + 1, offset=8 * texts.offset)
    return Ragged(np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0])


def strings_of(data: Ragged) -> pa.Array:
    """The inverse of `bytes_of`."""
    return pa.Array.from_buffers(
        pa.large_string(), len(data), [None, pa.py_buffer(data.offsets), pa.py_buffer(data.values)]
    )


def strings(texts: Sequence[str]) -> pa.Array:
    """Like `pa.array`, which would import pandas.

    >>> strings(["ab", "", "ü"]).to_pylist()
    ['ab', '', 'ü']
    """
    encoded = [text.encode() for text in texts]
    return strings_of(Ragged(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(list(map(len, encoded)))))


def slices(texts: pa.Array, size: int) -> Iterator[pa.Array]:
    """Runs of texts of at most `size` bytes, or one longer text.

    >>> [part.to_pylist() for part in slices(strings(["a", "b", "long", "c"]), 2)]
    [['a', 'b'], ['long'], ['c']]
    """
    offsets = bytes_of(texts).offsets
    start = 0
    while start < len(texts):
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + size, side="right")) - 1)
        yield texts.slice(start, stop - start)
        start = stop


def code_points(data: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The characters outside ASCII that start at those places of UTF-8 text, and their sizes in bytes.

    >>> [own.tolist() for own in code_points(np.frombuffer("aé日".encode(), np.uint8), np.array([1, 3]))]
    [[233, 26085], [2, 3]]
    """
    lead = data[starts].astype(np.int32)
    sizes = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    code = lead & (0x7F >> sizes)
    for place in (1, 2, 3):
        code = code << 6 | data.take(starts + place, mode="clip") & 0x3F
    return code >> 6 * (4 - sizes), sizes
