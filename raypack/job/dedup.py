"""`dedup` over a whole input, as a shuffle through files: no process holds more than a part of the hashes.

Each chunk writes its records' hashes, grouped by their first bits. One task then searches each part of the hashes,
and writes its duplicates' ids, grouped by chunk. The job's chunks read theirs from those files.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from raypack import files
from raypack.core.chunk import Key, Records
from raypack.core.ragged import BoolArray, Int64Array
from raypack.job.rereading import require_same_reading
from raypack.read.fan_out import stable_ids
from raypack.read.limits import PLACE_BITS
from raypack.select.checksums import of_input
from raypack.select.duplicates import Hashes, copies
from raypack.shards.folder import Folder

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


def write_hashes(records: Records, hashes: Hashes, scratch: Scratch) -> None:
    rows = np.c_[hashes.view(np.int64), stable_ids(records.ids)]
    scratch.write(_name(records.origin.key), rows, _groups(hashes), 2**GROUP_BITS)


def _groups(hashes: Hashes) -> Int64Array:
    return (hashes[:, 0] >> np.uint64(64 - GROUP_BITS)).astype(np.int64)


class SearchCounts(NamedTuple):
    """How many records the search of one part has found."""

    part: int  # its first group
    copies: int
    near_copies: int


def search_part(groups: range, scratch: Scratch, chunks: Sequence[Key], earlier: Sequence[str]) -> list[SearchCounts]:
    """Writes the ids of the part's copies, and the complements of its near copies' ids.

    It also writes the hashes of the records that stay, which the dataset keeps. `earlier` names those of its commits.
    """
    parts = [part.reshape(-1, 3) for part in scratch.read(list(map(_name, chunks)), groups)]
    rows, owners = np.concatenate(parts), np.arange(len(chunks)).repeat(list(map(len, parts)))
    old = [part.reshape(-1, 2) for part in Scratch(scratch.folder, "").read(earlier, groups)]
    hashes = np.concatenate([*old, rows[:, :2]]).view(np.uint64)  # equal hashes are in input order
    later, near = (marks[len(hashes) - len(rows) :] for marks in copies(hashes))
    kept = rows[~later, :2]
    scratch.write(f"kept-{groups.start}", kept, _groups(kept.view(np.uint64)), 2**GROUP_BITS)
    ids = np.where(near, ~rows[:, 2], rows[:, 2])[later | near]
    scratch.write(f"part-{groups.start}", ids[:, None], owners[later | near], len(chunks))
    return [SearchCounts(groups.start, int(later.sum()), int(near.sum()))]


class Copies(NamedTuple):
    """A chunk's records that repeat an earlier one, and those that share only the first half of another's hash."""

    later: Int64Array
    near: Int64Array

    @property
    def checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(np.sort(self.later).tobytes())


@dataclass(frozen=True)
class Duplicates:
    """The result of the search. Repeats of a source lose the records that its first pass does."""

    scratch: Scratch
    parts: list[int]  # those that have any
    first_chunks: list[int]  # for each work item: the number, among all that were searched, of its first pass's chunk 0
    moves: list[int]  # and how many slots on from that pass it is
    checksums: Sequence[str]  # of the chunks as they were read for the search
    all_parts: Sequence[int] = ()

    def found_in(self, key: Key) -> Copies:
        number, move = self.first_chunks[key[0]] + key[1], self.moves[key[0]] << PLACE_BITS
        parts = self.scratch.read([f"part-{part}" for part in self.parts], range(number, number + 1))
        ids = np.concatenate([np.zeros(0, np.int64), *parts])
        return Copies(ids[ids >= 0] + move, ~ids[ids < 0] + move)

    def among(self, records: Records) -> tuple[BoolArray, BoolArray]:
        """Marks a chunk's copies and near copies. Fails unless its records are those that were searched."""
        origin, ids = records.origin, stable_ids(records.ids)
        number = self.first_chunks[origin.key[0]] + origin.key[1]
        searched = self.checksums[number] if number < len(self.checksums) else ""
        # A later pass may be a sample, of which a map's results have another checksum.
        require_same_reading(origin, of_input(searched) if origin.repeat else searched, "for dedup")
        found = self.found_in(origin.key)
        origin.duplicates_checksum = found.checksum
        return np.isin(ids, found.later), np.isin(ids, found.near)
