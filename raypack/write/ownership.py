"""Tells which files in an output folder are raypack's, and locks the folder."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from typing import Any

from raypack import files
from raypack.errors import DatasetError
from raypack.files import TEMPORARY_PREFIX
from raypack.store.folder import Folder
from raypack.store.manifest import BAD_RECORDS, CLAIM, INPUTS, MANIFEST, TIMINGS, tokenizer_file
from raypack.store.shard import NAME
from raypack.write.receipt import PROGRESS

_CHANGES = {
    "plan_version": "another plan version (a raypack release that lays out rows differently)",
    "inputs": "other input files (or the same files, changed since)",
    "tokenizers": "another tokenizer or chat template",
    "map": "an input.map that gave other records",
    "duplicates": "other duplicates (the input, or what input.map gives, has changed since)",
    "settings": "other settings",
}


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Keep other jobs out of a local folder. The kernel frees the lock however the process ends."""
    if folder.location.startswith(("http://", "https://")):
        raise DatasetError(f"Cannot use output.path {folder}: raypack only reads over HTTP. Give a folder or a bucket.")
    if not files.is_local(folder.location) or os.name != "posix":
        yield  # the claim that each worker checks does the job here
        return
    import fcntl

    try:
        os.makedirs(folder.location, exist_ok=True)
        handle = os.open(folder.location, os.O_RDONLY)
    except OSError as error:
        reason = "it is a file" if error.errno == errno.EEXIST else error.strerror
        raise DatasetError(f"Cannot use output.path {folder}: {reason}.") from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DatasetError(f"Another job is writing to {folder}. Wait for it, or change output.path.") from None
        except OSError:
            pass  # some network filesystems cannot lock a folder
        yield
    finally:
        os.close(handle)


def is_temporary(name: str) -> bool:
    """Whether it is a file that raypack was writing, in the folder or in one of its own subfolders."""
    folder, _, base = name.rpartition("/")
    return base.startswith(TEMPORARY_PREFIX) and (not folder or is_own_subfolder(folder))


def is_own_subfolder(name: str) -> bool:
    return name == PROGRESS or bool(re.fullmatch(r"_tokenizer(-[^/]*)?", name))


def is_reserved(name: str) -> bool:
    """Whether raypack gives its own files such a name."""
    return (
        name in (MANIFEST, CLAIM, INPUTS, TIMINGS, BAD_RECORDS)
        or name.startswith(f"{PROGRESS}/")
        or bool(NAME.fullmatch(name))
    )


def tokenizer_files(header: dict[str, Any]) -> set[str]:
    return {tokenizer_file(key, name) for key, entry in header.get("tokenizers", {}).items() for name in entry["files"]}


def own_files(names: list[str], earlier: dict[str, Any] | None) -> list[str]:
    """The files that raypack wrote. Without its manifest or claim, a familiar name proves nothing."""
    if earlier is None:
        return [name for name in names if is_temporary(name)]
    listed = tokenizer_files(earlier)
    return [name for name in names if is_temporary(name) or is_reserved(name) or name in listed]


def other_job(folder: Folder, differing: list[str], earlier: dict[str, Any], header: dict[str, Any]) -> DatasetError:
    """`differing` names the parts of the fingerprint."""
    changes = [words for part, words in _CHANGES.items() if part in differing]
    if "settings" in differing and (keys := _changed_keys(earlier.get("config"), header["config"])):
        changes[-1] += f" ({', '.join(keys[:4])})"
    return DatasetError(
        f"{folder} holds the output of another job, made with {' and '.join(changes) or 'another fingerprint'}.\n"
        "Change output.path, or replace it with `raypack run --overwrite`."
    )


def _changed_keys(before: Any, now: Any, path: str = "") -> list[str]:
    if not (isinstance(before, dict) and isinstance(now, dict)):
        return [path] if before != now else []
    return [
        found
        for key in now
        if key in before
        for found in _changed_keys(before[key], now[key], f"{path}.{key}".lstrip("."))
    ]
