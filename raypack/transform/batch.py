"""A batch, and the columns in it that have an entry for each segment or row instead of each token."""

from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from raypack.field import Shape
from raypack.ragged import Int64Array, Ragged, offsets_of
from raypack.transform.padding import pad
from raypack.transform.runs import upload


class Batch(dict[str, Any]):
    """A dict of columns that also knows its fields' roles, for `model_inputs`."""

    shape: Shape | None = None

    def copy(self) -> "Batch":
        batch = Batch(self)
        batch.shape = self.shape
        return batch

    def split(self, sizes: list[int], segments: Int64Array) -> list["Batch"]:
        """Batches of so many rows, as if each were made alone. `segments` counts those of each row but the filler."""
        if len(sizes) == 1:
            return [self]
        assert self.shape is not None
        edges = offsets_of(sizes).tolist()
        most = [int(segments[start:stop].max(initial=1)) for start, stop in pairwise(edges)]
        by_segment = set(self.shape.segment_columns)
        batches = [Batch() for _ in sizes]
        for name, column in self.items():
            for batch, (start, stop), width in zip(batches, pairwise(edges), most, strict=True):
                narrow = name in by_segment and isinstance(column, Tensor)
                batch[name] = column[start:stop, :width].contiguous() if narrow else column[start:stop]
                batch.shape = self.shape
        return batches


def by_segment(lists: Ragged, rows: int, fill: int, device: torch.device) -> Tensor:
    """`[rows, most segments, ...]`. Rows beyond the lists are all `fill`, and there is always a first segment.

    >>> by_segment(Ragged.from_lists([[4, 3], [5]]), 3, -1, torch.device("cpu")).tolist()
    [[4, 3], [5, -1], [-1, -1]]
    """
    lists = with_empty_rows(Ragged(_widened(lists.values), lists.offsets), rows)
    return upload(pad(lists, int(lists.lengths.max(initial=1)), fill), device)


def with_empty_rows(lists: Ragged, rows: int) -> Ragged:
    if rows == len(lists):
        return lists
    return Ragged(lists.values, np.append(lists.offsets, np.full(rows - len(lists), lists.offsets[-1])))


def by_row(values: npt.NDArray[Any], rows: int, fill: int, device: torch.device) -> Tensor:
    """`[rows, ...]`. Rows beyond the values are `fill`."""
    values = _widened(values)
    cells = np.full((rows, *values.shape[1:]), fill, dtype=values.dtype)
    cells[: len(values)] = values
    return upload(cells, device)


def value_column(column: pa.ChunkedArray, rows: int, packed: bool, device: torch.device) -> Tensor | list[Any]:
    """Numbers and vectors of one size as a tensor, filled with 0; anything else as Python lists."""
    array = column.combine_chunks()
    numbers = _numbers(array.flatten() if packed else array)
    if numbers is None:
        blank = "" if pa.types.is_string(array.type) or pa.types.is_large_string(array.type) else None
        return array.to_pylist() + [[] if packed else blank for _ in range(rows - len(array))]
    if packed:
        return by_segment(Ragged(numbers, offsets_of(_lengths(array))), rows, 0, device)
    return by_row(numbers, rows, 0, device)


def _numbers(array: pa.Array) -> npt.NDArray[Any] | None:
    kind = array.type
    if pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    if array.null_count:
        return None
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_fixed_size_list(kind):
        sizes = {kind.list_size}
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        sizes = set(_lengths(array).tolist()) or {0}
    else:
        return None
    inner = _numbers(array.flatten()) if len(sizes) == 1 else None
    return None if inner is None else inner.reshape(len(array), sizes.pop(), *inner.shape[1:])


def _lengths(lists: pa.Array) -> Int64Array:
    return np.diff(lists.offsets.to_numpy()).astype(np.int64) if len(lists) else np.zeros(0, dtype=np.int64)


def _widened(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values
