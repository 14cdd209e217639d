"""A written dataset as the Loader sees it: any units by their numbers."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from raypack import files
from raypack.core.checksums import digest
from raypack.core.compact import as_compact, compact
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.core.units import COST, ROWS, TOKENS, TRAINED, groups_of, in_order, take_rows, tokens_and_cost, unit_rows
from raypack.errors import DatasetError
from raypack.store.cache import Cache
from raypack.store.index import ShardIndex
from raypack.store.manifest import StoredDataset
from raypack.store.reader import ShardReader, read_footer
from raypack.store.take import ShardRows, take_pages

INDEXES_KEPT = 128  # unless an order raises the budget to what it works on at a time
FOOTER_COLUMNS_KEPT = 2**16  # a parsed footer takes about 500 bytes for each column of each row group
GROUP_BYTES_KEPT = 2**26


class Source:
    """A dataset, or one of its input sources. Units are numbered from 0 in the stored order."""

    def __init__(self, dataset: StoredDataset, only: str | None = None) -> None:
        self.dataset, self.shape, self.folder = dataset, dataset.shape, dataset.folder
        self.shards, self.identity = dataset.shards, dataset.identity
        self.accounts = dataset.source_counts
        if only is not None:
            if only not in self.accounts:
                raise DatasetError(f"{self.folder} has no source {only!r}. It has {', '.join(self.accounts)}.")
            if len(self.accounts) > 1:
                first, stop = self._shard_edges()[list(self.accounts).index(only) :][:2]
                self.shards, self.identity = self.shards[first:stop], digest([self.identity, only])
                self.accounts = {only: self.accounts[only]}
        if not self.shards:
            raise DatasetError(f"{self.folder} has no rows" + (f" from the source {only}." if only else "."))
        self.shard_units = np.array([shard.units for shard in self.shards], np.int64)
        self.unit_offsets = offsets_of(self.shard_units)
        self.input_offsets = self.unit_offsets.take(
            self._shard_edges(), mode="clip"
        )  # the first unit of each input source
        self.indexes: Cache[Any] = Cache(INDEXES_KEPT)
        self.keeps_cost = True  # without it, the indexes take a third less memory
        self.row_groups: Cache[pa.Table] = Cache(GROUP_BYTES_KEPT, _bytes_of)
        self._readers: Cache[ShardReader] = Cache(FOOTER_COLUMNS_KEPT, _columns_of)

    def _shard_edges(self) -> Int64Array:
        rows = offsets_of([counts.rows for counts in self.accounts.values()])
        return np.searchsorted(offsets_of([shard.rows for shard in self.shards]), rows)

    def __len__(self) -> int:
        return int(self.unit_offsets[-1])

    def total(self, count: str) -> int:
        """A count of the account, such as `tokens_written`, over all fields."""
        return sum(counts.to_json()[count] for counts in self.accounts.values())

    @cached_property
    def schema(self) -> pa.Schema:
        """Of the compact rows that `take` gives."""
        return as_compact(self._reader(0).schema.empty_table(), self.shape).schema

    def inputs_of(self, units: Int64Array) -> Int64Array:
        """Each unit's input source, as an index into `accounts`."""
        return np.searchsorted(self.input_offsets, units, side="right") - 1

    def measure(self, units: Int64Array, measures: Sequence[int]) -> Int64Array:
        """`[units, all measures]`, as in `measure_units`, with 0 for those not asked for. Decodes no token."""
        result = np.zeros((len(units), TRAINED + len(self.shape.fields)), np.int64)
        for _, index, own, places in self._by_shard(units, needs_lengths=TOKENS in measures or COST in measures):
            for measure in measures:
                result[places, measure] = index.measure(measure, own)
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
        found = [
            (
                number,
                index,
                Ragged(own, np.arange(len(own) + 1))
                if index.unit_offsets is None
                else unit_rows(index.unit_offsets, own),
                places,
            )
            for number, index, own, places in self._by_shard(units)
        ]
        sizes = np.empty(len(units), np.int64)
        for *_, rows, places in found:
            sizes[places] = rows.lengths
        offsets = offsets_of(sizes)
        wanted = {
            number: ShardRows(self.shards[number], index, rows.values, unit_rows(offsets, places).values)
            for number, index, rows, places in found
        }
        if self.dataset.format_version == 1:
            table = self._from_row_groups(wanted, self.schema.names)
        else:
            table = take_pages(self.folder, list(wanted.values()))
            if self.shape.values:
                values = self._from_row_groups(wanted, list(self.shape.values))
                table = pa.Table.from_arrays(table.columns + values.columns, table.column_names + values.column_names)
        return compact(table, self.shape) if self.dataset.header["config"]["output"]["form"] == "tensors" else table

    def _by_shard(
        self, units: Int64Array, needs_lengths: bool = False
    ) -> Iterator[tuple[int, Any, Int64Array, Int64Array]]:
        """For each shard that holds any: its number, its index, the units within it, and their places."""
        groups = groups_of(np.searchsorted(self.unit_offsets, units, side="right") - 1)
        # Only format 1 has to read more for tokens and cost.
        keys = [(number, needs_lengths and self.dataset.format_version == 1) for number, _ in groups]
        missing = dict.fromkeys(key for key in keys if key not in self.indexes)
        fetched = files.side_by_side(self.folder.location, self._fetch_index, missing)
        for key, (number, places) in zip(keys, groups, strict=True):
            # Parsed in this thread: what the pool's threads allocate is slow to be given back.
            load = partial(self._parse_index, next(fetched) if key in missing else None)
            index = self.indexes.get(key, load)
            yield number, index, units[places] - self.unit_offsets[number], places

    def _fetch_index(self, key: tuple[int, bool]) -> Any:
        number, with_lengths = key
        if self.dataset.format_version == 1:
            return _Format1Index(self._reader(number), self.dataset, with_lengths)
        return read_footer(self.folder, self.shards[number])

    def _parse_index(self, fetched: Any, key: tuple[int, bool]) -> Any:
        fetched = self._fetch_index(key) if fetched is None else fetched  # it was cached a moment ago
        return fetched if isinstance(fetched, _Format1Index) else ShardIndex.parse(fetched, self.keeps_cost)

    def _reader(self, number: int) -> ShardReader:
        return self._readers.get(number, lambda _: ShardReader(self.folder, self.shards[number]))

    def _from_row_groups(self, wanted: dict[int, ShardRows], columns: list[str]) -> pa.Table:
        """Columns of any type, through Arrow. Each row costs the decoding of its row group, unless that is cached."""

        def read(request: tuple[int, int, Int64Array]) -> pa.Table:
            number, group, rows = request
            return take_rows(
                self.row_groups.get((number, group), lambda _: self._reader(number).read(group, columns)), rows
            )

        requests, places = [], []
        for number, part in wanted.items():
            offsets = part.shard_index.group_offsets
            for group, chosen in groups_of(np.searchsorted(offsets, part.rows, side="right") - 1):
                requests.append((number, group, part.rows[chosen] - offsets[group]))
                places.append(part.places[chosen])
        parts = list(files.side_by_side(self.folder.location, read, requests))
        return in_order(parts, places, np.ones(sum(map(len, places)), np.int64))


class _Format1Index:
    """What format 1 has in place of an index: counts in the footer, and a column of lengths."""

    def __init__(self, reader: ShardReader, dataset: StoredDataset, with_lengths: bool) -> None:
        counts, shape = reader.format_1_counts(), dataset.shape
        offsets = offsets_of(counts[:, 0])
        self.group_offsets, self.unit_offsets = reader.group_offsets, offsets if shape.bucketed else None
        self._measures = {ROWS: counts[:, 0]} | dict(enumerate(counts[:, 1:].T, TRAINED))
        if with_lengths:
            lengths = reader.read(columns=[field.column("seq_lengths") for field in shape.fields])
            self._measures[TOKENS], self._measures[COST] = tokens_and_cost(lengths, shape, offsets)

    def measure(self, measure: int, units: Int64Array) -> Int64Array:
        return self._measures[measure][units]


def _bytes_of(table: pa.Table) -> int:
    return table.get_total_buffer_size() + 2**12


def _columns_of(reader: ShardReader) -> int:
    return reader.metadata.num_row_groups * reader.metadata.num_columns + 16
