"""Texar's datasets: aligned columns, held in memory and iterated in batches."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from raypack.compat.texar.batch import Batch
from raypack.compat.texar.columns import (
    RECORD,
    SCALAR,
    TEXT,
    Column,
    RecordColumn,
    ScalarColumn,
    TextColumn,
    with_defaults,
)
from raypack.compat.texar.vocab import Vocab

Hparams = Mapping[str, Any]
Device = str | torch.device | None

GENERAL: dict[str, Any] = {
    "batch_size": 64,
    "allow_smaller_final_batch": True,
    "shuffle": True,
    "seed": None,
    "max_dataset_size": -1,
    "bucket_boundaries": (),
    "bucket_batch_sizes": None,
    "bucket_length_fn": None,
} | dict.fromkeys(
    # Accepted and unused: they tune how the original loads, and a dataset here is read once, whole.
    (
        "name",
        "num_parallel_calls",
        "prefetch_buffer_size",
        "shuffle_buffer_size",
        "shard_and_shuffle",
        "lazy_strategy",
        "cache_strategy",
        "parallelize_processing",
    )
)


class _Data:
    """The base of Texar's datasets.

    Iterating gives an epoch's batches. Indexing and `len` are by example, for a DataLoader with `collate`.
    """

    _tuples = False  # whether an example is a tuple with an entry for each column

    def __init__(self, hparams: dict[str, Any], columns: Sequence[Column], device: Device) -> None:
        self.hparams, self.device, self._columns = hparams, device, columns
        self.batch_size = hparams["batch_size"]
        if twice := [name for name, count in Counter(self.list_items()).items() if count > 1]:
            raise ValueError(f"two fields are named {twice[0]}. Give each dataset its own data_name.")
        read = [column.read() for column in columns]
        if len(set(sizes := [len(examples) for examples in read])) > 1:
            raise ValueError(f"aligned datasets must have equally many examples, and these have {sizes}")
        rows = [row for row in zip(*read, strict=True) if all(entry is not None for entry in row)]
        self.discarded = sizes[0] - len(rows)
        self._rows = rows[: hparams["max_dataset_size"]] if hparams["max_dataset_size"] >= 0 else rows
        self._generator = None if hparams["seed"] is None else torch.Generator().manual_seed(hparams["seed"])
        self._batch_sizes = _batch_sizes(hparams)
        boundaries = hparams["bucket_boundaries"]
        self._buckets = [bisect_right(boundaries, self._length(row)) if boundaries else 0 for row in self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index] if self._tuples else self._rows[index][0]

    def __iter__(self) -> Iterator[Batch]:
        shuffled = self.hparams["shuffle"]
        waiting: list[list[Any]] = [[] for _ in self._batch_sizes]
        order = torch.randperm(len(self), generator=self._generator).tolist() if shuffled else range(len(self))
        for index in order:
            bucket = self._buckets[index]
            waiting[bucket].append(self[index])
            if len(waiting[bucket]) == self._batch_sizes[bucket]:
                yield self.collate(waiting[bucket])
                waiting[bucket] = []
        if self.hparams["allow_smaller_final_batch"]:
            yield from (self.collate(examples) for examples in waiting if examples)

    def collate(self, examples: Sequence[Any]) -> Batch:
        fields = {}
        for number, column in enumerate(self._columns):
            entries = [example[number] for example in examples] if self._tuples else examples
            for name, value in zip(column.names, column.collate(entries), strict=True):
                fields[name] = value.to(self.device) if self.device and isinstance(value, Tensor) else value
        return Batch(len(examples), fields)

    def list_items(self) -> list[str]:
        return [name for column in self._columns for name in column.names]

    def to(self, device: Device) -> "_Data":
        self.device = device
        return self

    def _length(self, row: tuple[Any, ...]) -> int:
        if measure := self.hparams["bucket_length_fn"]:
            fields: dict[str, Any] = {}
            for column, entry in zip(self._columns, row, strict=True):
                fields |= {name: value[0] for name, value in zip(column.names, column.collate([entry]), strict=True)}
            return int(measure(fields))
        lengths = [len(row[at]) for at, column in enumerate(self._columns) if isinstance(column, TextColumn)]
        if not lengths:
            raise ValueError("bucket_boundaries needs a text dataset or a bucket_length_fn")
        return max(lengths) if isinstance(self, PairedTextData) else lengths[0]


class MonoTextData(_Data):
    """Batches of `text`, `text_ids` and `length` from `hparams["dataset"]`."""

    def __init__(self, hparams: Hparams, device: Device = None, vocab: Vocab | None = None) -> None:
        hparams = with_defaults(hparams, GENERAL | {"dataset": {}})
        column = TextColumn(with_defaults(hparams["dataset"], TEXT), bool(hparams["bucket_boundaries"]), vocab)
        self.vocab = column.vocab
        self.text_name, self.text_id_name, self.length_name = column.names
        super().__init__(hparams, [column], device)


class PairedTextData(_Data):
    """The fields of `MonoTextData` for `source_dataset` and for `target_dataset`."""

    _tuples = True

    def __init__(self, hparams: Hparams, device: Device = None) -> None:
        hparams = with_defaults(hparams, GENERAL | {"source_dataset": {}, "target_dataset": {}})
        source = with_defaults(hparams["source_dataset"], TEXT | {"bos_token": None})
        target = with_defaults(hparams["target_dataset"], TEXT | {"vocab_share": False, "processing_share": False})
        _share(target, source if target["vocab_share"] else None, source if target["processing_share"] else None)
        columns = [
            TextColumn(side | {"data_name": side["data_name"] or name}, bool(hparams["bucket_boundaries"]))
            for name, side in (("source", source), ("target", target))
        ]
        self.vocab = self.source_vocab, self.target_vocab = columns[0].vocab, columns[1].vocab
        self.source_text_name, self.source_text_id_name, self.source_length_name = columns[0].names
        self.target_text_name, self.target_text_id_name, self.target_length_name = columns[1].names
        super().__init__(hparams, columns, device)


class MultiAlignedData(_Data):
    """The fields of each entry of `datasets`, whose `data_type` is `text`, `int`, `float` or `record`."""

    _tuples = True

    def __init__(self, hparams: Hparams, device: Device = None) -> None:
        hparams = with_defaults(hparams, GENERAL | {"datasets": ()})
        if not hparams["datasets"]:
            raise ValueError("datasets needs at least one entry")
        columns: list[Column] = []
        for entry in hparams["datasets"]:
            kind = entry.get("data_type", "text")
            if kind == "record":
                columns.append(RecordColumn(with_defaults(entry, RECORD | {"data_type": kind})))
            elif kind != "text":
                columns.append(ScalarColumn(with_defaults(entry, SCALAR)))
            else:
                shares = ("vocab_share_with", "processing_share_with")
                text = with_defaults(entry, TEXT | {"data_type": kind} | dict.fromkeys(shares))
                _share(text, *(_earlier_text(columns, key, text[key]) for key in shares))
                columns.append(TextColumn(text, bool(hparams["bucket_boundaries"])))
        super().__init__(hparams, columns, device)

    def vocab(self, name_or_id: str | int) -> Vocab | None:
        """The vocabulary of the entry with that `data_name` or index, if it is text."""
        names = [column.hparams["data_name"] for column in self._columns]
        column = self._columns[name_or_id if isinstance(name_or_id, int) else names.index(name_or_id)]
        return column.vocab if isinstance(column, TextColumn) else None


class ScalarData(_Data):
    """A number for each line."""

    def __init__(self, hparams: Hparams, device: Device = None) -> None:
        hparams = with_defaults(hparams, GENERAL | {"dataset": {}})
        column = ScalarColumn(with_defaults(hparams["dataset"], SCALAR))
        (self.data_name,) = column.names
        super().__init__(hparams, [column], device)


class RecordData(_Data):
    """Dicts, given as `data_source` or as the dataset's `records`, collated by `feature_original_types`."""

    def __init__(self, hparams: Hparams, device: Device = None, data_source: Iterable[Hparams] | None = None) -> None:
        hparams = with_defaults(hparams, GENERAL | {"dataset": {}})
        dataset = with_defaults(hparams["dataset"], RECORD) | ({} if data_source is None else {"records": data_source})
        super().__init__(hparams, [RecordColumn(dataset)], device)


