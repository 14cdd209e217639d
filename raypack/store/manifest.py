"""A finished dataset, opened through its manifest."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from raypack.core.account import Counts
from raypack.core.compact import as_compact
from raypack.core.field import Shape
from raypack.core.objective import Objective
from raypack.core.ragged import offsets_of
from raypack.core.wording import amount
from raypack.errors import DatasetError
from raypack.objectives import OBJECTIVES
from raypack.store.folder import Folder, MissingFileError
from raypack.store.reader import ShardReader
from raypack.store.schema import check_manifest, damaged_json
from raypack.store.shard import NAME, Shard, Shards, damaged, size_fault

FORMAT_VERSION = 2
MOST_SHARDS_LISTED = 20_000
_FOR_EACH_CHUNK = ("shards", "input_checksums")

# Readers of Parquet folders pass over names that start with an underscore.
MANIFEST = "_manifest.json"
CLAIM = "_job.json"
INPUTS = "_inputs.json"
TIMINGS = "_timings.json"
BAD_RECORDS = "_bad_records.jsonl"


def tokenizer_file(key: str, name: str) -> str:
    return f"_{key}/{name}"


def read_manifest(folder: Folder) -> dict[str, Any] | None:
    """The folder's manifest, or None where raypack wrote none."""
    manifest = folder.read_json(MANIFEST)
    return manifest if manifest and is_known_format(folder, manifest.get("format_version")) else None


def is_known_format(folder: Folder, version: Any) -> bool:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DatasetError(
            f"{folder} has format_version {version}, and this raypack reads up to {FORMAT_VERSION}. Upgrade raypack."
        )
    return isinstance(version, int)


class StoredDataset:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.folder = folder = Folder(location)
        # Key by key: as dicts, the entries of a hundred thousand shards would take several times the memory.
        try:
            parts = msgspec.json.decode(folder.read(MANIFEST), type=dict[str, msgspec.Raw])
        except (MissingFileError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            parts = {}
        self.header = {key: json.loads(bytes(part)) for key, part in parts.items() if key not in _FOR_EACH_CHUNK}
        if not is_known_format(folder, self.header.get("format_version")):
            raise DatasetError(_why_no_manifest(folder))
        check_manifest(folder, MANIFEST, self.header)
        try:
            self.shape = Shape.from_json(_with_infill_as_objective(self.header["shape"]), _objective_of)
            self.counts = Counts.from_json(self.header["counts"])
            entries = msgspec.json.decode(parts["shards"], type=list[msgspec.Raw])
            self.shards: Sequence[Shard] = Shards(map(msgspec.json.Decoder(Shard).decode, entries))
            if not all(NAME.fullmatch(shard.path) for shard in self.shards):
                raise KeyError("shards.path")
        except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise damaged_json(folder, MANIFEST, error) from None

    @property
    def format_version(self) -> int:
        return self.header["format_version"]

    @property
    def seed(self) -> int:
        return self.header["config"]["seed"]

    @cached_property
    def source_counts(self) -> dict[str, Counts]:
        """By the name of each input source. Their shards follow each other in this order."""
        return {name: Counts.from_json(self.header["counts"]["sources"][name]) for name in self.header["sources"]}

    @cached_property
    def identity(self) -> str:
        """The same for every copy of these rows, wherever it lies, and after any repair."""
        hasher = xxhash.xxh3_128()
        for number, shard in enumerate(self.shards):
            hasher.update((" " * bool(number) + (shard.rows_checksum or shard.checksum)).encode())
        return hasher.hexdigest()

    def require_shards(self) -> None:
        """Refuse a dataset with a shard that is missing or has another size, unless listing it would take long."""
        if len(self.shards) > MOST_SHARDS_LISTED:
            return
        sizes = self.folder.sizes()
        for shard in self.shards:
            if fault := size_fault(shard, sizes.get(shard.path)):
                raise damaged(self.folder, shard, fault)

    def compact_rows(self, shard: Shard, group: int | None = None) -> pa.Table:
        """A shard's rows in compact form, or those of one row group."""
        return as_compact(ShardReader(self.folder, shard).read(group), self.shape)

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

    def sample(self, rows: int) -> list[pa.Table]:
        """Up to that many rows, spread evenly over the dataset, each in compact form."""
        numbers = np.linspace(0, self.counts.rows, min(rows, self.counts.rows), endpoint=False).astype(int)
        return [as_compact(self.row(number), self.shape) for number in numbers.tolist()]


def _objective_of(stored: dict[str, Any] | None) -> Objective:
    return msgspec.convert(stored, OBJECTIVES[stored["name"]]) if stored else Objective()


def _with_infill_as_objective(shape: dict[str, Any]) -> dict[str, Any]:
    """Format 2 has the settings of fill-in-the-middle under a key of their own."""
    fields = [
        own | {"objective": {"name": "infill", **own["infill"]}} if own.get("infill") else own
        for own in shape["fields"]
    ]
    return shape | {"fields": fields}


def _why_no_manifest(folder: Folder) -> str:
    names = folder.sizes()
    if CLAIM in names:
        return f"{folder} is unfinished: its job is running, or stopped early. Run the job again to finish it."
    if MANIFEST in names:
        return f"{folder.name(MANIFEST)} is damaged, or is not raypack's."
    if not names:
        return f"There is no dataset at {folder}: the folder is missing or empty."
    return f"{folder} is not a raypack dataset: it has no {MANIFEST}."
