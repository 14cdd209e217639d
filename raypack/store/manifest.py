"""A finished dataset, opened through its manifest."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from raypack.core.account import Counts
from raypack.core.columns import StoredForm, columns_of
from raypack.core.compact import as_compact
from raypack.core.field import Objective, Shape
from raypack.core.ragged import Int64Array, offsets_of
from raypack.core.wording import amount
from raypack.errors import DatasetError
from raypack.objectives import OBJECTIVES
from raypack.shards.folder import Folder, MissingFileError
from raypack.shards.reader import ShardReader
from raypack.shards.shard import NAME, DamagedShardError, Shard, Shards, checksum, damaged, size_fault
from raypack.store.schema import check_manifest, damaged_json
from raypack.upgrade.manifests import find_list_values, has_checksum, upgraded_shape

FORMAT_VERSION = 4
MOST_SHARDS_LISTED = 20_000
_FOR_EACH_CHUNK = ("shards", "input_checksums", "file_checksums")

# Readers of Parquet folders pass over names that start with an underscore.
MANIFEST = "_manifest.json"
CLAIM = "_job.json"
INPUTS = "_inputs.json"
TIMINGS = "_timings.json"
BAD_RECORDS = "_bad_records.jsonl"
DEDUP = "_dedup"  # the subfolder with the records' hashes, against which an append finds its duplicates
PROGRESS = "_progress"  # the subfolder of a run's staged files


def tokenizer_file(key: str, name: str) -> str:
    return f"_{key}/{name}"


def staged_name(name: str) -> str:
    """The name under which a file waits for its commit. No reader of Parquet folders takes it for a shard."""
    return f"{PROGRESS}/{name.rpartition('-')[0] if NAME.fullmatch(name) else name}"


def side_files(header: Mapping[str, Any]) -> set[str]:
    """The names of the small files that belong to a manifest or a claim."""
    tokenizers = {tokenizer_file(key, name) for key, entry in header["tokenizers"].items() for name in entry["files"]}
    bad_records = [BAD_RECORDS] if header.get("bad_records") else []
    return {INPUTS, TIMINGS, *tokenizers, *header.get("files", ()), *bad_records}


def file_checksum(name: str, parts: Iterable[Any]) -> str:
    """The manifest's checksum of a small file.

    It leaves out the input files' times, so that a touched input does not change the manifest. A wrong time only makes
    a rerun read that input again.
    """
    return checksum(re.sub(rb'"[mc]time": \d+', b"", part) for part in parts) if name == INPUTS else checksum(parts)


def is_current_format(header: Mapping[str, Any]) -> bool:
    return header.get("format_version") == FORMAT_VERSION


class DamagedManifestError(DatasetError):
    """The manifest's bytes are not those that were written."""


class NewerFormatError(DatasetError):
    """The dataset was written by a later release."""


def encode_manifest(manifest: Mapping[str, Any]) -> bytes:
    """The file's bytes, with a checksum of all the other keys."""
    if has_checksum(manifest["format_version"]):
        parts = {key: json.dumps(value, default=str).encode() for key, value in manifest.items()}
        manifest = {**manifest, "checksum": _checksum(parts)}
    return msgspec.json.format(json.dumps(manifest, default=str).encode(), indent=1) + b"\n"


def read_manifest(folder: Folder) -> dict[str, Any] | None:
    """The folder's manifest, or None where nothing shows that raypack wrote one."""
    return {key: json.loads(bytes(part)) for key, part in _checked_parts(folder).items()} or None


def has_manifest(folder: Folder, manifest: Mapping[str, Any]) -> bool:
    """Whether the folder's manifest is still the one that was read."""
    return bytes(_checked_parts(folder).get("checksum", b"")).strip(b'"').decode() == manifest["checksum"]


def _checked_parts(folder: Folder) -> dict[str, msgspec.Raw]:
    """Each key's JSON text. As dicts, the entries of a hundred thousand shards would take several times the memory."""
    try:
        parts = msgspec.json.decode(folder.read(MANIFEST), type=dict[str, msgspec.Raw])
    except (MissingFileError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}
    stated, version = (bytes(parts.get(key, b"")).strip(b'"') for key in ("checksum", "format_version"))
    number = int(version) if version.isdigit() else None
    # The version may be what is damaged, so a later one is believed only if the rest does not fit this one.
    known = filter(has_checksum, range(FORMAT_VERSION, 0, -1))
    fits = (n for n in known if stated == _checksum({**parts, "format_version": str(n).encode()}).encode())
    if (written_as := next(fits, None)) and number == written_as:
        return parts
    if written_as:
        later = f" Upgrade raypack if it should have format_version {number}." if (number or 0) > FORMAT_VERSION else ""
        raise _damaged_manifest(folder, later)
    if number is None:
        return {}
    if number > FORMAT_VERSION:
        raise NewerFormatError(
            f"{folder} has format_version {number}, and this raypack reads up to {FORMAT_VERSION}. Upgrade raypack."
        )
    if stated or has_checksum(number):
        raise _damaged_manifest(folder)
    return parts


