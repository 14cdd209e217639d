"""Steps from a written dataset."""

import os
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from raypack import randomness
from raypack.config import Config
from raypack.errors import DatasetError
from raypack.ragged import Int64Array, offsets_of
from raypack.store.manifest import StoredDataset
from raypack.store.shard import ShardReader, as_compact, take_units
from raypack.tokenize import Tokenizer
from raypack.train.order import WINDOW_SHARDS, Order, lane_starts
from raypack.train.ranks import in_job_directory
from raypack.train.step import Dealing, Step, cut_steps

# What is dealt at a time, from each lane and in all: enough to hide Python's cost, little enough to spread decoding.
LANE_TOKENS, BLOCK_TOKENS = 2**14, 2**19


class Group:
    """A row group with its units in the epoch's order. Its rows are decoded only if this rank asks for them."""

    def __init__(self, dataset: StoredDataset, reader: ShardReader, number: int, order: Order, shard: int) -> None:
        self._shape, self._reader, self._number = dataset.shape, reader, number
        size = reader.shard.units_per_group
        self._stored_counts = reader.counts[number * size : (number + 1) * size]
        self._order = order.within(shard, number, len(self._stored_counts))
        self.counts = self._stored_counts[self._order]

    @cached_property
    def _decoded(self) -> tuple[pa.Table, list[int]]:
        table = as_compact(self._reader.read(self._number), self._shape)
        table = take_units(table, offsets_of(self._stored_counts[:, 0]), self._order)
        return table, offsets_of(self.counts[:, 0]).tolist()

    def rows(self, start: int, stop: int) -> pa.Table:
        table, edges = self._decoded
        return table.slice(edges[start], edges[stop] - edges[start])


class Run(NamedTuple):
    group: Group
    start: int
    stop: int


class Groups:
    """An epoch's row groups. Lanes that are in the same one share it, and it is freed when the last has left."""

    def __init__(self, dataset: StoredDataset, order: Order) -> None:
        self._dataset, self._order = dataset, order
        self._groups: WeakValueDictionary[tuple[int, int], Group] = WeakValueDictionary()
        self._readers: WeakValueDictionary[int, ShardReader] = WeakValueDictionary()
        self._recent: deque[ShardReader] = deque(maxlen=WINDOW_SHARDS)

    def runs_from(self, position: int) -> Iterator[Run]:
        for shard, number, skip in self._order.groups_from(position):
            group = self._groups.get((shard, number))
            if group is None:
                group = Group(self._dataset, self._reader(shard), number, self._order, shard)
                self._groups[shard, number] = group
            yield Run(group, skip, len(group.counts))

    def _reader(self, shard: int) -> ShardReader:
        reader = self._readers.get(shard)
        if reader is None:
            reader = self._readers[shard] = ShardReader(self._dataset.folder, self._dataset.shards[shard])
            self._recent.append(reader)
        return reader


class Lane:
    def __init__(self, runs: Iterator[Run], units: int) -> None:
        self._runs, self.left = runs, units
        self._rest: Run | None = None

    def take(self, units: int) -> list[Run]:
        units = min(units, self.left)
        self.left -= units
        taken = []
        while units:
            group, start, stop = self._rest or next(self._runs)
            end = min(stop, start + units)
            taken.append(Run(group, start, end))
            self._rest = Run(group, end, stop) if end < stop else None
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
        self.config = Config(**dataset.manifest["config"])
        self.units: int | None = sum(shard.units for shard in dataset.shards)

    @property
    def tokenizers(self) -> dict[str, Tokenizer]:
        return self._dataset.tokenizers

    def steps(self, epoch: int, cursor: dict[str, int], dealing: Dealing) -> Iterator[Step]:
        assert self.units is not None
        dataset, step, slots = self._dataset, cursor["step"], dealing.slots
        key = randomness.key("order", dealing.seed, epoch) if dealing.shuffle else None
        groups = Groups(dataset, Order(dataset.shards, key, slots))
        # The stored order is one lane that fills every slot.
        edges = lane_starts(self.units, slots if dealing.shuffle else 1).tolist()
        width = 1 if dealing.shuffle else slots
        lanes = [
            Lane(groups.runs_from(start + step * width), max(0, stop - start - step * width))
            for start, stop in pairwise(edges)
        ]
        tokens = sum(counts.tokens_written for counts in dataset.counts.fields.values())
        block = max(1, min(max(LANE_TOKENS, BLOCK_TOKENS // slots) * self.units // max(tokens, 1), 256))
        while lanes[0].left:
            own, counts = self._deal([lane.take(block * width) for lane in lanes], dealing)
            for rows, units, totals in cut_steps(own, counts, dealing):
                step += 1
                yield Step(rows, units, totals, {"step": step})

    def _deal(self, lanes: list[list[Run]], dealing: Dealing) -> tuple[pa.Table, Int64Array]:
        """This rank's rows, and the counts of every unit, with the lanes taking turns."""
        runs = [run for lane in lanes for run in lane]
        counts = np.concatenate([group.counts[start:stop] for group, start, stop in runs])
        sizes = [sum(stop - start for _, start, stop in lane) for lane in lanes]
        place = np.concatenate([np.arange(size) * len(lanes) + lane for lane, size in enumerate(sizes)])
        owned = dealing.owns(place % dealing.slots)

        run_sizes = [stop - start for _, start, stop in runs]
        needed = np.logical_or.reduceat(owned, offsets_of(run_sizes)[:-1])
        tables = [group.rows(start, stop) for (group, start, stop), need in zip(runs, needed, strict=True) if need]
        if not tables:
            return self._no_rows, counts[np.argsort(place)]
        decoded = np.repeat(needed, run_sizes)
        chosen = np.flatnonzero(owned[decoded])
        chosen = chosen[np.argsort(place[decoded][chosen])]
        table = pa.concat_tables(tables).combine_chunks()
        return take_units(table, offsets_of(counts[decoded, 0]), chosen), counts[np.argsort(place)]

    @cached_property
    def _no_rows(self) -> pa.Table:
        schema = ShardReader(self._dataset.folder, self._dataset.shards[0]).metadata.schema.to_arrow_schema()
        return as_compact(schema.empty_table().replace_schema_metadata(), self.shape)
