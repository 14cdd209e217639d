"""The input divided into work items, as a function of the input and the config alone."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raypack import files
from raypack.config.schema import Config
from raypack.core import randomness
from raypack.core.ragged import BoolArray, Int64Array
from raypack.core.randomness import GOLDEN
from raypack.errors import ConfigError
from raypack.read.formats.base import CutPoints, RowGroupSize, format_named, format_of
from raypack.read.inputs import FileSet, InputFile, Inputs, InputSource, name_of
from raypack.read.limits import (
    MAX_CHUNKS,
    MAX_SMALL_CHUNKS,
    MIB,
    MIN_CHUNK_BYTES,
    PLACE_BITS,
    PLACE_MASK,
    SMALL_CHUNK_BYTES,
)
from raypack.read.reader import THREADS, FileReader

_SILVER = 0x6A09E667F3BCC909  # the fraction of the square root of 2, in 64 bits


MOST_FILES = 2000  # in one run: each costs a request, and a name that every later stage carries
_LEAST_MIB, _MOST_MIB = 8, 64
_LEAST_ROW_BYTES = 16  # a Parquet row stored in fewer points into a dictionary, and its true size is unknown


class SourcePass(NamedTuple):
    """One pass over a source: what all its work items share."""

    source: InputSource
    repeat: int
    first_slot: int
    share: float  # of the records that it takes
    sample_key: int
    skip_bad: bool
    chunk_bytes: int

    def sample(self, ids: Int64Array) -> BoolArray:
        return sampled((ids >> PLACE_BITS) - self.first_slot, ids & PLACE_MASK, self.share, self.sample_key)


class FileSpan(NamedTuple):
    """Consecutive file sets read whole, or a part of one file."""

    number: int  # of the first file set, within its source
    file_sets: Sequence[FileSet]
    stored_bytes: int
    streamed: bool
    part: range | None = None  # in the format's `part_unit`


class WorkItem(NamedTuple):
    """A work item: the files, or the part of a file, that one task cuts into chunks."""

    index: int  # type: ignore[assignment]
    reading: SourcePass
    extent: FileSpan

    @property
    def source(self) -> str:
        return self.reading.source.name

    @property
    def repeat(self) -> int:
        return self.reading.repeat

    @property
    def stored_bytes(self) -> int:
        return self.extent.stored_bytes

    @property
    def streamed(self) -> bool:
        """Whether its chunks are found only by reading. If not, it is one chunk and `cut` does no I/O."""
        return self.extent.streamed

    @property
    def files(self) -> list[InputFile]:
        return [file for file_set in self.extent.file_sets for file in file_set]

    @property
    def estimated_chunks(self) -> int:
        """Only an archive, or another file that cannot be cut, gives several chunks."""
        if not self.streamed:
            return 1
        return 1 + sum(file.estimated_bytes for file in self.files) // self.reading.chunk_bytes

    def describe(self) -> str:
        file_sets, part = self.extent.file_sets, self.extent.part
        words = name_of(file_sets[0])
        if len(file_sets) > 1:
            words += f" to {file_sets[-1][0].name} ({len(file_sets):,} files)"
        if part:
            words += f", {format_of(file_sets[0][0]).part_unit} {part.start:,} to {part.stop - 1:,}"
        return words + (f", pass {self.repeat + 1}" if self.repeat else "")


def chunk_bytes(config: Config, inputs: Inputs) -> int:
    """`chunk_mb`, or a size that grows with the cube root of input size times row length: 20 MiB for 1 GB at 2,048."""
    if config.chunk_mb != "auto":
        return max(round(config.chunk_mb * MIB), 1)
    length = max(field.length or config.layout.length for field in config.fields.values() if field.kind != "value")
    volume = inputs.estimated_bytes * length
    return MIB * next((size for size in range(_LEAST_MIB, _MOST_MIB) if size**3 * 256_000_000 >= volume), _MOST_MIB)


def check_chunk_bytes(config: Config, inputs: Inputs, size: int) -> None:
    most = MAX_CHUNKS if size >= SMALL_CHUNK_BYTES else MAX_SMALL_CHUNKS
    if config.chunk_mb != "auto" and (size < MIN_CHUNK_BYTES or inputs.estimated_bytes > most * size):
        raise ConfigError(
            f"chunk_mb is in MiB, so {config.chunk_mb:.3g} would make about {inputs.estimated_bytes // size:,} chunks "
            f"of {size:,} B. The limit is {most:,} of at least {MIN_CHUNK_BYTES} B. Raise it, or set it to auto."
        )


def most_bytes(chunk_bytes: int) -> int:
    """How large a chunk may grow to save a small one beside it."""
    return chunk_bytes * 4 // 3


Look = Callable[[InputFile, InputSource], CutPoints]


def look_into(file: InputFile, source: InputSource) -> CutPoints:
    with FileReader(file) as reader:
        return format_of(file).cut_points(reader, source)


def plan_work(config: Config, inputs: Inputs, chunk_bytes: int, look: Look = look_into) -> list[WorkItem]:
    """Work items in input order. Only files that are too large for a chunk are opened, by `look`."""
    work: list[WorkItem] = []
    slot = inputs.first_slot
    for source in inputs.sources:
        settings, file_sets = config.sources[source.name], inputs.file_sets[source.name]
        sizes = [
            file_set[0].estimated_bytes if len(file_set) == 1 else sum(file.estimated_bytes for file in file_set)
            for file_set in file_sets
        ]
        large = {number: file_sets[number][0] for number, size in enumerate(sizes) if size > chunk_bytes}
        extents = list(_extents(file_sets, sizes, _cut_points(large, source, chunk_bytes, look), chunk_bytes))
        key = randomness.key("repeat", config.seed, source.name)
        skip_bad = settings.on_bad_record == "skip"
        for repeat in range(source.passes):
            share = min(source.repeat - repeat, 1.0)
            reading = SourcePass(source, repeat, slot, share, key, skip_bad, chunk_bytes)
            work += [WorkItem(index, reading, extent) for index, extent in enumerate(extents, len(work))]
            slot += inputs.slots(source)
    return work


def _cut_points(
    candidates: dict[int, InputFile], source: InputSource, chunk_bytes: int, look: Look
) -> dict[int, CutPoints]:
    most = most_bytes(chunk_bytes)
    large = {
        number: file
        for number, file in candidates.items()
        if file.estimated_bytes > most and not file.compression and format_of(file).cuttable
    }
    if all(files.is_local(file.location) for file in large.values()):
        return {number: look(file, source) for number, file in large.items()}
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(large, pool.map(lambda file: look(file, source), large.values()), strict=True))


def _extents(
    file_sets: list[FileSet], sizes: list[int], cut_points: dict[int, CutPoints], chunk_bytes: int
) -> Iterator[FileSpan]:
    most = most_bytes(chunk_bytes)
    for run in _runs(sizes, chunk_bytes):
        members = file_sets[run.start : run.stop]
        points = cut_points.get(run.start)
        if points is True:
            yield from _byte_ranges(run.start, members[0], chunk_bytes)
        elif points:
            yield from _row_group_runs(run.start, members[0], points, chunk_bytes)
        else:
            stored = [file for file_set in members for file in file_set]
            # What a packed file expands to is unknown until it is read.
            kinds = {(file.format, file.compression) for file in stored}
            packed = any(compression or format_named(name).self_contained for name, compression in kinds)
            streamed = packed or (sizes[run.start] > most and format_of(stored[0]).divisible)
            yield FileSpan(run.start, members, sum(file.size for file in stored), streamed)


def _runs(sizes: Sequence[int], chunk_bytes: int) -> Iterator[range]:
    """Neighbours that fill about one chunk. One that is too large stands alone.

    >>> list(_runs([4, 4, 4, 4, 30, 1], 10))
    [range(0, 3), range(3, 4), range(4, 5), range(5, 6)]
    """
    most = most_bytes(chunk_bytes)
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and (total >= chunk_bytes or total + size > most or index - start == MOST_FILES):
            yield range(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield range(start, len(sizes))


def _byte_ranges(number: int, file_set: FileSet, chunk_bytes: int) -> Iterator[FileSpan]:
    size = file_set[0].size
    count = max((size + chunk_bytes // 2) // chunk_bytes, 2)
    for start, end in pairwise(size * index // count for index in range(count + 1)):
        yield FileSpan(number, (file_set,), end - start, False, range(start, end))


def _row_group_runs(number: int, file_set: FileSet, groups: list[RowGroupSize], chunk_bytes: int) -> Iterator[FileSpan]:
    sizes = [max(row_group.bytes, 1) for row_group in groups]
    total, done = sum(sizes), 0
    for run in _runs(sizes, chunk_bytes):
        size = sum(sizes[run.start : run.stop])
        known = all(groups[index].bytes >= _LEAST_ROW_BYTES * groups[index].rows for index in run)
        stored_bytes = file_set[0].size * (done + size) // total - file_set[0].size * done // total
        yield FileSpan(number, (file_set,), stored_bytes, size > most_bytes(chunk_bytes) or not known, run)
        done += size


def sampled(file_numbers: Int64Array, places: Int64Array, share: float, key: int) -> BoolArray:
    """Low-discrepancy (golden ratio) sampling, so that any stretch of records gives nearly its share.

    >>> np.flatnonzero(sampled(np.zeros(10, int), np.arange(10), share=0.3, key=0)).tolist()
    [0, 2, 5]
    """
    if share == 1:
        return np.ones(len(places), bool)
    draws = places.astype(np.uint64) * np.uint64(GOLDEN) + file_numbers.astype(np.uint64) * np.uint64(_SILVER)
    return draws + np.uint64(key) < np.uint64(int(share * 2**64))
