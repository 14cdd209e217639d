"""Byte ranges of a plain file of lines, with places that need no count from the file's start.

A record's place is the start of the block in which its line starts, plus the earlier records of that block.
"""

import codecs
from collections.abc import Iterable, Iterator

import numpy as np

from raypack import files
from raypack.core.ragged import Int64Array
from raypack.read.formats.slices import TextBlock, scan_lines, slices
from raypack.read.limits import MIB
from raypack.read.reader import FileReader

BLOCK = MIB
STEP = MIB // 2  # parsed while it is still in the cache
# Past these offsets, counting lines would cost more than the chunk itself.
COUNT_LOCAL_BYTES = 1024 * MIB
COUNT_REMOTE_BYTES = 128 * MIB


def with_block_places(found: Iterable[TextBlock]) -> Iterator[tuple[TextBlock, Int64Array]]:
    """Each slice with its records' places. The first record must be the first of its block."""
    following = 0
    for text in found:
        blocks = (text.starts + text.offset) // BLOCK * BLOCK
        places = np.maximum(blocks, following) + np.arange(len(text)) - np.searchsorted(blocks, blocks)
        following = int(places[-1]) + 1
        yield text, places


def range_slices(reader: FileReader, start: int, end: int) -> Iterator[tuple[TextBlock, Int64Array]]:
    """The records whose lines start in the range. Line numbers count from the start of its first block."""
    reader.wanted_end = min(end + (1 << 16), reader.file.size)
    first = _first_line(reader, start // BLOCK * BLOCK, end)
    for text, places in with_block_places(slices(_lines_until(reader, first, end), scan_lines, STEP, first)):
        early = int(np.searchsorted(text.starts + text.offset, start))
        if early < len(text):
            yield text.part(early, len(text)) if early else text, places[early:]


def _first_line(reader: FileReader, start: int, end: int) -> int:
    if start == 0:
        return 3 if reader.at(0, 3) == codecs.BOM_UTF8 else 0
    for position in range(start - 1, end, 1 << 16):
        if (newline := reader.at(position, 1 << 16).find(b"\n")) >= 0:
            return position + newline + 1
    return end


def _lines_until(reader: FileReader, position: int, end: int) -> Iterator[bytes]:
    """Yields the bytes from a line's start to the end of the last line that starts before `end`."""
    if position >= end:
        return
    for start in range(position, end - 1, STEP):
        yield reader.at(start, min(STEP, end - 1 - start))
    position, size = end - 1, 1 << 14
    while block := reader.at(position, size):
        line, newline, _ = block.partition(b"\n")
        yield line + newline
        if newline:
            return
        position, size = position + len(block), min(2 * size, 8 * MIB)


def counted_lines(reader: FileReader, places: set[int]) -> dict[int, str]:
    """Each place in words: its line, counted from the file's start, or its byte where that is too far."""
    offsets = dict(_offsets(reader, places))
    limit = COUNT_LOCAL_BYTES if files.is_local(reader.file.location) else COUNT_REMOTE_BYTES
    reader.wanted_end = min(max(offsets.values(), default=0), limit)
    words, position, line = {}, 0, 1
    for place, offset in sorted(offsets.items()):
        if offset <= limit:
            for start in range(position, offset, MIB):
                line += reader.at(start, min(MIB, offset - start)).count(b"\n")
            position = offset
        words[place] = f"line {line}" if offset <= limit else f"byte {offset}"
    return words


def _offsets(reader: FileReader, places: set[int]) -> Iterator[tuple[int, int]]:
    for block in sorted({place // BLOCK * BLOCK for place in places}):
        for text, found in range_slices(reader, block, min(block + BLOCK, reader.file.size)):
            pairs = zip(found.tolist(), (text.starts + text.offset).tolist(), strict=True)
            yield from (pair for pair in pairs if pair[0] in places)
