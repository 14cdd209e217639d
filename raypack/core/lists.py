"""Compact rows seen as NumPy arrays."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.core.ragged import Int64Array, Ragged, offsets_of, positions
from raypack.errors import DatasetError


class FieldLayout(Protocol):
    """What is needed of a `Field` to find its segments in rows. `Field` documents each member."""

    @property
    def isolate(self) -> bool: ...
    def column(self, name: str) -> str: ...
    def cells(self, lengths: Any) -> Any: ...
    def room(self, lengths: Any) -> Any: ...
    def untrained_head(self, example_offsets: Any) -> Any: ...


class RowArrays(dict[str, Ragged]):
    """A table's list columns as NumPy views, each made once. A slice cuts those of the whole, which costs less."""

    def __init__(self, table: pa.Table, make: Callable[[str], Ragged] | None = None) -> None:
        self.table = table
        self.names = table.schema.names
        self._make = make or (lambda name: Ragged.from_arrow(table.column(name)))

    def __missing__(self, name: str) -> Ragged:
        self[name] = self._make(name)
        return self[name]

    def entries(self, field: FieldLayout, column: str) -> npt.NDArray[Any]:
        """One of a field's columns, with all its rows joined."""
        return self[field.column(column)].values

    def example_offsets(self, field: FieldLayout) -> Int64Array | int:
        """The index in its example at which each segment starts."""
        return self.entries(field, "example_offsets") if field.column("example_offsets") in self.names else 0

    def cells(self, field: FieldLayout) -> Ragged:
        """The number of cells that each segment of each row takes."""
        stored = self[field.column("seq_lengths")]
        return Ragged(field.cells(stored.values), stored.offsets)

    def room(self, field: FieldLayout) -> Int64Array:
        """The cells that each row needs, with the padding after each segment."""
        stored = self[field.column("seq_lengths")]
        return Ragged(field.room(stored.values), stored.offsets).sums()

    def untrained_heads(self, field: FieldLayout) -> Int64Array:
        """How many of each segment's first tokens are never a target."""
        segments = self[field.column("seq_lengths")]
        if not field.isolate:  # the segment before predicts the first token
            return (positions(segments.lengths) == 0).astype(np.int64)
        return np.broadcast_to(field.untrained_head(self.example_offsets(field)), segments.values.shape)

    def tokens(self, field: FieldLayout, column: str = "input_ids") -> Ragged:
        """A column that has an entry for each token, by segment."""
        name, lengths = field.column(column), self[field.column("seq_lengths")]
        offsets = offsets_of(lengths.values)
        if not np.array_equal(self[name].offsets, offsets[lengths.offsets]):
            raise DatasetError(f"{name} is not as long as seq_lengths says. The transform takes compact rows.")
        return Ragged(self[name].values, offsets)

    def slice(self, start: int, stop: int) -> "RowArrays":
        return RowArrays(self.table.slice(start, stop - start), lambda name: self[name].slice(start, stop))
