"""Line-aligned files, one a column. Blank lines are records here: passing one over would shift a column."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain

from raypack.errors import InputError
from raypack.read.formats.base import ReadRequest
from raypack.read.formats.encoding import open_lines
from raypack.read.formats.plain_text import PlainTextFormat, line_column
from raypack.read.formats.slices import TextBlock, scan_all_lines, slices
from raypack.read.formats.text_base import BY_LINE, TextContent, TextFragment, text_fragment
from raypack.read.inputs import FileSet, InputFile
from raypack.read.reader import FileReader


class AlignedFormat(PlainTextFormat):
    """Line n of each file of a set makes record n."""

    self_contained = True
    wording = BY_LINE
    column = staticmethod(line_column)

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[TextFragment]:
        for texts, done in _aligned_slices(reader, request.file_set, request.source.encoding, request.step):
            yield text_fragment(texts[0].lines - 1, TextContent(texts), BY_LINE, done)


def _aligned_slices(
    first: FileReader, file_set: FileSet, encoding: str, step: int
) -> Iterator[tuple[tuple[TextBlock, ...], float]]:
    """Slices of the same lines from each file, and the share of the first file that is then read."""
    with ExitStack() as stack:
        readers = [first, *(stack.enter_context(FileReader(file)) for file in file_set[1:])]
        texts = [open_lines(reader, encoding) for reader in readers]
        streams = [slices(text.blocks, scan_all_lines, max(step // len(file_set), 1)) for text in texts]
        current = [next(stream, None) for stream in streams]
        done = 0
        while len(ready := [text for text in current if text is not None]) == len(file_set):
            lines = min(map(len, ready))
            parts = tuple(text.part(0, lines) for text in ready)
            yield parts, texts[0].progress.share_before(parts[0].end)
            if any(text.is_end for text in ready):
                return
            done += lines
            current = [
                text.part(lines, len(text)) if len(text) > lines else next(stream, None)
                for text, stream in zip(ready, streams, strict=True)
            ]
        if ready:
            counts = [done + _count_rest(*rest) for rest in zip(file_set, current, streams, strict=True)]
            sizes = ", but ".join(f"{file.name} has {count:,}" for file, count in zip(file_set, counts, strict=True))
            raise InputError(f"Aligned files must have the same number of lines: {sizes}.")


def _count_rest(file: InputFile, current: TextBlock | None, stream: Iterator[TextBlock]) -> int:
    count = 0
    for text in chain([current] if current else [], stream):
        if text.is_end:  # the cause of the unequal counts
            raise InputError(f"{file.name}, line {text.lines[0]}: {text.fault}")
        count += len(text)
    return count
