"""Sequences of different lengths, held as one flat array with offsets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.core.memory import pooled

Int64Array = npt.NDArray[np.int64]
BoolArray = npt.NDArray[np.bool_]

LONG = 256  # values a sequence, from which a loop in Python beats Arrow's kernel


def offsets_of(lengths: npt.ArrayLike) -> Int64Array:
    """The index at which each sequence starts, followed by the end of the last one.

    >>> offsets_of([3, 2]).tolist()
    [0, 3, 5]
    """
    lengths = np.asarray(lengths, dtype=np.int64)
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def positions(lengths: npt.ArrayLike) -> Int64Array:
    """Each value's index within its own sequence.

    >>> positions([3, 2]).tolist()
    [0, 1, 2, 0, 1]
    """
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def stretches(ids: set[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers.

    >>> stretches({0, 1, 2, 100})
    [(0, 2), (100, 100)]
    """
    lows = sorted(token for token in ids if token - 1 not in ids)
    highs = sorted(token for token in ids if token + 1 not in ids)
    return list(zip(lows, highs, strict=True))


def as_arrow(numbers: npt.NDArray[Any]) -> pa.Array:
    """Like `pa.array`, which would import pandas."""
    if numbers.dtype == bool:
        return pa.array(numbers)
    data = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, data])


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def as_numpy(array: pa.Array) -> npt.NDArray[Any]:
    """Like `to_numpy`, which would import pandas."""
    if not is_number(array.type) or array.null_count:
        return array.to_numpy(zero_copy_only=False)
    return np.from_dlpack(array) if len(array) else np.zeros(0, numpy_dtype(array.type))


def list_array(values: pa.Array, offsets: Int64Array) -> pa.ListArray:
    """Like casting the offsets to int32, which would import Arrow's compute functions."""
    if offsets[-1] >= 2**31:
        raise pa.ArrowInvalid(f"{offsets[-1]:,} values are too many for one list array")
    return pa.ListArray.from_arrays(as_arrow(offsets.astype(np.int32)), values)


def numpy_dtype(kind: pa.DataType) -> np.dtype:
    """The NumPy type for an Arrow integer or float type. Arrow's `to_pandas_dtype` would import pandas."""
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(f"<{letter}{kind.byte_width}")


