"""A collator's rows, whether lists, arrays or tensors, as one flat array with offsets."""

from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from raypack.ragged import Ragged


def joined(rows: Sequence[Any]) -> Ragged:
    """The rows in a type that holds all their values.

    >>> joined([[1, 2], [], [3]]).tolist(), joined([[1], [2.5]]).tolist()
    ([[1, 2], [], [3]], [[1.0], [2.5]])
    """
    first = rows[0] if len(rows) else []
    tensors = isinstance(first, Tensor) and set(map(type, rows)) == {Tensor}
    values = torch.cat(tuple(rows)).numpy(force=True) if tensors else _values(rows, first)
    # len() of a tensor runs Python code, and would cost more than all the rest.
    lengths = map(Tensor.numel if tensors and values.ndim == 1 else len, rows)
    offsets = np.fromiter(chain((0,), lengths), dtype=np.int64, count=len(rows) + 1)
    return Ragged(values, np.add.accumulate(offsets))


def longest(rows: Ragged) -> int:
    return int(np.maximum.reduce(rows.offsets[1:] - rows.offsets[:-1], initial=0))


def _values(rows: Sequence[Any], first: Any) -> npt.NDArray[Any]:
    if isinstance(first, np.ndarray):
        return np.concatenate([row for row in rows if len(row)] or rows)
    # array reads Python integers several times as fast as NumPy does, and unsigned ones fastest.
    for code in "Lq":
        integers = array(code)
        with suppress(TypeError, OverflowError):
            deque(map(integers.fromlist, rows), maxlen=0)
            return np.frombuffer(integers, dtype=code.lower())
    return np.array(list(chain.from_iterable(rows)))
