"""Finds the file and line of an example id."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raypack.config.formats import FORMATS
from raypack.core.chunk import Origin, Place
from raypack.core.ragged import Int64Array
from raypack.read.fan_out import HALF, record_ids
from raypack.read.formats.base import FileFormat, format_of, in_words
from raypack.read.inputs import FileSet, Inputs, InputSource, path_of
from raypack.read.limits import PLACE_BITS, PLACE_MASK


class LineMap(NamedTuple):
    """Line numbers by example id, kept only where they do not simply rise with it."""

    packed: bytes = b""

    @classmethod
    def of(cls, ids: Int64Array, lines: Int64Array) -> "LineMap":
        jumps = np.flatnonzero(np.diff(ids - lines, prepend=ids[:1] - lines[:1] - 1))
        return cls(zlib.compress(np.diff(np.stack([ids[jumps], lines[jumps]]), prepend=0).tobytes(), 1))

    def lines(self, ids: Int64Array) -> Int64Array:
        known, lines = np.frombuffer(zlib.decompress(self.packed), np.int64).reshape(2, -1).cumsum(axis=1)
        index = np.searchsorted(known, ids, side="right") - 1
        return lines[index] + ids - known[index]


@dataclass
class FileOrigin(Origin):
    """`read` fills in what `locate` needs."""

    slots: dict[int, tuple[str, str]] = field(default_factory=dict)  # the file's name, and its fragments' wording
    line_map: LineMap = field(default_factory=LineMap)
    cut_from: tuple[FileSet, InputSource] | None = None  # for a part of a file, whose format has to look places up
    inherited: tuple[Inputs, int] | None = None  # for a dataset's examples: its input, and the slot where that starts

    def locate(self, example_ids: Sequence[int]) -> list[Place]:
        ids = np.asarray(example_ids, np.int64)
        if not len(ids):
            return []
        if self.inherited:
            return locate(self.inherited[0], (ids - (self.inherited[1] << PLACE_BITS)).tolist())
        ids = record_ids(ids) if self.can_fan_out else ids
        if self.cut_from:
            name = path_of(self.cut_from[0])
            return [Place(name, words) for words in _look_up(*self.cut_from, (ids & PLACE_MASK).tolist())]
        places = []
        for example_id, line in zip(ids.tolist(), self.line_map.lines(ids).tolist(), strict=True):
            name, wording = self.slots[example_id >> PLACE_BITS]
            places.append(Place(name, in_words(wording, example_id & PLACE_MASK, line)))
        return places


def locate(inputs: Inputs | dict[str, Any], example_ids: Sequence[int]) -> list[Place]:
    """Finds where examples came from, given `Inputs.to_json()`.

    It is approximate where a file is gone or has changed size.
    """
    inputs = Inputs.from_json(inputs) if isinstance(inputs, dict) else inputs
    ids = [int(example_id) for example_id in example_ids]
    by_slot = defaultdict(list)
    for example_id in dict.fromkeys(ids):
        by_slot[example_id >> PLACE_BITS].append(example_id)
    found: dict[int, Place] = {}
    for slot, keys in by_slot.items():
        if not (owner := inputs.place_of(slot)):
            continue
        commit, source, first = owner
        within = (slot - first) % commit.slots(source)
        if source.inherited:
            inner_keys = [within << PLACE_BITS | key & PLACE_MASK for key in keys]
            found |= zip(keys, locate(source.inherited, inner_keys), strict=True)
            continue
        file_set, places = commit.file_sets[source.name][within], np.array(keys, np.int64) & PLACE_MASK
        words = _look_up(file_set, source, (record_ids(places) if file_set[0].size < HALF else places).tolist())
        found |= {key: Place(path_of(file_set), place) for key, place in zip(keys, words, strict=True)}
    return [found.get(example_id) or Place("the dataset", f"example {example_id}") for example_id in ids]


def _look_up(file_set: FileSet, source: InputSource, places: list[int]) -> list[str]:
    # A dataset of a later release may be from a format that this one lacks.
    format = format_of(file_set[0]) if file_set[0].format in FORMATS else FileFormat()
    return format.locate(file_set, source, places)
