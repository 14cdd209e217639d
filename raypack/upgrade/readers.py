"""Tells the shards of the older formats from today's, and makes up for what their indexes lack."""

from dataclasses import replace

import numpy as np

from raypack.core.columns import StoredForm, columns_of
from raypack.core.compact import as_compact
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, Ragged
from raypack.core.trained import trained_examples
from raypack.shards.folder import Folder
from raypack.shards.reader import ShardReader
from raypack.shards.shard import Shard
from raypack.upgrade.format_1 import Format1Shards
from raypack.upgrade.format_2 import Format2Shards

GROUP_BYTES = 2**22  # of a decoded row group of format 1, with room for value fields


def has_lanes(shard: Shard) -> bool:
    """Whether it is of format 1, whose datasets are read in the order of `lanes.py` unless they are in a mixture."""
    return shard.rows_checksum is None


class OlderShards:
    """The readers of one dataset's older shards. One of format 2 that was repaired in format 3 has shards of both."""

    def __init__(self, folder: Folder, shape: Shape, form: StoredForm) -> None:
        self._format_1, self._format_2 = Format1Shards(folder, shape, form), Format2Shards(folder, shape.values)

    def reader_of(self, shard: Shard) -> Format1Shards | Format2Shards | None:
        """None for a shard that today's reader takes."""
        if shard.segment_bytes is not None:  # from format 3 on
            return None
        return self._format_1 if has_lanes(shard) else self._format_2

    def prepare_lanes(self, lanes: int, with_cost: bool) -> None:
        """Makes room for a decoded row group in each of a rank's lanes."""
        self._format_1.fetches_lengths = with_cost
        self._format_1.row_groups.cache.budget += GROUP_BYTES * lanes


def count_examples(reader: ShardReader, shape: Shape, form: StoredForm, unit_offsets: Int64Array | None) -> Int64Array:
    """Each unit's number of trained examples, for a shard whose index does not have it.

    It reads only the small columns where it can: a stored example with a loss mask always has a trained token.
    """
    if form == "tensors" or any(field.role == "tags" for field in shape.fields):
        table = as_compact(reader.read(), shape)
    else:
        small = [
            column.name
            for column in columns_of(shape, form, reader.schema.names)
            if column.field and column.per == "segment"
        ]
        table = reader.read(columns=small)
        shape = replace(shape, fields=tuple(replace(field, masked=False) for field in shape.fields))
    counts = trained_examples(shape, table)
    return counts if unit_offsets is None else Ragged(counts, np.asarray(unit_offsets, np.int64)).sums()
