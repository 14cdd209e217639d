"""The examples that `raypack.pack` is given. Every rank checks them all, so that all raise the same error."""

import contextlib
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from torch import Tensor

from raypack.core.columns import MASK_NAMES
from raypack.core.field import IGNORE, PerToken
from raypack.core.ragged import Int64Array, offsets_of
from raypack.errors import ConfigError, InputError

_MADE = {"segment_ids", "position_ids", "seq_lengths", "example_ids", "example_offsets", "source_ids", "shift_labels"}
_MADE |= {"noised_input_ids", "attention_mask", "num_trained_tokens", "num_examples", "dp_size", "last_in_step"}


class Rollouts:
    """One step's examples, with each one's length and trained tokens, and the values that each has one of."""

    def __init__(self, examples: Sequence[Mapping[str, Any]], max_tokens: int, declared: Collection[str]) -> None:
        """`declared` has the keys that are values, even if they look like masks or are named like them."""
        self._examples = examples = list(examples)
        if not examples:
            raise InputError("pack needs at least one example.")
        for index, example in enumerate(examples):
            if not isinstance(example, Mapping) or not _is_list(example.get("input_ids")):
                _refuse(index, "is not a dict with a list of input_ids")
            if other := example.keys() ^ examples[0].keys():
                _refuse(index, f"and example 0 differ in the key {min(other)!r}. All need the same keys")
        if taken := examples[0].keys() & _MADE - {"attention_mask"}:
            _refuse(0, f"has the key {min(taken)!r}, which pack makes itself. Leave it out, or rename it")
        self.lengths = np.array([len(example["input_ids"]) for example in examples], np.int64)
        for index in np.flatnonzero((self.lengths > max_tokens) | (self.lengths == 0))[:1].tolist():
            _refuse(index, f"has {self.lengths[index]:,} tokens, and must have from 1 to max_tokens, {max_tokens:,}")

        keys = [key for key in examples[0] if key not in ("input_ids", "attention_mask", "labels")]
        if unknown := [key for key in declared if key not in keys]:
            raise ConfigError(f"pack: values names {unknown[0]!r}, which is none of the examples' values.")
        self._masks = [key for key in ("labels", *MASK_NAMES) if key in examples[0] and key not in declared]
        # A trainer may read its own name for the mask from the batch, so only `loss_mask` gives way to `labels`.
        keys = [key for key in keys if key != "loss_mask" or key in declared]
        self._ids = [self._checked_ids(index) for index in range(len(examples))]
        self._trained = [self._checked_mask(index) for index in range(len(examples))]
        # Nothing predicts the first token, so that never counts.
        self.trained = np.array([np.count_nonzero(mask[1:]) for mask in self._trained], np.int64)
        self._lists = dict(self._checked_lists(key) for key in keys if _is_list(examples[0][key]))
        self.values = {key: self._values(key) for key in keys if not _is_list(examples[0][key])}
        for column, arrays in self._lists.items():
            if not self._masks and column.name not in declared and _looks_like_a_mask(column, arrays):
                raise InputError(
                    f"pack: {column.name} holds only 0 and 1, like a mask, but every token would be trained on. If it "
                    f"marks the tokens to train on, name it loss_mask. If not, pass values=[{column.name!r}]."
                )

    def _checked_ids(self, index: int) -> np.ndarray:
        ids = _array(self._examples[index]["input_ids"])
        if ids.dtype.kind not in "iu" or ids.ndim != 1 or ids.min() < 0:
            _refuse(index, "has input_ids that are not a flat list of token ids")
        return ids

    def _checked_mask(self, index: int) -> npt.NDArray[np.bool_]:
        """The tokens that all of the example's masks train on."""
        example, ids = self._examples[index], self._ids[index]

        def entries(key: str) -> np.ndarray:
            if (array := _array(example[key])).shape != ids.shape or array.dtype.kind not in "biuf":
                _refuse(index, f"has {len(ids):,} input_ids, and its {key} is no list of that length")
            return array

        if "attention_mask" in example and not entries("attention_mask").all():
            _refuse(index, "has padding, by its attention_mask. Remove that first")
        masks, trained = {key: entries(key) for key in self._masks}, np.ones(len(ids), bool)
        for key, mask in masks.items():
            trained &= mask != (IGNORE if key == "labels" else 0)
        for key, mask in masks.items():
            if key == "labels" and (trained & (mask != ids)).any():
                _refuse(index, "has labels that differ from its input_ids. They must not be shifted")
            if key != "labels" and (trained & (mask != 1)).any():
                _refuse(index, f"has a {key} with other values than 0 and 1. Give weights under another key")
        return trained

    def _checked_lists(self, key: str) -> tuple[PerToken, list[np.ndarray]]:
        """A key's column, whose type all the examples decide together, and each example's entries."""
        arrays = [_array(example[key]) for example in self._examples]
        vector = next((array.shape[1:] for array in arrays if array.ndim and len(array)), ())
        for index, (array, trained) in enumerate(zip(arrays, self._trained, strict=True)):
            size = len(array) if array.ndim else None
            if size != len(trained) and size != (masked := np.count_nonzero(trained)):
                has = "no list" if size is None else f"{size:,} entries"
                needs = f"one for each of its {len(trained):,} tokens"
                or_trained = f", or each of the {masked:,} that are trained on" if self._masks else ""
                _refuse(index, f"has {has} in {key}, which needs {needs}{or_trained}")
            if array.dtype.kind not in "biuf" or array.ndim > 2 or (size and array.shape[1:] != vector):
                _refuse(index, f"has a {key} that is not a list of numbers, or of vectors of one size")
        kinds = {array.dtype.kind for array in arrays if len(array)}
        return PerToken(key, "int64" if kinds and "f" not in kinds else "float32", *vector), arrays

    def _values(self, key: str) -> pa.Array:
        values = [example[key] for example in self._examples]
        for index in (index for index, value in enumerate(values) if value is None or _is_list(value)):
            _refuse(index, f"has no single value for {key}")
        try:
            array = pa.array([value.item() if hasattr(value, "item") else value for value in values])
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise InputError(f"pack: the examples' values for {key} are not of one type: {error}") from None
        return array.cast(pa.float32()) if pa.types.is_floating(array.type) else array

    def tokens(self, chosen: Int64Array) -> tuple[np.ndarray, np.ndarray, dict[PerToken, np.ndarray]]:
        """The chosen examples' ids, labels and per-token values, each joined into one flat array."""
        offsets = offsets_of(self.lengths[chosen]).tolist()
        ids, trained = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], bool)
        per_token = {
            column: np.zeros((offsets[-1], column.size) if column.size else offsets[-1], column.dtype)
            for column in self._lists
        }
        for index, start, stop in zip(chosen.tolist(), offsets, offsets[1:], strict=False):
            ids[start:stop], trained[start:stop] = self._ids[index], self._trained[index]
            for column, values in per_token.items():
                if len(array := self._lists[column][index]):
                    values[start:stop][slice(None) if len(array) == stop - start else self._trained[index]] = array
        return ids, np.where(trained, ids, IGNORE), {column: values.ravel() for column, values in per_token.items()}


def _looks_like_a_mask(column: PerToken, arrays: list[np.ndarray]) -> bool:
    """Whether the examples' lists, taken together, are integers or booleans with both 0 and 1 and nothing else."""
    if column.dtype != "int64" or column.size:
        return False
    return min(array.min() for array in arrays) == 0 and max(array.max() for array in arrays) == 1


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, list) and value and type(value[0]) in (int, float):
        code = "q" if isinstance(value[0], int) else "d"
        with contextlib.suppress(struct.error, TypeError):  # for a list of one type, three times as fast as NumPy
            return np.frombuffer(struct.pack(f"{len(value)}{code}", *value), code)
    try:
        return np.asarray(value)
    except ValueError:  # vectors of unequal size
        return np.asarray(value, object)


def _refuse(index: int, words: str) -> NoReturn:
    raise InputError(f"pack: example {index} {words}.")
