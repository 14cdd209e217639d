"""A stream of text cut into slices of whole records, which are found but not yet parsed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from raypack.core.ragged import Int64Array
from raypack.read import limits
from raypack.read.formats.archives import Damaged

Bytes = npt.NDArray[np.uint8]
NEWLINE, RETURN = b"\n\r"


@dataclass(frozen=True)
class TextBlock:
    """A block of text with whole records.

    Record `i` is `data[starts[i]:ends[i]]`.
    """

    data: Bytes
    starts: Int64Array
    ends: Int64Array
    lines: Int64Array  # on which each record starts, from 1
    offset: int = 0  # of `data` in the stream
    fault: str | None = None  # the slice stands for one record that cannot be read, and this is why
    is_end: bool = False  # nothing after the fault can be read either

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def end(self) -> int:
        """The position in the stream at which `data` ends."""
        return self.offset + len(self.data)

    def part(self, first: int, stop: int) -> "TextBlock":
        starts, ends = self.starts[first:stop], self.ends[first:stop]
        low, high = (int(starts[0]), int(ends[-1])) if len(starts) else (0, 0)
        data, lines = self.data[low:high], self.lines[first:stop]
        return replace(self, data=data, starts=starts - low, ends=ends - low, lines=lines, offset=self.offset + low)

    def records(self) -> list[memoryview]:
        view = self.data.data
        return [view[start:end] for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True)]


class RecordBounds(NamedTuple):
    """The whole records at the start of some text."""

    starts: Int64Array
    ends: Int64Array
    lines: Int64Array  # newlines before each record
    used: int  # bytes that need not be seen again
    newlines: int  # in those bytes


Scanner = Callable[[bytes, bool], RecordBounds]  # takes the text, and whether the stream ends with it


def _newlines(text: bytes) -> Int64Array:
    """`bytes.find` is several times as fast as NumPy on long lines, and far slower on short ones."""
    found, position = [], -1
    while (position := text.find(b"\n", position + 1)) >= 0:
        found.append(position)
        if len(found) > 64 + position // 1024:
            return np.flatnonzero(np.frombuffer(text, np.uint8) == NEWLINE)
    return np.array(found, np.int64)


def scan_of(text: bytes, starts: list[int], ends: list[int], used: int) -> RecordBounds:
    newlines = _newlines(text[:used])
    first = np.array(starts, np.int64)
    return RecordBounds(first, np.array(ends, np.int64), np.searchsorted(newlines, first), used, len(newlines))


def scan_all_lines(text: bytes, final: bool) -> RecordBounds:
    r"""Every line, without its LF or CRLF. Nothing else ends a line.

    >>> scan = scan_all_lines(b"a\rb\r\n\nc", True)
    >>> scan.starts.tolist(), scan.ends.tolist()
    ([0, 5, 6], [3, 5, 7])
    """
    data = np.frombuffer(text, np.uint8)
    ends = _newlines(text)
    newlines = len(ends)
    used = int(ends[-1]) + 1 if newlines else 0
    if final and used < len(text):
        ends, used = np.append(ends, len(text)), len(text)
    starts = np.concatenate([[0], ends + 1])[:-1]
    ends = ends - ((ends > starts) & (data[ends - 1] == RETURN))
    return RecordBounds(starts, ends, np.arange(len(ends)), used, newlines)


def scan_lines(text: bytes, final: bool, blank: bytes = b" \t\r") -> RecordBounds:
    """The lines that hold more than `blank` characters."""
    scan = scan_all_lines(text, final)
    kept = np.flatnonzero(scan.ends > scan.starts)
    data = np.frombuffer(text, np.uint8)
    filled = np.ones(256, bool)
    filled[[*blank, NEWLINE]] = False
    if not (filled[data[scan.starts[kept]]] | filled[data[scan.ends[kept] - 1]]).all():
        kept = kept[np.logical_or.reduceat(filled[data[: scan.used]], scan.starts[kept])]
    return RecordBounds(scan.starts[kept], scan.ends[kept], kept, scan.used, scan.newlines)


class ExactReads:
    """Blocks of any size, handed out in exact sizes, so that no cut depends on how a library buffers."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")
        self.damage: str | None = None

    def extend(self, text: bytes, size: int) -> bytes:
        """The text and `size` more bytes, or fewer at the end."""
        parts: list[bytes | memoryview] = [text]
        try:
            while size > len(self._rest):
                parts.append(self._rest)
                size -= len(self._rest)
                self._rest = memoryview(b"")
                self._rest = memoryview(next(self._blocks))
        except StopIteration:
            pass
        except Damaged as damage:
            self.damage = str(damage)
        parts.append(self._rest[:size])
        self._rest = self._rest[size:]
        return b"".join(parts)


def slices(
    blocks: Iterator[bytes], scanner: Scanner, step: int, offset: int = 0, line: int = 1, by_line: bool = True
) -> Iterator[TextBlock]:
    """Slices of about `step` bytes. If `by_line`, reading goes on at the line after a record that is too large."""
    reads, text, limit = ExactReads(blocks), b"", limits.MAX_RECORD_BYTES
    while True:
        # Doubling keeps the time linear where one record spans many steps.
        wanted = min(len(text) + max(step, len(text)), limit + 1)
        text = reads.extend(text, wanted - len(text))
        ended = len(text) < wanted
        try:
            scan = scanner(text, ended and not reads.damage)
        except Damaged as damage:
            yield _fault(reads.damage or str(damage), offset, line, is_end=True)
            return
        if len(scan.starts):
            yield TextBlock(np.frombuffer(text, np.uint8, scan.used), scan.starts, scan.ends, scan.lines + line, offset)
        text, offset, line = text[scan.used :], offset + scan.used, line + scan.newlines
        if len(text) > limit:
            yield _fault(f"the record is over the limit of {limit / limits.MIB:g} MiB", offset, line, not by_line)
            if not by_line:
                return
            while text and b"\n" not in text:
                offset, text = offset + len(text), reads.extend(b"", limits.MIB)
            used = text.find(b"\n") + 1
            text, offset, line = text[used:], offset + used, line + 1
        elif ended and not scan.used:  # a scanner sees the very end once more, so that it can object to it
            if reads.damage:
                yield _fault(reads.damage, offset, line, is_end=True)
            return


def _fault(reason: str, offset: int, line: int, is_end: bool) -> TextBlock:
    zero = np.zeros(1, np.int64)
    reason += "; the rest of the file cannot be read" * is_end
    return TextBlock(np.zeros(0, np.uint8), zero, zero, zero + line, offset, reason, is_end)
