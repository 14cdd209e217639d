"""One Parquet shard: writing it and checking it.

A *unit* is what the Loader deals out whole: a row or, when bucketed, a batch.
"""

import base64
import re
import zlib
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raypack import files
from raypack.core.checksums import table_checksum
from raypack.core.chunk import RowTable
from raypack.core.compact import compact
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, Ragged
from raypack.core.trained import trained_tokens
from raypack.core.widths import batch_edges
from raypack.errors import DatasetError
from raypack.store.folder import Folder, MissingFileError

# A Loader holds one decoded row group for each of its rows in a step, so groups are small.
GROUP_TOKENS = 2**18
GROUP_ROWS = 1024
# See unit_counts. With these in the footer, a rank weighs a step's loss without decoding other ranks' rows.
COUNTS_KEY = b"raypack.unit_counts"
# With a split's name in theirs, `datasets` takes a folder's shards and leaves its other files.
NAME = re.compile(r"part-(\d{8})-(\d{6})-(train|validation)\.parquet")
_READ_BYTES = 2**23
_IDS = pa.list_(pa.int32())


@dataclass(frozen=True, slots=True)
class Shard:
    """A shard's entry in the manifest."""

    path: str
    rows: int
    bytes: int
    checksum: str
    units: int
    units_per_group: int  # in every row group but the last
    footer_bytes: int
    footer_checksum: str
    rows_checksum: str | None = None  # of the values, however they are encoded; the first release kept none

    @property
    def key(self) -> tuple[int, int]:
        match = NAME.fullmatch(self.path)
        assert match, self.path
        return int(match[1]), int(match[2])

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def has_the_rows_of(self, earlier: "Shard") -> bool:
        return self.checksum == earlier.checksum or (self.rows_checksum or "") == earlier.rows_checksum

    @property
    def groups(self) -> int:
        return -(-self.units // self.units_per_group)


def unit_offsets(table: pa.Table) -> Int64Array:
    """The row at which each unit starts, and the number of rows."""
    if "batch_id" not in table.column_names or not len(table):
        return np.arange(len(table) + 1)
    return batch_edges(table)


def as_compact(table: pa.Table, shape: Shape) -> pa.Table:
    """Stored rows of either form, without padding."""
    return compact(table, shape) if shape.fields[0].column("position_ids") in table.column_names else table


def unit_counts(table: pa.Table, shape: Shape) -> Int64Array:
    """[units, 1 + fields]: each unit's rows, then its trained tokens in each field."""
    rows, offsets = as_compact(table, shape), unit_offsets(table)
    trained = [Ragged(trained_tokens(field, rows), offsets).sums() for field in shape.fields]
    return np.stack([np.diff(offsets), *trained], axis=1)


def unit_rows(offsets: Int64Array, units: Int64Array) -> Ragged:
    """The row numbers of each chosen unit."""
    if offsets[-1] == len(offsets) - 1:  # every unit is one row
        return Ragged(units, np.arange(len(units) + 1))
    return Ragged(np.arange(offsets[-1]), offsets).take(units)


def take_units(table: pa.Table, offsets: Int64Array, units: Int64Array) -> pa.Table:
    """The rows of the chosen units, in that order."""
    rows = unit_rows(offsets, units).values
    columns = [
        # Arrow's own take builds an index for every token.
        Ragged.from_arrow(column).take(rows).to_arrow().cast(column.type)
        if name.endswith(("input_ids", "labels")) and column.type == _IDS and not column.null_count
        else column.take(rows)
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def encode_shard(rows: RowTable, shape: Shape) -> tuple[Shard, pa.Buffer]:
    table = rows.table.combine_chunks().replace_schema_metadata()
    offsets = unit_offsets(table)
    units = len(offsets) - 1
    tokens = sum(len(table[field.column("input_ids")].chunk(0).flatten()) for field in shape.fields)
    per_group = max(1, min(GROUP_TOKENS * units // max(tokens, 1), GROUP_ROWS * units // len(table)))
    edges = [*offsets[:-1:per_group].tolist(), len(table)]
    counts = zlib.compress(unit_counts(table, shape).astype("<i4").tobytes(), 1)

    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        # An id's upper bytes are mostly zero. Set apart, they cost LZ4 less time than the disk would take for them.
        compression="lz4",
        use_byte_stream_split=[f"{field.name}.list.element" for field in table.schema if field.type == _IDS],
        use_dictionary=False,
        write_statistics=False,
        data_page_version="2.0",
        write_page_checksum=True,
        write_batch_size=2**16,
    ) as writer:
        for start, end in pairwise(edges):
            writer.write_table(table.slice(start, end - start), row_group_size=end - start)
        writer.add_key_value_metadata({COUNTS_KEY: base64.b64encode(counts)})
    data = sink.getvalue()

    footer_bytes = int.from_bytes(data[-8:-4].to_pybytes(), "little") + 8
    work, chunk = rows.origin.key
    name = f"part-{work:08}-{chunk:06}-{'validation' if rows.origin.held_out else 'train'}.parquet"
    footer = checksum(data[-footer_bytes:])
    entry = name, len(table), len(data), checksum(data), units, per_group, footer_bytes, footer
    return Shard(*entry, table_checksum(table)), data


def checksum(data: pa.Buffer) -> str:
    return f"xxh3_128:{xxhash.xxh3_128_hexdigest(data)}"


def size_fault(shard: Shard, size: int | None) -> str | None:
    if size is None:
        return "is missing"
    return None if size == shard.bytes else f"has {size:,} bytes where {shard.bytes:,} were written"


def fault(folder: Folder, shard: Shard) -> str | None:
    """What is wrong with a shard's bytes, if anything."""

    def check() -> str | None:
        digest = xxhash.xxh3_128()
        with folder.open(shard.path) as file:
            if wrong := size_fault(shard, file.size()):
                return wrong
            while block := file.read_buffer(_READ_BYTES):
                digest.update(block)
        return None if f"xxh3_128:{digest.hexdigest()}" == shard.checksum else "does not match its checksum"

    try:
        return files.retrying(check)
    except MissingFileError:
        return size_fault(shard, None)


def damaged(folder: Folder, shard: Shard, fault: str) -> DatasetError:
    return DatasetError(f"The shard {folder.name(shard.path)} {fault}. Run its job again to repair it.")
