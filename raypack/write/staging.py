"""Staged work: what a run leaves in a folder before its commit.

A run first writes a *claim*, which names the job and the run. For each chunk, a worker then writes the shard and a
*receipt*, by which a rerun knows that the chunk is done. Where the folder holds a dataset, new shards wait in a
subfolder that Parquet readers pass over. Otherwise they get their final names at once, which saves an object store
from copying them all.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from raypack.core.account import Counts
from raypack.core.by_name import by_name
from raypack.core.chunk import BadRecord, Key, Notice, RowTable
from raypack.core.field import Shape
from raypack.core.ragged import Ragged
from raypack.core.values import VectorShapes
from raypack.errors import ClusterError, OutputError
from raypack.shards.encoding import encode_shard
from raypack.shards.folder import Folder
from raypack.shards.shard import THREADS, Shard, fault
from raypack.store.manifest import CLAIM, MANIFEST, PROGRESS, staged_name

STAGED_INPUTS = f"{PROGRESS}/inputs"  # the files that the staged chunks were read from
RECEIPTS_AT_ONCE = 4096


@dataclass
class Receipt:
    """A worker's report of one finished chunk."""

    key: Key
    last: bool  # of its work item
    source: str
    held_out: bool
    stored_bytes: int
    counts: Counts
    bad: list[BadRecord]
    seconds: dict[str, float]
    shard: Shard | None  # None where the chunk gave no rows
    input_checksum: str | None
    notices: dict[str, Notice]
    vector_shapes: dict[str, list[int] | None]  # as in VectorShapes
    duplicates_checksum: str | None  # of the records that dedup dropped
    largest_ids: dict[str, int]  # of the fields without a tokenizer, for which nothing else bounds the ids
    file_checksums: list[tuple[int, int]]  # as in Origin, and only in a source's first pass

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"counts": self.counts.to_json(), "shard": self.shard and self.shard.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "counts": Counts.from_json(data["counts"]),
            "bad": [BadRecord(*record) for record in data["bad"]],
            "notices": {kind: Notice(*notice) for kind, notice in data["notices"].items()},
            "shard": data["shard"] and by_name(Shard, data["shard"]),
        }
        return by_name(cls, data, **parts)


def receipt_name(key: Key) -> str:
    return f"{PROGRESS}/{key[0]}-{key[1]}.json"


def read_receipts(folder: Folder, names: Sequence[str]) -> Iterator[Receipt]:
    """Gives the receipts that can be read. They are too large to hold all at once."""
    for start in range(0, len(names), RECEIPTS_AT_ONCE):
        with ThreadPoolExecutor(THREADS) as pool:
            yield from filter(None, pool.map(partial(_read_receipt, folder), names[start : start + RECEIPTS_AT_ONCE]))


def _read_receipt(folder: Folder, name: str) -> Receipt | None:
    try:
        return Receipt.from_json(folder.read_json(name) or {})
    except (KeyError, TypeError):
        return None  # a crash cut it short, so its chunk is made again


def encode_chunk(rows: RowTable, shape: Shape) -> tuple[Receipt, list[Any]]:
    """Gives a chunk's receipt and the bytes of its shard, in parts. It writes nothing."""
    origin = rows.origin
    shard, parts = encode_shard(rows, shape) if len(rows.table) else (None, [])
    about = origin.key, origin.last, origin.source, origin.held_out, origin.stored_bytes, origin.counts, origin.bad
    vectors = VectorShapes.of(rows.table, shape)
    largest = {
        field.name: int(Ragged.from_arrow(rows.table[field.column("input_ids")]).values.max(initial=0))
        for field in shape.fields
        if shard and not field.tokenizer
    }
    found = origin.checksum, origin.notices, vectors, origin.duplicates_checksum, largest
    of_files = [] if origin.repeat else sorted(origin.file_checksums.items())
    return Receipt(*about, dict(origin.seconds), shard, *found, of_files), parts


@dataclass(frozen=True)
class WritePermit:
    """One run's right to write in a folder. Workers get a copy."""

    folder: Folder
    run: str
    beside_dataset: bool  # the folder holds a dataset, whose readers must not see the new shards yet
    appends: bool = False

    def check(self) -> None:
        claim = self.folder.read_json(CLAIM)
        if claim is None and self.appends and self.folder.read_json(MANIFEST):
            raise OutputError(f"Another run has finished in {self.folder}. Run this append again.", temporary=True)
        if claim is None:
            raise ClusterError(
                f"A worker cannot see the output {self.folder}, or it was removed. On a cluster, output.path must be "
                "a URI or a folder that every node mounts."
            )
        if claim.get("run") != self.run:
            raise OutputError(
                f"Another run has taken over {self.folder}. This one stopped, and the other goes on.",
                temporary=self.appends,
            )

    def write(self, rows: RowTable, shape: Shape, resumable: bool = True) -> Receipt:
        started = time.perf_counter()
        receipt, parts = encode_chunk(rows, shape)
        self.check()
        if receipt.shard and not self.beside_dataset:
            self.folder.write(receipt.shard.path, *parts)
        elif receipt.shard and fault(self.folder, receipt.shard):  # otherwise the dataset has this very shard
            self.folder.write(staged_name(receipt.shard.path), *parts)
        receipt.seconds["write"] = time.perf_counter() - started
        if resumable:
            self.folder.write_json(receipt_name(receipt.key), receipt.to_json())
        return receipt
