"""Decides for a whole dataset whether a value field fits a tensor."""

from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.core.field import Shape
from raypack.core.ragged import Int64Array
from raypack.core.widths import batch_edges

VARIES_BY_BATCH = [-1]


def numbers_of(array: pa.Array) -> npt.NDArray[Any] | None:
    """The values as one array, if they are numbers or vectors of one size. Only a float can be missing, as NaN."""
    kind = array.type
    if pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    if array.null_count:
        return None
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        numbers = array.to_numpy(zero_copy_only=False)
        return None if kind == pa.uint64() and numbers.max(initial=0) >= 2**63 else numbers  # a batch holds int64
    if pa.types.is_fixed_size_list(kind):
        sizes = {kind.list_size}
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        sizes = set(list_lengths(array).tolist()) or {0}
    else:
        return None
    inner = numbers_of(array.flatten()) if len(sizes) == 1 else None
    return None if inner is None else inner.reshape(len(array), sizes.pop(), *inner.shape[1:])


def list_lengths(lists: pa.Array) -> Int64Array:
    return np.diff(lists.offsets.to_numpy()).astype(np.int64) if len(lists) else np.zeros(0, dtype=np.int64)


class VectorShapes(dict[str, list[int] | None]):
    """The shape of one value of each value field: `[]` for a number, and None if no tensor can hold the values."""

    @classmethod
    def of(cls, table: pa.Table, shape: Shape) -> "VectorShapes":
        """
        >>> table = pa.table({"score": [1.5, None], "label": [1, None], "point": [[1, 2], [3, 4]]})
        >>> VectorShapes.of(table, Shape((), values=("score", "label", "point"), mode="pad"))
        {'score': [], 'label': None, 'point': [2]}
        """

        def numbers(column: pa.Array) -> npt.NDArray[Any] | None:
            return numbers_of(column.flatten() if shape.mode == "pack" else column)

        def shape_of(column: pa.Array) -> list[int] | None:
            whole = numbers(column)
            if shape.bucketed and (
                whole is None or whole.ndim > 1
            ):  # each stored batch may have its own size of vector
                batches = (column[start:stop] for start, stop in pairwise(batch_edges(table).tolist()))
                return VARIES_BY_BATCH if all(numbers(batch) is not None for batch in batches) else None
            return None if whole is None else list(whole.shape[1:])

        return cls({name: shape_of(table[name].combine_chunks()) for name in shape.values if len(table)})

    def add(self, other: dict[str, list[int] | None]) -> None:
        for name, shape in other.items():
            self[name] = shape if self.get(name, shape) == shape else None

    @property
    def list_values(self) -> tuple[str, ...]:
        return tuple(name for name, shape in self.items() if shape is None)
