"""Decompression in blocks of bounded size, however far an archive expands."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator

import pyarrow as pa

from raypack.read.reader import FileReader, lfs_fault

_BLOCK = 1 << 18


class Damaged(Exception):
    """The error for a file that cannot be read further.

    Nothing more can be read from a file. All that came before the damage has been handed over.
    """


def unpacked(reader: FileReader) -> Iterator[bytes]:
    """The file's content, in blocks of any size."""
    compression = reader.file.compression
    try:
        if compression is None or reader.file.size == 0:
            yield from iter(lambda: reader.read(_BLOCK), b"")
        elif compression == "gzip":
            archive = gzip.GzipFile(fileobj=io.BufferedReader(reader, _read_size(reader)), mode="rb")
            yield from iter(lambda: archive.read1(_BLOCK), b"")
        elif compression == "zstd":
            yield from _zstd(reader)
        else:
            yield from _streams(reader, bz2.BZ2Decompressor if compression == "bz2" else lzma.LZMADecompressor)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if "too much memory" in str(error):
            raise Damaged("the zstd window is over 128 MiB; compress the file again without --long") from None
        raise Damaged(lfs_fault(reader) or f"the {compression} archive is cut short or damaged ({error})") from None


def _read_size(reader: FileReader) -> int:
    """Small enough that the reader's position tells how much of the archive is decompressed."""
    return min(max(reader.file.size // 256, 1024), _BLOCK)


def _streams(reader: FileReader, start: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> Iterator[bytes]:
    # `bz2.open` and `lzma.open` take a damaged later stream for trailing junk, and stop in silence.
    data = b""
    while data or (data := reader.read(_read_size(reader))):
        if not (data := data.lstrip(b"\0")):
            continue
        stream = start()
        while not stream.eof:
            if stream.needs_input and not data and not (data := reader.read(_read_size(reader))):
                raise EOFError("it ends too early")
            yield stream.decompress(data, _BLOCK)
            data = b""
        data = stream.unused_data


def _zstd(reader: FileReader) -> Iterator[bytes]:
    done = 0
    try:
        with pa.CompressedInputStream(_Unclosed(reader), "zstd") as archive:
            while block := archive.read(_BLOCK):
                done += len(block)
                yield block
    except OSError:
        # A read that fails loses what it had decoded, so the last stretch is read again a byte at a time.
        reader.seek(0)
        with pa.CompressedInputStream(_Unclosed(reader), "zstd") as archive:
            for _ in range(done // _BLOCK):
                archive.read(_BLOCK)
            yield from iter(lambda: archive.read(1), b"")
        raise


class _Unclosed(io.RawIOBase):
    """A wrapper that keeps a file open.

    Arrow closes the file under a stream that it closes.
    """

    def __init__(self, reader: FileReader) -> None:
        self._reader = reader

    def read(self, size: int = -1) -> bytes:
        return self._reader.read(min(size, _read_size(self._reader)))

    def readable(self) -> bool:
        return True
