"""The packing ops of Tensor2Tensor and Mesh TensorFlow, without TensorFlow.

As there, 0 is padding: an example's length is its count of values that are not 0.

Against the original:

- Kept: A length is a count of values that are not 0, so `[5,0,6,7]` packs as `[5,0,6]`. An over-long example keeps its
  head and loses its EOS, uncounted. An empty example takes a segment number.
- Kept: First fit tries the newest 1,000 rows; 10 with a single `max_length`; one without `use_custom_ops` or with more
  than two keys. `pack_dataset` starts afresh after as many examples as its largest length.
- Corrected: An id beyond int32 raises instead of wrapping. No examples give no rows.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from raypack.compat.rows import joined, longest
from raypack.core.ragged import positions
from raypack.packing.first_fit import first_fit
from raypack.transform.padding import fill_around, pad

Array = npt.NDArray[Any]

WINDOW = 1000  # how many of the newest rows are tried
OLD_WINDOW = 10  # the same, in the three-argument op


class InvalidArgument(ValueError):
    """Stands for TensorFlow's error of that name."""


def pack_sequences2(
    inputs: Any,
    targets: Any,
    inputs_max_length: int | None = None,
    targets_max_length: int | None = None,
    *,
    max_length: int | None = None,
) -> tuple[Any, ...]:
    """Packed ids, segmentation and position for the inputs, then for the targets. One length selects the older op.

    >>> [part.tolist() for part in pack_sequences2([[1, 2], [3, 0]], [[4], [5]], 4, 2)[:3]]
    [[[1, 2, 3, 0]], [[1, 1, 2, 0]], [[0, 1, 0, 0]]]
    """
    capacities = [length for length in (inputs_max_length, targets_max_length, max_length) if length is not None]
    if not capacities or (max_length is not None and len(capacities) > 1):
        raise TypeError("give either inputs_max_length and targets_max_length, or max_length")
    features = [_array(inputs), _array(targets)]
    if any(feature.ndim != 2 or feature.dtype.kind not in "iu" for feature in features):
        raise InvalidArgument("inputs and targets must be matrices of integers")
    features = [feature.astype(np.int64, copy=False) for feature in features]
    packed = (
        _pack(features, capacities, WINDOW) if len(capacities) == 2 else _pack(features, capacities * 2, OLD_WINDOW)
    )
    return (*(_like(inputs, part) for part in packed[0]), *(_like(targets, part) for part in packed[1]))


def pack_sequences_k(inputs: Sequence[Any], max_lengths: Sequence[int]) -> tuple[list[Any], list[Any], list[Any]]:
    """Lists of packed values, segmentations and positions, for features of shape `[N, T]` or `[N, T, D]`."""
    features = [_array(feature) for feature in inputs]
    for number, feature in enumerate(features):
        if feature.ndim not in (2, 3) or feature.dtype.name not in ("int32", "int64", "float32"):
            raise InvalidArgument(
                f"input {number} must have rank 2 or 3 and be int32, int64, float32 or bfloat16, "
                f"not rank {feature.ndim} and {feature.dtype}"
            )
    packed = _pack(features, max_lengths, WINDOW)
    values, segmentations, places = (
        [_like(given, part) for given, part in zip(inputs, parts, strict=True)] for parts in zip(*packed, strict=True)
    )
    return values, segmentations, places


def pack_dataset(
    dataset: Any,
    length: int | Mapping[str, int],
    keys: Sequence[str] | None = None,
    use_custom_ops: bool = False,
    *,
    dtype: npt.DTypeLike | None = None,
) -> Any:
    """Rows of `k`, `k_segmentation` and `k_position`: a Ray Dataset from one, else an iterable of dicts.

    Unless `dtype` is given, tokens are int64 for Tensor2Tensor's call (one length, two keys) and int32 for Mesh's.
    """
    packer = _ChunkPacker(length, keys, use_custom_ops, dtype)
    if hasattr(dataset, "map_batches"):
        packer = packer.for_keys(dataset.columns() or []) if keys is None else packer
        return dataset.map_batches(packer.pack, batch_size=packer.chunk_size, batch_format="numpy")
    return _PackedRows(dataset, packer)


