"""Compares two datasets. It holds a few numbers for each record, and the tokens of one shard for each worker."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raypack.config.changes import ChangedSetting, changed_settings
from raypack.core.chunk import Place
from raypack.core.ragged import Int64Array
from raypack.examine.diff.content import Example, Hashed, ShardToHash, Side, hash_shard
from raypack.examine.diff.marking import Marked, marked
from raypack.examine.diff.matching import UNPAIRED, HashedRecords, Pairing
from raypack.examine.locate import places_of
from raypack.examine.over_shards import over_shards
from raypack.job.stages import Stage
from raypack.job.stored import read_inputs, tokenizers_of
from raypack.read import Inputs
from raypack.read.fan_out import record_ids
from raypack.store.manifest import StoredDataset
from raypack.tokenize import Tokenizer

SHOWN_RECORDS = 3  # of each kind


class Version(NamedTuple):
    """A record as one of the datasets has it."""

    place: Place
    tokens: int
    fields: Marked


@dataclass
class DatasetDiff:
    """How two datasets differ. Each pair has the first dataset's entry and then the second's."""

    names: list[str]
    settings: list[ChangedSetting]
    counts: dict[str, int]  # of the records that are the same, changed, added and removed
    tokens: list[int]
    by_text: bool
    samples: dict[str, list[list[Version | None]]]  # by the same four words

    @property
    def differs(self) -> bool:
        return sum(self.counts.values()) > self.counts["same"]

    def to_json(self) -> dict[str, Any]:
        def described(version: Version | None) -> dict[str, Any] | None:
            fields = version and {name: [span._asdict() for span in spans] for name, spans in version.fields.items()}
            return version and version.place._asdict() | {"tokens": version.tokens, "fields": fields}

        return self.counts | {
            "settings": [setting._asdict() for setting in self.settings],
            "tokens": self.tokens,
            "compared": "text" if self.by_text else "tokens",
            "samples": {kind: [list(map(described, pair)) for pair in pairs] for kind, pairs in self.samples.items()},
        }


def compare(first: str, second: str, runner: str = "auto") -> DatasetDiff:
    datasets = [StoredDataset(first), StoredDataset(second)]
    for dataset in datasets:
        dataset.require_shards()
    tokenizers = list(map(_tokenizers_by_field, datasets))
    pairs = zip(*(by_field.values() for by_field in tokenizers), strict=False)
    by_text = not all(old.fingerprint == new.fingerprint or old.gives_the_ids_of(new) for old, new in pairs)
    sides = [
        Side(
            dataset.folder,
            dataset.shape,
            {name: tokenizer.spellings() for name, tokenizer in by_field.items()},
            by_text,
        )
        for dataset, by_field in zip(datasets, tokenizers, strict=True)
    ]
    tasks = [ShardToHash(side, *numbered) for side in (0, 1) for numbered in enumerate(datasets[side].shards)]
    stage = Stage("diff", partial(hash_shard, sides=sides))
    hashed = list(over_shards(tasks, stage, [dataset.folder for dataset in datasets], runner))
    records = [_records(datasets[side], [part for part in hashed if part.task.side == side]) for side in (0, 1)]
    del hashed

    pairing = Pairing(*records)
    old_partners, new_partners = pairing.partners
    same, changed = np.flatnonzero(pairing.is_same), np.flatnonzero(~pairing.is_same & (old_partners != UNPAIRED))
    kinds: dict[str, list[Int64Array | None]] = {
        "same": [same, old_partners[same]],
        "changed": [changed, old_partners[changed]],
        "added": [None, np.flatnonzero(new_partners == UNPAIRED)],
        "removed": [np.flatnonzero(old_partners == UNPAIRED), None],
    }
    counts = {kind: max(len(indices) for indices in pair if indices is not None) for kind, pair in kinds.items()}
    samples = {
        kind: [
            _versions(datasets, sides, records, [None if indices is None else int(indices[number]) for indices in pair])
            for number in range(min(counts[kind], SHOWN_RECORDS))
        ]
        for kind, pair in kinds.items()
    }
    tokens = [dataset.counts.to_json()["tokens_written"] for dataset in datasets]
    return DatasetDiff(
        [str(dataset.folder) for dataset in datasets], _settings(*datasets), counts, tokens, by_text, samples
    )


def _tokenizers_by_field(dataset: StoredDataset) -> dict[str, Tokenizer]:
    fields = sorted(dataset.shape.fields, key=lambda field: field.name)
    return {
        field.name: tokenizers_of(dataset)[field.tokenizer]
        for field in fields
        if field.tokenizer and field.role != "tags"
    }


def _settings(old: StoredDataset, new: StoredDataset) -> list[ChangedSetting]:
    """The settings that differ, including what a tokenizer's name does not show, such as a template that was edited in
    place.
    """
    settings = [
        setting
        for setting in changed_settings(old.header["config"], new.header["config"])
        if setting.key != "output.path"
    ]
    for key in sorted(old.header["tokenizers"].keys() & new.header["tokenizers"].keys()):
        before, now = old.header["tokenizers"][key], new.header["tokenizers"][key]
        templates = [entry.get("chat_templates", {}).get("default") for entry in (before, now)]
        if before["name"] == now["name"] and templates[0] != templates[1]:
            settings.append(ChangedSetting(f"{key} (its chat template)", *templates))
        elif before["name"] == now["name"] and before["fingerprint"] != now["fingerprint"]:
            settings.append(ChangedSetting(f"{key} (its fingerprint)", before["fingerprint"], now["fingerprint"]))
    return settings


def _records(dataset: StoredDataset, parts: list[Hashed]) -> HashedRecords:
    ids = np.concatenate([np.zeros(0, np.int64), *(part.record_ids for part in parts)])
    hashes = np.concatenate([np.zeros(0, np.uint64), *(part.hashes for part in parts)])
    shards = np.repeat(np.array([part.task.number for part in parts], np.int64), [len(part.hashes) for part in parts])
    order = np.argsort(ids)
    return HashedRecords(ids[order], hashes[order], shards[order], read_inputs(dataset) or Inputs([], []))


def _versions(
    datasets: list[StoredDataset], sides: list[Side], records: list[HashedRecords], indices: list[int | None]
) -> list[Version | None]:
    found: dict[int, list[Example]] = {}
    for side, index in enumerate(indices):
        if index is not None:
            examples = list(sides[side].examples(datasets[side].shards[int(records[side].shards[index])]))
            of_record = record_ids(np.array([example.id for example in examples])) == records[side].ids[index]
            found[side] = [examples[number] for number in np.flatnonzero(of_record)]
    versions: list[Version | None] = [None, None]
    for (side, examples), fields in zip(
        found.items(), marked([sides[side] for side in found], list(found.values())), strict=True
    ):
        (place,) = places_of(datasets[side], records[side].inputs, [examples[0].id])
        tokens = sum(len(field.ids) for example in examples for field in example.tokens.values())
        versions[side] = Version(place, tokens, fields)
    return versions
