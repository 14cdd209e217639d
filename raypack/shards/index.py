"""A shard's index: each unit's measures, each row's lengths and checksum, and where the columns start.

It is an Arrow IPC stream of one row, between the last page and Parquet's footer, where other readers never look.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from raypack.core import randomness
from raypack.core.ragged import Int64Array, Ragged, as_numpy, offsets_of
from raypack.core.units import COST, EXAMPLES, ROWS, TOKENS, TRAINED
from raypack.shards.pages import ColumnPlacement
from raypack.shards.values import ValueGroups

Arrays = dict[str, npt.NDArray[Any]]
Hashes = npt.NDArray[np.uint64]

_MEASURES = {ROWS: "rows", TOKENS: "tokens", COST: "cost", EXAMPLES: "examples"}


def measure_name(measure: int) -> str:
    return _MEASURES.get(measure, f"trained.{measure - TRAINED}")


class Measures:
    """What every format's index has: the rows of each unit, and its other measures."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.unit_offsets = offsets_of(arrays["rows"]) if "rows" in arrays else None  # None where a unit is a row

    def measure(self, measure: int, units: Int64Array) -> Any:
        return 1 if measure == ROWS and self.unit_offsets is None else self.arrays[measure_name(measure)][units]


class FlatColumn(NamedTuple):
    """A column that is read by its rows' places."""

    name: str
    per: str  # token, segment or row
    lengths: str | None  # the index's array of its entries in each row; None where each row has one
    placement: ColumnPlacement


class ShardIndex(Measures):
    """The index of a shard."""

    def __init__(self, data: pa.Buffer, with_cost: bool = True) -> None:
        arrays, layout = parse_arrays(data, with_cost)
        super().__init__(arrays)
        self.columns = [
            FlatColumn(name, per, lengths, ColumnPlacement(*entry)) for name, per, lengths, entry in layout["columns"]
        ]
        self.rows = len(arrays["checksums"])
        # Offsets take the place of lengths, so that finding a row does not take a pass over the shard's rows.
        names = {column.lengths for column in self.columns if column.lengths}
        self._offsets = {name: narrowed(offsets_of(arrays.pop(name))) for name in names}
        self.values = ValueGroups(arrays, self.rows) if "value_rows" in arrays else None
        self.held: dict[str, tuple[npt.NDArray[Any], int]] = {}  # columns in memory, each less its lowest value

    def hold(self, pieces: Mapping[int, Any]) -> None:
        """Keeps the columns that have an entry for each segment or row, from pieces of the file by their starts."""
        for column in self.columns:
            if column.per != "token":
                placement = column.placement
                start = max(start for start in pieces if start < placement.starts[0])
                counts = np.diff(self.offsets(column, np.array([*placement.first_rows, self.rows]))).tolist()
                pages = zip(counts, placement.starts, strict=True)
                values = np.concatenate(
                    [np.frombuffer(pieces[start], placement.dtype, count, at - start) for count, at in pages]
                )
                low = int(values.min()) if values.dtype.kind == "i" and len(values) else 0
                self.held[column.name] = narrowed((values - low).view(f"u{values.itemsize}")), low

    def held_entries(self, column: FlatColumn, places: Int64Array) -> npt.NDArray[Any]:
        (held, low), dtype = self.held[column.name], np.dtype(column.placement.dtype)
        entries = held[places].astype(f"u{dtype.itemsize}").view(dtype)
        return entries + low if low else entries

    def offsets(self, column: FlatColumn, rows: Int64Array) -> Int64Array:
        """How many of a column's entries come before each of these rows."""
        return self._offsets[column.lengths][rows].astype(np.int64) if column.lengths else rows

    def first_bits(self, column: FlatColumn, rows: Int64Array) -> Int64Array:
        """The bit of the file at which each of these rows starts."""
        placement = column.placement
        if len(placement.starts) == 1:
            return 8 * placement.starts[0] + placement.bits * self.offsets(column, rows)
        pages = np.searchsorted(placement.first_rows, rows, side="right") - 1
        within = self.offsets(column, rows) - self.offsets(column, np.array(placement.first_rows)[pages])
        return 8 * np.array(placement.starts)[pages] + placement.bits * within

    def measure(self, measure: int, units: Int64Array) -> Any:
        if (offsets := self._offsets.get(measure_name(measure))) is not None:
            return offsets[units + 1] - offsets[units]
        return super().measure(measure, units)


def hash_bytes(rows: Iterable[Any]) -> Hashes:
    """Hashes each row of a column with an entry for each token, from the bytes that hold it."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64)


def hash_entries(rows: Ragged) -> Hashes:
    """Hashes each row of any other column from its entries and their places.

    Such rows are too short to be worth a call each.
    """
    places = np.arange(len(rows.values)) - rows.offsets[:-1].repeat(rows.lengths)
    bits = rows.values.view(f"u{rows.values.itemsize}")
    hashes = randomness.hashed(1, bits) * (2 * places + 1).astype(np.uint64)
    return Ragged(hashes.view(np.int64), rows.offsets).sums().view(np.uint64)


def row_checksums(by_column: list[Hashes]) -> npt.NDArray[np.uint32]:
    return (np.arange(1, 2 * len(by_column), 2, dtype=np.uint64) @ np.stack(by_column)).astype(np.uint32)


def narrowed(numbers: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Numbers from 0 on in the narrowest type that holds them, since a Loader keeps a thousand indexes."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def serialize_arrays(arrays: Mapping[str, npt.NDArray[Any]], layout: Mapping[str, Any]) -> pa.Buffer:
    lists = {
        name: Ragged(narrowed(array.ravel()), np.array([0, array.size])).to_arrow() for name, array in arrays.items()
    }
    batch = pa.RecordBatch.from_arrays(list(lists.values()), list(lists), metadata={"layout": json.dumps(layout)})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def parse_arrays(data: pa.Buffer, with_cost: bool) -> tuple[Arrays, dict[str, Any]]:
    batch = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
    arrays = {name: as_numpy(batch[name].values).copy() for name in batch.schema.names if with_cost or name != "cost"}
    return arrays, json.loads(batch.schema.metadata[b"layout"])


def segment_ranges(data: pa.Buffer) -> list[tuple[int, int]]:
    """The start and size of each run of columns that are not by token, but for one that ends at this index."""
    return json.loads(pa.ipc.open_stream(data).schema.metadata[b"layout"]).get("segment_ranges", [])
