"""A chunk's rows as a shard's bytes. Format 1 is still written to finish or repair a dataset of that format."""

import base64
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypack.core.checksums import table_checksum
from raypack.core.chunk import RowTable
from raypack.core.compact import as_compact
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array
from raypack.core.units import ROWS, TOKENS, TRAINED, measure_units, unit_offsets
from raypack.store.index import build_index, holds_tokens, leaf_of, paged_columns
from raypack.store.shard import Shard, checksum

# A row group's small columns lie together, and are fetched in one request. Value fields are decoded a group at a time.
GROUP_TOKENS, GROUP_ROWS, GROUP_VALUE_BYTES = 2**18, 1024, 2**18
# A row costs the decoding of its page. A smaller page compresses worse, and slows other readers down.
PAGE_ROWS, LEAST_PAGE_TOKENS, MOST_PAGE_TOKENS = 4, 2**11, 2**12
IDS = pa.list_(pa.int32())
COUNTS_KEY = b"raypack.unit_counts"  # format 1's footer has each unit's rows and trained tokens under it


def encode_shard(rows: RowTable, shape: Shape, format_version: int) -> tuple[Shard, bytes]:
    table = rows.table.combine_chunks().replace_schema_metadata()
    measures = measure_units(as_compact(table, shape), shape)
    cells = sum(len(table[field.column("input_ids")].chunk(0).flatten()) for field in shape.fields)
    encode = _format_1 if format_version == 1 else _format_2
    data, footer_bytes, own_keys = encode(table, shape, measures, max(cells, 1))
    work, chunk = rows.origin.key
    name = f"part-{work:08}-{chunk:06}-{'validation' if rows.origin.held_out else 'train'}.parquet"
    footer = footer_bytes, checksum(data[-footer_bytes:])
    return Shard(name, len(table), len(data), checksum(data), len(measures), *footer, **own_keys), data


def _format_2(table: pa.Table, shape: Shape, measures: Int64Array, cells: int) -> tuple[bytes, int, dict[str, Any]]:
    def rows_in(tokens: int) -> int:
        return round(tokens * len(table) / cells)

    value_bytes = max(sum(table[name].nbytes for name in shape.values), 1)
    most_rows = max(1, min(rows_in(GROUP_TOKENS), GROUP_ROWS, GROUP_VALUE_BYTES * len(table) // value_bytes))
    page_rows = min(max(1, rows_in(LEAST_PAGE_TOKENS), min(PAGE_ROWS, rows_in(MOST_PAGE_TOKENS))), most_rows)
    edges = [*range(0, len(table), most_rows // page_rows * page_rows), len(table)]
    paged = {leaf_of(name, kind): kind for name, kind in paged_columns(table, shape).items()}
    split = _id_leaves(table) + list(paged)
    # A page of a few numbers costs more time to decompress than it saves in space.
    tiny = [leaf for leaf, kind in paged.items() if page_rows <= PAGE_ROWS and not holds_tokens(kind)]
    # Only the number of rows may end a page.
    plain = _parquet(table, edges, split, {}, tiny, max_rows_per_page=page_rows, data_page_size=2**30)
    footer, index = _footer_bytes(plain), build_index(plain, table, shape, measures, page_rows)
    data = b"".join([memoryview(plain)[:-footer], index, plain[-footer:]])
    return data, len(index) + footer, {"tokens": int(measures[:, TOKENS].sum()), "rows_checksum": table_checksum(table)}


def _format_1(table: pa.Table, shape: Shape, measures: Int64Array, cells: int) -> tuple[bytes, int, dict[str, Any]]:
    """Frozen: a repair must give the same bytes."""
    units = len(measures)
    per_group = max(1, min(2**18 * units // cells, 1024 * units // len(table)))
    edges = [*unit_offsets(table)[:-1:per_group].tolist(), len(table)]
    counts = zlib.compress(np.c_[measures[:, ROWS], measures[:, TRAINED:]].astype("<i4").tobytes(), 1)
    data = _parquet(table, edges, _id_leaves(table), {COUNTS_KEY: base64.b64encode(counts)})
    return data, _footer_bytes(data), {"units_per_group": per_group}


def _leaves(schema: pa.Schema) -> list[str]:
    """The paths of the Parquet columns."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    return [column.path for column in pq.read_metadata(pa.BufferReader(sink.getvalue())).schema]


def _id_leaves(table: pa.Table) -> list[str]:
    return [f"{field.name}.list.element" for field in table.schema if field.type == IDS]


def _parquet(
    table: pa.Table,
    edges: list[int],
    split: list[str],
    metadata: dict[bytes, bytes],
    uncompressed: Sequence[str] = (),
    **options: Any,
) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        # An id's upper bytes are mostly zero. Set apart, they cost LZ4 less time than the disk would take for them.
        compression={leaf: "none" if leaf in uncompressed else "lz4" for leaf in _leaves(table.schema)},
        use_byte_stream_split=list(dict.fromkeys(split)),
        use_dictionary=False,
        write_statistics=False,
        data_page_version="2.0",
        write_page_checksum=True,
        write_batch_size=2**16,
        **options,
    ) as writer:
        for start, end in pairwise(edges):
            writer.write_table(table.slice(start, end - start), row_group_size=end - start)
        writer.add_key_value_metadata(metadata)
    return sink.getvalue().to_pybytes()


def _footer_bytes(parquet: bytes) -> int:
    return int.from_bytes(parquet[-8:-4], "little") + 8
