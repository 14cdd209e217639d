"""What a worker leaves in an unfinished folder: a shard, then a receipt that says the chunk is done."""

import time
from dataclasses import asdict, dataclass
from typing import Any, Self

from raypack.core.account import Counts
from raypack.core.chunk import BadRecord, RowTable
from raypack.core.field import Shape
from raypack.errors import ClusterError, DatasetError
from raypack.store.folder import Folder
from raypack.store.manifest import CLAIM
from raypack.store.shard import Shard, write_shard

PROGRESS = "_progress"
MOST_TRIES = 4


@dataclass
class Receipt:
    key: tuple[int, int]
    last: bool
    source: str
    held_out: bool
    stored_bytes: int
    counts: Counts
    bad: list[BadRecord]
    seconds: dict[str, float]
    shard: Shard | None  # none where the chunk gave no rows

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"counts": self.counts.to_json(), "shard": self.shard and asdict(self.shard)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "key": tuple(data["key"]),
            "counts": Counts.from_json(data["counts"]),
            "bad": [BadRecord(*record) for record in data["bad"]],
            "shard": data["shard"] and Shard(**data["shard"]),
        }
        return cls(**data | parts)


@dataclass(frozen=True)
class Permit:
    """One run's right to write in a folder. Workers get a copy."""

    folder: Folder
    run: str

    def check(self) -> None:
        claim = self.folder.read_json(CLAIM)
        if claim is None:
            raise ClusterError(
                f"A worker cannot see the output {self.folder}, or it was removed. On a cluster, output.path must be "
                "a URI or a folder that every node mounts."
            )
        if claim.get("run") != self.run:
            raise DatasetError(f"Another run has taken over {self.folder}. This one stopped, and the other goes on.")

    def begin(self, stage: str, key: tuple[int, int], label: str) -> None:
        """Count a try at a chunk. Ray repeats a task whose process died, but cannot say which chunk it held."""
        self.check()
        name = f"{PROGRESS}/{key[0]}-{key[1]}.{stage}.tries"
        before = self.folder.read_json(name) or {}
        tries = before["tries"] if before.get("run") == self.run else 0
        if tries >= MOST_TRIES:
            raise ClusterError(
                f"Chunk {key[0]}-{key[1]} ({label}) killed its worker {tries} times. If the node ran out of memory, "
                "lower chunk_mb. Finished chunks are kept."
            )
        self.folder.write_json(name, {"run": self.run, "tries": tries + 1})

    def write(self, rows: RowTable, shape: Shape) -> Receipt:
        self.check()
        origin, started = rows.origin, time.perf_counter()
        shard = write_shard(self.folder, rows, shape) if len(rows.table) else None
        seconds = origin.seconds | {"write": time.perf_counter() - started}
        receipt = Receipt(
            origin.key,
            origin.last,
            origin.source,
            origin.held_out,
            origin.stored_bytes,
            origin.counts,
            origin.bad,
            seconds,
            shard,
        )
        self.folder.write_json(f"{PROGRESS}/{origin.key[0]}-{origin.key[1]}.json", receipt.to_json())
        return receipt


def read_receipt(folder: Folder, name: str) -> Receipt | None:
    """None for a receipt that a crash left unreadable; its chunk is then done again."""
    try:
        return Receipt.from_json(folder.read_json(name) or {})
    except (KeyError, TypeError):
        return None
