"""Rows of format 3 shards by their numbers, from only the bytes that hold them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raypack import files
from raypack.core.ragged import Int64Array, Ragged, as_arrow, offsets_of, positions
from raypack.core.units import groups_of, in_order, take_rows
from raypack.store.bits import unpack
from raypack.store.cache import Cache
from raypack.store.folder import Folder
from raypack.store.index import FlatColumn, Hashes, ShardIndex, hash_bytes, hash_entries, row_checksums
from raypack.store.pages import byte_ranges
from raypack.store.reader import read_footer
from raypack.store.shard import Shard, damaged

# The columns with an entry for each segment are kept with the index, so that a row costs one read for each column by
# token. A Loader keeps up to about a thousand indexes, and where all would not fit in this, it reads those columns too.
HELD_BYTES, INDEXES_HELD = 2**30, 1024  # as stored; in memory they take about half
GROUP_BYTES_KEPT = 2**26
# Ranges that lie so near are read as one. Those of tokens must touch, so that no rank fetches the others' tokens.
SEGMENT_GAP = 2**14


class ShardRows(NamedTuple):
    """Some rows that are wanted from one shard."""

    shard: Shard
    shard_index: Any
    rows: Int64Array  # within the shard
    places: Int64Array  # of each in the result


class FlatShards:
    """Reads a dataset's shards of format 3."""

    def __init__(self, folder: Folder, shards: int) -> None:
        self.folder, self.groups = folder, group_cache()
        self._most_held = HELD_BYTES // min(shards, INDEXES_HELD)

    def fetch_index(self, shard: Shard) -> pa.Buffer:
        held = shard.segment_bytes or 0
        return read_footer(self.folder, shard, before=held if held <= self._most_held else 0)

    def parse_index(self, shard: Shard, fetched: pa.Buffer, with_cost: bool) -> ShardIndex:
        index = ShardIndex(fetched[-shard.footer_bytes :], with_cost)
        if len(fetched) > shard.footer_bytes:
            index.hold(fetched, shard.bytes - len(fetched))
        return index

    def take(self, wanted: Sequence[ShardRows]) -> pa.Table:
        """The rows as they are stored, without derived columns. Each is checked against its checksum."""
        reads = list(map(_ShardRead, wanted))
        fetched = self.folder.read_many([(read.wanted.shard.path, read.ranges) for read in reads])
        for read, data in zip(reads, fetched, strict=True):
            read.receive(data)
        order = np.argsort(np.concatenate([part.places for part in wanted]))
        columns, hashes = {}, []
        for number, column in enumerate(wanted[0].shard_index.columns):
            rows, own = _joined(column, [read.columns[number] for read in reads], order)
            columns[column.name] = as_arrow(rows.values) if column.per == "row" else rows.to_arrow()
            hashes.append(own)
        expected = np.concatenate([part.shard_index.arrays["checksums"][part.rows] for part in wanted])[order]
        if len(wrong := np.flatnonzero(row_checksums(hashes) != expected)):
            shard = next(part.shard for part in wanted if wrong[0] in part.places)
            raise damaged(self.folder, shard, "has a row that does not match its checksum")
        if wanted[0].shard_index.values:
            values = take_from_groups(
                self.folder, wanted, lambda index: index.values.offsets, self._values, self.groups
            )
            columns |= zip(values.column_names, values.columns, strict=True)
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    def _values(self, part: ShardRows, group: int) -> pa.Table:
        values = part.shard_index.values
        pages = self.folder.read_ranges(part.shard.path, values.ranges(group))
        if not values.matches(group, pages):
            raise damaged(self.folder, part.shard, "has values that do not match their checksum")
        return values.decode(group, pages)


