"""CLaF's collators, which pad dicts of columns of words and characters.

Against the original:

- Kept: The collators change their arguments in place. Nothing is truncated: a row beyond `max_len` raises.
- Corrected: `pad_value` reaches every feature, in both collators. Columns in `skip_keys` pass through. Empty rows,
  empty words, tensor columns and any depth work.
- Corrected: A column is float32 if any value in it is a float, else int64, bools included. `get_token_type` looks at
  every leaf in the same way.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from raypack.compat.rows import joined, longest
from raypack.core.ragged import Ragged, offsets_of
from raypack.transform.padding import pad

LEAST_CHARACTERS = 10  # of a "char" column, for the kernels of CLaF's character convolution
ELMO_CHARACTERS = 50
ELMO_PAD = 261


@dataclass
class Batch:
    """The features and labels of one batch."""

    features: dict[str, Any]
    labels: dict[str, Any]

    def __len__(self) -> int:
        return 2


def make_batch(features: dict[str, Any], labels: dict[str, Any]) -> Batch:
    return Batch(features, labels)


def get_token_type(tokens: Sequence[Any]) -> type:
    """`int` or `float`, whichever holds every leaf; for anything else, the first leaf's type.

    >>> get_token_type([[1], [2]]), get_token_type([1, 2.5])
    (<class 'int'>, <class 'float'>)
    """
    kinds = list(dict.fromkeys(map(type, _leaves(tokens))))
    if all(issubclass(kind, Integral) for kind in kinds):
        return int
    return float if all(issubclass(kind, Real) for kind in kinds) else kinds[0]


def padding_tokens(tokens: Any, max_len: int | None = None, token_name: str | None = None, pad_value: float = 0) -> Any:
    """Nested lists as a tensor, padded on the right at every depth. A flat list comes back as it is.

    >>> padding_tokens([[[1, 2], [3]], [[4]]]).tolist()
    [[[1, 2], [3, 0]], [[4, 0], [0, 0]]]
    """
    depth, leaf = _probe(tokens)
    if depth < 2:
        return tokens
    if depth == 2 and any(len(row) and isinstance(row[0], dict) for row in tokens):
        tokens = [[pad_value] * len(row) if len(row) and isinstance(row[0], dict) else row for row in tokens]
    if leaf is None and token_name in ("char", "elmo"):
        depth = max(depth, 3)

    outer_offsets, rows = [], tokens
    for _ in range(depth - 2):
        outer_offsets.append(offsets_of(list(map(len, rows))))
        rows = list(chain.from_iterable(rows))
    lists = joined(rows)
    dtype = _dtype(lists.values)
    if depth == 2:
        return torch.from_numpy(pad(lists, _width(lists, max_len), pad_value, dtype=dtype))

    characters = max(longest(lists), LEAST_CHARACTERS if token_name == "char" else 0)
    if token_name == "elmo":
        characters, pad_value = _width(lists, ELMO_CHARACTERS), ELMO_PAD
    cells = pad(lists, characters, pad_value, dtype=dtype)
    while outer_offsets:
        lists = Ragged(cells, outer_offsets.pop())
        cells = pad(lists, _width(lists, None if outer_offsets else max_len), pad_value)
    return torch.from_numpy(cells)


class PadCollator:
    """Turns the columns of two dicts into tensors, in place. Features are padded; labels are not."""

    def __init__(
        self, cuda_device_id: int | None = None, pad_value: float = 0, skip_keys: Collection[str] = ("text",)
    ) -> None:
        self.cuda_device_id = cuda_device_id
        self.pad_value = pad_value
        self.skip_keys = skip_keys

    def __call__(self, features: dict[str, Any], labels: dict[str, Any]) -> Batch:
        self.collate(features, pad_value=self.pad_value)
        self.collate(labels, apply_pad=False)
        return make_batch(features, labels)

    def collate(self, datas: dict[str, Any], apply_pad: bool = True, pad_value: float = 0) -> None:
        self._convert(datas, dict.fromkeys(datas, pad_value) if apply_pad else {})

    def _convert(self, datas: dict[str, Any], pad_values: dict[str, float]) -> None:
        for name, data in datas.items():
            if name in self.skip_keys:
                continue
            if not isinstance(data, dict):
                datas[name] = self._tensor(name, data, pad_values.get(name), None)
                continue
            for key, column in data.items():
                if key not in self.skip_keys:
                    data[key] = self._tensor(f"{name}.{key}", column, pad_values.get(name), key)

    def _tensor(self, name: str, column: Any, pad_value: float | None, token_name: str | None) -> Tensor:
        try:
            if pad_value is not None and not isinstance(column, Tensor):
                column = padding_tokens(column, token_name=token_name, pad_value=pad_value)
            if not isinstance(column, Tensor):
                values = np.array(column)
                column = torch.from_numpy(values.astype(_dtype(values), copy=False))
        except ValueError as error:
            raise ValueError(f"column {name} must be numbers, in rows of one length unless padded: {error}") from None
        return column if self.cuda_device_id is None else column.cuda(self.cuda_device_id)


class FeatLabelPadCollator(PadCollator):
    """Also pads the labels named in `apply_pad_labels`, each with its entry in `apply_pad_values`."""

    def __call__(
        self,
        features: dict[str, Any],
        labels: dict[str, Any],
        apply_pad_labels: Sequence[str] = (),
        apply_pad_values: Sequence[float] = (),
    ) -> Batch:
        self.collate(features)
        self.collate(labels, False, apply_pad_labels, apply_pad_values)
        return make_batch(features, labels)

    def collate(  # type: ignore[override]  # the original's signature
        self,
        datas: dict[str, Any],
        apply_pad: bool = True,
        apply_pad_labels: Sequence[str] = (),
        apply_pad_values: Sequence[float] = (),
    ) -> None:
        if len(apply_pad_values) < len(apply_pad_labels):
            raise ValueError("apply_pad_values needs a value for each of apply_pad_labels")
        listed = dict(zip(apply_pad_labels, apply_pad_values, strict=False))
        self._convert(datas, (dict.fromkeys(datas, self.pad_value) if apply_pad else {}) | listed)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _probe(value: Any) -> tuple[int, Any]:
    """The first leaf's depth and the leaf. Where every list is empty, the deepest list's depth and None."""
    if not _is_nested(value):
        return 0, value
    deepest = 0
    for item in value:
        depth, leaf = _probe(item)
        if leaf is not None:
            return depth + 1, leaf
        deepest = max(deepest, depth)
    return deepest + 1, None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if _is_nested(value):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _dtype(values: npt.NDArray[Any]) -> type:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"found {values.dtype.name} values; a collator passes on the columns in its skip_keys")
    return np.float32 if values.dtype.kind == "f" and values.size else np.int64


def _width(lists: Ragged, limit: int | None) -> int:
    needed = longest(lists)
    if limit is not None and needed > limit:
        raise RuntimeError(f"a list of {needed} does not fit in {limit}, and padding_tokens does not truncate")
    return needed if limit is None else limit
