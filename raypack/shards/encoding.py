"""A chunk's rows as the bytes of a shard. docs/format.md describes the layout."""

from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.checksums import table_checksum
from raypack.core.chunk import RowTable
from raypack.core.columns import columns_of
from raypack.core.compact import as_compact, form_of
from raypack.core.field import Column, Shape
from raypack.core.ragged import Int64Array, Ragged, as_numpy
from raypack.core.units import TOKENS, measure_units
from raypack.shards.footer import MAGIC, ColumnChunk, empty_footer, encode_footer
from raypack.shards.index import (
    Arrays,
    FlatColumn,
    hash_bytes,
    hash_entries,
    measure_name,
    row_checksums,
    serialize_arrays,
)
from raypack.shards.pages import encode_column
from raypack.shards.shard import Shard, checksum, shard_name
from raypack.shards.values import encode_values


def encode_shard(rows: RowTable, shape: Shape) -> tuple[Shard, list[Any]]:
    """The shard's entry, and its bytes in parts, which would cost a copy to join.

    The file has the columns in the schema's order, then the index and the footer. Spark needs that order: it skips a
    row group whose middle, which it counts from the first column's start, lies beyond the file's end.
    """
    table = rows.table.combine_chunks().replace_schema_metadata()
    measures = measure_units(as_compact(table, shape), shape)
    arrays: Arrays = {
        measure_name(measure): measures[:, measure] for measure in range(not shape.bucketed, measures.shape[1])
    }
    declared = columns_of(shape, form_of(table.column_names, shape), table.column_names)
    flat = {column: _rows_of(table, column) for column in declared if column.dtype is not None}

    parts: list[Any] = [MAGIC]
    chunks: list[ColumnChunk] = []
    layout, hashes = {}, {}
    by_name = {column.name: column for column in flat}
    stretches: list[list[int]] = []  # the start and size of each run of columns that are not by token
    for name in table.column_names:
        start = sum(map(len, parts))
        if name not in by_name:
            if "value_rows" not in arrays:  # the value fields follow each other, and are encoded together
                names = [name for name in table.column_names if name not in by_name]
                pages, value_chunks, places = encode_values(table.select(names), start)
                parts += pages
                chunks += value_chunks
                arrays |= places
            continue
        column = by_name[name]
        encoded = encode_column(column, flat[column], start)
        parts += encoded.parts
        chunks.append(encoded.chunk)
        if column.per != "token":
            if not stretches or sum(stretches[-1]) != start:
                stretches.append([start, 0])
            stretches[-1][1] += encoded.chunk.size
        if not column.derived:
            lengths = _lengths_in(arrays, column, flat[column])
            layout[column] = FlatColumn(column.name, column.per, lengths, encoded.placement)
            hashes[column] = hash_bytes(encoded.row_bytes) if column.per == "token" else hash_entries(flat[column])
    segment_bytes = stretches.pop()[1] if sum(stretches[-1]) == sum(map(len, parts)) else 0

    loaded = [column for column in flat if column in layout]
    arrays["checksums"] = row_checksums([hashes[column] for column in loaded])
    described = {"columns": [layout[column] for column in loaded]} | (
        {"segment_ranges": stretches} if stretches else {}
    )
    end = serialize_arrays(arrays, described).to_pybytes()
    end += encode_footer(empty_footer(table.schema), chunks, len(table))
    parts.append(end)
    entry = Shard(
        shard_name(rows.origin, whole := checksum(parts)),
        rows=len(table),
        bytes=sum(map(len, parts)),
        checksum=whole,
        units=len(measures),
        footer_bytes=len(end),
        footer_checksum=checksum([end]),
        tokens=int(measures[:, TOKENS].sum()),
        rows_checksum=table_checksum(table),
        segment_bytes=segment_bytes,
    )
    return entry, parts


def _rows_of(table: pa.Table, column: Column) -> Ragged:
    array = table[column.name].chunk(0)
    return Ragged(as_numpy(array), np.arange(len(array) + 1)) if column.per == "row" else Ragged.from_arrow(array)


def _lengths_in(arrays: Arrays, column: Column, rows: Ragged) -> str | None:
    """The name of an array of the rows' lengths, which is added unless the index has it. Most are the rows' tokens."""
    if column.per == "row":
        return None
    lengths: Int64Array = rows.lengths
    shared = (name for name in arrays if name == "tokens" or name.startswith("lengths."))
    name = next((name for name in shared if np.array_equal(arrays[name], lengths)), f"lengths.{column.name}")
    arrays[name] = lengths
    return name
