"""Rows of format 2 shards by their numbers, from only the pages that hold them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raypack import files
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.store.folder import Folder
from raypack.store.index import ShardIndex, holds_tokens, page_checksums
from raypack.store.pages import copy_rows, page_values
from raypack.store.shard import Shard, damaged

# Pages of small columns are read in one piece across gaps of up to so many bytes.
LOCAL_GAP, REMOTE_GAP = 2**12, 2**16


class ShardRows(NamedTuple):
    shard: Shard
    shard_index: ShardIndex
    rows: Int64Array  # within the shard
    places: Int64Array  # of each in the result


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
        slack = np.broadcast_to([0 if holds_tokens(kind) else gap for kind in index.columns.values()], starts.shape)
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
