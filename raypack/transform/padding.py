"""Padding on the host. `Runs` comes here for rows on the CPU, and gathers on other devices."""

from math import prod
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from raypack.ragged import BoolArray, Ragged

_HOLDS_VALUES = {"right": b"\1\0", "left": b"\0\1"}  # of a row's two stretches


def fill_around(
    values: npt.NDArray[Any], real: BoolArray, fill: float, dtype: npt.DTypeLike | None = None
) -> npt.NDArray[Any]:
    """A cell for each entry of `real`: the values in order where it is true, else `fill`. Values may be vectors.

    >>> fill_around(np.array([4, 3]), np.array([True, False, True]), -1).tolist()
    [4, -1, 3]
    """
    cells = np.empty(real.shape + values.shape[1:], dtype=dtype or values.dtype)
    cells.fill(fill)
    # NumPy copies a whole stretch of a flat mask at once, but would index vectors one by one.
    cells.ravel()[real.ravel() if values.ndim == 1 else real.repeat(prod(values.shape[1:]))] = values.ravel()
    return cells


def pad(
    lists: Ragged,
    width: int,
    fill: float = 0,
    side: Literal["right", "left"] = "right",
    dtype: npt.DTypeLike | None = None,
) -> npt.NDArray[Any]:
    """`[lists, width, ...]`. No list may be longer than `width`.

    >>> pad(Ragged.from_lists([[4, 3], [5]]), 3, side="left").tolist()
    [[0, 4, 3], [0, 0, 5]]
    """
    lengths = lists.offsets[1:] - lists.offsets[:-1]
    stretches = np.empty(2 * len(lengths), dtype=np.int64)
    stretches[0::2], stretches[1::2] = (lengths, width - lengths) if side == "right" else (width - lengths, lengths)
    real = np.frombuffer(_HOLDS_VALUES[side] * len(lengths), dtype=np.bool_).repeat(stretches)
    return fill_around(lists.values, real, fill, dtype).reshape(len(lengths), width, *lists.values.shape[1:])
