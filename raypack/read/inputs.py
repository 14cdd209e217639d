"""The listed input: which files, of which format, and the slots that number them in example ids."""

import json
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self

import xxhash

from raypack import files
from raypack.config.formats import ALIGNED_MEMBER, FORMATS, format_of_extension
from raypack.core.by_name import by_name
from raypack.errors import on_one_line
from raypack.read.limits import PLACE_BITS

RAY_DATASET = "<Ray Dataset>"  # what messages call such an input, in place of a file
COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}


def kind_of(name: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name claims.

    >>> kind_of("a.b.JSONL.GZ"), kind_of("train.en")
    (('jsonl', 'gzip'), (None, None))
    """
    suffixes = name.lower().split(".")[1:]
    compression = COMPRESSIONS[suffixes.pop()] if suffixes and suffixes[-1] in COMPRESSIONS else None
    return format_of_extension(suffixes[-1]) if suffixes else None, compression


class InputFile(NamedTuple):
    """One listed input file."""

    source: str
    location: str
    size: int
    mtime: int  # nanoseconds; 0 where the storage keeps none
    format: str
    compression: str | None = None
    column: str | None = None  # which column it holds among line-aligned files, or which part of a Megatron pair
    ctime: int = 0  # of a local file; unlike mtime, a copy cannot bring it along
    label: str | None = None  # what users call a file that only stands in for their records
    version: str = ""  # its ETag or its hash in a repository, where the storage keeps no time

    @property
    def path(self) -> str:
        """What it is stored as: its location without credentials, or its label."""
        return self.label or files.redact(self.location)

    @property
    def name(self) -> str:
        """The file's path as a message shows it."""
        return on_one_line(self.path)

    @property
    def estimated_bytes(self) -> int:
        """The file's size when unpacked, at the ratios that are usual for prose."""
        return self.size * (3 if self.compression else FORMATS[self.format].expansion)

    @property
    def is_aligned(self) -> bool:
        return self.column is not None and self.format == ALIGNED_MEMBER

    @property
    def is_dated(self) -> bool:
        """Whether a change of the same size would show in a listing."""
        return bool(self.mtime or self.version)

    @property
    def planned_by(self) -> tuple[Any, ...]:
        """All that decides how the file is divided into chunks."""
        return self.source, self.size, self.format, self.compression, self.column

    def looks_like(self, other: "InputFile") -> bool:
        """Whether the place, size and times show that both listings are of the same bytes."""
        same_ctime = self.ctime == other.ctime or not (self.ctime and other.ctime)
        earlier, later = sorted((self.mtime, other.mtime))
        # Some S3 servers list times in milliseconds, and give whole seconds when asked about one object.
        same_mtime = earlier == later or (not files.is_local(self.location) and earlier == later // 10**9 * 10**9)
        mine, other_key = ((file.path, file.size, file.version) for file in (self, other))
        return mine == other_key and self.is_dated and same_mtime and same_ctime

    def to_json(self) -> dict[str, Any]:
        """Serializes the file without the keys that are at their defaults, since a list may have millions of files."""
        source, _, size, mtime, format, compression, column, ctime, _, version = self
        entry = {"source": source, "location": self.path, "size": size, "mtime": mtime, "format": format}
        for key, value in ("compression", compression), ("column", column), ("ctime", ctime), ("version", version):
            if value:
                entry[key] = value
        return entry

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return by_name(cls, data)

    def __repr__(self) -> str:
        return f"InputFile({self.path!r}, {self.size} bytes, {self.format})"


FileSet = tuple[InputFile, ...]  # what one slot reads: a file, line-aligned files, or data and its index


def path_of(file_set: FileSet) -> str:
    return " + ".join(file.path for file in file_set) if file_set[0].is_aligned else file_set[-1].path


def name_of(file_set: FileSet) -> str:
    """The path of a set of files as a message shows it."""
    return on_one_line(path_of(file_set))


class InputSource(NamedTuple):
    """The settings that decide which records a source's files hold."""

    name: str
    repeat: float = 1.0
    encoding: str = "auto"
    columns: tuple[str, ...] = ()  # that the job names, as the files spell them; they tell a CSV header from a title
    header: tuple[str, ...] = ()  # of tables that have none
    delimiter: str | None = None
    separator: str | None = None  # the line between documents; blank for any blank line
    inherited: "Inputs | None" = None  # for a written dataset's source, whose files are shards: what that was made from
    first_slot: int = 0  # of that source, in its dataset
    dtype: str | None = None  # this and the next four are for arrays of ids
    header_bytes: int | None = None
    separator_id: int | None = None
    piece_tokens: int = 0  # in each record of an array without a separator
    separator_at: str | None = None
    merged_as: str | None = None  # the name that it shares with other datasets' sources

    @property
    def passes(self) -> int:
        return math.ceil(self.repeat)


@dataclass
class Inputs:
    """The input files of one commit, with their sources' settings. The first commit's also list the later ones."""

    files: list[InputFile]
    sources: list[InputSource]
    passed_over: list[str] = field(default_factory=list)
    findings: dict[str, str] = field(default_factory=dict)  # of the listing, by kind; they are not stored
    first_slot: int = 0  # it follows those of the commits before
    later: list["Inputs"] = field(default_factory=list)

    @property
    def commits(self) -> list["Inputs"]:
        return [self, *self.later]

    @property
    def all_slots(self) -> int:
        """The slot after the last commit's last."""
        last = self.later[-1] if self.later else self
        return last.first_slot + sum(last.slots(source) * source.passes for source in last.sources)

    def place_of(self, slot: int) -> tuple["Inputs", InputSource, int] | None:
        """A slot's commit and source, and the source's first slot there."""
        number = bisect_right(self.later, slot, key=attrgetter("first_slot"))
        commit = self.later[number - 1] if number else self
        first = commit.first_slot
        for source in commit.sources:
            count = commit.slots(source) * source.passes
            if 0 <= slot - first < count:
                return commit, source, first
            first += count
        return None

    def slots_of_copies(self, slot: int) -> list[int]:
        """The slots in which `repeat` reads the same file, this one among them."""
        if not (place := self.place_of(slot)):
            return [slot]
        commit, source, first = place
        count = commit.slots(source)
        within = (slot - first) % count
        inner = source.inherited.slots_of_copies(within) if source.inherited else [within]
        return [first + number * count + copy for number in range(source.passes) for copy in inner]

    @cached_property
    def file_sets(self) -> dict[str, list[FileSet]]:
        """Each source's file sets in order. Slots count through them, source by source and pass by pass."""
        columns: dict[str, dict[str | None, list[InputFile]]] = {source.name: {} for source in self.sources}
        for file in self.files:
            columns[file.source].setdefault(file.column, []).append(file)
        return {name: list(zip(*lists.values(), strict=True)) for name, lists in columns.items()}

    def slots(self, source: InputSource) -> int:
        """The number of slots in one pass over a source. A dataset's examples keep the slots that they had."""
        return source.inherited.all_slots if source.inherited else len(self.file_sets[source.name])

    def source_of(self, example_id: int) -> str | None:
        place = self.place_of(example_id >> PLACE_BITS)
        return place[1].merged_as or place[1].name if place else None

    @cached_property
    def estimated_bytes(self) -> int:
        """Uncompressed, repeats included."""
        repeats = {source.name: source.repeat for source in self.sources}
        return round(math.fsum(file.estimated_bytes * repeats[file.source] for file in self.files))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' order, sizes and formats, which decide the chunks. Workers checksum the content."""
        return _hashed(file.planned_by for file in self.files)

    @cached_property
    def stamp(self) -> str:
        """A hash of the files that includes their paths and times. Loader states over raw text store it."""
        return _hashed(
            (file.source, file.path, file.size, file.mtime, file.format, file.compression, file.column)
            for file in self.files
        )

    def to_json(self) -> dict[str, Any]:
        """All that `locate` needs, without credentials."""
        return {
            "sources": [
                source._asdict()
                | {
                    "columns": list(source.columns),
                    "header": list(source.header),
                    "inherited": source.inherited and source.inherited.to_json(),
                }
                for source in self.sources
            ],
            "files": [file.to_json() for file in self.files],
            "passed_over": self.passed_over,
        } | ({"appended": [commit.to_json() for commit in self.later]} if self.later else {})

    def json_parts(self) -> Iterator[bytes]:
        """Yields `to_json` as text, a few thousand files at a time, so that it never has to be held whole."""
        rest = replace(self, files=[]).to_json()
        del rest["files"]
        yield json.dumps(rest).removesuffix("}").encode() + b', "files": ['
        for start in range(0, len(self.files), 4096):
            entries = [file.to_json() for file in self.files[start : start + 4096]]
            yield (b", " if start else b"") + json.dumps(entries, check_circular=False)[1:-1].encode()
        yield b"]}"

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        sources = [
            by_name(InputSource, source, inherited=source.get("inherited") and cls.from_json(source["inherited"]))
            for source in data["sources"]
        ]
        inputs = cls([InputFile.from_json(file) for file in data["files"]], sources, list(data["passed_over"]))
        for commit in data.get("appended", ()):
            inputs.later.append(replace(cls.from_json(commit), first_slot=inputs.all_slots))
        return inputs


def _hashed(entries: Iterable[tuple[Any, ...]]) -> str:
    digest = xxhash.xxh3_128()
    for entry in entries:
        digest.update(ascii(entry).encode())
    return digest.hexdigest()