class _ColumnRead:
    """One column of some rows of one shard: its entries where the index holds them, or else each row's bytes."""

    def __init__(self, column: FlatColumn, index: ShardIndex, offsets: Int64Array, rows: Int64Array) -> None:
        self.placement, self.counts = column.placement, offsets[rows + 1] - offsets[rows]
        self.entries: np.ndarray | None = None
        self.pieces: list[Any] = []
        self.ranges: list[tuple[int, int]] = []
        if column.name in index.held:
            held, low = index.held[column.name]
            dtype = np.dtype(self.placement.dtype)
            bits = held[offsets[rows].repeat(self.counts) + positions(self.counts)].astype(f"u{dtype.itemsize}")
            self.entries = bits.view(dtype) + low if low else bits.view(dtype)
            return
        self.first_bits = self.placement.first_bits(offsets, rows)
        self._starts, self._stops = byte_ranges(self.first_bits, self.placement.bits * self.counts)
        apart = self._starts[1:] - self._stops[:-1] > (0 if column.per == "token" else SEGMENT_GAP)
        self._firsts = np.flatnonzero(np.append(True, apart))  # of each range's rows
        starts, stops = self._starts[self._firsts], self._stops[np.append(apart, True)]
        self.ranges = list(zip(starts.tolist(), (stops - starts).tolist(), strict=True))

    def receive(self, fetched: list[bytes]) -> None:
        if len(fetched) in (0, len(self.counts)):
            self.pieces = fetched
            return
        starts, stops = self._starts.tolist(), self._stops.tolist()
        for data, (first, end) in zip(fetched, pairwise([*self._firsts.tolist(), len(starts)]), strict=True):
            at = starts[first]
            self.pieces += [
                data[start - at : stop - at] for start, stop in zip(starts[first:end], stops[first:end], strict=True)
            ]


class _ShardRead:
    """The byte ranges that hold some rows of one shard. The rows must not fall."""

    def __init__(self, wanted: ShardRows) -> None:
        self.wanted, index = wanted, wanted.shard_index
        offsets = {key: index.offsets(column) for key, column in {own.lengths: own for own in index.columns}.items()}
        self.columns = [_ColumnRead(column, index, offsets[column.lengths], wanted.rows) for column in index.columns]
        self.ranges = [one for column in self.columns for one in column.ranges]

    def receive(self, fetched: list[bytes]) -> None:
        edges = offsets_of([len(column.ranges) for column in self.columns]).tolist()
        for column, (start, stop) in zip(self.columns, pairwise(edges), strict=True):
            column.receive(fetched[start:stop])


def _joined(column: FlatColumn, reads: list[_ColumnRead], order: Int64Array) -> tuple[Ragged, Hashes]:
    """One column's rows from all shards, in that order, and their hashes."""
    dtype, counts = column.placement.dtype, np.concatenate([read.counts for read in reads])
    if column.per != "token":
        parts = [np.frombuffer(b"".join(own.pieces), dtype) if own.entries is None else own.entries for own in reads]
        rows = Ragged(np.concatenate(parts), offsets_of(counts)).take(order)
        return rows, hash_entries(rows)
    pieces = [piece for read in reads for piece in read.pieces]
    pieces, counts = list(map(pieces.__getitem__, order.tolist())), counts[order]
    if dtype != "<i4":
        return Ragged(np.frombuffer(b"".join(pieces), dtype), offsets_of(counts)), hash_bytes(pieces)
    first_bits = np.concatenate([read.first_bits for read in reads])[order] & 7
    encodings = np.array([(read.placement.bits, read.placement.low) for read in reads])
    bits, lows = encodings.repeat([len(read.counts) for read in reads], axis=0)[order].T.copy()
    hashes = hash_bytes(pieces)
    return Ragged(unpack(pieces, first_bits, counts, bits, lows), offsets_of(counts)), hashes


def group_cache() -> Cache[pa.Table]:
    """For decoded groups of rows."""
    return Cache(GROUP_BYTES_KEPT, _bytes_of)


def _bytes_of(table: pa.Table) -> int:
    return table.get_total_buffer_size() + 2**12


def take_from_groups(
    folder: Folder,
    wanted: Sequence[ShardRows],
    offsets_in: Callable[[Any], Int64Array],
    decode: Callable[[ShardRows, int], pa.Table],
    cache: Cache[pa.Table],
) -> pa.Table:
    """Rows that can only be decoded with their whole group. `offsets_in` gives the groups' first rows from an index."""

    def read(request: tuple[ShardRows, int, Int64Array]) -> pa.Table:
        part, group, rows = request
        return take_rows(cache.get((part.shard.path, group), lambda _: decode(part, group)), rows)

    requests, places = [], []
    for part in wanted:
        offsets = offsets_in(part.shard_index)
        for group, chosen in groups_of(np.searchsorted(offsets, part.rows, side="right") - 1):
            requests.append((part, group, part.rows[chosen] - offsets[group]))
            places.append(part.places[chosen])
    parts = list(files.side_by_side(folder.location, read, requests))
    return in_order(parts, places, np.ones(sum(map(len, places)), np.int64))
