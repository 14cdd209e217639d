"""Reading format 2, whose shards have small compressed pages, and an index of their places and checksums.

Its data pages of integers are decoded without Arrow. They are of version 2, with BYTE_STREAM_SPLIT and LZ4.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from raypack import files
from raypack.core.compiled import compiled
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.shards.folder import Folder
from raypack.shards.index import Measures, parse_arrays
from raypack.shards.reader import read_footer
from raypack.shards.shard import Shard, damaged
from raypack.shards.take import ShardRows
from raypack.upgrade.row_groups import RowGroups

# Pages of small columns are read in one piece across gaps of up to so many bytes.
LOCAL_GAP, REMOTE_GAP = 2**12, 2**16
ONE = "one"  # the kind of a column with one value in each row
_LZ4 = pa.Codec("lz4_raw")


class Format2Shards:
    """Reads a dataset's shards of format 2."""

    def __init__(self, folder: Folder, values: tuple[str, ...]) -> None:
        self._folder, self._values, self._row_groups = folder, list(values), RowGroups(folder)

    def fetch_index(self, shard: Shard) -> pa.Buffer:
        return read_footer(self._folder, shard)

    def parse_index(self, shard: Shard, fetched: pa.Buffer, with_cost: bool) -> "PageIndex":
        return PageIndex(fetched, with_cost)

    def take(self, wanted: Sequence[ShardRows]) -> pa.Table:
        table = take_pages(self._folder, wanted)
        if not self._values:
            return table
        values = self._row_groups.take(wanted, self._values)
        return pa.Table.from_arrays(table.columns + values.columns, table.column_names + values.column_names)


class PageIndex(Measures):
    """Pages are numbered through the shard. Page `p` of every column holds the same rows, from `p * page_rows` on."""

    def __init__(self, data: pa.Buffer, with_cost: bool) -> None:
        arrays, layout = parse_arrays(data, with_cost)
        super().__init__(arrays | {name: arrays[twin] for name, twin in layout["same"].items()})
        self.columns: dict[str, str] = layout["columns"]  # each with its kind: the array of its values in each row
        self.widths: list[int] = layout["widths"]  # bytes in each column's values
        self.page_rows: int = layout["page_rows"]
        self.group_pages: int = layout["group_pages"]
        self.rows = len(arrays["segments"])

    @property
    def group_offsets(self) -> Int64Array:
        """The first row of each row group."""
        return np.arange(0, self.rows, self.group_pages * self.page_rows)

    def page_places(self, pages: Int64Array) -> tuple[Int64Array, Int64Array, Int64Array]:
        """`[pages, columns]` of each: the first byte in the file, the size, and the head."""
        sizes, heads, bases = (
            self.arrays[name].reshape(-1, len(self.columns)) for name in ("page_bytes", "page_heads", "bases")
        )
        # Within a row group a column's pages follow each other, so only the distance to their running sum is stored.
        ends = np.cumsum(sizes[: pages[-1] + 1], axis=0, dtype=np.int64)[pages] + bases[
            pages // self.group_pages
        ].astype(np.int64)
        return ends - sizes[pages], sizes[pages].astype(np.int64), heads[pages].astype(np.int64)

    def row_lengths(self, name: str, pages: Int64Array) -> Int64Array:
        """`[pages, page_rows]`: the values in each row of a column, and 0 past the shard's end."""
        rows = pages[:, None] * self.page_rows + np.arange(self.page_rows)
        present = (rows < self.rows).astype(np.int64)
        return present if name == ONE else present * self.arrays[name].take(rows, mode="clip").astype(np.int64)


def page_checksums(pages: Iterable[memoryview], columns: int) -> npt.NDArray[np.uint32]:
    """One for each page number, over all columns' pages with their headers. `pages` goes by number, then by column."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, pages), np.uint64).reshape(-1, columns)
    return (hashes * np.arange(1, 2 * columns, 2, dtype=np.uint64)).sum(axis=1).astype(np.uint32)


def take_pages(folder: Folder, wanted: Sequence[ShardRows]) -> pa.Table:
    """The rows' paged columns, as they are stored."""
    local = files.is_local(folder.location)
    reads = [_ShardRead(part, LOCAL_GAP if local else REMOTE_GAP) for part in wanted]
    index, count = wanted[0].shard_index, sum(len(part.rows) for part in wanted)
    targets = []
    for kind, width in zip(index.columns.values(), index.widths, strict=True):
        lengths = np.empty(count, np.int64)
        for read in reads:
            lengths[read.wanted.places] = read.lengths[kind][read.page_of_row, read.row_in_page]
        targets.append(Ragged(np.empty(lengths.sum(), f"i{width}"), offsets_of(lengths)))

    def fetch(request: tuple[Shard, list[tuple[int, int]]]) -> list[bytes]:
        return folder.read_ranges(request[0].path, request[1])

    # On a disk a file is opened once for all its ranges. Behind a URI each is a request of its own.
    requests = [
        (read.wanted.shard, ranges)
        for read in reads
        for ranges in ([read.ranges] if local else [[one] for one in read.ranges])
    ]
    fetched = (data for answer in files.side_by_side(folder.location, fetch, requests) for data in answer)
    for read in reads:
        read.decode(folder, islice(fetched, len(read.ranges)), targets)
    columns = [
        pa.array(rows.values) if name == "batch_id" else rows.to_arrow()
        for name, rows in zip(index.columns, targets, strict=True)
    ]
    return pa.Table.from_arrays(columns, list(index.columns))