@dataclass(frozen=True)
class _ChunkPacker:
    """Packs one batch of examples at a time, as the original op does."""

    length: int | Mapping[str, int]
    keys: Sequence[str] | None
    use_custom_ops: bool
    dtype: npt.DTypeLike | None

    def for_keys(self, present: Iterable[str]) -> "_ChunkPacker":
        return self if self.keys is not None else replace(self, keys=list(present))

    @property
    def capacities(self) -> dict[str, int]:
        if not isinstance(self.length, Mapping):
            return dict.fromkeys(self.keys or (), self.length)
        if missing := [key for key in self.keys or () if key not in self.length]:
            raise ValueError(f"length has no entry for {missing[0]}")
        return {key: self.length[key] for key in self.keys or ()}

    @property
    def chunk_size(self) -> int:
        return max([1, *self.capacities.values()])

    def pack(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, Array]:
        capacities = self.capacities
        features = [_matrix(columns, key, capacity) for key, capacity in capacities.items()]
        window = WINDOW if self.use_custom_ops and len(features) <= 2 else 1
        dtype = self.dtype or (np.int32 if isinstance(self.length, Mapping) or len(features) != 2 else np.int64)
        rows = {}
        for key, parts in zip(capacities, _pack(features, list(capacities.values()), window), strict=True):
            tokens, rows[f"{key}_segmentation"], rows[f"{key}_position"] = parts
            rows[key] = tokens.astype(dtype, copy=False)
            if not np.array_equal(rows[key], tokens):
                raise ValueError(f"{key} holds an id that does not fit {np.dtype(dtype)}. Pass dtype='int64'.")
        return {key + end: rows[key + end] for key in capacities for end in ("", "_segmentation", "_position")}


@dataclass(frozen=True)
class _PackedRows:
    """The packed rows of a dataset of examples.

    Can be iterated as often as its examples can, so a second epoch is not silently empty.
    """

    examples: Iterable[Mapping[str, Any]]
    packer: _ChunkPacker

    def __iter__(self) -> Iterator[dict[str, Array]]:
        examples, packer = iter(self.examples), self.packer
        for first in examples:
            packer = packer.for_keys(first)
            chunk = [first, *islice(examples, packer.chunk_size - 1)]
            keys = [key for key in packer.capacities if all(key in example for example in chunk)]
            rows = packer.pack({key: [example[key] for example in chunk] for key in keys})
            for row in zip(*rows.values(), strict=True):
                yield dict(zip(rows, row, strict=True))


def _matrix(columns: Mapping[str, Sequence[Any]], key: str, capacity: int) -> Array:
    if key not in columns:
        raise ValueError(f"an example has no key {key}")
    try:
        rows = joined([example[:capacity] for example in columns[key]])
    except (TypeError, IndexError, ValueError):
        rows = None
    if rows is None or rows.values.ndim != 1 or (rows.values.size and rows.values.dtype.kind not in "iu"):
        raise ValueError(f"{key} must be a 1-D sequence of integers in every example. Leave it out of keys.")
    return pad(rows, longest(rows), dtype=np.int64)


def _pack(features: Sequence[Array], capacities: Sequence[int], window: int) -> list[tuple[Array, Array, Array]]:
    if not features or len(features) != len(capacities) or min(capacities) < 0:
        raise InvalidArgument(f"each of the {len(features)} inputs needs a length, and got {list(capacities)}")
    if len(sizes := {len(feature) for feature in features}) > 1:
        raise InvalidArgument(f"the inputs must hold equally many examples, not {sorted(sizes)}")
    heads = [feature[:, :capacity] for feature, capacity in zip(features, capacities, strict=True)]
    lengths = np.array([(head.any(axis=2) if head.ndim == 3 else head != 0).sum(axis=1) for head in heads])
    row_of = first_fit(lengths.T, capacities, window=window)
    order, segments = row_of.argsort(kind="stable"), np.bincount(row_of)
    numbers, lengths = positions(segments) + 1, lengths.take(order, axis=1)
    filled = np.add.reduceat(lengths, segments.cumsum() - segments, axis=1)

    packed = []
    for head, counts, used, capacity in zip(heads, lengths, filled, capacities, strict=True):
        values = head.take(order, axis=0)[np.arange(head.shape[1]) < counts[:, None]]
        real = np.arange(capacity) < used[:, None]
        segmentation = fill_around(numbers.repeat(counts), real, 0, np.int32)
        packed.append((fill_around(values, real, 0), segmentation, fill_around(positions(counts), real, 0, np.int32)))
    return packed


def _array(feature: Any) -> Array:
    """NumPy has no bfloat16 of its own. float32 holds it exactly, and `_like` turns it back."""
    if isinstance(feature, Tensor):
        return (feature.float() if feature.dtype == torch.bfloat16 else feature).numpy(force=True)
    if isinstance(feature, list | tuple) and not feature:
        return np.zeros((0, 0), dtype=np.int64)
    array = np.asarray(feature)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _like(given: Any, result: Array) -> Any:
    """A tensor for a tensor, else an array."""
    floats = result.dtype.kind == "f"
    if isinstance(given, Tensor):
        return torch.from_numpy(result).to(given.device, given.dtype if floats else None)
    return result.astype(given.dtype, copy=False) if floats and isinstance(given, np.ndarray) else result
