"""Reading a shard through pyarrow, as any other program would."""

import pyarrow as pa
import pyarrow.parquet as pq

from raypack import files
from raypack.core.ragged import offsets_of
from raypack.shards.folder import Folder
from raypack.shards.shard import Shard, checksum, damaged, fault_in


def read_footer(folder: Folder, shard: Shard, before: int = 0) -> pa.Buffer:
    """The index and the footer, which are checked, after so many of the bytes before them."""
    size = shard.footer_bytes + before
    data = pa.py_buffer(folder.read_ranges(shard.path, [(shard.bytes - size, size)])[0])
    if len(data) != size or checksum([data[before:]]) != shard.footer_checksum:
        raise damaged(folder, shard, "has a footer that does not match its checksum")
    return data


class ShardReader:
    """Reads row groups and checks what it reads: the footer against the manifest, each page against its CRC."""

    def __init__(self, folder: Folder, shard: Shard) -> None:
        self.folder, self.shard = folder, shard
        self.metadata = metadata = pq.read_metadata(pa.BufferReader(read_footer(folder, shard)))
        self.group_offsets = offsets_of(
            [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        )

    @property
    def schema(self) -> pa.Schema:
        return self.metadata.schema.to_arrow_schema().remove_metadata()

    def read(self, group: int | None = None, columns: list[str] | None = None) -> pa.Table:
        """One row group, or all."""
        groups = range(self.metadata.num_row_groups) if group is None else range(group, group + 1)

        def decode(file: pa.NativeFile) -> pa.Table:
            remote = not files.is_local(self.folder.location)
            try:
                parquet = pq.ParquetFile(
                    file, metadata=self.metadata, page_checksum_verification=True, pre_buffer=remote
                )
                return parquet.read_row_groups(groups, columns, use_threads=False)
            except (OSError, pa.ArrowException) as error:
                # Arrow raises the same class for a failed request as for a bad page.
                if isinstance(error, OSError) and (files.is_passing(error) or not fault_in(file, self.shard)):
                    raise
                raise damaged(self.folder, self.shard, f"cannot be decoded ({str(error).splitlines()[0]})") from None

        table = self.folder.reading(self.shard.path, decode)
        if len(table) != self.group_offsets[groups.stop] - self.group_offsets[groups.start]:
            raise damaged(self.folder, self.shard, "has a row group that is cut short")
        return table.replace_schema_metadata()
