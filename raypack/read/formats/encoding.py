"""Any text file as a stream of UTF-8. Bytes that are invalid stay invalid, so that only their record is bad."""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from raypack.errors import InputError
from raypack.read.formats.archives import Damaged, unpacked
from raypack.read.reader import LFS_POINTER, FileReader

HEAD_BYTES = 1 << 16

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = {
    re.compile(rb"\x1f\x8b\x08"): "is a gzip archive. Add .gz to its name.",
    re.compile(rb"\x28\xb5\x2f\xfd"): "is a zstd archive. Add .zst to its name.",
    re.compile(rb"BZh\d1AY&SY"): "is a bz2 archive. Add .bz2 to its name.",
    re.compile(rb"\xfd7zXZ\0"): "is an xz archive. Add .xz to its name.",
    re.compile(rb"PK\x03\x04"): "is a zip archive or a spreadsheet. Unpack it, or save it as CSV.",
    re.compile(rb"(?s).{257}ustar(\x0000|  \0)"): "is a tar archive. Unpack it.",
    re.compile(rb"PAR1\x15"): "is a Parquet file. Set input.format: parquet.",
    LFS_POINTER: "is a Git LFS pointer. Fetch the data with `git lfs pull`.",
}

codecs.register_error("raypack.invalid", lambda error: ("\udcff", getattr(error, "end", 0)))


class FileProgress:
    """How far into the stored file a position in its text lies."""

    def __init__(self, reader: FileReader) -> None:
        self._reader = reader
        self._marks = deque([(0, 0)])  # after each block: the bytes of text so far, and the stored bytes read for them

    def noting(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._marks.append((self._marks[-1][0] + len(block), self._reader.tell()))
            yield block

    def share_before(self, position: int) -> float:
        """From 0 to 1. Positions must not fall from call to call."""
        while len(self._marks) > 2 and self._marks[1][0] <= position:
            self._marks.popleft()
        text, stored = zip(*islice(self._marks, 2), strict=True)
        return float(np.interp(position, text, stored)) / max(self._reader.file.size, 1)


class Utf8Stream(NamedTuple):
    """A file's text as blocks of UTF-8."""

    head: bytes  # the first HEAD_BYTES of `blocks`
    blocks: Iterator[bytes]
    offset: int | None  # where they start in the stored file, if they are its very bytes
    progress: FileProgress


def open_text(reader: FileReader, encoding: str) -> Utf8Stream:
    progress = FileProgress(reader)
    head, blocks = _peek(progress.noting(unpacked(reader)))
    for signature, problem in _NOT_TEXT.items():
        if signature.match(head):
            raise InputError(f"{reader.file.name} {problem}")
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    if mark:
        encoding = _MARKS[mark]
        blocks = chain([next(blocks)[len(mark) :]], blocks)
    elif encoding == "auto":
        encoding = "utf-8"
        if wide := _unmarked_utf16(head):
            raise InputError(
                f"{reader.file.name} looks like UTF-16 without a byte-order mark. Set input.encoding: {wide}."
            )
    encoding = codecs.lookup(encoding).name
    if encoding in ("utf-8", "utf-8-sig"):
        return Utf8Stream(head[len(mark) :], blocks, None if reader.file.compression else len(mark), progress)
    if encoding in ("utf-16", "utf-32"):
        encoding = _unmarked_utf16(head) or "utf-16-le" if encoding == "utf-16" else "utf-32-le"
    progress = FileProgress(reader)
    return Utf8Stream(*_peek(progress.noting(_transcoded(blocks, encoding))), None, progress)


def _unmarked_utf16(head: bytes) -> str | None:
    # ASCII in UTF-16 is also valid UTF-8, with a NUL beside each letter.
    even, odd = head[:1024:2].count(0), head[1:1024:2].count(0)
    if max(even, odd) < max(4, min(len(head), 1024) // 4) or min(even, odd) * 4 > max(even, odd):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _transcoded(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("raypack.invalid")
    for block in blocks:
        yield decoder.decode(block).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The head, and all the blocks, of which the first holds the whole head."""
    first = bytearray()
    try:
        for block in blocks:
            first += block
            if len(first) >= HEAD_BYTES:
                break
    except Damaged as damage:
        blocks = _raising(damage)
    return bytes(first[:HEAD_BYTES]), chain([bytes(first)], blocks)


def _raising(damage: Damaged) -> Iterator[bytes]:
    yield b""
    raise damage
