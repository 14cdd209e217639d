"""Any text file as a stream of UTF-8. Bytes that are invalid stay invalid, so that only their record is bad."""

import codecs
import json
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

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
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
        """The share of the stored file before a position, from 0 to 1. Positions must not fall from call to call."""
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
    # It reads the byte-order mark of any text, which counts for more than the job's encoding.
    detected = json.detect_encoding(head)
    encoding = detected if encoding == "auto" or detected in _MARKED else codecs.lookup(encoding).name
    if encoding in ("utf-8", "utf-8-sig"):
        mark = len(codecs.BOM_UTF8) if detected == "utf-8-sig" else 0
        blocks = chain([next(blocks)[mark:]], blocks)
        return Utf8Stream(head[mark:], blocks, None if reader.file.compression else mark, progress)
    progress = FileProgress(reader)
    try:
        return Utf8Stream(*_peek(progress.noting(_transcoded(blocks, encoding))), None, progress)
    except UnicodeError:
        raise InputError(
            f"{reader.file.name} has no byte-order mark. Set input.encoding: {encoding}-le or {encoding}-be."
        ) from None


def open_lines(reader: FileReader, encoding: str) -> Utf8Stream:
    """Opens a text file as `open_text` does, but refuses one whose lines end in CR alone and would be read as one."""
    stream = open_text(reader, encoding)
    if b"\n" not in stream.head and re.search(rb"\r\S", stream.head.lstrip()):
        raise InputError(f"{reader.file.name}: lines end in CR alone. Save the file with LF or CRLF.")
    return stream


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
