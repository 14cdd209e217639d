"""Rows of the older formats through pyarrow, which decodes a whole row group at a time."""

from collections.abc import Sequence
from operator import attrgetter

import pyarrow as pa

from raypack.shards.cache import Cache
from raypack.shards.folder import Folder
from raypack.shards.reader import ShardReader
from raypack.shards.shard import Shard
from raypack.shards.take import ShardRows, group_cache, take_from_groups

FOOTER_COLUMNS_KEPT = 2**16  # a parsed footer takes about 500 bytes for each column of each row group


class RowGroups:
    """A dataset's parsed footers and decoded row groups, as far as they were used last."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self.cache = folder, group_cache()
        self._readers: Cache[ShardReader] = Cache(FOOTER_COLUMNS_KEPT, _columns_of)

    def reader(self, shard: Shard) -> ShardReader:
        return self._readers.get(shard.path, lambda _: ShardReader(self._folder, shard))

    def take(self, wanted: Sequence[ShardRows], columns: list[str] | None) -> pa.Table:
        def decode(part: ShardRows, group: int) -> pa.Table:
            return self.reader(part.shard).read(group, columns)

        return take_from_groups(self._folder, wanted, attrgetter("group_offsets"), decode, self.cache)


def _columns_of(reader: ShardReader) -> int:
    return reader.metadata.num_row_groups * reader.metadata.num_columns + 16
