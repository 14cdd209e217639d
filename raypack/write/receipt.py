"""What a worker leaves in an unfinished folder: a shard, then a receipt that says the chunk is done."""

import time
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raypack.core.account import Counts
from raypack.core.by_name import by_name
from raypack.core.chunk import BadRecord, Key, Notice, RowTable
from raypack.core.field import Shape
from raypack.core.values import VectorShapes
from raypack.errors import ClusterError, DatasetError
from raypack.files import TEMPORARY_PREFIX
from raypack.store.encoding import encode_shard
from raypack.store.folder import Folder
from raypack.store.legacy import format_1
from raypack.store.manifest import CLAIM
from raypack.store.shard import Shard

PROGRESS = "_progress"


@dataclass
class Receipt:
    """A worker's report of one finished chunk, which is also saved so that a rerun can keep it."""

    key: Key
    last: bool
    source: str
    held_out: bool
    stored_bytes: int
    counts: Counts
    bad: list[BadRecord]
    seconds: dict[str, float]
    shard: Shard | None  # none where the chunk gave no rows
    input_checksum: str | None = None  # format 1 has none
    notices: dict[str, Notice] = field(default_factory=dict)
    vector_shapes: dict[str, list[int] | None] | None = None  # as in VectorShapes; earlier releases kept none
    duplicates_checksum: str | None = None  # of the records that dedup dropped
    early: bool = False  # its shard still has a temporary name, and the receipt itself is not in the folder yet

    def to_json(self) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self).items() if name != "early"}
        return stored | {"counts": self.counts.to_json(), "shard": self.shard and self.shard.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "counts": Counts.from_json(data["counts"]),
            "bad": [BadRecord(*record) for record in data["bad"]],
            "notices": {kind: Notice(*notice) for kind, notice in data.get("notices", {}).items()},
            "shard": data["shard"] and by_name(Shard, data["shard"]),
        }
        return by_name(cls, data, **parts)


@dataclass(frozen=True)
class WritePermit:
    """One run's right to write in a folder. Workers get a copy."""

    folder: Folder
    run: str
    format_version: int
    early: bool = False  # it may be used before the folder is claimed

    @property
    def early_prefix(self) -> str:
        return f"{TEMPORARY_PREFIX}{self.run}-"

    def check(self) -> None:
        claim = self.folder.read_json(CLAIM)
        if claim is None:
            raise ClusterError(
                f"A worker cannot see the output {self.folder}, or it was removed. On a cluster, output.path must be "
                "a URI or a folder that every node mounts."
            )
        if claim.get("run") != self.run:
            raise DatasetError(f"Another run has taken over {self.folder}. This one stopped, and the other goes on.")

    def write(self, rows: RowTable, shape: Shape) -> Receipt:
        started = time.perf_counter()
        receipt, parts = encoded(rows, shape, self.format_version)
        if self.early:
            receipt.early = (self.folder.read_json(CLAIM) or {}).get("run") != self.run
        else:
            self.check()
        if receipt.shard:
            self.folder.write(self._early_name(receipt) if receipt.early else receipt.shard.path, *parts)
        receipt.seconds["write"] = time.perf_counter() - started
        return receipt if receipt.early else self._filed(receipt)

    def settle(self, receipt: Receipt) -> Receipt:
        """Once the folder is claimed, gives a shard that was written early its real name."""
        if not receipt.early:
            return receipt
        self.check()
        if receipt.shard:
            self.folder.move(self._early_name(receipt), receipt.shard.path)
        return self._filed(replace(receipt, early=False))

    def _early_name(self, receipt: Receipt) -> str:
        return f"{self.early_prefix}{receipt.key[0]}-{receipt.key[1]}"

    def _filed(self, receipt: Receipt) -> Receipt:
        self.folder.write_json(f"{PROGRESS}/{receipt.key[0]}-{receipt.key[1]}.json", receipt.to_json())
        return receipt


def encoded(rows: RowTable, shape: Shape, format_version: int) -> tuple[Receipt, list[Any]]:
    """A chunk's receipt and the parts of its shard, with nothing written."""
    origin = rows.origin
    encode = format_1.encode_shard if format_version == 1 else encode_shard
    shard, parts = encode(rows, shape) if len(rows.table) else (None, [])
    about = origin.key, origin.last, origin.source, origin.held_out, origin.stored_bytes, origin.counts, origin.bad
    vectors = VectorShapes.of(rows.table, shape)
    return Receipt(
        *about, dict(origin.seconds), shard, origin.checksum, origin.notices, vectors, origin.duplicates_checksum
    ), parts


def read_receipt(folder: Folder, name: str) -> Receipt | None:
    """None for a receipt that a crash left unreadable; its chunk is then done again."""
    try:
        return Receipt.from_json(folder.read_json(name) or {})
    except (KeyError, TypeError):
        return None
