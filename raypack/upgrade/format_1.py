"""Format 1, whose shards have small row groups and no index."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.columns import StoredForm, columns_of
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, offsets_of
from raypack.core.units import COST, TOKENS, TRAINED, tokens_and_cost
from raypack.shards.folder import Folder
from raypack.shards.index import Measures, measure_name
from raypack.shards.shard import Shard
from raypack.shards.take import ShardRows
from raypack.upgrade.row_groups import RowGroups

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
