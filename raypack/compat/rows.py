"""A collator's rows, whether lists, arrays or tensors, as one flat array with offsets."""

from array import array
from collections import deque
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from raypack.core.ragged import Int64Array, Ragged, offsets_of


def joined(rows: Sequence[Any]) -> Ragged:
    """The rows in a type that holds all their values.

    >>> joined([[1, 2], [], [3]]).tolist(), joined([[1], [2.5]]).tolist()
    ([[1, 2], [], [3]], [[1.0], [2.5]])
    """
    values, lengths = flattened(rows)
    return Ragged(values, offsets_of(lengths))


def flattened(rows: Sequence[Any]) -> tuple[npt.NDArray[Any], Int64Array]:
    """The values of `joined`, and each row's length."""
    values, lengths = _values_and_lengths(rows)
    return values, integers(lengths)


def _values_and_lengths(rows: Sequence[Any]) -> tuple[npt.NDArray[Any], list[int]]:
    first = rows[0] if len(rows) else []
    if isinstance(first, np.ndarray):
        lengths = list(map(len, rows))
        return _concatenated(rows, lengths), lengths
    if not isinstance(first, list) and set(map(type, rows)) == {Tensor}:
        values = torch.cat(tuple(rows)).numpy(force=True)
        # len() of a tensor runs Python code, and would cost more than all the rest.
        return values, list(map(Tensor.numel if values.ndim == 1 else len, rows))
    return _values(rows), list(map(len, rows))


def integers(naturals: list[int]) -> Int64Array:
    """Converts a list without negative numbers to an array, faster than `np.array` does."""
    return np.frombuffer(array("L", naturals), dtype="l").astype(np.int64, copy=False)


def longest(rows: Ragged) -> int:
    return int(np.maximum.reduce(rows.lengths, initial=0))


def _concatenated(rows: Sequence[Any], lengths: list[int]) -> npt.NDArray[Any]:
    dtype = rows[0].dtype
    try:
        # Joining bytes costs less for each row than np.concatenate does.
        if rows[0].ndim == 1 and dtype.kind in "iuf" and [row.dtype for row in rows].count(dtype) == len(rows):
            return np.frombuffer(bytearray().join(rows), dtype)
    except (AttributeError, TypeError):
        pass  # a list among the arrays, or an array with gaps in memory
    # An empty array is float64 unless told otherwise, and would make all the values so.
    return np.concatenate(list(compress(rows, lengths)) or rows)


def _values(rows: Sequence[Any]) -> npt.NDArray[Any]:
    # array reads Python integers several times as fast as NumPy does, and unsigned ones fastest.
    for code in "Lq":
        values = array(code)
        try:
            deque(map(values.fromlist, rows), maxlen=0)
        except (TypeError, OverflowError):
            continue
        return np.frombuffer(values, dtype=code.lower())
    return np.array(list(chain.from_iterable(rows)))
