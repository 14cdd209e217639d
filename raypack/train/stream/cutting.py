"""The raw stream's first stage: the strands' chunks, a window at a time, in the order in which they are needed."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from raypack.core.chunk import ChunkSet
from raypack.errors import InputError
from raypack.job.stages import Task, cut_chunks
from raypack.order.interleaving import ChunkPosition, Strand, length_of, next_strand
from raypack.read import Chunk

Marks = tuple[ChunkPosition, ...]  # for each strand


class StreamTask(NamedTuple):
    """The input of the raw stream's first stage."""

    strands: list[Strand]
    marks: Marks  # where each starts


def cut_windows(task: StreamTask) -> Iterator[Chunk]:
    """A window's last chunk has a note: the marks after that window."""
    marks = list(task.marks)
    streams = [_chunks(strand, mark) for strand, mark in zip(task.strands, marks, strict=True)]
    while (number := next_strand(task.strands, marks)[1]) is not None:
        strand = task.strands[number]
        for count, (chunk, after) in enumerate(islice(streams[number], strand.window_chunks), 1):
            marks[number] = after
            if count == strand.window_chunks or after.item == len(strand.work):
                chunk.origin.note = tuple(marks)
            yield chunk


def _chunks(strand: Strand, mark: ChunkPosition) -> Iterator[tuple[Chunk, ChunkPosition]]:
    """Each chunk from the mark on, with the mark of the next."""
    while mark.item < len(strand.work):
        work = strand.work[mark.item]
        for chunk in cut_chunks(Task(work, ChunkSet(start=mark.chunk))):
            done = mark.done + length_of(work, chunk.origin.stored_bytes)
            mark = (
                ChunkPosition(mark.item + 1, 0, done)
                if chunk.origin.last
                else ChunkPosition(mark.item, mark.chunk + 1, done)
            )
            yield chunk, mark
        if mark.chunk:
            raise InputError(f"Cannot resume: {work.describe()} now has fewer chunks than when the state was saved.")
