"""The raw stream's order, whose rows are not known ahead.

The work items are dealt into *strands*, several for each source, which are read side by side. A strand's progress
through its stored bytes is a time from 0 to 1. Its chunks come a *window* at a time, whose units are shuffled and
spread evenly over the window's time. All strands' units are then merged by time, so strands end together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raypack.core import randomness
from raypack.read import WorkItem

WINDOW_CHUNKS = 8  # in memory at a time, for a single source
LEAST_CHUNKS, ALL_CHUNKS = 4, 16  # with several: for each source, and what they share by their sizes


class Strand(NamedTuple):
    """A sequence of work items that the raw stream reads in order, side by side with others."""

    work: list[WorkItem]
    window_chunks: int
    length: float  # see `length_of`


class ChunkPosition(NamedTuple):
    """A chunk within a strand."""

    item: int = 0
    chunk: int = 0
    done: float = 0.0  # of the strand's length, before it


def length_of(work: WorkItem, stored_bytes: int) -> float:
    """About how much text so many of a work item's stored bytes give, to compare an archive with a plain file."""
    file = work.extent.file_sets[0][0]
    return stored_bytes * work.reading.share * file.estimated_bytes / max(file.size, 1)


def strands_of(work: Sequence[WorkItem], seed: int, epoch: int, shuffle: bool, interleave: bool) -> list[Strand]:
    """Divides the work into strands. Without `interleave` there is one, in the order of the input."""
    if shuffle:
        work = [work[index] for index in randomness.permutation(randomness.key("work", seed, epoch), len(work))]
    if not (shuffle and interleave):
        return [_strand(list(work), WINDOW_CHUNKS)]
    by_source: dict[str, list[WorkItem]] = {item.source: [] for item in sorted(work, key=lambda item: item.index)}
    for item in work:
        by_source[item.source].append(item)
    lengths = [_strand(items, 0).length for items in by_source.values()]
    strands = []
    for items, length in zip(by_source.values(), lengths, strict=True):
        chunks = min(max(round(ALL_CHUNKS * length / max(sum(lengths), 1)), LEAST_CHUNKS), WINDOW_CHUNKS)
        # Plain files are cut into work items of one chunk, which are shuffled already.
        count = min(chunks, len(items)) if any(item.streamed for item in items) else 1
        strands += [_strand(items[number::count], chunks // count) for number in range(count)]
    return strands


def _strand(work: list[WorkItem], window_chunks: int) -> Strand:
    return Strand(work, window_chunks, sum(length_of(item, item.stored_bytes) for item in work))


def time_at(strand: Strand, mark: ChunkPosition) -> float:
    return mark.done / strand.length if strand.length else 0.0


def next_strand(strands: Sequence[Strand], marks: Sequence[ChunkPosition]) -> tuple[float, int | None]:
    """The time and the strand of the next window, or infinity and None after the last."""
    times = [(time_at(strand, mark), number) for number, (strand, mark) in enumerate(zip(strands, marks, strict=True))]
    return min((pair for pair in times if marks[pair[1]].item < len(strands[pair[1]].work)), default=(np.inf, None))


def unit_times(start: float, end: float, units: int) -> np.ndarray:
    """Evenly spread over a window's time.

    >>> unit_times(0.5, 1.0, 2).tolist()
    [0.625, 0.875]
    """
    return np.minimum(start + (end - start) * (np.arange(units) + 0.5) / max(units, 1), end)
