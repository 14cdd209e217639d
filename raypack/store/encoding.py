"""A chunk's rows as the bytes of a shard. docs/format.md describes the layout."""

from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.checksums import table_checksum
from raypack.core.chunk import RowTable
from raypack.core.columns import Column, columns_of
from raypack.core.compact import as_compact, form_of
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, Ragged, as_numpy
from raypack.core.units import TOKENS, measure_units
from raypack.store.footer import MAGIC, ColumnChunk, empty_footer, encode_footer
from raypack.store.index import (
    Arrays,
    FlatColumn,
    hash_bytes,
    hash_entries,
    measure_name,
    row_checksums,
    serialize_arrays,
)
from raypack.store.pages import Placement, encode_column
from raypack.store.shard import Shard, checksum, shard_name
from raypack.store.values import encode_values


def encode_shard(rows: RowTable, shape: Shape) -> tuple[Shard, pa.Buffer]:
    """The file has value fields, then columns by token, then the other columns, the index and the footer."""
    table = rows.table.combine_chunks().replace_schema_metadata()
    measures = measure_units(as_compact(table, shape), shape)
    arrays: Arrays = {measure_name(own): measures[:, own] for own in range(not shape.bucketed, measures.shape[1])}
    declared = columns_of(shape, form_of(table.column_names, shape), table.column_names)
    flat = {column: _rows_of(table, column) for column in declared if column.dtype is not None}

    parts: list[Any] = [MAGIC]
    chunks: list[ColumnChunk] = []
    if shape.values:
        pages, chunks, places = encode_values(table.select(shape.values), len(MAGIC))
        parts += pages
        arrays |= places
    placements, segment_bytes = {}, 0
    for column in sorted(flat, key=lambda column: column.per != "token"):
        pages, chunk, placements[column] = encode_column(column, flat[column], sum(map(len, parts)))
        parts += pages
        chunks.append(chunk)
        segment_bytes += chunk.size if column.per != "token" else 0

    loaded = [column for column in flat if not column.derived]
    layout = [FlatColumn(own.name, own.per, _lengths_in(arrays, own, flat[own]), placements[own]) for own in loaded]
    body = bytearray().join(parts)
    arrays["checksums"] = row_checksums([_row_hashes(body, own, flat[own], placements[own]) for own in loaded])
    chunks.sort(key=lambda chunk: table.column_names.index(chunk.path[0].decode()))
    end = serialize_arrays(arrays, {"columns": layout}).to_pybytes()
    end += encode_footer(empty_footer(table.schema), chunks, len(table))
    body += end
    entry = Shard(
        shard_name(rows.origin),
        rows=len(table),
        bytes=len(body),
        checksum=checksum(body),
        units=len(measures),
        footer_bytes=len(end),
        footer_checksum=checksum(end),
        tokens=int(measures[:, TOKENS].sum()),
        rows_checksum=table_checksum(table),
        segment_bytes=segment_bytes,
    )
    return entry, pa.py_buffer(body)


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


def _row_hashes(file: bytearray, column: Column, rows: Ragged, placement: Placement) -> np.ndarray:
    if column.per != "token":
        return hash_entries(rows)
    starts, stops = placement.byte_ranges(placement.first_bits(rows.offsets, np.arange(len(rows))), rows.lengths)
    with memoryview(file) as view:
        return hash_bytes(map(view.__getitem__, map(slice, starts.tolist(), stops.tolist())))
