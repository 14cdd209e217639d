"""Rows of shards by their numbers, from only the bytes that hold them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raypack import files
from raypack.core.ragged import Int64Array, Ragged, as_arrow, offsets_of, positions
from raypack.core.units import groups_of, in_order, take_rows
from raypack.shards.bits import Bytes, unpack
from raypack.shards.cache import Cache
from raypack.shards.folder import Folder
from raypack.shards.index import Hashes, ShardIndex, hash_bytes, hash_entries, row_checksums, segment_ranges
from raypack.shards.pages import ColumnPlacement, byte_ranges
from raypack.shards.ranges import FileRanges, read_joined
from raypack.shards.reader import read_footer
from raypack.shards.shard import Shard, damaged

# The columns with an entry for each segment are kept with the index, so that a row costs one read for each column by
# token. A Loader keeps up to about a thousand indexes, and where all would not fit in this, it reads those columns too.
HELD_BYTES, INDEXES_HELD = 2**30, 1024  # as stored; in memory they take about half
GROUP_BYTES_KEPT = 2**26
# Ranges that lie so near are read as one. Those of tokens must touch, so that no rank fetches the others' tokens.
SEGMENT_GAP = 2**14
_NONE = np.zeros(0, np.int64)


class ShardRows(NamedTuple):
    """Some rows that are wanted from one shard."""

    shard: Shard
    shard_index: Any
    rows: Int64Array  # within the shard; they do not fall
    places: Int64Array  # of each in the result


class FlatShards:
    """Reads a dataset's shards, in which each row lies at a computed place."""

    def __init__(self, folder: Folder, shards: int) -> None:
        self.folder, self.groups = folder, group_cache()
        self._most_held = HELD_BYTES // min(shards, INDEXES_HELD)

    def fetch_index(self, shard: Shard) -> tuple[pa.Buffer, dict[int, Any]]:
        """The index, and the pieces of the file that are to be held with it, by their starts."""
        held = shard.segment_bytes or 0
        if held > self._most_held:
            return read_footer(self.folder, shard), {}
        end = read_footer(self.folder, shard, before=held)
        ranges = segment_ranges(index := end[held:])
        if held + sum(size for _, size in ranges) > self._most_held:
            return index, {}
        pieces = {shard.bytes - len(end): end}
        if ranges:
            pieces |= zip((start for start, _ in ranges), self.folder.read_ranges(shard.path, ranges), strict=True)
        return index, pieces

    def parse_index(self, shard: Shard, fetched: tuple[pa.Buffer, dict[int, Any]], with_cost: bool) -> ShardIndex:
        data, pieces = fetched
        index = ShardIndex(data, with_cost)
        if pieces:
            index.hold(pieces)
        return index

    def take(self, wanted: Sequence[ShardRows]) -> pa.Table:
        """The rows as they are stored, without derived columns. Each is checked against its checksum."""
        reads, ranges, at = list(map(_plan, wanted)), [], 0
        for part, planned in zip(wanted, reads, strict=True):
            for read in (read for read in planned if read.entries is None):
                ranges.append(FileRanges(part.shard.path, read.starts, read.sizes))
                read.at, at = at, at + int(read.sizes.sum())
        buffer = read_joined(self.folder, ranges)
        order = np.argsort(np.concatenate([part.places for part in wanted]))
        columns, hashes = {}, []
        for number, column in enumerate(wanted[0].shard_index.columns):
            column_reads = [planned[number] for planned in reads]
            rows, checks = (_tokens if column.per == "token" else _entries)(column_reads, buffer, order)
            columns[column.name] = as_arrow(rows.values) if column.per == "row" else rows.to_arrow()
            hashes.append(checks)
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


