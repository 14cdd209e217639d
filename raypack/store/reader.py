"""Reading a shard a row group at a time."""

import base64
import zlib
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypack import files
from raypack.core.compact import compact, derived_columns, length_columns
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.store import pages
from raypack.store.folder import Folder
from raypack.store.shard import COUNTS_KEY, Shard, checksum, damaged

T = TypeVar("T")


class ShardReader:
    """Reads row groups and checks what it reads: the footer against the manifest, each page against its CRC."""

    def __init__(self, folder: Folder, shard: Shard) -> None:
        self.folder, self.shard = folder, shard
        footer = folder.read(shard.path, shard.bytes - shard.footer_bytes, shard.footer_bytes)
        if checksum(footer) != shard.footer_checksum:
            raise damaged(folder, shard, "has a footer that does not match its checksum")
        self._footer = footer
        counts = base64.b64decode(pq.read_metadata(pa.BufferReader(footer)).metadata[COUNTS_KEY])
        self.counts = np.frombuffer(zlib.decompress(counts), "<i4").reshape(shard.units, -1)

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        """Many times the footer's size, so it is kept only for shards whose rows are read."""
        return pq.read_metadata(pa.BufferReader(self._footer))

    def group_rows(self) -> Int64Array:
        return np.array([self.metadata.row_group(group).num_rows for group in range(self.shard.groups)])

    def read(self, group: int) -> pa.Table:
        return self._decoding(lambda file: self._table(file, group))

    def read_apart(self, group: int, shape: Shape) -> tuple[dict[str, Ragged], pa.Table]:
        """Compact rows: their token columns, and all the others. Faster than `read`."""
        seq_lengths = length_columns(shape)
        if shape.fields[0].column("position_ids") in self._names:
            derived = derived_columns(shape)
            kept = [name for name in self._names if name not in derived]
            table = compact(self._decoding(lambda file: self._table(file, group, kept)), shape)
        else:
            # On a remote store, the requests for single columns would cost more than they save.
            local = files.is_local(self.folder.location)
            if local and (apart := self._decoding(lambda file: self._from_pages(file, group, seq_lengths))):
                return apart
            table = self.read(group)
        tokens = {name: Ragged.from_arrow(table[name]) for name in table.column_names if name in seq_lengths}
        for name, rows in tokens.items():
            if not np.array_equal(rows.lengths, Ragged.from_arrow(table[seq_lengths[name]]).sums()):
                raise damaged(self.folder, self.shard, f"has {name} that are not as long as seq_lengths says")
        return tokens, table.drop_columns(list(tokens))

    @cached_property
    def _names(self) -> list[str]:
        return list(self.metadata.schema.to_arrow_schema().names)

    @cached_property
    def _leaves(self) -> list[str]:
        """The paths of Parquet's columns, of which a nested column has several."""
        return [self.metadata.schema.column(index).path for index in range(self.metadata.num_columns)]

    def _from_pages(
        self, file: pa.NativeFile, group: int, seq_lengths: dict[str, str]
    ) -> tuple[dict[str, Ragged], pa.Table] | None:
        table = self._table(file, group, [name for name in self._names if name not in seq_lengths])
        tokens = {}
        for name in filter(seq_lengths.__contains__, self._names):
            offsets = offsets_of(Ragged.from_arrow(table[seq_lengths[name]]).sums())
            chunk = self.metadata.row_group(group).column(self._leaves.index(f"{name}.list.element"))
            values = pages.int32_values(file.read_at(chunk.total_compressed_size, chunk.data_page_offset), offsets[-1])
            if values is None:
                return None
            tokens[name] = Ragged(values, offsets)
        return tokens, table

    def _table(self, file: pa.NativeFile, group: int, columns: list[str] | None = None) -> pa.Table:
        parquet = pq.ParquetFile(
            file,
            metadata=self.metadata,
            page_checksum_verification=True,
            pre_buffer=not files.is_local(self.folder.location),
        )
        table = parquet.read_row_group(group, columns, use_threads=False)
        if len(table) != self.metadata.row_group(group).num_rows:
            raise damaged(self.folder, self.shard, "has a row group that is cut short")
        return table.replace_schema_metadata()

    def _decoding(self, decode: Callable[[pa.NativeFile], T]) -> T:
        def attempt() -> T:
            with self.folder.open(self.shard.path) as file:
                return decode(file)

        try:
            return files.retrying(attempt)
        except (OSError, pa.ArrowException) as error:
            raise damaged(self.folder, self.shard, f"cannot be decoded ({str(error).splitlines()[0]})") from None
