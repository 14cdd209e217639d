"""A local or remote folder whose files appear whole or not at all."""

import contextlib
import errno
import json
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from raypack import files
from raypack.errors import DatasetError, OutputError
from raypack.shards.cache import Cache

T = TypeVar("T")

OPEN_OBJECTS = 8192
_TRAFFIC_LOCK = threading.Lock()


class Folder:
    """A dataset's folder, local or remote, whose files appear whole or not at all."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = files.absolute(os.fspath(location))
        self._open_objects: Cache[pa.NativeFile] = Cache(OPEN_OBJECTS)
        self.traffic = [0, 0]  # the requests for ranges so far, and their bytes

    def __str__(self) -> str:
        return files.shown(self.location)

    def sibling(self, suffix: str) -> "Folder":
        base, options = files.split_options(self.location)
        return Folder(base.rstrip("/") + suffix + options)

    def name(self, name: str) -> str:
        return files.shown(files.join(self.location, name))

    def sizes(self) -> dict[str, int]:
        """The size of every file in and below the folder, by relative name."""

        def listing(filesystem: pafs.FileSystem, path: str) -> dict[str, int]:
            root = path.rstrip("/")
            if files.status(filesystem, root).info.is_file:
                raise DatasetError(f"{self} is a file, and a dataset is a folder.")
            found = filesystem.get_file_info(pafs.FileSelector(root, allow_not_found=True, recursive=True))
            return {info.path.removeprefix(root).lstrip("/"): info.size for info in found if info.is_file}

        return self._do("list", "", listing)

    def links(self) -> set[str]:
        """The names in the folder itself that are symbolic links to anything but a file."""
        if not files.is_local(self.location) or not os.path.isdir(self.location):
            return set()
        return {entry.name for entry in os.scandir(self.location) if entry.is_symlink() and not entry.is_file()}

    def read(self, name: str, start: int = 0, size: int | None = None) -> pa.Buffer:
        return pa.py_buffer(self.reading_once(name, lambda file: files.read_range(file, start, size)))

    def reading_once(self, name: str, read: Callable[[pa.NativeFile], T]) -> T:
        """What `read` makes of a file as it is now."""

        def attempt(filesystem: pafs.FileSystem, path: str) -> T:
            with files.open_input(filesystem, path) as file:
                return read(file)

        return self._do("read", name, attempt)

    def reading(self, name: str, read: Callable[[pa.NativeFile], T]) -> T:
        """What `read` makes of a file that is read again and again.

        Opening an object costs a request for its size, and an open one costs nothing, so it stays open.
        """

        def attempt(filesystem: pafs.FileSystem, path: str) -> T:
            if not files.is_object_store(filesystem):
                with files.open_input(filesystem, path) as file:
                    return read(file)
            try:
                return read(self._open_objects.get(path, partial(files.open_input, filesystem)))
            except OSError as error:
                self._open_objects.discard(path)
                if files.is_passing(error):
                    raise
                with files.open_input(filesystem, path) as file:  # a repair may have replaced the object
                    return read(file)

        return self._do("read", name, attempt)

    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Parts of a file, each by its start and length."""
        self.count_traffic(len(ranges), sum(size for _, size in ranges))
        return self.reading(name, lambda file: [files.read_range(file, *byte_range) for byte_range in ranges])

    def count_traffic(self, requests: int, size: int) -> None:
        with _TRAFFIC_LOCK:
            self.traffic = [self.traffic[0] + int(requests), self.traffic[1] + int(size)]

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The object in a file, or None where the file is missing or holds something else."""
        try:
            data = json.loads(self.read(name).to_pybytes())
        except MissingFileError:
            return None
        except (ValueError, RecursionError):
            return None
        return data if isinstance(data, dict) else None

    def write(self, name: str, *parts: bytes | pa.Buffer) -> None:
        self.write_parts(name, lambda: parts)

    def write_parts(self, name: str, parts: Callable[[], Iterable[bytes | pa.Buffer]]) -> None:
        """`parts` is called again for each try."""
        self._do("write", name, lambda filesystem, path: files.write_whole(filesystem, path, parts()))

    def write_json(self, name: str, data: dict[str, Any]) -> None:
        self.write(name, json.dumps(data, default=str).encode() + b"\n")

    def write_durably(self, name: str, data: bytes) -> None:
        """Write a file so that, even after a power cut, it has either its earlier content or this."""
        if not files.is_local(self.location):
            return self.write(name, data)
        self.write(temporary := f"{files.TEMPORARY_PREFIX}{name}", data)
        self.sync([temporary])
        self.move(temporary, name)
        self.sync([""])

    def sync(self, names: Iterable[str]) -> None:
        """Flush local files or subfolders to disk. An object store has done so by the end of an upload."""

        def flush(filesystem: pafs.FileSystem, path: str) -> None:
            handle = os.open(path, os.O_RDONLY)
            try:
                os.fsync(handle)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network filesystems cannot sync a folder
                    raise
            finally:
                os.close(handle)

        if files.is_local(self.location):
            for name in names:
                self._do("write", name, flush)

    def move(self, old: str, new: str) -> None:
        """Give a file another name. An object store keeps it under the old one too."""
        source = files.open_location(files.join(self.location, old))[1]

        def move(filesystem: pafs.FileSystem, path: str) -> None:
            if "/" in new and not files.is_object_store(filesystem):
                filesystem.create_dir(path.rpartition("/")[0])
            files.move_whole(filesystem, source, path)

        self._do("write", new, move)

    def remove(self, name: str) -> None:
        """Remove a file, and the subfolder that this leaves empty."""

        def delete(filesystem: pafs.FileSystem, path: str) -> None:
            if filesystem.type_name == "local" and os.path.islink(path):
                return os.unlink(path)
            filesystem.delete_file(path)
            if "/" in name and filesystem.type_name == "local":
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.dirname(path))

        with contextlib.suppress(MissingFileError):
            self._do("remove", name, delete)

    def remove_subfolder(self, name: str) -> None:
        with contextlib.suppress(MissingFileError):
            self._do("remove", name, lambda filesystem, path: filesystem.delete_dir(path))

    def remove_if_empty(self) -> None:
        if files.is_local(self.location):
            with contextlib.suppress(OSError):
                os.rmdir(self.location)

    def _do(self, verb: str, name: str, action: Callable[[pafs.FileSystem, str], T]) -> T:
        filesystem, path = files.open_location(files.join(self.location, name))
        try:
            return files.retrying(lambda: action(filesystem, path), files.join(self.location, name))
        except (FileNotFoundError, NotADirectoryError) as error:
            kind = OutputError if verb == "write" else MissingFileError
            raise kind(f"Cannot {verb} {self.name(name)}: {_reason(error)}.") from None
        except OSError as error:
            message = f"Cannot {verb} {self.name(name)}: {_reason(error)}."
            if verb != "write":
                raise DatasetError(message) from None
            message += " Once that is mended, run the job again: it keeps the finished chunks."
            raise OutputError(message, temporary=error.errno in (errno.ENOSPC, errno.EDQUOT)) from None


class MissingFileError(DatasetError):
    """A file that a dataset needs is not in its folder."""


def _reason(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else files.without_credentials(str(error), "").rstrip(".")
