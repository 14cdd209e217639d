"""A written dataset as the Loader sees it: any units by their numbers."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from raypack import files
from raypack.core.checksums import digest
from raypack.core.columns import StoredForm
from raypack.core.compact import as_compact, compact
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, offsets_of
from raypack.core.units import EXAMPLES, TOKENS, TRAINED, groups_of, in_order, measure_units, unit_rows
from raypack.errors import DatasetError
from raypack.shards.cache import Cache
from raypack.shards.folder import Folder
from raypack.shards.index import Measures, measure_name, narrowed
from raypack.shards.reader import ShardReader
from raypack.shards.shard import Shard, Shards
from raypack.shards.take import FlatShards, ShardRows
from raypack.store.manifest import StoredDataset, identity_of
from raypack.upgrade.readers import OlderShards, count_examples

INDEXES_KEPT = 128  # unless an order raises the budget to what it works on at a time


class RowReader(Protocol):
    """Reads a dataset's shards of one format."""

    def fetch_index(self, shard: Shard) -> Any:
        """What `parse_index` takes. This may run in another thread."""

    def parse_index(self, shard: Shard, fetched: Any, with_cost: bool) -> Measures: ...

    def take(self, wanted: Sequence[ShardRows]) -> pa.Table:
        """The rows as they are stored, without derived columns."""


