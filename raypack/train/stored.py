"""Steps from a written dataset."""

import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from itertools import compress, pairwise
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from raypack.core import randomness
from raypack.core.compact import length_columns
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.errors import DatasetError
from raypack.order.lanes import WINDOW_SHARDS, Order, lane_starts
from raypack.store.manifest import StoredDataset
from raypack.store.reader import ShardReader
from raypack.store.shard import as_compact, unit_rows
from raypack.tokenize import Tokenizer
from raypack.train.prefetch import prefetched
from raypack.train.ranks import in_job_directory
from raypack.train.step import Block, Dealing

# What is dealt at a time, to a slot and to a rank: enough to hide Python's cost, little enough to spread decoding.
SLOT_TOKENS, BLOCK_TOKENS = 2**14, 2**22
VALUES_BLOCK_TOKENS = 2**19  # value fields may be many times the size of their rows' tokens
_SMALL_TABLE_BYTES = 2**15


class RowGroup:
    """A row group with its units in the epoch's order. Its rows are decoded only if this rank asks for them."""

    def __init__(self, dataset: StoredDataset, reader: ShardReader, number: int, order: Order, shard: int) -> None:
        self._shape, self._reader, self._number = dataset.shape, reader, number
        size = reader.shard.units_per_group
        self._stored_counts = reader.counts[number * size : (number + 1) * size]
        self._order = order.within(shard, number, len(self._stored_counts))
        self.counts = self._stored_counts[self._order]

    @cached_property
    def decoded(self) -> tuple[dict[str, Ragged], pa.Table]:
        """The token columns and the others, in the stored order."""
        return self._reader.read_apart(self._number, self._shape)

    @cached_property
    def rows(self) -> Ragged:
        """The stored rows of each unit, in the epoch's order."""
        return unit_rows(offsets_of(self._stored_counts[:, 0]), self._order)


class GroupSlice(NamedTuple):
    group: RowGroup
    start: int
    stop: int


class RowGroups:
    """An epoch's row groups. Lanes that are in the same one share it, and it is freed when the last has left."""

    def __init__(self, dataset: StoredDataset, order: Order) -> None:
        self._dataset, self._order = dataset, order
        self._groups: WeakValueDictionary[tuple[int, int], RowGroup] = WeakValueDictionary()
        self._readers: WeakValueDictionary[int, ShardReader] = WeakValueDictionary()
        self._recent: deque[ShardReader] = deque(maxlen=WINDOW_SHARDS)

    def slices_from(self, position: int) -> Iterator[GroupSlice]:
        for shard, number, skip in self._order.groups_from(position):
            group = self._groups.get((shard, number))
            if group is None:
                group = RowGroup(self._dataset, self._reader(shard), number, self._order, shard)
                self._groups[shard, number] = group
            yield GroupSlice(group, skip, len(group.counts))

    def _reader(self, shard: int) -> ShardReader:
        reader = self._readers.get(shard)
        if reader is None:
            reader = self._readers[shard] = ShardReader(self._dataset.folder, self._dataset.shards[shard])
            self._recent.append(reader)
        return reader


class Lane:
    def __init__(self, parts: Iterator[GroupSlice], units: int) -> None:
        self._slices, self.left = parts, units
        self._rest: GroupSlice | None = None

    def take(self, units: int) -> list[GroupSlice]:
        units = min(units, self.left)
        self.left -= units
        taken = []
        while units:
            group, start, stop = self._rest or next(self._slices)
            end = min(stop, start + units)
            taken.append(GroupSlice(group, start, end))
            self._rest = GroupSlice(group, end, stop) if end < stop else None
            units -= end - start
        return taken


