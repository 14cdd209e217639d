"""Format 1, whose shards have small row groups and no index.

It is still written, to finish or repair a dataset of that format: its Loader states depend on its very bytes.
"""

import base64
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypack.core.chunk import RowTable
from raypack.core.columns import StoredForm, columns_of
from raypack.core.compact import as_compact
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, offsets_of
from raypack.core.units import COST, ROWS, TOKENS, TRAINED, measure_units, tokens_and_cost, unit_offsets
from raypack.store.folder import Folder
from raypack.store.footer import footer_size
from raypack.store.index import Measures, measure_name
from raypack.store.legacy.row_groups import RowGroups
from raypack.store.shard import Shard, checksum, shard_name
from raypack.store.take import ShardRows

COUNTS_KEY = b"raypack.unit_counts"  # the footer has each unit's rows and trained tokens under it


class Format1Shards:
    """Reads a dataset's shards of format 1."""

    def __init__(self, folder: Folder, shape: Shape, form: StoredForm) -> None:
        self.shape, self.row_groups = shape, RowGroups(folder)
        self.fetches_lengths = True  # with each footer; otherwise only when tokens or costs are asked for
        self._loaded = {column.name for column in columns_of(shape, form) if not column.derived}

    def fetch_index(self, shard: Shard) -> "FooterIndex":
        index = FooterIndex(self.row_groups, shard, self.shape)
        if self.fetches_lengths:
            index.read_lengths()
        return index

    def parse_index(self, shard: Shard, fetched: "FooterIndex", with_cost: bool) -> "FooterIndex":
        return fetched

    def take(self, wanted: Sequence[ShardRows]) -> pa.Table:
        names = self.row_groups.reader(wanted[0].shard).schema.names
        return self.row_groups.take(wanted, [name for name in names if name in self._loaded])


class FooterIndex(Measures):
    """What format 1 has in place of an index: counts in the footer, and a column of lengths."""

    def __init__(self, row_groups: RowGroups, shard: Shard, shape: Shape) -> None:
        self._row_groups, self._shard, self._shape = row_groups, shard, shape
        reader = row_groups.reader(shard)
        stored = zlib.decompress(base64.b64decode(reader.metadata.metadata[COUNTS_KEY]))
        self._rows, *trained = np.frombuffer(stored, "<i4").reshape(shard.units, -1).T
        arrays = {measure_name(measure): counts for measure, counts in enumerate(trained, TRAINED)}
        super().__init__(arrays | ({"rows": self._rows} if shape.bucketed else {}))
        self.group_offsets = reader.group_offsets

    def read_lengths(self) -> None:
        names = [field.column("seq_lengths") for field in self._shape.fields]
        lengths = self._row_groups.reader(self._shard).read(columns=names)
        tokens, cost = tokens_and_cost(lengths, self._shape, offsets_of(self._rows))
        self.arrays |= {"tokens": tokens, "cost": cost}

    def measure(self, measure: int, units: Int64Array) -> Any:
        if measure in (TOKENS, COST) and "tokens" not in self.arrays:
            self.read_lengths()
        return super().measure(measure, units)


def encode_shard(rows: RowTable, shape: Shape) -> tuple[Shard, list[Any]]:
    table = rows.table.combine_chunks().replace_schema_metadata()
    measures = measure_units(as_compact(table, shape), shape)
    cells = max(sum(len(table[field.column("input_ids")].chunk(0).flatten()) for field in shape.fields), 1)
    units = len(measures)
    per_group = max(1, min(2**18 * units // cells, 1024 * units // len(table)))
    edges = [*unit_offsets(table)[:-1:per_group].tolist(), len(table)]
    counts = zlib.compress(np.c_[measures[:, ROWS], measures[:, TRAINED:]].astype("<i4").tobytes(), 1)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="lz4",
        use_byte_stream_split=[f"{own.name}.list.element" for own in table.schema if own.type == pa.list_(pa.int32())],
        use_dictionary=False,
        write_statistics=False,
        data_page_version="2.0",
        write_page_checksum=True,
        write_batch_size=2**16,
    ) as writer:
        for start, end in pairwise(edges):
            writer.write_table(table.slice(start, end - start), row_group_size=end - start)
        writer.add_key_value_metadata({COUNTS_KEY: base64.b64encode(counts)})
    data = sink.getvalue().to_pybytes()
    footer = data[-footer_size(data) :]
    about = len(table), len(data), checksum([data]), units, len(footer), checksum([footer])
    return Shard(shard_name(rows.origin), *about, units_per_group=per_group), [data]
