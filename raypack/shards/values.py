"""Value fields in a shard. They may have any type, so pyarrow encodes and decodes them.

A shard is one row group, and pyarrow reads no less than that. So it encodes the values in small groups of rows, whose
pages are joined into one chunk for each column. To be read, a group gets a footer of its own again.
"""

from collections.abc import Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raypack.core.checksums import hash_array
from raypack.core.ragged import offsets_of
from raypack.shards.footer import MAGIC, ColumnChunk, chunks_of, encode_footer, parse_footer
from raypack.shards.thrift import Struct

GROUP_ROWS, GROUP_BYTES = 1024, 2**17  # a row costs the decoding of its group

Arrays = Mapping[str, npt.NDArray[Any]]


def encode_values(table: pa.Table, start: int) -> tuple[list[bytes], list[ColumnChunk], Arrays]:
    """The bytes of the table's column chunks from `start` on, what the footer says of them, and the index's arrays."""
    rows = max(1, min(GROUP_ROWS, GROUP_BYTES * len(table) // max(_value_bytes(table), 1)))
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, sink, row_group_size=rows, compression="lz4", **options)
    data = sink.getvalue().to_pybytes()
    footer = parse_footer(data)
    groups = chunks_of(footer)
    pages = [[data[chunk.start : chunk.start + chunk.size] for chunk in group] for group in groups]

    # Each has a row for every column, with an entry for every group.
    sizes, counts, unpacked = np.array(
        [[(item.size, item.values, item.uncompressed_size) for item in group] for group in groups]
    ).T
    starts = start + offsets_of(sizes.ravel())[:-1].reshape(sizes.shape)
    totals = np.stack([starts[:, 0], sizes.sum(axis=1), counts.sum(axis=1), unpacked.sum(axis=1)], axis=1).tolist()
    chunks = [
        first._replace(start=at, size=size, values=count, uncompressed_size=whole)
        for first, (at, size, count, whole) in zip(groups[0], totals, strict=True)
    ]
    blank = [chunk._replace(start=0, size=0, values=0, uncompressed_size=0) for chunk in chunks]
    arrays = {
        "value_rows": np.array([rows]),
        "value_places": np.stack([starts, sizes, counts]).T,
        "value_checksums": np.array([_checksum(group) for group in pages]),
        "value_footer": np.frombuffer(encode_footer(footer, blank, 0), np.uint8),
    }
    return [item for column in zip(*pages, strict=True) for item in column], chunks, arrays


def _value_bytes(table: pa.Table) -> int:
    """The size of the values as they are hashed. Unlike `nbytes`, it does not depend on how Arrow holds them."""
    sizes: list[int] = []
    counter = SimpleNamespace(update=lambda data: sizes.append(memoryview(data).nbytes))
    for column in table.columns:
        hash_array(counter, column.combine_chunks())
    return sum(sizes)


class ValueGroups:
    """The places of a shard's groups of values, from the arrays of its index."""

    def __init__(self, arrays: Arrays, rows: int) -> None:
        self._checksums, self._footer = arrays["value_checksums"], arrays["value_footer"]
        self._places = arrays["value_places"].reshape(len(self._checksums), -1, 3)
        self.offsets = np.append(np.arange(0, rows, int(arrays["value_rows"][0])), rows)

    def ranges(self, group: int) -> list[tuple[int, int]]:
        """The start and size of each column's pages."""
        return [(start, size) for start, size, _ in self._places[group].tolist()]

    def matches(self, group: int, pages: list[bytes]) -> bool:
        return _checksum(pages) == self._checksums[group]

    def decode(self, group: int, pages: list[bytes]) -> pa.Table:
        footer, blank = _parsed(self._footer.tobytes())
        starts, counts = (len(MAGIC) + offsets_of(list(map(len, pages)))).tolist(), self._places[group, :, 2].tolist()
        chunks = [
            chunk._replace(start=start, size=len(page), values=count)
            for chunk, start, page, count in zip(blank, starts, pages, counts, strict=False)
        ]
        rows = int(self.offsets[group + 1] - self.offsets[group])
        file = pa.BufferReader(b"".join([MAGIC, *pages, encode_footer(footer, chunks, rows)]))
        return pq.ParquetFile(file, pre_buffer=False).read(use_threads=False).replace_schema_metadata()


@lru_cache(maxsize=16)
def _parsed(data: bytes) -> tuple[Struct, list[ColumnChunk]]:
    footer = parse_footer(data)
    return footer, chunks_of(footer)[0]


def _checksum(pages: list[bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(pages)) & 0xFFFF_FFFF
