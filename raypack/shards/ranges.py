"""Many small ranges of a folder's files, read into one buffer."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from raypack import files
from raypack.core.compiled import compiled
from raypack.core.memory import pooled
from raypack.core.ragged import Int64Array, offsets_of
from raypack.shards.folder import Folder

SPARE_BYTES = 8  # after the last range, so that a decoder may load whole words


class FileRanges(NamedTuple):
    """What is wanted of one file."""

    name: str
    starts: Int64Array
    sizes: Int64Array


def read_joined(folder: Folder, wanted: Sequence[FileRanges]) -> npt.NDArray[np.uint8]:
    """The ranges' bytes, one after another. What lies past a file's end is zero, for a checksum to find."""
    names, starts, sizes = zip(*wanted, strict=True)
    edges, firsts, places = offsets_of(list(map(len, sizes))), np.concatenate(starts), offsets_of(np.concatenate(sizes))
    buffer, done = pooled(places[-1] + SPARE_BYTES, np.uint8), 0
    if files.is_local(folder.location):
        paths = [os.fsencode(os.path.join(folder.location, name)) + b"\0" for name in names]
        joined = np.frombuffer(b"".join(paths), np.uint8)
        addresses = joined.ctypes.data + offsets_of(list(map(len, paths))), buffer.ctypes.data + places
        done = compiled(_read_from_disk)(*_system_calls(), os.O_RDONLY | os.O_CLOEXEC, edges, firsts, *addresses)
        folder.count_traffic(done, places[done])

    def request(number: int) -> None:
        name, target = names[edges.searchsorted(number, "right") - 1], buffer[places[number] : places[number + 1]]
        (data,) = folder.read_ranges(name, [(int(firsts[number]), len(target))])
        target[: len(data)], target[len(data) :] = np.frombuffer(data, np.uint8), 0

    # Behind a URI these are all the ranges. On a disk they follow a failure, which is now retried or put into words.
    list(files.side_by_side(folder.location, request, range(done, len(firsts))))
    return buffer


def _read_from_disk(
    open_file: Any,
    read_at: Any,
    close: Any,
    flags: int,
    edges: Int64Array,
    starts: Int64Array,
    paths: Int64Array,
    targets: Int64Array,
) -> int:
    """Gives the number of ranges that were read before any failure. `paths` and `targets` are addresses.

    Each call from Python would hand the GIL to the thread that makes tensors, and regaining it costs more than a read.
    """
    for file in range(len(edges) - 1):
        descriptor, number = open_file(paths[file], flags), edges[file]
        if descriptor < 0:
            return number
        while number < edges[file + 1]:
            size = targets[number + 1] - targets[number]
            if read_at(descriptor, targets[number], size, starts[number]) != size:
                break
            number += 1
        close(descriptor)
        if number < edges[file + 1]:
            return number
    return len(starts)


@cache
def _system_calls() -> list[Any]:
    number, size = ctypes.c_int, ctypes.c_ssize_t
    types = {
        "open": (number, size, number),
        "pread": (size, number, size, size, ctypes.c_int64),
        "close": (number, number),
    }
    return [ctypes.CFUNCTYPE(*arrow_type)((name, ctypes.CDLL(None))) for name, arrow_type in types.items()]
