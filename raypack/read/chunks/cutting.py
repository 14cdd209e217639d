"""Cuts a work item into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass

from raypack.core.ragged import offsets_of
from raypack.read.chunks.fragments import fragments_of
from raypack.read.chunks.places import FileOrigin
from raypack.read.chunks.plan import FileSpan, SourcePass, WorkItem, most_bytes
from raypack.read.formats.base import Fragment
from raypack.read.limits import MIB


@dataclass
class Chunk:
    """The part of the input that passes the stages together, before it is parsed."""

    origin: FileOrigin
    reading: SourcePass
    content: FileSpan | list[Fragment]  # what `read` is to fetch for itself, or what `cut` found


def cut(work: WorkItem) -> Iterator[Chunk]:
    """Cuts a piece of work into at least one chunk, and always into the same ones."""
    reading, extent = work.reading, work.extent

    def origin(number: int, last: bool, stored_bytes: int) -> FileOrigin:
        place = (work.index, number), work.source, work.repeat, reading.skip_bad
        return FileOrigin(*place, label=work.describe(), last=last, stored_bytes=stored_bytes)

    if not work.streamed:
        yield Chunk(origin(0, True, work.stored_bytes), reading, extent)
        return
    sizes = [sum(file.size for file in file_set) for file_set in extent.file_sets]
    before, counted = offsets_of(sizes), 0
    for number, (fragments, last) in enumerate(_gathered(work)):
        reached = work.stored_bytes
        if not last:
            file_set = fragments[-1].number - extent.number
            done = (before[file_set] + fragments[-1].done * sizes[file_set]) / before[-1]
            reached = max(counted, min(round(done * reached), reached))
        share, counted = reached - counted, reached
        yield Chunk(origin(number, last, share), reading, fragments)


def _gathered(work: WorkItem) -> Iterator[tuple[list[Fragment], bool]]:
    size = work.reading.chunk_bytes
    full: list[Fragment] = []
    extra: list[Fragment] = []  # what follows a full chunk; it joins that chunk if the input ends soon
    full_bytes = extra_bytes = 0
    for fragment in fragments_of(work.extent, work.reading.source, min(max(size // 4, 1), MIB)):
        if full_bytes < size:
            full.append(fragment)
            full_bytes += fragment.size
        else:
            extra.append(fragment)
            extra_bytes += fragment.size
        if fragment.has_fault and not work.reading.skip_bad:
            break  # the job stops at this chunk, and the rest of a huge line would take long to pass
        if extra and full_bytes + extra_bytes > most_bytes(size):
            yield full, False
            full, full_bytes, extra, extra_bytes = extra, extra_bytes, [], 0
    yield full + extra, True
