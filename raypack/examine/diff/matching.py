"""Pairs the records of two datasets: by content first, and then by their places in the input."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raypack.core.ragged import BoolArray, Int64Array, positions
from raypack.read import Inputs
from raypack.read.limits import PLACE_BITS, PLACE_MASK

UNPAIRED = -1


class SlotFile(NamedTuple):
    """The input file that one slot of the example ids reads."""

    source: str
    path: str
    size: int
    passes: tuple[int, ...]  # which repeat it is, in each job that the records went through


@dataclass
class HashedRecords:
    """One dataset's records in input order."""

    ids: Int64Array
    hashes: np.ndarray
    shards: Int64Array
    inputs: Inputs

    @cached_property
    def slots(self) -> Int64Array:
        return self.ids >> PLACE_BITS

    @cached_property
    def files(self) -> dict[int, SlotFile]:
        return {slot: _file_of(self.inputs, slot) for slot in np.unique(self.slots).tolist()}


class Pairing:
    """The index of each record's partner in the other dataset, for both datasets."""

    def __init__(self, old: HashedRecords, new: HashedRecords) -> None:
        self._old, self._new = old, new
        self.partners = np.full(len(old.ids), UNPAIRED), np.full(len(new.ids), UNPAIRED)
        self._pair([old.hashes, old.ids], [new.hashes, new.ids])  # among copies, those that stayed where they were
        self._pair([old.hashes], [new.hashes])
        self.is_same: BoolArray = self.partners[0] != UNPAIRED  # of the old records
        # Both sides' files get the numbers of the new side's slots. An old file that has no partner gets its own.
        same_files = self._same_files()
        old_files = _mapped(old.slots, lambda slot: same_files.get(slot, -1 - slot))
        anchors = self._anchors(old_files)
        self._pair([old_files, old.ids & PLACE_MASK], [new.slots, new.ids & PLACE_MASK])
        # In a file whose lines have moved, a changed record still lies after the same unchanged one.
        edited = {now: now for before, now in same_files.items() if old.files[before].size != new.files[now].size}
        self._pair([old_files, anchors[0]], [_mapped(new.slots, lambda slot: edited.get(slot, 1 << 62)), anchors[1]])

    def _pair(self, old_keys: list[np.ndarray], new_keys: list[np.ndarray]) -> None:
        """Pairs the unpaired records that have the same keys: the first with the first, and so on."""
        old, new = (np.flatnonzero(partners == UNPAIRED) for partners in self.partners)
        keys = [np.r_[before[old], now[new]] for before, now in zip(old_keys, new_keys, strict=True)]
        order = np.lexsort(keys)  # it is stable, so of equal keys the old records come first
        is_first = np.ones(len(order), bool)
        is_first[1:] = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        starts = np.flatnonzero(is_first)
        olds = np.add.reduceat((order < len(old)).astype(np.int64), starts) if len(starts) else starts
        pairs = np.minimum(olds, np.diff(np.r_[starts, len(order)]) - olds)
        firsts = starts.repeat(pairs) + positions(pairs)
        before, now = old[order[firsts]], new[order[firsts + olds.repeat(pairs)] - len(old)]
        self.partners[0][before], self.partners[1][now] = now, before

    def _anchors(self, old_files: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Finds the last unchanged record before each record in its file, and gives that one's new index, or -1."""
        anchors = []
        for side, files in enumerate((old_files, self._new.slots)):
            partners = self.partners[side]
            last = np.maximum.accumulate(np.where(partners != UNPAIRED, np.arange(len(partners)), -1))
            anchors.append(np.where((last >= 0) & (files[last] == files), last if side else partners[last], -1))
        return anchors[0], anchors[1]

    def _same_files(self) -> dict[int, int]:
        """The new slot of each old one. A file may have been moved, or saved under another name."""
        old, new = self._old.files, self._new.files
        found: dict[int, int] = {}

        def pair_by(key: Callable[[SlotFile], Hashable]) -> None:
            taken = set(found.values())
            left = {slot: key(file) for slot, file in old.items() if slot not in found}
            right = {slot: key(file) for slot, file in new.items() if slot not in taken}
            counts, slots = Counter([*left.values(), *right.values()]), {key: slot for slot, key in right.items()}
            found.update({slot: slots[key] for slot, key in left.items() if counts[key] == 2 and key in slots})

        pair_by(lambda file: (file.source, file.path, file.passes))
        pair_by(lambda file: (file.path, file.passes))
        pair_by(lambda file: (file.source, file.path.rpartition("/")[2], file.passes))
        shared = np.c_[self._old.slots[self.is_same], self._new.slots[self.partners[0][self.is_same]]]
        links, counts = np.unique(shared, axis=0, return_counts=True)
        taken = set(found.values())
        for before, now in links[np.argsort(-counts)].tolist():
            if before not in found and now not in taken:
                found[before] = now
                taken.add(now)
        if len({file.path for file in old.values()}) == len({file.path for file in new.values()}) == 1:
            pair_by(lambda file: file.passes)
        return found


def _mapped(slots: Int64Array, function: Callable[[int], int]) -> Int64Array:
    unique, owners = np.unique(slots, return_inverse=True)
    return np.array(list(map(function, unique.tolist())), np.int64)[owners]


def _file_of(inputs: Inputs, slot: int) -> SlotFile:
    if not (place := inputs.place_of(slot)):
        return SlotFile("", str(slot), 0, ())
    commit, source, first = place
    repeat, within = divmod(slot - first, commit.slots(source))
    if source.inherited:
        file = _file_of(source.inherited, within)
        return file._replace(passes=file.passes + ((repeat,) if repeat else ()))
    file_set = commit.file_sets[source.name][within]
    return SlotFile(source.name, file_set[0].path, sum(file.size for file in file_set), ((repeat,) if repeat else ()))
