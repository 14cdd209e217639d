"""Compact rows back to whole examples, in input order. The pieces of an example are always in one shard."""

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from raypack.core.checksums import digest
from raypack.core.field import Field, PerToken, Shape
from raypack.core.ragged import Int64Array, Ragged, as_arrow, list_array, offsets_of


class StoredExamples:
    """The examples that some compact rows hold, with their pieces joined."""

    def __init__(self, compact: pa.Table, shape: Shape) -> None:
        self._table, self._shape = compact, shape
        ids, offsets = Ragged.from_arrow(compact["example_ids"]).values, shape.fields[0].column("example_offsets")
        self._order = np.lexsort(
            (Ragged.from_arrow(compact[offsets]).values if offsets in compact.column_names else ids, ids)
        )
        self.ids: Int64Array
        self.ids, self._firsts = np.unique(ids[self._order], return_index=True)

    def cells(self, field: Field, column: str = "input_ids") -> Ragged:
        lengths = Ragged.from_arrow(self._table[field.column("seq_lengths")]).values
        segments = Ragged(Ragged.from_arrow(self._table[field.column(column)]).values, offsets_of(lengths))
        joined = segments.take(self._order)
        if field.objective.drawn:  # each piece has markers of its own
            first = np.isin(np.arange(len(joined) + 1), [*self._firsts, len(joined)])
            heads, tails = len(field.start_marker) * ~first[:-1], len(field.end_marker) * ~first[1:]
            joined = joined.without(np.c_[0 * heads, heads, joined.lengths - tails, joined.lengths])
        return Ragged(joined.values, np.append(joined.offsets[self._firsts], len(joined.values)))

    def per_token(self, field: Field, spec: PerToken) -> pa.Array:
        """Each example's list of a per-token value field."""
        lengths = Ragged.from_arrow(self._table[field.column("seq_lengths")]).values.astype(np.int64)
        segments = Ragged(Ragged.from_arrow(self._table[spec.name]).values, offsets_of(lengths * (spec.size or 1)))
        joined = segments.take(self._order)
        entries = as_arrow(joined.values)
        entries = pa.FixedSizeListArray.from_arrays(entries, spec.size) if spec.size else entries
        return list_array(entries, np.append(joined.offsets[self._firsts], len(joined.values)) // (spec.size or 1))

    def hashes(self, indices: Int64Array) -> list[str]:
        """A hash of each of these examples' tokens and values."""
        tokens = [self.cells(field) for field in self._shape.fields]
        values = [self.values(name).take(indices).to_pylist() for name in self._shape.values]
        return [
            digest([[xxh3_128_hexdigest(ids[index].astype("<i4").data) for ids in tokens], repr(carried)])
            for index, *carried in zip(indices.tolist(), *values, strict=True)
        ]

    def by_segment(self, column: str) -> Ragged:
        """Groups the segments' entries by example."""
        entries = Ragged.from_arrow(self._table[column]).values[self._order]
        return Ragged(entries, np.append(self._firsts, len(entries)))

    def values(self, name: str) -> pa.Array:
        column = self._table[name].combine_chunks()
        return (column.flatten() if self._shape.mode == "pack" else column).take(self._order[self._firsts])