def _damaged_manifest(folder: Folder, more: str = "") -> DatasetError:
    return DamagedManifestError(
        f"{folder.name(MANIFEST)} is damaged: it does not match its checksum. Run its job again to mend it.{more}"
    )


def _checksum(parts: Mapping[str, Any]) -> str:
    """White space does not count, so that a change of line endings or indentation does no harm."""
    keys = sorted(parts.keys() - {"checksum"})
    return checksum(
        piece for key in keys for piece in (json.dumps(key).encode(), msgspec.json.format(parts[key], indent=-1))
    )


class StoredDataset:
    """A finished dataset. `header` is its manifest, without what grows with the number of chunks.

    It is the dataset as it was at one commit, by default the last.
    """

    def __init__(self, location: str | os.PathLike[str], commit: int | None = None) -> None:
        self.folder = folder = Folder(location)
        if not (parts := _checked_parts(folder)):
            raise DatasetError(_why_no_manifest(folder))
        self.header = {key: json.loads(bytes(part)) for key, part in parts.items() if key not in _FOR_EACH_CHUNK}
        check_manifest(folder, MANIFEST, self.header)
        whole = {"counts": self.header["counts"]}  # for a manifest that lists no commits
        self._commits: list[dict[str, Any]] = self.header.get("commits") or [whole]
        self.commit, self.is_pinned = len(self._commits) if commit is None else commit, commit is not None
        if type(self.commit) is not int or not 1 <= self.commit <= len(self._commits):
            raise DatasetError(f"{folder} has the commits 1 to {len(self._commits)}, and no commit {commit!r}.")
        try:
            if self.commit < len(self._commits):
                self._commits = self._commits[: self.commit]
                self.header["counts"] = summed_counts([entry["counts"] for entry in self._commits])
            self.shape = Shape.from_json(upgraded_shape(self.header["shape"]), _objective_of)
            self.counts = Counts.from_json(self.header["counts"])
            entries = msgspec.json.decode(parts["shards"], type=list[msgspec.Raw])
            self._shard_ends = offsets_of([entry.get("shards", len(entries)) for entry in self._commits])
            entries = entries[: self._shard_ends[-1]]
            self.shards: Sequence[Shard] = Shards(map(msgspec.json.Decoder(Shard).decode, entries))
            if not all(NAME.fullmatch(shard.path) for shard in self.shards):
                raise KeyError("shards.path")
        except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise damaged_json(folder, MANIFEST, error) from None

    @property
    def seed(self) -> int:
        return self.header["config"]["seed"]

    @property
    def form(self) -> StoredForm:
        return self.header["config"]["output"]["form"]

    @cached_property
    def list_values(self) -> tuple[str, ...] | None:
        """The value fields that hold lists, as `Shape.list_values` has them."""
        known = self.shape.list_values
        return find_list_values(self.folder, self.shards, self.shape) if known is None else known

    @cached_property
    def source_counts(self) -> dict[str, Counts]:
        """The counts of each input source, by name.

        Within a commit, the sources' shards follow each other in this order.
        """
        return {name: Counts.from_json(self.header["counts"]["sources"][name]) for name in self.header["sources"]}

    @cached_property
    def shard_sources(self) -> Int64Array:
        """Each shard's input source, as an index into `source_counts`."""
        names = self.header["sources"]
        rows = [entry["counts"]["sources"].get(name, {}).get("rows", 0) for entry in self._commits for name in names]
        firsts = offsets_of([shard.rows for shard in self.shards])[:-1]
        return (np.searchsorted(offsets_of(rows), firsts, side="right") - 1) % len(names)

    def shards_of(self, commit: int) -> range:
        return range(*self._shard_ends[commit - 1 : commit + 1])

    @property
    def first_shards(self) -> int:
        """The number of shards in the first commit that has any."""
        return int(next(filter(None, self._shard_ends), 0))

    @cached_property
    def identity(self) -> str:
        """A hash that every copy of these rows shares, wherever it lies, and after any repair or append."""
        return identity_of(islice(self.shards, self.first_shards))

    def dedup_files(self, commits: int) -> list[str]:
        """The files with the hashes of the first commits' records."""
        names = (name for name in self.header.get("files", ()) if name.startswith(f"{DEDUP}/"))
        return [name for name in names if int(name.removeprefix(f"{DEDUP}/").partition("-")[0]) <= commits]

    def read_file(self, name: str) -> bytes:
        """One of the small files, checked against the manifest. An interrupted commit may have left it staged."""
        for place in (name, staged_name(name)):
            with contextlib.suppress(MissingFileError):
                if self._is_intact(name, data := self.folder.read(place).to_pybytes()):
                    return data
        raise DatasetError(f"{self.folder.name(name)} is missing or damaged. Run its job again to restore it.")

    def damaged_files(self) -> dict[str, str]:
        """What is wrong with each small file that is not as it was written."""
        faults = {}
        for name in sorted(side_files(self.header) - {TIMINGS}):
            try:
                if not self._is_intact(name, self.folder.read(name).to_pybytes()):
                    faults[name] = "does not match its checksum"
            except MissingFileError:
                faults[name] = "is missing"
        return faults

    def _is_intact(self, name: str, data: bytes) -> bool:
        return "files" not in self.header or self.header["files"].get(name) == file_checksum(name, [data])

    def require_shards(self) -> None:
        """Refuse a dataset with a shard that is missing or has another size, unless listing it would take long."""
        if len(self.shards) > MOST_SHARDS_LISTED:
            return
        sizes = self.folder.sizes()
        for shard in self.shards:
            if fault := size_fault(shard, sizes.get(shard.path)):
                raise damaged(self.folder, shard, fault)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Tells a dataset that has been written again since it was opened from a damaged one."""
        try:
            yield
        except (DamagedShardError, MissingFileError):
            if _checked_parts(self.folder):
                replaced = list(StoredDataset(self.folder.location).shards[: len(self.shards)]) != list(self.shards)
            else:
                replaced = self.folder.read_json(CLAIM) is not None
            if not replaced:
                raise
            raise DatasetError(
                f"{self.folder} was overwritten after it was opened. Open it again once its job has ended. While a "
                "dataset is in use, write new ones to another output.path."
            ) from None

    def compact_rows(self, shard: Shard) -> pa.Table:
        """A shard's rows in compact form."""
        return as_compact(ShardReader(self.folder, shard).read(), self.shape)

    def countable_rows(self, shard: Shard) -> pa.Table:
        """Reads only the columns of a shard that tokens and labels are counted from, which are mostly small."""
        reader = ShardReader(self.folder, shard)
        if self.form == "tensors":
            return as_compact(reader.read(), self.shape)
        labels = {
            field.column("labels" if field.masked else "input_ids")
            for field in self.shape.fields
            if field.masked or field.role == "tags"
        }
        declared = columns_of(self.shape, self.form, reader.schema.names)
        return reader.read(
            columns=[
                column.name for column in declared if column.name in labels or (column.dtype and column.per != "token")
            ]
        )

    def row(self, number: int) -> pa.Table:
        """One row as it is stored, by its number in the whole dataset."""
        starts = offsets_of([shard.rows for shard in self.shards])
        if not 0 <= number < starts[-1]:
            raise DatasetError(
                f"There is no row {number}: {self.folder} has {amount(starts[-1], 'row')}, numbered from 0."
            )
        index = int(np.searchsorted(starts, number, side="right")) - 1
        reader = ShardReader(self.folder, self.shards[index])
        group_starts = starts[index] + reader.group_offsets
        group = int(np.searchsorted(group_starts, number, side="right") - 1)
        return reader.read(group).slice(number - group_starts[group], 1)


