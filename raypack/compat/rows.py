"""A collator's rows, whether lists, arrays or tensors, as one flat array with offsets."""

import marshal
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from raypack.ragged import Int64Array, Ragged, offsets_of

# In version 2 of marshal's format, a list's header and a 32-bit integer are each a tag and four bytes.
_RECORD = np.dtype([("tag", "u1"), ("value", "<i4")])


def joined(rows: Sequence[Any]) -> Ragged:
    """The rows in a type that holds all their values.

    >>> joined([[1, 2], [], [3]]).tolist(), joined([[1], [2.5]]).tolist()
    ([[1, 2], [], [3]], [[1.0], [2.5]])
    """
    kinds = set(map(type, rows))
    if kinds == {Tensor}:
        values = torch.cat(tuple(rows)).numpy(force=True)
        # len() of a tensor runs Python code, and would cost more than all the rest.
        return Ragged(values, _offsets(rows, Tensor.numel if values.ndim == 1 else len))
    offsets = _offsets(rows, len)
    if kinds == {np.ndarray}:
        return Ragged(np.concatenate(rows), offsets)
    if kinds <= {list, tuple} and (integers := _small_integers(rows, offsets)) is not None:
        return Ragged(integers, offsets)
    return Ragged(np.array(list(chain.from_iterable(rows))), offsets)


def longest(rows: Ragged) -> int:
    return int((rows.offsets[1:] - rows.offsets[:-1]).max(initial=0))


def _offsets(rows: Sequence[Any], measure: Any) -> Int64Array:
    return offsets_of(np.fromiter(map(measure, rows), dtype=np.int64, count=len(rows)))


def _small_integers(rows: Sequence[Any], offsets: Int64Array) -> npt.NDArray[np.int32] | None:
    """The values, if all are Python integers of 32 bits. marshal reads them several times as fast as NumPy does."""
    try:
        dumped = marshal.dumps(list(rows), 2)
    except ValueError:
        return None
    if len(dumped) != _RECORD.itemsize * (1 + len(rows) + offsets[-1]):
        return None
    records = np.frombuffer(dumped, dtype=_RECORD, offset=_RECORD.itemsize)
    is_integer = records["tag"].copy() == ord("i")
    values = records["value"][is_integer]
    # If exactly the records between the headers are tagged as integers, nothing of another size lies among them.
    headers = offsets[:-1] + np.arange(len(rows))
    return values if len(values) == offsets[-1] and not is_integer[headers].any() else None
