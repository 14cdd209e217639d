"""Reading and writing whole files."""

import contextlib
import errno
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from raypack.files.filesystems import for_copying, open_input, open_location
from raypack.files.locations import is_local
from raypack.files.retries import PATIENCE_SECONDS, retrying

T = TypeVar("T")

REQUESTS_AT_ONCE = 25  # as many as pyarrow keeps connections to S3
TEMPORARY_PREFIX = ".raypack-"
MOST_S3_COPY_BYTES = 5 * 10**9  # S3 refuses to copy a larger object in one request
_PART_BYTES = 64 * 2**20
_POLL_SECONDS = 0.2
# An object in these stores has its content only once its upload is complete, and a rename there is a copy or absent.
_OBJECT_STORES = {"s3", "gcs", "abfs"}
_NO_RENAME = {errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV}


def read_range(file: pa.NativeFile, start: int = 0, size: int | None = None) -> bytes:
    """Fewer bytes than asked for only at the file's end."""
    size = max(file.size() - start, 0) if size is None else min(size, max(file.size() - start, 0))
    if len(data := file.read_at(size, start) if size else b"") != size:
        raise ConnectionError("the answer was cut short")
    return data


def read_bytes(location: str, start: int = 0, size: int | None = None) -> pa.Buffer:
    """A file's bytes as they are stored, or a range of them."""
    filesystem, path = open_location(location)

    def read() -> pa.Buffer:
        with open_input(filesystem, path) as file:
            return pa.py_buffer(read_range(file, start, size))

    return retrying(read, location)


def is_object_store(filesystem: pafs.FileSystem) -> bool:
    return filesystem.type_name in _OBJECT_STORES


def empties_first(location: str) -> bool:
    """Whether a file is there, but empty, while it is being written."""
    return location.startswith(("abfs://", "abfss://"))


def side_by_side(location: str, read: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Maps a function over items in order.

    Behind a URI, where the cost is latency, all reads start now, several at a time.
    """
    return map(read, items) if is_local(location) else _pool(os.getpid()).map(read, items)


@lru_cache(maxsize=1)
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, "raypack-read")


def write_whole(filesystem: pafs.FileSystem, path: str, parts: Iterable[bytes | pa.Buffer]) -> None:
    """Write a file that appears whole or not at all, though see `empties_first`."""
    if is_object_store(filesystem):
        _upload(filesystem, path, list(parts))
        return
    parent = path.rpartition("/")[0]
    temporary = f"{parent}/{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
    filesystem.create_dir(parent or "/")
    try:
        with filesystem.open_output_stream(temporary, compression=None) as file:
            file.writelines(parts)
        _rename(filesystem, temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.delete_file(temporary)
        raise


def _upload(filesystem: pafs.FileSystem, path: str, parts: list[bytes | pa.Buffer]) -> None:
    """Uploads an object, and finishes doing so even after Ctrl-C.

    pyarrow cannot abort an upload: it commits what it has when the stream closes, even after an exception. So all the
    parts are made first, and they are sent from another thread, where no signal handler can raise.
    """

    def send() -> None:
        with filesystem.open_output_stream(path, compression=None) as file:
            file.writelines(parts)

    with ThreadPoolExecutor(1, "raypack-upload") as thread:
        thread.submit(send).result()


def move_whole(filesystem: pafs.FileSystem, old: str, new: str) -> None:
    """Gives a file another name, which has the whole content on return. An object store keeps the old name too."""
    if not is_object_store(filesystem):
        _rename(filesystem, old, new)
        return
    with open_input(filesystem, old) as source:
        size = source.size()
        if filesystem.type_name == "s3" and size > MOST_S3_COPY_BYTES:
            _upload_again(filesystem, source, new)
            return
    for_copying(filesystem).copy_file(old, new)
    # Azure copies in the background. Its new blob is empty until that is done, and stays so if the copy fails.
    deadline = time.monotonic() + PATIENCE_SECONDS
    while filesystem.type_name == "abfs" and open_input(filesystem, new).size() != size:
        if time.monotonic() > deadline:
            raise TimeoutError("the store did not finish copying it")
        time.sleep(_POLL_SECONDS)


def _upload_again(filesystem: pafs.FileSystem, source: pa.NativeFile, path: str) -> None:
    """Copies an object by way of this machine's disk, so that a failed read cannot leave a part of it uploaded."""
    with tempfile.NamedTemporaryFile(prefix=TEMPORARY_PREFIX) as copy:
        copy.writelines(read_range(source, start, _PART_BYTES) for start in range(0, source.size(), _PART_BYTES))
        copy.flush()
        with pa.memory_map(copy.name) as mapped:
            _upload(filesystem, path, [mapped.read_buffer()])


def _rename(filesystem: pafs.FileSystem, old: str, new: str) -> None:
    try:
        os.replace(old, new) if filesystem.type_name == "local" else filesystem.move(old, new)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        raise OSError(
            "its filesystem cannot rename a file, so none could be written whole or not at all. For a mounted bucket, "
            "give the bucket's own URI, such as s3://bucket/folder"
        ) from None
