"""Folders and files on a disk or behind a URI, listed in one form."""

import os
import stat
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pyarrow.fs as pafs

from raypack import files


class Entry(NamedTuple):
    """A file or folder in a listing."""

    path: str  # a location without its options
    is_folder: bool
    size: int = 0  # -1 for a broken link or a pipe, which is an error only if it turns out to be wanted
    mtime: int = 0
    ctime: int = 0
    version: str = ""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def __repr__(self) -> str:
        return f"Entry({files.redact(self.path)!r}, {self.size} bytes)"


def look_up(path: str, options: str = "") -> Entry | None:
    if files.is_local(path):
        return local_entry(path) if os.path.exists(path) else None
    filesystem, inner = files.open_location(path + options)
    found = files.retrying(lambda: files.status(filesystem, inner), path + options)
    return None if found.info.type == pafs.FileType.NotFound else _remote_entry(path.rstrip("/"), *found)


def walk(root: str, options: str = "") -> Iterator[tuple[str, list[Entry], list[Entry]]]:
    """Each folder with its subfolders and files. As with `os.walk`, a subfolder removed from the list is skipped."""
    if not files.is_local(root):
        level = [root]
        while level:  # the folders of one depth are listed side by side
            folders, level = level, []
            listings = files.side_by_side(root, partial(remote_entries, options=options), folders)
            for folder, entries in zip(folders, listings, strict=True):
                subfolders = [entry for entry in entries if entry.is_folder]
                yield folder, subfolders, [entry for entry in entries if not entry.is_folder]
                level += [entry.path for entry in subfolders]
        return
    above = {root or "/": {os.path.realpath(root or "/")}}  # the real folders on the way to each, to stop at a cycle
    for folder, names, file_names in os.walk(root or "/", onerror=_raise, followlinks=True):
        base, seen = folder.rstrip("/"), above.pop(folder)
        subfolders = [Entry(f"{base}/{name}", True) for name in names]
        yield base, subfolders, [local_entry(f"{base}/{name}") for name in file_names]
        real = {entry: os.path.realpath(entry.path) for entry in subfolders}
        names[:] = [entry.name for entry in subfolders if real[entry] not in seen]
        above |= {entry.path: seen | {real[entry]} for entry in subfolders}


def remote_entries(folder: str, options: str) -> list[Entry]:
    filesystem, inner = files.open_location(folder + options)
    found = files.retrying(lambda: files.children(filesystem, inner), folder + options)
    return [_remote_entry(f"{folder}/{info.base_name}", info, version) for info, version in found if info.base_name]


def local_entry(path: str) -> Entry:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return Entry(path, False, -1)
    size = status.st_size if stat.S_ISREG(status.st_mode) else -1
    return Entry(path, stat.S_ISDIR(status.st_mode), size, status.st_mtime_ns, status.st_ctime_ns)


def _remote_entry(path: str, info: pafs.FileInfo, version: str) -> Entry:
    size = -1 if info.size is None else info.size
    return Entry(path, info.type == pafs.FileType.Directory, size, info.mtime_ns or 0, version=version)


def _raise(error: OSError) -> None:
    raise error
