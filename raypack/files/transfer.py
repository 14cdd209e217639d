"""Reading and writing whole files."""

import contextlib
import errno
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from raypack.files.filesystems import open_location
from raypack.files.locations import is_local
from raypack.files.retries import retrying

T = TypeVar("T")

REQUESTS_AT_ONCE = 25  # as many as pyarrow keeps connections to S3
TEMPORARY_PREFIX = ".raypack-"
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
        with filesystem.open_input_file(path) as file:
            return pa.py_buffer(read_range(file, start, size))

    return retrying(read, location)


def is_object_store(filesystem: pafs.FileSystem) -> bool:
    return filesystem.type_name in _OBJECT_STORES


def empties_first(location: str) -> bool:
    """Whether a file is there, but empty, while it is being written."""
    return location.startswith(("abfs://", "abfss://"))


def side_by_side(location: str, read: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """As `map`. Behind a URI, where the cost is latency, all the reads start now, several at a time."""
    return map(read, items) if is_local(location) else _pool(os.getpid()).map(read, items)


@lru_cache(maxsize=1)
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, "raypack-read")


def write_whole(filesystem: pafs.FileSystem, path: str, parts: Iterable[bytes | pa.Buffer]) -> None:
    """Write a file that appears whole or not at all, though see `empties_first`."""
    if is_object_store(filesystem):
        with filesystem.open_output_stream(path, compression=None) as file:
            file.writelines(parts)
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


def move_whole(filesystem: pafs.FileSystem, old: str, new: str) -> None:
    """Rename a file or, in an object store, copy it there."""
    filesystem.copy_file(old, new) if is_object_store(filesystem) else _rename(filesystem, old, new)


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
