"""A work item as chunks."""

from collections.abc import Iterator
from dataclasses import dataclass

from raypack.read.limits import MIB
from raypack.read.pieces import Piece, pieces_of
from raypack.read.places import FileOrigin
from raypack.read.plan import Pass, Span, Work, most_bytes


@dataclass
class Chunk:
    origin: FileOrigin
    reading: Pass
    content: Span | list[Piece]  # what `read` is to fetch for itself, or what `cut` found
    last: bool
    stored_bytes: int


def cut(work: Work) -> Iterator[Chunk]:
    """At least one chunk, and always the same ones."""
    reading, span = work.reading, work.span

    def origin(number: int) -> FileOrigin:
        return FileOrigin((work.index, number), work.source, work.repeat, reading.skip_bad)

    if not work.streamed:
        yield Chunk(origin(0), reading, span, True, work.stored_bytes)
        return
    stored = [file for group in span.groups for file in group]
    ratio = sum(file.size for file in stored) / max(sum(file.estimated_bytes for file in stored), 1)
    left = work.stored_bytes
    for number, (pieces, last) in enumerate(_gathered(work)):
        share = left if last else min(round(sum(piece.size for piece in pieces) * ratio), left)
        left -= share
        yield Chunk(origin(number), reading, pieces, last, share)


def _gathered(work: Work) -> Iterator[tuple[list[Piece], bool]]:
    size = work.reading.chunk_bytes
    full: list[Piece] = []
    spare: list[Piece] = []  # what follows a full chunk; it joins that chunk if the input ends soon
    full_bytes = spare_bytes = 0
    for piece in pieces_of(work.span, work.reading.source, min(max(size // 4, 1), MIB)):
        if full_bytes < size:
            full.append(piece)
            full_bytes += piece.size
        else:
            spare.append(piece)
            spare_bytes += piece.size
        if piece.has_fault and not work.reading.skip_bad:
            break  # the job stops at this chunk, and the rest of a huge line would take long to pass
        if spare and full_bytes + spare_bytes > most_bytes(size):
            yield full, False
            full, full_bytes, spare, spare_bytes = spare, spare_bytes, [], 0
    yield full + spare, True