def identity_of(shards: Iterable[Shard]) -> str:
    hasher = xxhash.xxh3_128()
    for number, shard in enumerate(shards):
        hasher.update(((" " if number else "") + (shard.rows_checksum or shard.checksum)).encode())
    return hasher.hexdigest()


def summed_counts(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The sum of several `counts` of a manifest, in the same form."""
    total, sources = Counts(), {name: Counts() for name in parts[0]["sources"]}
    for part in parts:
        for name, counts in part["sources"].items():
            sources[name].add(added := Counts.from_json(counts))
            total.add(added)
    return total.to_json() | {"sources": {name: counts.to_json() for name, counts in sources.items()}}


def _objective_of(stored: dict[str, Any] | None) -> Objective:
    return msgspec.convert(stored, OBJECTIVES[stored["name"]]) if stored else Objective()


def _why_no_manifest(folder: Folder) -> str:
    names = folder.sizes()
    if CLAIM in names:
        return f"{folder} is unfinished: its job is running, or stopped early. Run the job again to finish it."
    if MANIFEST in names:
        return f"{folder.name(MANIFEST)} is damaged, or is not raypack's. If it is damaged, run its job again."
    if any(map(NAME.fullmatch, names)):
        return f"{folder} has shards, but its {MANIFEST} is missing. Run its job again to mend it."
    if not names:
        return f"There is no dataset at {folder}: the folder is missing or empty."
    return f"{folder} is not a raypack dataset: it has no {MANIFEST}."
