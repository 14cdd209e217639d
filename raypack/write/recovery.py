"""Mending a damaged manifest. Nothing in it can be trusted, so the shards themselves have to show whose they are."""

import pyarrow as pa
import pyarrow.parquet as pq

from raypack.core.checksums import table_checksum
from raypack.errors import DatasetError
from raypack.store.folder import Folder
from raypack.store.legacy.format_1 import COUNTS_KEY
from raypack.store.manifest import MANIFEST
from raypack.store.shard import NAME, Shard, fault


class Recovery:
    """Compares the shards that a job makes, without writing them, with those in a folder whose manifest is damaged."""

    def __init__(self, folder: Folder, names: list[str]) -> None:
        self._folder, self._unseen = folder, set(filter(NAME.fullmatch, names))
        self._needs_proof = bool(self._unseen)

    def can_keep(self, made: Shard) -> bool:
        """Whether the folder holds this very shard. Raises if it holds other rows under its name."""
        if made.path not in self._unseen:
            return False
        self._unseen.remove(made.path)
        if fault(self._folder, made) is None:
            self._needs_proof = False
            return True
        data = pa.BufferReader(self._folder.read(made.path))
        try:
            file = pq.ParquetFile(data, page_checksum_verification=True)
            rows = file.read(use_threads=False)
        except (OSError, pa.ArrowException):
            return False  # it is damaged too
        # Format 1's order depends on its bytes, so its rows alone would not keep its Loader states valid.
        if table_checksum(rows) != made.rows_checksum or COUNTS_KEY in (file.metadata.metadata or {}):
            raise self._refusal(f"this job does not give the same {made.path}")
        self._needs_proof = False
        return False

    def finish(self) -> None:
        """Raises unless the folder's shards have turned out to be this job's."""
        if self._unseen:
            raise self._refusal(f"this job gives no {min(self._unseen)}")
        if self._needs_proof:
            raise self._refusal("no shard can be read to show that they are this job's")

    def _refusal(self, reason: str) -> DatasetError:
        return DatasetError(
            f"{self._folder.name(MANIFEST)} is damaged, and cannot be mended: {reason}. Run the job that wrote the "
            "dataset, or replace it with `raypack run --overwrite`."
        )