class StoredSource:
    kind = "a written dataset"
    start = {"step": 0}  # noqa: RUF012
    plan_version: int | None = None  # stored rows stay as they are

    def __init__(self, location: str | os.PathLike[str]) -> None:
        with in_job_directory():
            self._dataset = dataset = StoredDataset(location)
        dataset.require_shards()
        if not dataset.shards:
            raise DatasetError(f"{dataset.folder} has no rows.")
        self.shape, self.identity, self.counts = dataset.shape, dataset.identity, dataset.counts
        self.settings = dataset.manifest["config"]
        self.units: int | None = sum(shard.units for shard in dataset.shards)

    @property
    def tokenizers(self) -> dict[str, Tokenizer]:
        return self._dataset.tokenizers

    @property
    def vocab_size(self) -> int | None:
        return max((entry["vocab_size"] for entry in self._dataset.manifest["tokenizers"].values()), default=None)

    def blocks(self, epoch: int, cursor: dict[str, int], dealing: Dealing) -> Iterator[Block]:
        # Decoding takes as long as making tensors, and little of either holds the GIL.
        return prefetched(self._blocks(epoch, cursor, dealing), 1)

    def _blocks(self, epoch: int, cursor: dict[str, int], dealing: Dealing) -> Generator[Block]:
        assert self.units is not None
        dataset, step, slots = self._dataset, cursor["step"], dealing.slots
        key = randomness.key("order", dealing.seed, epoch) if dealing.shuffle else None
        groups = RowGroups(dataset, Order(dataset.shards, key, slots))
        # The stored order is one lane that fills every slot.
        edges = lane_starts(self.units, slots if dealing.shuffle else 1).tolist()
        width = 1 if dealing.shuffle else slots
        lanes = [
            Lane(groups.slices_from(start + step * width), max(0, stop - start - step * width))
            for start, stop in pairwise(edges)
        ]
        tokens = sum(counts.tokens_written for counts in dataset.counts.fields.values())
        decoded_slots = max(dealing.stop - dealing.first, 1) if dealing.shuffle else slots
        slot_tokens = max(SLOT_TOKENS, (VALUES_BLOCK_TOKENS if self.shape.values else BLOCK_TOKENS) // decoded_slots)
        block = max(1, min(slot_tokens * self.units // max(tokens, 1), 256))
        while lanes[0].left:
            own, counts = self._deal([lane.take(block * width) for lane in lanes], dealing)
            cursors = [{"step": step + number} for number in range(1, -(-len(counts) // slots) + 1)]
            yield Block(own, counts, cursors)
            step += len(cursors)

    def _deal(self, lanes: list[list[GroupSlice]], dealing: Dealing) -> tuple[pa.Table, Int64Array]:
        """This rank's rows, and the counts of every unit, with the lanes taking turns."""
        parts = [part for lane in lanes for part in lane]
        counts = np.concatenate([group.counts[start:stop] for group, start, stop in parts])
        sizes = [sum(stop - start for _, start, stop in lane) for lane in lanes]
        place = np.concatenate([np.arange(size) * len(lanes) + lane for lane, size in enumerate(sizes)])
        owned = dealing.owns(place)

        edges = offsets_of([stop - start for _, start, stop in parts])
        needed = np.logical_or.reduceat(owned, edges[:-1])
        in_order = counts[np.argsort(place)]
        if not needed.any():
            return self._no_rows, in_order
        kept = needed.repeat(np.diff(edges))
        row_places = np.where(owned, place, -1)[kept].repeat(counts[kept, 0])
        return self._gathered(list(compress(parts, needed)), row_places), in_order

    def _gathered(self, parts: list[GroupSlice], places: Int64Array) -> pa.Table:
        """The parts' rows, sorted by their places, without those whose place is -1. Each token is copied once."""
        tokens, tables = zip(*(part.group.decoded for part in parts), strict=True)
        part_rows = [group.rows.slice(start, stop).values for group, start, stop in parts]
        own = places >= 0
        edges = offsets_of(own)[offsets_of(list(map(len, part_rows)))]
        rows = Ragged(np.concatenate(part_rows)[own], edges)
        order = np.argsort(places[own], kind="stable")
        table = _taken(tables, rows, order)

        targets = np.empty_like(order)
        targets[order] = np.arange(len(order))
        seq_lengths = length_columns(self.shape)
        for name in tokens[0]:
            offsets = offsets_of(Ragged.from_arrow(table[seq_lengths[name]]).sums())
            column = Ragged(np.empty(offsets[-1], np.int32), offsets)
            for source, (start, stop) in zip(tokens, pairwise(edges.tolist()), strict=True):
                source[name].copy_to(rows.values[start:stop], column, targets[start:stop])
            table = table.append_column(name, column.to_arrow())
        return table

    @cached_property
    def _no_rows(self) -> pa.Table:
        schema = ShardReader(self._dataset.folder, self._dataset.shards[0]).metadata.schema.to_arrow_schema()
        return as_compact(schema.empty_table().replace_schema_metadata(), self.shape)


def _taken(tables: Sequence[pa.Table], rows: Ragged, order: Int64Array) -> pa.Table:
    """Some rows of each table, joined and put in that order."""
    # One take is the fastest, but Arrow first joins the tables whole.
    if max(table.get_total_buffer_size() for table in tables) <= _SMALL_TABLE_BYTES:
        firsts = offsets_of(list(map(len, tables)))[:-1]
        return pa.concat_tables(tables).take((firsts.repeat(rows.lengths) + rows.values)[order])
    return pa.concat_tables(table.take(rows[number]) for number, table in enumerate(tables)).take(order)
