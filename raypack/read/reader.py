"""A file's bytes as they are stored, with retries that go on from where a connection broke."""

import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from raypack import files
from raypack.errors import InputError
from raypack.read.inputs import InputFile
from raypack.read.limits import MIB

THREADS = 16
REMOTE_READ_BYTES = 8 * MIB
LFS_POINTER = re.compile(rb"version https://git-lfs\S+\r?\noid ")
_LFS_MOST_BYTES = 1024


def cannot_read(location: str, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        reason = "it does not exist here. Every node must see the input at the same path."
    else:
        reason = files.without_credentials(str(error), location)
    return InputError(f"Cannot read {files.shown(location)}: {reason}")


def changed_while_running(name: str) -> InputError:
    return InputError(f"{name} changed while the job ran. When the file is complete, run it with --overwrite.")


class FileReader(io.RawIOBase):
    """A seekable file. Storage errors leave it as InputError, so that none is taken for a damaged record."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.wanted_end = file.size  # remote reads run ahead up to here
        self._local = files.is_local(file.location)
        self._handle: pa.NativeFile | None = None
        self._position = 0
        self._held_at, self._held = 0, b""

    def at(self, start: int, size: int) -> bytes:
        size = min(size, self.file.size - start)
        if size <= 0:
            return b""
        if self._local:
            return self._fetch(start, size)
        kept = b""
        if 0 <= (offset := start - self._held_at) < len(self._held):
            kept = self._held[offset : offset + size]
        if len(kept) == size:
            return kept
        start, size = start + len(kept), size - len(kept)
        ahead = min(REMOTE_READ_BYTES, self.wanted_end - start)
        self._held_at, self._held = start, self._fetch(start, max(size, ahead))
        return kept + self._held[:size]

    def _fetch(self, start: int, size: int) -> bytes:
        def attempt() -> bytes:
            handle, self._handle = self._handle, None  # one that fails is not used again
            if handle is None:
                filesystem, path = files.open_location(self.file.location)
                handle = files.open_input(filesystem, path)
            data = handle.read_at(size, start) if handle.size() == self.file.size else None
            if data is not None and len(data) != size and not self._local:
                raise ConnectionError("the answer was cut short")
            self._handle = handle
            if data is None or len(data) != size:
                raise changed_while_running(self.file.name)
            return data

        try:
            return files.retrying(attempt, self.file.location)
        except OSError as error:
            raise cannot_read(self.file.location, error) from None

    def read(self, size: int | None = -1) -> bytes:
        data = self.at(self._position, self.file.size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
        self._handle, self._held = None, b""
        super().close()


def opened(run: Sequence[InputFile]) -> Iterator[FileReader]:
    """Each file in turn. The start of the next remote ones is fetched meanwhile, since their cost is latency."""
    if len(run) == 1 or all(files.is_local(file.location) for file in run):
        for file in run:
            with FileReader(file) as reader:
                yield reader
        return

    def fetch(file: InputFile) -> FileReader:
        reader = FileReader(file)
        reader.at(0, 1)
        return reader

    with ThreadPoolExecutor(THREADS) as pool:
        waiting: deque[Future[FileReader]] = deque(pool.submit(fetch, file) for file in run[:THREADS])
        for index in range(len(run)):
            waiting.extend(pool.submit(fetch, file) for file in run[index + THREADS : index + THREADS + 1])
            with waiting.popleft().result() as reader:
                yield reader


def lfs_fault(reader: FileReader) -> str | None:
    """Why a file could not be read, if it is what a clone without Git LFS leaves in the data's place."""
    if reader.file.size <= _LFS_MOST_BYTES and LFS_POINTER.match(reader.at(0, reader.file.size)):
        return "the file is a Git LFS pointer; fetch the data with `git lfs pull`"
    return None