@dataclass(frozen=True)
class Ragged:
    """Sequences of different lengths in one flat array. Sequence `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: npt.NDArray[Any]
    offsets: Int64Array

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[Any]], dtype: npt.DTypeLike = np.int32) -> "Ragged":
        offsets = offsets_of([len(values) for values in lists])
        return cls(np.fromiter(chain.from_iterable(lists), dtype=dtype, count=offsets[-1]), offsets)

    @classmethod
    def from_arrow(cls, array: pa.Array | pa.ChunkedArray) -> "Ragged":
        """A view of a list or large_list array without nulls."""
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        offsets = as_numpy(array.offsets).astype(np.int64) if len(array) else np.zeros(1, np.int64)
        values = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        return cls(as_numpy(values), offsets - offsets[0])

    @classmethod
    def concat(cls, parts: Iterable["Ragged"]) -> "Ragged":
        parts = list(parts)
        lengths = np.concatenate([part.lengths for part in parts])
        values = [part.values for part in parts]
        return cls(
            np.concatenate(values, out=pooled(sum(map(len, values)), np.result_type(*values))), offsets_of(lengths)
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> npt.NDArray[Any]:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> Int64Array:
        return self.offsets[1:] - self.offsets[:-1]

    def slice(self, start: int, stop: int) -> "Ragged":
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, indices: npt.ArrayLike) -> "Ragged":
        """The chosen sequences, in that order.

        >>> Ragged.from_lists([[5, 6], [7], [8, 9]]).take([2, 0]).tolist()
        [[8, 9], [5, 6]]
        """
        indices = np.asarray(indices, dtype=np.int64)
        offsets = offsets_of(self.offsets[indices + 1] - self.offsets[indices])
        if offsets[-1] == 0:
            return Ragged(self.values[:0], offsets)
        if offsets[-1] == len(self.values) and (indices[1:] > indices[:-1]).all():  # only empty ones are left out
            return Ragged(self.values, offsets)
        if offsets[-1] >= LONG * len(indices):
            spans = zip(self.offsets[indices].tolist(), self.offsets[indices + 1].tolist(), strict=True)
            parts = [self.values[start:stop] for start, stop in spans]
            return Ragged(np.concatenate(parts, out=pooled(offsets[-1], self.values.dtype)), offsets)
        # Seen as byte strings, Arrow copies a sequence at a time and builds no index per value.
        buffers = [
            None,
            pa.py_buffer(self.offsets * self.values.itemsize),
            pa.py_buffer(np.ascontiguousarray(self.values).view(np.uint8)),
        ]
        taken = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).take(as_arrow(indices))
        return Ragged(np.frombuffer(taken.buffers()[2], dtype=self.values.dtype, count=offsets[-1]), offsets)

    def without(self, gaps: Int64Array) -> "Ragged":
        """`gaps` has a row for each sequence: the start and stop within it of each stretch that is left out.

        >>> Ragged.from_lists([[5, 6, 7, 8], [9]]).without(np.array([[1, 3], [1, 1]])).tolist()
        [[5, 8], [9]]
        """
        edges = np.c_[np.zeros(len(self), np.int64), gaps, self.lengths] + self.offsets[:-1, None]
        kept = Ragged(self.values, np.append(edges, len(self.values))).take(np.arange(0, edges.size, 2))
        return Ragged(kept.values, kept.offsets[:: edges.shape[1] // 2])

    def sums(self) -> Int64Array:
        """Each sequence's total.

        >>> Ragged.from_lists([[5, 6], [], [1]]).sums().tolist()
        [11, 0, 1]
        """
        if self.values.dtype == bool and len(self.values) > 16 * len(self):  # as bits, they count ten times as fast
            bits = np.append(np.packbits(self.values, bitorder="little"), np.zeros(8, np.uint8))
            words, (whole, rest) = bits[: len(bits) // 8 * 8].view("<u8"), np.divmod(self.offsets, 64)
            within = np.bitwise_count(words[whole] & ((np.uint64(1) << rest.astype(np.uint64)) - np.uint64(1)))
            return np.diff(offsets_of(np.bitwise_count(words))[whole] + within)
        return self._reduced(np.add)

    def count_after(self, skipped: Int64Array) -> Int64Array:
        """Each sequence's true flags, leaving out its first few.

        >>> Ragged.from_lists([[1, 1, 0], [], [1, 1]], bool).count_after(np.array([1, 1, 0])).tolist()
        [1, 0, 2]
        """
        counts, skipped = self.sums(), np.minimum(skipped, self.lengths)
        for place in range(skipped.max(initial=0)):
            counts[skipped > place] -= self.values[self.offsets[:-1][skipped > place] + place]
        return counts

    def maxima(self) -> Int64Array:
        """Each sequence's largest value, and 0 for an empty one.

        >>> Ragged.from_lists([[5, 6], [], [1]]).maxima().tolist()
        [6, 0, 1]
        """
        return self._reduced(np.maximum)

    def _reduced(self, operation: np.ufunc) -> Int64Array:
        results = np.zeros(len(self), dtype=np.int64)
        filled = self.lengths > 0
        results[filled] = operation.reduceat(self.values, self.offsets[:-1][filled], dtype=np.int64)
        return results

    def to_arrow(self) -> pa.ListArray:
        return list_array(as_arrow(self.values), self.offsets)

    def tolist(self) -> list[list[Any]]:
        return [self[index].tolist() for index in range(len(self))]


def stretches_of(values: npt.NDArray[Any], starts: Int64Array, stops: Int64Array) -> npt.NDArray[Any]:
    """The values from each start up to its stop, joined. The stretches are in order and do not overlap.

    >>> stretches_of(np.arange(9), np.array([1, 3, 7]), np.array([3, 4, 8])).tolist()
    [1, 2, 3, 7]
    """
    apart = np.flatnonzero(starts[1:] != stops[:-1])  # neighbours are copied as one
    edges = np.concatenate([[0], starts[:1], np.c_[stops[apart], starts[apart + 1]].ravel(), stops[-1:], [len(values)]])
    return Ragged(values, edges).take(np.arange(1, len(edges) - 1, 2)).values
