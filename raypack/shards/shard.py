"""One Parquet shard's entry in the manifest, and the checks of its bytes."""

import re
from array import array
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from raypack import files
from raypack.core.chunk import Origin
from raypack.errors import DatasetError
from raypack.shards.folder import Folder, MissingFileError

# With a split's name in theirs, `datasets` takes a folder's shards and leaves its other files.
NAME = re.compile(r"part-(\d{8})-(\d{6})(-[0-9a-f]{12})?-(train|validation)\.parquet")
THREADS = 8
_READ_BYTES = 2**23


@dataclass(frozen=True, slots=True)
class Shard:
    """A shard's entry in the manifest."""

    path: str
    rows: int
    bytes: int
    checksum: str
    units: int
    footer_bytes: int  # at the file's end: the index and Parquet's footer
    footer_checksum: str
    # An older shard may lack the last three, and only such a shard has the first. `upgrade/readers.py` tells by them.
    units_per_group: int | None = None
    tokens: int | None = None
    rows_checksum: str | None = None  # of the values, however they are encoded
    segment_bytes: int | None = None  # just before the index: the columns that are not by token

    @property
    def key(self) -> tuple[int, int]:
        return key_of(self.path)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class Shards(Sequence[Shard]):
    """Entries packed into one buffer. As objects, those of a large dataset would take three times the memory."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self._packed, self._offsets = bytearray(), array("q", [0])
        for shard in shards:
            msgspec.msgpack.Encoder().encode_into(_VALUES(shard), self._packed, -1)
            self._offsets.append(len(self._packed))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index]
        if isinstance(number, range):
            return Shards(map(self.__getitem__, number))
        return Shard(*msgspec.msgpack.decode(self._packed[self._offsets[number] : self._offsets[number + 1]]))


_VALUES = attrgetter(*(entry.name for entry in fields(Shard)))


def shard_name(origin: Origin, checksum: str) -> str:
    """The name has a part of the checksum, so that it never stands for other bytes, even after an overwrite."""
    work, chunk = origin.key
    return f"part-{work:08}-{chunk:06}-{checksum[-12:]}-{'validation' if origin.held_out else 'train'}.parquet"


def key_of(name: str) -> tuple[int, int]:
    """The chunk whose rows a shard of this name holds."""
    match = NAME.fullmatch(name)
    assert match, name
    return int(match[1]), int(match[2])


def checksum(parts: Iterable[Any]) -> str:
    """A checksum of some bytes, however they are divided."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return f"xxh3_128:{digest.hexdigest()}"


def size_fault(shard: Shard, size: int | None) -> str | None:
    if size is None:
        return "is missing"
    return None if size == shard.bytes else f"has {size:,} bytes where {shard.bytes:,} were written"


def fault(folder: Folder, shard: Shard) -> str | None:
    """What is wrong with a shard's bytes, if anything."""
    try:
        return folder.reading_once(shard.path, lambda file: fault_in(file, shard))
    except MissingFileError:
        return size_fault(shard, None)


def find_faults(folder: Folder, shards: Sequence[Shard]) -> list[str | None]:
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(partial(fault, folder), shards))


def fault_in(file: pa.NativeFile, shard: Shard) -> str | None:
    if wrong := size_fault(shard, file.size()):
        return wrong
    parts = (files.read_range(file, start, _READ_BYTES) for start in range(0, shard.bytes, _READ_BYTES))
    return None if checksum(parts) == shard.checksum else "does not match its checksum"


class DamagedShardError(DatasetError):
    """A shard is not what the manifest says."""


def damaged(folder: Folder, shard: Shard, fault: str) -> DatasetError:
    return DamagedShardError(f"The shard {folder.name(shard.path)} {fault}. Run its job again to repair it.")
