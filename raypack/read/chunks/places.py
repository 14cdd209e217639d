"""From example ids back to files and lines."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raypack import files
from raypack.core.chunk import Origin, Place
from raypack.core.ragged import Int64Array
from raypack.errors import RaypackError
from raypack.read.chunks.fragments import PlaceKind, fragments_of
from raypack.read.chunks.plan import Extent, look_into
from raypack.read.chunks.ranges import BLOCK, range_slices
from raypack.read.inputs import LINE_FORMATS, TYPED_FORMATS, FileSet, InputFile, Inputs, InputSource
from raypack.read.limits import MIB, PLACE_BITS, PLACE_MASK
from raypack.read.reader import FileReader

# Past these offsets, counting lines would cost more than the chunk itself.
COUNT_LOCAL_BYTES = 1024 * MIB
COUNT_REMOTE_BYTES = 128 * MIB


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

    slots: dict[int, tuple[str, PlaceKind]] = field(default_factory=dict)  # the file's name, and how to put its places
    line_map: LineMap = field(default_factory=LineMap)
    cut_file: InputFile | None = None  # of which the chunk is a byte range
    inherited: tuple[Inputs, int] | None = None  # for a dataset's examples: its input, and the slot where that starts

    def locate(self, example_ids: Sequence[int]) -> list[Place]:
        ids = np.asarray(example_ids, np.int64)
        if not len(ids):
            return []
        if self.inherited:
            return locate(self.inherited[0], (ids - (self.inherited[1] << PLACE_BITS)).tolist())
        if self.cut_file:
            name = self.cut_file.name
            return [Place(name, words) for words in _block_words(self.cut_file, (ids & PLACE_MASK).tolist())]
        places = []
        for example_id, line in zip(ids.tolist(), self.line_map.lines(ids).tolist(), strict=True):
            name, unit = self.slots[example_id >> PLACE_BITS]
            places.append(Place(name, _words(unit, example_id & PLACE_MASK, line)))
        return places


def name_of(file_set: FileSet) -> str:
    return " + ".join(file.name for file in file_set)


def _words(unit: PlaceKind, place: int, line: int) -> str:
    if unit == "item":
        return f"line {line}, record {place + 1}"
    return {"row": f"row {place + 1}", "document": "the whole file"}.get(unit, f"line {line}")


def _roughly(file: InputFile, place: int) -> str:
    block, record = divmod(place, BLOCK)
    if block and file.format in LINE_FORMATS and not (file.compression or file.column):
        return f"near byte {block * BLOCK}" + (f", {record} records on" if record else "")
    return f"record {place + 1}"


def _block_words(file: InputFile, places: list[int]) -> list[str]:
    words: dict[int, str] = {}
    with suppress(RaypackError), FileReader(file) as reader:
        offsets = dict(_offsets(reader, set(places)))
        limit = COUNT_LOCAL_BYTES if files.is_local(file.location) else COUNT_REMOTE_BYTES
        reader.wanted_end = min(max(offsets.values(), default=0), limit)
        position, line = 0, 1
        for place, offset in sorted(offsets.items()):
            if offset <= limit:
                for start in range(position, offset, MIB):
                    line += reader.at(start, min(MIB, offset - start)).count(b"\n")
                position = offset
            words[place] = f"line {line}" if offset <= limit else f"byte {offset}"
    return [words.get(place) or _roughly(file, place) for place in places]


def _offsets(reader: FileReader, places: set[int]) -> Iterator[tuple[int, int]]:
    for block in sorted({place // BLOCK * BLOCK for place in places}):
        for text, found in range_slices(reader, block, min(block + BLOCK, reader.file.size)):
            pairs = zip(found.tolist(), (text.starts + text.offset).tolist(), strict=True)
            yield from (pair for pair in pairs if pair[0] in places)


def locate(inputs: Inputs | dict[str, Any], example_ids: Sequence[int]) -> list[Place]:
    """Where examples came from, given `Inputs.to_json()`. Approximate where a file is gone or has changed size."""
    inputs = Inputs.from_json(inputs) if isinstance(inputs, dict) else inputs
    ids = [int(example_id) for example_id in example_ids]
    by_slot = defaultdict(list)
    for example_id in dict.fromkeys(ids):
        by_slot[example_id >> PLACE_BITS].append(example_id)
    found: dict[int, Place] = {}
    first = 0
    for source in inputs.sources:
        file_sets, count = inputs.file_sets[source.name], inputs.slots(source)
        slots = range(first, first + count * source.passes)
        for slot in filter(slots.__contains__, by_slot):
            if source.inherited:
                theirs = [(slot - first) % count << PLACE_BITS | key & PLACE_MASK for key in by_slot[slot]]
                found |= zip(by_slot[slot], locate(source.inherited, theirs), strict=True)
                continue
            file_set = file_sets[(slot - first) % len(file_sets)]
            words = _look_up(file_set, source, [example_id & PLACE_MASK for example_id in by_slot[slot]])
            found |= {key: Place(name_of(file_set), place) for key, place in zip(by_slot[slot], words, strict=True)}
        first = slots.stop
    return [found.get(example_id) or Place("the dataset", f"example {example_id}") for example_id in ids]


def _look_up(file_set: FileSet, source: InputSource, places: list[int]) -> list[str]:
    file = file_set[0]
    if file.column or file.format in (*TYPED_FORMATS, "documents"):
        unit: PlaceKind = "line" if file.column else "document" if file.format == "documents" else "row"
        return [_words(unit, place, place + 1) for place in places]
    words, last = {}, max(places)
    with suppress(RaypackError):
        if file.format in LINE_FORMATS and look_into(file, source.encoding):
            return _block_words(file, places)
        for fragment in fragments_of(Extent(0, [file_set], file.size, True), source, MIB):
            here = np.isin(fragment.places, places)
            for place, line in zip(fragment.places[here].tolist(), fragment.texts[0].lines[here].tolist(), strict=True):
                words[place] = _words(fragment.unit, place, line)
            if last in words:
                break
    return [words.get(place) or _roughly(file, place) for place in places]