def _share(text: dict[str, Any], vocab_from: Hparams | None, markers_from: Hparams | None) -> None:
    if vocab_from:
        text["vocab_file"] = vocab_from["vocab_file"]
    if markers_from:
        text.update(bos_token=markers_from["bos_token"], eos_token=markers_from["eos_token"])


def _earlier_text(columns: Sequence[Column], key: str, index: int | None) -> Hparams | None:
    if index is None:
        return None
    if not 0 <= index < len(columns) or not isinstance(columns[index], TextColumn):
        raise ValueError(f"{key} must be the index of an earlier text dataset, not {index}")
    return columns[index].hparams


def _batch_sizes(hparams: Hparams) -> list[int]:
    """A batch size for each bucket. Without boundaries there is one bucket."""
    boundaries = list(hparams["bucket_boundaries"] or ())
    sizes = list((boundaries and hparams["bucket_batch_sizes"]) or [hparams["batch_size"]] * (len(boundaries) + 1))
    if boundaries != sorted(set(boundaries)):
        raise ValueError(f"bucket_boundaries must rise, and are {boundaries}")
    if len(sizes) != len(boundaries) + 1:
        raise ValueError(f"{len(boundaries)} bucket_boundaries need {len(boundaries) + 1} bucket_batch_sizes")
    if min(sizes) < 1:
        raise ValueError(f"a batch size must be at least 1, not {min(sizes)}")
    if len(set(sizes)) > 1 and not hparams["allow_smaller_final_batch"]:
        raise ValueError("without allow_smaller_final_batch, all bucket_batch_sizes must be equal")
    return sizes
