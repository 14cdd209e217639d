"""`dedup` over a whole input, as a shuffle through files: no process holds more than a part of the hashes.

Each chunk writes its records' hashes, grouped by their first bits. One task then searches each part of the hashes,
and writes its duplicates' ids, grouped by chunk. The job's chunks read theirs from those files.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from raypack import files
from raypack.core.chunk import Key, Records
from raypack.core.ragged import Int64Array
from raypack.read.limits import PLACE_BITS
from raypack.select.duplicates import content_hashes, later_copies
from raypack.store.folder import Folder

GROUP_BITS = 12


@dataclass(frozen=True)
class Scratch:
    """Files of rows of int64 in numbered groups, of which any stretch can be read alone."""

    folder: Folder
    prefix: str

    def write(self, name: Any, rows: npt.NDArray[np.int64], groups: Int64Array, count: int) -> None:
        order = np.argsort(groups, kind="stable")
        offsets = 8 * (count + 1 + rows.shape[1] * np.searchsorted(groups[order], np.arange(count + 1)))
        self.folder.write(f"{self.prefix}{name}", np.concatenate([offsets, rows[order].ravel()], dtype="<i8").tobytes())

    def read(self, names: Sequence[Any], groups: range) -> list[Int64Array]:
        def part(name: Any) -> Int64Array:
            offsets = np.frombuffer(
                self.folder.read(f"{self.prefix}{name}", 8 * groups.start, 8 * len(groups) + 8), "<i8"
            )
            start, stop = int(offsets[0]), int(offsets[-1])
            return np.frombuffer(
                self.folder.read(f"{self.prefix}{name}", start, stop - start) if stop > start else b"", "<i8"
            )

        return list(files.side_by_side(self.folder.location, part, names))


def _name(key: Key) -> str:
    return f"chunk-{key[0]}-{key[1]}"


def write_hashes(records: Records, scratch: Scratch) -> list[tuple[Key, int]]:
    hashes = content_hashes(records)
    groups = (hashes[:, 0] >> np.uint64(64 - GROUP_BITS)).astype(np.int64)
    scratch.write(_name(records.origin.key), np.c_[hashes.view(np.int64), records.ids], groups, 2**GROUP_BITS)
    return [(records.origin.key, len(records.ids))]


def search_part(groups: range, scratch: Scratch, chunks: list[Key]) -> list[tuple[int, int]]:
    """Gives the part's first group, and how many duplicates it has."""
    parts = [part.reshape(-1, 3) for part in scratch.read(list(map(_name, chunks)), groups)]
    rows, owners = np.concatenate(parts), np.arange(len(chunks)).repeat(list(map(len, parts)))
    later = later_copies(rows[:, :2].view(np.uint64), rows[:, 2])
    scratch.write(f"part-{groups.start}", rows[later, 2:], owners[later], len(chunks))
    return [(groups.start, int(later.sum()))]


@dataclass(frozen=True)
class Duplicates:
    """The result of the search. Repeats of a source lose the records that its first pass does."""

    scratch: Scratch
    parts: list[int]  # those that have any
    first_chunks: list[int]  # for each work item: the number, among all that were searched, of its first pass's chunk 0
    moves: list[int]  # and how many slots on from that pass it is

    def ids_in(self, key: Key) -> Int64Array:
        number = self.first_chunks[key[0]] + key[1]
        found = self.scratch.read([f"part-{part}" for part in self.parts], range(number, number + 1))
        return np.concatenate([np.zeros(0, np.int64), *found]) + (self.moves[key[0]] << PLACE_BITS)


def without_duplicates(records: Records, known: Duplicates | None) -> Records:
    """Without a search, a chunk's records are compared only with each other, which is exact for the first."""
    later = (
        np.isin(records.ids, known.ids_in(records.origin.key))
        if known
        else later_copies(content_hashes(records), records.ids)
    )
    records.origin.drop("duplicate", records.ids[later], map(records.excerpt, np.flatnonzero(later).tolist()))
    return records.take(np.flatnonzero(~later)) if later.any() else records
