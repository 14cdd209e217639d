"""Files, folders and globs, on a disk or behind a URI, expanded to the files that they mean."""

import json
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import pyarrow.fs as pafs

from raypack import files
from raypack.errors import InputError

_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"[._].*|~\$.*|.*~|.*_\$folder\$|(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json|thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)


class Entry(NamedTuple):
    path: str  # a location without its options
    is_folder: bool
    size: int = 0
    mtime: int = 0

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Found(NamedTuple):
    entry: Entry
    named: bool  # the user spelt out its name or extension, so it cannot be passed over


@dataclass
class Search:
    """The expansion of one of a source's paths."""

    options: str = ""  # the URI's `?name=value`
    outputs: tuple[str, ...] = ()  # never input; see `identity`
    passed_over: list[str] = field(default_factory=list)

    def expand(self, path: str) -> Iterator[Found]:
        """The files that a path means. Any part of it that exists as written is no wildcard."""
        if entry := self._look_up(path):
            yield from self._walk(entry.path) if entry.is_folder else [Found(entry, True)]
        elif wildcard := _WILDCARD.search(path):
            root = path[: max(path.rfind("/", 0, wildcard.start()), 0)]
            yield from self._match(root, [part for part in path[len(root) :].split("/") if part])

    def _match(self, folder: str, parts: list[str], within: tuple[str, ...] = ()) -> Iterator[Found]:
        if not parts or parts == ["**"]:
            yield from self._walk(folder)
            return
        part, rest = parts[0], parts[1:]
        if part == "**":
            if (here := identity(folder)) not in within:
                yield from self._match(folder, rest)
                for entry in self._children(folder):
                    if entry.is_folder and self._admits(entry):
                        yield from self._match(entry.path, parts, (*within, here))
            return
        if literal := self._look_up(f"{folder}/{part}"):
            matches = [] if self._is_output(literal) else [literal]
        elif _WILDCARD.search(part):
            children = self._children(folder)
            matches = [entry for entry in children if fnmatchcase(entry.name, part) and (entry.is_folder or not rest)]
            matches = [entry for entry in matches if self._admits(entry, hidden_too=part[0] in "._")]
            if part == "*" and not rest:
                matches = self._dataset_files(folder, children) or matches
        else:
            matches = []
        for entry in matches:
            if entry.is_folder:
                yield from self._match(entry.path, rest)
            elif not rest:
                yield Found(entry, not part.endswith("*"))

    def _walk(self, folder: str, within: tuple[str, ...] = ()) -> Iterator[Found]:
        here = identity(folder)
        if here in within:  # a link to a folder above
            return
        if here in self.outputs:
            raise InputError(f"{self._shown(folder)} is both input and output. Choose another output.path.")
        children = self._children(folder)
        for entry in self._dataset_files(folder, children) or filter(self._admits, children):
            yield from self._walk(entry.path, (*within, here)) if entry.is_folder else [Found(entry, False)]

    def _dataset_files(self, folder: str, children: list[Entry]) -> list[Entry]:
        """The data in a folder saved by `datasets`, which also holds metadata and caches of `map` calls."""
        entries = {entry.name: entry for entry in children}
        if "dataset_dict.json" in entries:
            names = self._listed(entries["dataset_dict.json"], "splits")
            if len(names) > 1:
                raise InputError(
                    f"{self._shown(folder)} holds the splits {', '.join(names)}. "
                    f"Name those that you want, such as {self._shown(f'{folder}/{names[0]}')}."
                )
        elif "state.json" in entries and "dataset_info.json" in entries:
            names = self._listed(entries["state.json"], "_data_files")
        else:
            return []
        if missing := [name for name in names if name not in entries]:
            raise InputError(f"{self._shown(folder)} lacks {missing[0]}, which it lists. Copy or save it again.")
        for name in entries.keys() - set(names):
            self.pass_over(entries[name])
        return [entries[name] for name in names]

    def _listed(self, entry: Entry, key: str) -> list[str]:
        try:
            items = json.loads(files.read_bytes(entry.path + self.options).to_pybytes())[key]
            return [item if isinstance(item, str) else item["filename"] for item in items]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._shown(entry.path)} is damaged: it does not list {key}. Save it again.") from None

    def _admits(self, entry: Entry, hidden_too: bool = False) -> bool:
        if self._is_output(entry):
            return False
        if not hidden_too and _NOT_DATA.fullmatch(entry.name):
            self.pass_over(entry)
            return False
        return True

    def _is_output(self, entry: Entry) -> bool:
        return entry.is_folder and identity(entry.path) in self.outputs

    def pass_over(self, entry: Entry) -> None:
        self.passed_over.append(self._shown(entry.path) + "/" * entry.is_folder)

    def _shown(self, path: str) -> str:
        return files.redact(path)

    def _look_up(self, path: str) -> Entry | None:
        if files.is_local(path):
            return _local_entry(path) if os.path.exists(path) else None
        filesystem, inner = files.open_location(path + self.options)
        info = files.retrying(lambda: filesystem.get_file_info(inner))
        return None if info.type == pafs.FileType.NotFound else _remote_entry(path.rstrip("/"), info)

    def _children(self, folder: str) -> list[Entry]:
        if files.is_local(folder):
            names = os.listdir(folder or "/") if os.path.isdir(folder or "/") else []
            return [_local_entry(f"{folder}/{name}") for name in names]
        filesystem, inner = files.open_location(folder + self.options)
        infos = files.retrying(lambda: filesystem.get_file_info(pafs.FileSelector(inner, allow_not_found=True)))
        return [_remote_entry(f"{folder}/{info.base_name}", info) for info in infos if info.base_name]


def identity(folder: str) -> str:
    """One spelling for a folder, whatever links, credentials or options lead to it."""
    if files.is_local(folder):
        return os.path.realpath(files.absolute(folder or "/"))
    return files.split_options(files.redact(folder))[0].rstrip("/")


def _local_entry(path: str) -> Entry:
    """A broken link or a pipe has size -1: an error only if it turns out to be wanted."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return Entry(path, False, -1)
    size = status.st_size if stat.S_ISREG(status.st_mode) else -1
    return Entry(path, stat.S_ISDIR(status.st_mode), size, status.st_mtime_ns)


def _remote_entry(path: str, info: pafs.FileInfo) -> Entry:
    return Entry(path, info.type == pafs.FileType.Directory, -1 if info.size is None else info.size, info.mtime_ns or 0)