class _ShardRead:
    """The byte ranges that hold some rows of one shard, and how to get the rows from them."""

    def __init__(self, wanted: ShardRows, gap: int) -> None:
        self.wanted, index = wanted, wanted.shard_index
        numbers, self.row_in_page = np.divmod(wanted.rows, index.page_rows)
        self._pages, self.page_of_row = np.unique(numbers, return_inverse=True)
        self.lengths = {kind: index.row_lengths(kind, self._pages) for kind in set(index.columns.values())}
        starts, self._sizes, self._heads = index.page_places(self._pages)

        # Token pages are joined only where they touch, so that a rank never fetches the others' tokens.
        slack = np.broadcast_to([0 if kind.endswith("cells") else gap for kind in index.columns.values()], starts.shape)
        order = np.argsort(starts, axis=None)
        first, end, slack = starts.ravel()[order], (starts + self._sizes).ravel()[order], slack.ravel()[order]
        opens = np.append(True, first[1:] - end[:-1] > np.minimum(slack[1:], slack[:-1]))
        range_starts, range_ends = first[opens], end[np.append(opens[1:], True)]
        self.ranges = list(zip(range_starts.tolist(), (range_ends - range_starts).tolist(), strict=True))
        in_range = np.searchsorted(range_starts, starts, side="right") - 1
        self._starts = starts - range_starts[in_range] + offsets_of(range_ends - range_starts)[in_range]  # once joined

    def decode(self, folder: Folder, fetched: Iterator[bytes], targets: list[Ragged]) -> None:
        shard, index, _, places = self.wanted
        data = memoryview(b"".join(fetched))
        stops = self._starts + self._sizes
        spans = zip(self._starts.ravel().tolist(), stops.ravel().tolist(), strict=True)
        checksums = page_checksums([data[start:stop] for start, stop in spans], len(targets))
        if not np.array_equal(checksums, index.arrays["checksums"][self._pages]):
            raise damaged(folder, shard, "has a page that does not match its checksum")
        for column, (kind, width) in enumerate(zip(index.columns.values(), index.widths, strict=True)):
            ends = np.cumsum(self.lengths[kind], axis=1)
            values = ends[:, -1]  # in each page
            planes, firsts = page_values(
                data, self._starts[:, column], stops[:, column], self._heads[:, column], values * width
            )
            starts = firsts[self.page_of_row] + (ends - self.lengths[kind])[self.page_of_row, self.row_in_page]
            copy_rows(planes, starts, values[self.page_of_row], targets[column], places)


def page_values(
    data: memoryview, starts: Int64Array, stops: Int64Array, heads: Int64Array, sizes: Int64Array
) -> tuple[bytes | memoryview, Int64Array]:
    """The values of the pages at those places in `data`, which decode to `sizes` bytes; and where each page's begin.

    A page's head is twice the bytes before its values, plus one if those are compressed.
    A page's values are byte planes: every value's lowest byte, then every second, and so on.
    """
    starts, compressed = starts + (heads >> 1), (heads & 1 > 0) & (sizes > 0)
    if not compressed.any():  # as with most small pages
        return data, starts
    pages = zip(starts.tolist(), stops.tolist(), sizes.tolist(), compressed.tolist(), strict=True)
    planes = [
        _LZ4.decompress(data[start:stop], size, True) if packed else data[start : start + size]
        for start, stop, size, packed in pages
    ]
    return b"".join(planes), offsets_of(sizes)[:-1]


def copy_rows(
    planes: bytes | memoryview, starts: Int64Array, strides: Int64Array, target: Ragged, places: Int64Array
) -> None:
    """Fills the rows at `places` of an integer target from byte planes.

    A row's lowest bytes begin at its entry in `starts`, and each next plane `strides` further on.

    >>> target = Ragged.from_lists([[0, 0]])
    >>> copy_rows(bytes([9, 5, 6, 0, 1, 0, 0, 0, 0, 0, 0, 0]), np.array([1]), np.array([3]), target, np.array([0]))
    >>> target.tolist()
    [[261, 6]]
    """
    ends = starts + (target.values.itemsize - 1) * strides + target.offsets[places + 1] - target.offsets[places]
    if ends.max(initial=0) > len(planes):  # the compiled loop checks no bounds
        raise ValueError("the pages hold fewer values than the index says")
    compiled(_interleave)(np.frombuffer(planes, np.uint8), starts, strides, target.values, target.offsets, places)


def _interleave(
    planes: npt.NDArray[np.uint8],
    starts: Int64Array,
    strides: Int64Array,
    values: npt.NDArray[Any],
    offsets: Int64Array,
    places: Int64Array,
) -> None:
    for row, place in enumerate(places):
        target, start, stride = values[offsets[place] : offsets[place + 1]], starts[row], strides[row]
        low, second = planes[start:], planes[start + stride :]
        third, high = planes[start + 2 * stride :], planes[start + 3 * stride :]
        for at in range(len(target)):
            target[at] = low[at] | second[at] << 8 | third[at] << 16 | high[at] << 24
        for plane in range(4, values.itemsize):
            for at in range(len(target)):
                target[at] |= np.int64(planes[start + plane * stride + at]) << 8 * plane
