"""Files, folders and globs, expanded to the data files that they mean."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import escape, has_magic
from itertools import product
from typing import NamedTuple

from fsspec.utils import glob_translate

from raypack import files
from raypack.errors import InputError
from raypack.read.find.doubts import may_be_data, refuse_table, refuse_table_above
from raypack.read.find.walk import Entry, look_up, walk

_NOT_DATA = re.compile(
    r"[._].*|~\$.*|.*~|.*_\$folder\$|(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json|thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)


class MatchedFile(NamedTuple):
    """A file that a path has matched."""

    entry: Entry
    named: bool  # the user spelt out its name or extension, so it cannot be passed over


@dataclass
class Search:
    """The expansion of one of a source's paths."""

    options: str = field(default="", repr=False)  # the URI's `?name=value`
    outputs: tuple[str, ...] = ()  # never input; see `files.canonical`
    passed_over: list[str] = field(default_factory=list)
    possible_data: list[str] = field(default_factory=list)  # those of them that are not known clutter

    def expand(self, path: str) -> list[MatchedFile]:
        """The files that a path means. Any part of it that exists as written is no wildcard."""
        root, parts = path, list[str]()
        while not (entry := look_up(root, self.options)) and has_magic(root):
            root, _, part = root.rpartition("/")
            root, parts = root or "/", [part, *parts] if part else parts
        if entry is None or not entry.is_folder:
            return [MatchedFile(entry, True)] if entry and not parts else []
        # Below a wildcard, a name with brackets is tried as written first.
        spellings = product(*([escape(part), part] if "[" in part else [part] for part in parts))
        return next(filter(None, (list(self._matches(entry.path.rstrip("/"), glob)) for glob in spellings)), [])

    def _matches(self, root: str, parts: tuple[str, ...]) -> Iterator[MatchedFile]:
        def matcher(*globs: tuple[str, ...]) -> re.Pattern[str]:
            """Makes a test for paths relative to the root, each of which starts with a slash."""
            spelt = ([part if part == "**" else re.sub(r"\*+", "*", part) for part in glob] for glob in globs)
            return re.compile("|".join(glob_translate("/".join(["", *glob]) if glob else "") for glob in spelt))

        exact, wanted = matcher(parts), matcher(parts, (*parts, "**"))
        on_the_way = matcher((*parts, "**"), *(parts[:count] for count in range(1, len(parts) + 1)))
        stem = parts[:-1] if parts[-1:] == ("*",) else parts
        taken_whole = matcher(stem, stem[:-1] if stem[-1:] == ("**",) else stem, parts, (*parts, "**"))
        explicit = [part for part in parts if part[0] in "._" or not has_magic(part)]

        def admits(entry: Entry, pattern: re.Pattern[str]) -> bool:
            if not pattern.match(entry.path[len(root) :]) or self._is_output(entry):
                return False
            if _NOT_DATA.fullmatch(entry.name) and not any(fnmatchcase(entry.name, part) for part in explicit):
                self.pass_over(entry)
                return False
            return True

        if not parts or parts == ("**",):
            self._refuse_output(root)
        refuse_table_above(root, self.options)
        for folder, subfolders, entries in walk(root, self.options):
            refuse_table(folder, subfolders, self.options)
            saved = taken_whole.match(folder[len(root) :]) and self._dataset_files(folder, subfolders + entries)
            subfolders[:] = [e for e in subfolders if (e in saved if saved else admits(e, on_the_way))]
            for entry in entries:
                if entry in saved if saved else admits(entry, wanted):
                    yield MatchedFile(entry, bool(exact.match(entry.path[len(root) :])) and not parts[-1].endswith("*"))

    def _dataset_files(self, folder: str, children: list[Entry]) -> list[Entry]:
        """The data in a folder saved by `datasets`, which also holds metadata and caches of `map` calls."""
        entries = {entry.name: entry for entry in children}
        if "dataset_dict.json" in entries:
            names = self._listed(entries["dataset_dict.json"], "splits")
            if len(names) > 1:
                raise InputError(
                    f"{files.shown(folder)} holds the splits {files.shown(', '.join(names))}. "
                    f"Name those that you want, such as {files.shown(f'{folder}/{names[0]}')}."
                )
        elif "state.json" in entries and "dataset_info.json" in entries:
            names = self._listed(entries["state.json"], "_data_files")
        else:
            return []
        if missing := [name for name in names if name not in entries]:
            raise InputError(
                f"{files.shown(folder)} lacks {files.shown(missing[0])}, which it lists. Copy or save it again."
            )
        for name in entries.keys() - set(names):
            self.pass_over(entries[name], is_clutter=True)
        return [entries[name] for name in names]

    def _listed(self, entry: Entry, key: str) -> list[str]:
        try:
            items = json.loads(files.read_bytes(entry.path + self.options).to_pybytes())[key]
            return [item if isinstance(item, str) else item["filename"] for item in items]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{files.shown(entry.path)} is damaged: it does not list {key}. Save it again.") from None

    def _is_output(self, entry: Entry) -> bool:
        return entry.is_folder and files.canonical(entry.path) in self.outputs

    def _refuse_output(self, folder: str) -> None:
        if self._is_output(Entry(folder, True)):
            raise InputError(f"{files.shown(folder)} is both input and output. Choose another output.path.")

    def pass_over(self, entry: Entry, is_clutter: bool = False) -> None:
        self.passed_over.append(files.redact(entry.path) + "/" * entry.is_folder)
        if not is_clutter and may_be_data(entry):
            self.possible_data.append(self.passed_over[-1])