@dataclass
class _ColumnRead:
    """One column of some rows of one shard: its entries where the index holds them, or else where they lie."""

    placement: ColumnPlacement
    counts: Int64Array  # of each row's entries
    entries: np.ndarray | None = None
    starts: Int64Array = field(default_factory=lambda: _NONE)  # of the ranges to read, in the file
    sizes: Int64Array = field(default_factory=lambda: _NONE)
    first_bits: Int64Array = field(default_factory=lambda: _NONE)  # of each row, within those ranges once joined
    at: int = 0  # the byte of the buffer at which they are joined

    @classmethod
    def planned(cls, placement: ColumnPlacement, counts: Int64Array, first_bits: Int64Array, gap: int) -> "_ColumnRead":
        """Plans the read of rows that start at these bits of the file, which must not fall.

        Ranges are joined across small gaps.
        """
        starts, stops = byte_ranges(first_bits, placement.bits * counts)
        edges = np.ones(len(starts) + 1, bool)
        opens, closes = edges[:-1], edges[1:]
        edges[1:-1] = starts[1:] - stops[:-1] > gap
        sizes = stops[closes] - starts[opens]
        skipped = (starts[opens] - offsets_of(sizes)[:-1])[opens.cumsum() - 1]
        return cls(placement, counts, None, starts[opens], sizes, first_bits - 8 * skipped)

    def numbers(self, buffer: Bytes) -> np.ndarray:
        """The rows' entries, joined, for a column that is stored plainly."""
        if self.entries is not None:
            return self.entries
        # Page headers lie between pages, so an entry may start at any byte of the buffer.
        dtype = np.dtype(self.placement.dtype)
        by_byte = np.ndarray(len(buffer) - dtype.itemsize + 1, dtype, buffer, strides=(1,))
        return by_byte[(self.at + self.first_bits // 8).repeat(self.counts) + dtype.itemsize * positions(self.counts)]


def _plan(wanted: ShardRows) -> list[_ColumnRead]:
    """Plans the read of each of a shard's columns."""
    index, rows, reads = wanted.shard_index, wanted.rows, []
    for _, alike in groupby(index.columns, attrgetter("lengths")):
        columns = list(alike)
        offsets = index.offsets(columns[0], rows)
        counts, entries = index.offsets(columns[0], rows + 1) - offsets, None
        for column in columns:
            if column.name in index.held:
                entries = offsets.repeat(counts) + positions(counts) if entries is None else entries
                reads.append(_ColumnRead(column.placement, counts, index.held_entries(column, entries)))
            else:
                gap = 0 if column.per == "token" else SEGMENT_GAP
                reads.append(_ColumnRead.planned(column.placement, counts, index.first_bits(column, rows), gap))
    return reads


def _entries(reads: list[_ColumnRead], buffer: Bytes, order: Int64Array) -> tuple[Ragged, Hashes]:
    """The rows of a column that is not by token, from all shards and in that order; and their hashes."""
    counts = np.concatenate([read.counts for read in reads])
    rows = Ragged(np.concatenate([read.numbers(buffer) for read in reads]), offsets_of(counts)).take(order)
    return rows, hash_entries(rows)


def _tokens(reads: list[_ColumnRead], buffer: Bytes, order: Int64Array) -> tuple[Ragged, Hashes]:
    """Decodes a column with an entry for each token, and hashes its rows."""
    counts = np.concatenate([read.counts for read in reads])[order]
    first_bits = np.concatenate([8 * read.at + read.first_bits for read in reads])[order]
    encodings = np.array([(read.placement.bits, read.placement.low) for read in reads])
    bits, lows = encodings.repeat([len(read.counts) for read in reads], axis=0)[order].T.copy()
    starts, stops = byte_ranges(first_bits, bits * counts)
    pieces = list(map(buffer.data.__getitem__, map(slice, starts.tolist(), stops.tolist())))
    offsets, dtype = offsets_of(counts), np.dtype(reads[0].placement.dtype)
    if dtype.itemsize == 4:
        return Ragged(unpack(buffer, first_bits, offsets, bits, lows).view(dtype), offsets), hash_bytes(pieces)
    return Ragged(np.frombuffer(b"".join(pieces), dtype), offsets), hash_bytes(pieces)


def group_cache() -> Cache[pa.Table]:
    """Makes the cache of decoded groups of rows."""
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
