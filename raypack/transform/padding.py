"""Padding on the host, for lists that are whole rows. `Runs` lays out rows of segments, on any device."""

from functools import lru_cache
from math import prod
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from raypack.core.ragged import BoolArray, Int64Array, Ragged


def fill_around(
    values: npt.NDArray[Any], real: BoolArray, fill: float, dtype: npt.DTypeLike | None = None
) -> npt.NDArray[Any]:
    """A cell for each entry of `real`: the values in order where it is true, else `fill`. Values may be vectors.

    >>> fill_around(np.array([4, 3]), np.array([True, False, True]), -1).tolist()
    [4, -1, 3]
    """
    if values.ndim > 1:
        # NumPy copies a whole stretch of a mask of single cells at once, but would index vectors one by one.
        vector = values.shape[1:]
        return fill_around(values.ravel(), real.repeat(prod(vector)), fill, dtype).reshape(real.shape + vector)
    cells = np.empty(real.shape, dtype or values.dtype)
    cells.fill(fill)
    cells[real] = values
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
    return pad_flat(lists.values, lists.lengths, width, fill, side, dtype)


def pad_flat(
    values: npt.NDArray[Any],
    lengths: Int64Array,
    width: int,
    fill: float = 0,
    side: Literal["right", "left"] = "right",
    dtype: npt.DTypeLike | None = None,
) -> npt.NDArray[Any]:
    """`pad` for lists that are given by their lengths."""
    return fill_around(values, _masks(int(width), side)[lengths], fill, dtype)


@lru_cache(maxsize=256)
def _masks(width: int, side: str) -> BoolArray:
    """Row `n` marks the cells that `n` values take. The rows are windows on the same `2 * width` bytes.

    >>> _masks(2, "right").astype(int).tolist()
    [[0, 0], [1, 0], [1, 1]]
    """
    if side == "right":
        return np.ndarray((width + 1, width), np.bool_, b"\1" * width + b"\0" * width, offset=width, strides=(-1, 1))
    return np.ndarray((width + 1, width), np.bool_, b"\0" * width + b"\1" * width, strides=(1, 1))
