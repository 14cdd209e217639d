"""Texar's batch, its padding, and the collates that need no files."""

from collections.abc import ItemsView, KeysView, Mapping, Sequence, ValuesView
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from raypack.compat.rows import flattened
from raypack.core.ragged import Int64Array
from raypack.transform.padding import pad_flat


class Batch:
    """Fields by attribute or by key. Its length is the batch size."""

    def __init__(self, batch_size: int, batch: Mapping[str, Any] | None = None, **fields: Any) -> None:
        self.batch_size = batch_size
        self._fields = {**(batch or {}), **fields}

    def __getattr__(self, name: str) -> Any:
        # Unpickling asks for attributes before there are any fields.
        if name not in self.__dict__.get("_fields", ()):
            raise AttributeError(f"the batch has no field {name}")
        return self._fields[name]

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def __len__(self) -> int:
        return self.batch_size

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def values(self) -> ValuesView[Any]:
        return self._fields.values()

    def items(self) -> ItemsView[str, Any]:
        return self._fields.items()


def padded_batch(
    examples: Sequence[Any], pad_length: int | None = None, pad_value: int = 0
) -> tuple[npt.NDArray[np.int64], list[int]]:
    """The examples padded on the right, and their lengths.

    >>> ids, lengths = padded_batch([[4, 5], [6]])
    >>> ids.tolist(), lengths
    ([[4, 5], [6, 0]], [2, 1])
    """
    values, lengths = flattened(examples)
    return pad_flat(values, lengths, width_of(lengths, pad_length), pad_value, "right", np.int64), lengths.tolist()


def width_of(lengths: Int64Array, pad_length: int | None) -> int:
    needed = lengths.item(lengths.argmax()) if len(lengths) else 0  # argmax starts faster than max
    if pad_length and needed > pad_length:
        raise ValueError(f"an example of {needed} does not fit pad_length {pad_length}. Truncate it first.")
    return pad_length or needed


def collate_id_pairs(examples: Sequence[tuple[Any, Any]]) -> Batch:
    """`src` and `tgt`, each padded to its own longest."""
    src, tgt = (torch.from_numpy(padded_batch([pair[side] for pair in examples])[0]) for side in (0, 1))
    return Batch(len(examples), src=src, tgt=tgt)


def collate_numbers_strings(examples: Sequence[tuple[Any, Any]]) -> Batch:
    """`numbers` and `strings` as arrays, unpadded."""
    numbers, strings = (np.array([pair[side] for pair in examples]) for side in (0, 1))
    return Batch(len(examples), numbers=numbers, strings=strings)


def collate_text(examples: Sequence[Any]) -> Batch:
    """The examples as they are, under `text`."""
    return Batch(len(examples), text=examples)