class Source:
    """A dataset, or one of its input sources. Units are numbered from 0 in the stored order."""

    def __init__(self, dataset: StoredDataset, only: str | None = None) -> None:
        self.dataset, self.shape, self.folder = dataset, dataset.shape, dataset.folder
        self.shards, self.identity = dataset.shards, dataset.identity
        self.accounts, self._shard_inputs = dataset.source_counts, dataset.shard_sources
        self.first_shards = dataset.first_shards  # those that `identity` covers
        if only is not None:
            if only not in self.accounts:
                raise DatasetError(f"{self.folder} has no source {only!r}. It has {', '.join(self.accounts)}.")
            if len(self.accounts) > 1:
                chosen = np.flatnonzero(self._shard_inputs == list(self.accounts).index(only))
                self.shards, self.identity = (
                    Shards(map(self.shards.__getitem__, chosen.tolist())),
                    digest([self.identity, only]),
                )
                self.accounts, self._shard_inputs = {only: self.accounts[only]}, np.zeros(len(chosen), np.int64)
                self.first_shards = int((chosen < self.first_shards).sum())
        if not self.shards:
            raise DatasetError(f"{self.folder} has no rows" + (f" from the source {only}." if only else "."))
        self.shard_units = np.array([shard.units for shard in self.shards], np.int64)
        self.unit_offsets = offsets_of(self.shard_units)
        self.indexes: Cache[Measures] = Cache(INDEXES_KEPT)
        self.counted_as = self.shape  # a Loader's, whose `isolate` may give other labels than the indexes count
        self.keeps_cost = True  # without it, the indexes take less memory
        self.older = OlderShards(self.folder, self.shape, dataset.form)
        self._flat = FlatShards(self.folder, len(self.shards))

    def _reader(self, shard: Shard) -> RowReader:
        return self.older.reader_of(shard) or self._flat

    def version(self, shards: int) -> str | None:
        """What tells the first so many shards from those of a dataset that has had other appends."""
        return identity_of(self.shards[self.first_shards : shards]) if shards > self.first_shards else None

    def __len__(self) -> int:
        return int(self.unit_offsets[-1])

    def total(self, count: str) -> int:
        """A count of the account, such as `tokens_written`, over all fields."""
        return sum(counts.to_json()[count] for counts in self.accounts.values())

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of the compact rows that `take` gives."""
        with self.dataset.reading():
            return as_compact(ShardReader(self.folder, self.shards[0]).schema.empty_table(), self.shape).schema

    def inputs_of(self, units: Int64Array) -> Int64Array:
        """Each unit's input source, as an index into `accounts`."""
        return self._shard_inputs[np.searchsorted(self.unit_offsets, units, side="right") - 1]

    def measure(self, units: Int64Array, measures: Sequence[int]) -> Int64Array:
        """`[units, all measures]`, as in `measure_units`, with 0 for those not asked for. Decodes no token."""
        result = np.zeros((len(units), TRAINED + len(self.shape.fields)), np.int64)
        for shard, index, numbers, places in self._by_shard(units, self.unit_offsets):
            if EXAMPLES in measures and "examples" not in index.arrays:
                with self.dataset.reading():
                    reader = ShardReader(self.folder, shard)
                    counts = count_examples(reader, self.shape, self.dataset.form, index.unit_offsets)
                index.arrays["examples"] = narrowed(counts)
            for measure in measures:
                result[places, measure] = index.measure(measure, numbers)
        return result

    def input_totals(self) -> Int64Array:
        """`[input sources, 2]`: rows and tokens."""
        return np.array([(counts.rows, counts.to_json()["tokens_written"]) for counts in self.accounts.values()])

    def shard_totals(self, shards: Int64Array) -> Int64Array:
        """`[shards, 2]`: rows and tokens."""

        def tokens(number: int) -> int:
            units = np.arange(*self.unit_offsets[number : number + 2])
            return int(self.measure(units, [TOKENS]).sum())

        chosen = [(number, self.shards[number]) for number in shards.tolist()]
        return np.array(
            [(shard.rows, tokens(number) if shard.tokens is None else shard.tokens) for number, shard in chosen]
        )

    def take(self, units: Int64Array) -> pa.Table:
        """The units' compact rows, in that order."""
        if not len(units):
            return self.schema.empty_table()
        found = list(self._by_shard(units, self.unit_offsets))
        if self.shape.bucketed:
            batches = [unit_rows(np.asarray(index.unit_offsets), numbers) for _, index, numbers, _ in found]
            sizes = np.empty(len(units), np.int64)
            for (*_, places), rows in zip(found, batches, strict=True):
                sizes[places] = rows.lengths
            offsets = offsets_of(sizes)
            found = [
                (shard, index, rows.values, unit_rows(offsets, places).values)
                for (shard, index, _, places), rows in zip(found, batches, strict=True)
            ]
        return self._take(found)

    def sample(self, count: int) -> pa.Table:
        """Up to that many compact rows, spread evenly over the source."""
        starts = offsets_of([shard.rows for shard in self.shards])
        rows = np.linspace(0, starts[-1], min(count, starts[-1]), endpoint=False).astype(np.int64)
        return self._take(list(self._by_shard(rows, starts)))

    def _take(self, found: list[tuple[Shard, Measures, Int64Array, Int64Array]]) -> pa.Table:
        by_reader: dict[RowReader, list[ShardRows]] = {}
        for shard, index, rows, places in found:
            rising = rows.argsort()
            by_reader.setdefault(self._reader(shard), []).append(ShardRows(shard, index, rows[rising], places[rising]))
        tables, wholes = [], []
        for reader, wanted in by_reader.items():
            wholes.append(np.sort(np.concatenate([part.places for part in wanted])))
            if len(by_reader) > 1:  # each gives a table of its own
                wanted = [part._replace(places=np.searchsorted(wholes[-1], part.places)) for part in wanted]
            with self.dataset.reading():
                tables.append(reader.take(wanted))
        table = in_order(tables, wholes, np.ones(sum(map(len, wholes)), np.int64))
        return compact(table, self.shape) if self.dataset.form == "tensors" else table

    def _by_shard(
        self, numbers: Int64Array, starts: Int64Array
    ) -> Iterator[tuple[Shard, Measures, Int64Array, Int64Array]]:
        """Yields each shard that holds any of these units or rows, with its index, their numbers in it, and their
        places.
        """
        groups = groups_of(np.searchsorted(starts, numbers, side="right") - 1)
        shards = {number: self.shards[number] for number, _ in groups}
        missing = {number: shard for number, shard in shards.items() if number not in self.indexes}
        fetched = files.side_by_side(self.folder.location, self._fetch_index, missing.values())
        for number, places in groups:
            # Parsed in this thread: what the pool's threads allocate is slow to be given back.
            load = partial(self._parse_index, next(fetched) if number in missing else None)
            yield shards[number], self.indexes.get(number, load), numbers[places] - starts[number], places

    def _fetch_index(self, shard: Shard) -> Any:
        with self.dataset.reading():
            return self._reader(shard).fetch_index(shard)

    def _parse_index(self, fetched: Any, number: int) -> Measures:
        shard = self.shards[number]
        fetched = self._fetch_index(shard) if fetched is None else fetched  # it was cached a moment ago
        with self.dataset.reading():
            index = self._reader(shard).parse_index(shard, fetched, self.keeps_cost)
            if self.counted_as.isolates != self.shape.isolates:
                counts = measure_units(self.dataset.countable_rows(shard), self.counted_as)
                index.arrays |= {
                    measure_name(measure): narrowed(counts[:, measure]) for measure in range(EXAMPLES, counts.shape[1])
                }
        return index


def read_compact(folder: Folder, shape: Shape, form: StoredForm, shard: Shard) -> pa.Table:
    """All of one shard's rows. For a current shard, that is several times as fast as pyarrow's reader."""
    if OlderShards(folder, shape, form).reader_of(shard):
        return as_compact(ShardReader(folder, shard).read(), shape)
    reader, rows = FlatShards(folder, 1), np.arange(shard.rows)
    table = reader.take([ShardRows(shard, reader.parse_index(shard, reader.fetch_index(shard), False), rows, rows)])
    return compact(table, shape) if form == "tensors" else table
