"""A format 2 shard's index: each unit's measures, and where each row's pages lie.

It is an Arrow IPC stream of one row, between the last row group and Parquet's footer, where other readers never look.
"""

import json
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raypack.core.columns import columns_of
from raypack.core.compact import form_of
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.core.units import COST, ROWS, TOKENS, TRAINED
from raypack.store.pages import find_pages

_MEASURES = {ROWS: "rows", TOKENS: "tokens", COST: "cost"}
_SEGMENTS, _ONE = "segments", "one"


def measure_name(measure: int) -> str:
    return _MEASURES.get(measure, f"trained.{measure - TRAINED}")


def paged_columns(table: pa.Table, shape: Shape) -> dict[str, str]:
    """The columns that are read by page, each with the name of the index's array of its values in each row."""
    form = form_of(table.column_names, shape)
    kinds = {"segment": _SEGMENTS, "row": _ONE}
    return {
        column.name: column.field.column("cells") if column.field and column.per == "token" else kinds[column.per]
        for column in columns_of(shape, form, table.column_names)
        if column.dtype is not None and not column.derived
    }


def leaf_of(name: str, kind: str) -> str:
    """A paged column's path in the Parquet schema."""
    return name if kind == _ONE else f"{name}.list.element"


def holds_tokens(kind: str) -> bool:
    """Whether a paged column has a value for each token, and not just for each segment or row."""
    return kind.endswith("cells")


class ShardIndex:
    """Pages are numbered through the shard. Page `p` of every column holds the same rows, from `p * page_rows` on."""

    def __init__(self, arrays: Mapping[str, npt.NDArray[Any]], layout: Mapping[str, Any]) -> None:
        self.arrays = arrays
        self.columns: dict[str, str] = layout["columns"]  # as `paged_columns` gives them
        self.widths: list[int] = layout["widths"]  # bytes in each column's values
        self.page_rows: int = layout["page_rows"]
        self.group_pages: int = layout["group_pages"]
        self.rows = len(arrays[_SEGMENTS])
        self.unit_offsets = offsets_of(arrays["rows"]) if "rows" in arrays else None

    @classmethod
    def parse(cls, data: pa.Buffer, with_cost: bool = True) -> "ShardIndex":
        batch = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
        arrays = {
            name: batch[name].values.to_numpy().copy() for name in batch.schema.names if with_cost or name != "cost"
        }
        layout = json.loads(batch.schema.metadata[b"layout"])
        return cls(arrays | {name: arrays[twin] for name, twin in layout["same"].items()}, layout)

    @property
    def group_offsets(self) -> Int64Array:
        """The first row of each row group."""
        return np.arange(0, self.rows, self.group_pages * self.page_rows)

    def measure(self, measure: int, units: Int64Array) -> Any:
        return 1 if measure == ROWS and self.unit_offsets is None else self.arrays[measure_name(measure)][units]

    def page_places(self, pages: Int64Array) -> tuple[Int64Array, Int64Array, Int64Array]:
        """`[pages, columns]` of each: the first byte in the file, the size, and the head."""
        sizes, heads, bases = (
            self.arrays[name].reshape(-1, len(self.columns)) for name in ("page_bytes", "page_heads", "bases")
        )
        # Within a row group a column's pages follow each other, so only the distance to their running sum is stored.
        ends = np.cumsum(sizes[: pages[-1] + 1], axis=0, dtype=np.int64)[pages] + bases[
            pages // self.group_pages
        ].astype(np.int64)
        return ends - sizes[pages], sizes[pages].astype(np.int64), heads[pages].astype(np.int64)

    def row_lengths(self, name: str, pages: Int64Array) -> Int64Array:
        """`[pages, page_rows]`: the values in each row of a column, and 0 past the shard's end."""
        rows = pages[:, None] * self.page_rows + np.arange(self.page_rows)
        present = (rows < self.rows).astype(np.int64)
        return present if name == _ONE else present * self.arrays[name].take(rows, mode="clip").astype(np.int64)


def build_index(data: bytes, table: pa.Table, shape: Shape, measures: Int64Array, page_rows: int) -> pa.Buffer:
    """The index of a Parquet file that holds `table`."""
    metadata, columns = pq.read_metadata(pa.BufferReader(data)), paged_columns(table, shape)
    leaves = [metadata.schema.column(number).path for number in range(metadata.num_columns)]
    numbers = [leaves.index(leaf_of(name, kind)) for name, kind in columns.items()]
    found: list[list[tuple[int, int, int]]] = [[] for _ in numbers]
    group_starts = np.zeros((metadata.num_row_groups, len(numbers)), np.int64)
    for group in range(metadata.num_row_groups):
        for column, chunk in enumerate(map(metadata.row_group(group).column, numbers)):
            start = group_starts[group, column] = chunk.data_page_offset
            found[column] += find_pages(data, start, start + chunk.total_compressed_size)
    rows, sizes, heads = np.fromiter(chain.from_iterable(chain(*found)), np.int64).reshape(len(found), -1, 3).T
    if (rows[:-1] != page_rows).any():
        raise AssertionError("pyarrow did not cut pages at max_rows_per_page")

    group_pages = -(-metadata.row_group(0).num_rows // page_rows)
    before = np.cumsum(sizes, axis=0) - sizes
    bases = group_starts - before[::group_pages]
    starts, view = before + bases.repeat(group_pages, axis=0)[: len(sizes)], memoryview(data)
    spans = zip(starts.ravel().tolist(), (starts + sizes).ravel().tolist(), strict=True)
    pages = (view[start:stop] for start, stop in spans)

    arrays: dict[str, npt.NDArray[Any]] = {
        measure_name(number): measures[:, number] for number in range(not shape.bucketed, measures.shape[1])
    }
    arrays |= {kind: Ragged.from_arrow(table[name]).lengths for name, kind in columns.items() if kind != _ONE}
    arrays |= {
        "page_bytes": sizes,
        "page_heads": heads,
        "bases": bases,
        "checksums": page_checksums(pages, len(numbers)),
    }
    # In the usual dataset a unit is a compact row of one field, whose cells are its tokens.
    same = {"cells": "tokens"} if np.array_equal(arrays.get("cells", ()), arrays["tokens"]) else {}
    types = [table.schema.field(name).type for name in columns]
    widths = [getattr(kind, "value_type", kind).byte_width for kind in types]
    layout = {"columns": columns, "widths": widths, "page_rows": page_rows, "group_pages": group_pages, "same": same}
    return _serialized({name: array for name, array in arrays.items() if name not in same}, layout)


def page_checksums(pages: Iterable[memoryview], columns: int) -> npt.NDArray[np.uint32]:
    """One for each page number, over all columns' pages with their headers. `pages` goes by number, then by column."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, pages), np.uint64).reshape(-1, columns)
    return (hashes * np.arange(1, 2 * columns, 2, dtype=np.uint64)).sum(axis=1).astype(np.uint32)


def _serialized(arrays: Mapping[str, npt.NDArray[Any]], layout: Mapping[str, Any]) -> pa.Buffer:
    """Each array in the narrowest type that holds it, since a Loader keeps a thousand indexes."""
    lists = {}
    for name, array in arrays.items():
        narrow = array.ravel().astype(np.min_scalar_type(array.max()))
        lists[name] = Ragged(narrow, np.array([0, array.size])).to_arrow()
    batch = pa.record_batch(lists, metadata={"layout": json.dumps(layout)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    ) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
