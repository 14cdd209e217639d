"""The examples that `raypack.pack` is given. Every rank checks them all, and converts only its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from torch import Tensor

from raypack.core.field import IGNORE, PerToken
from raypack.core.ragged import Int64Array, offsets_of
from raypack.errors import InputError

_MASKS = ("labels", "loss_mask")
_MADE = {"segment_ids", "position_ids", "seq_lengths", "example_ids", "example_offsets", "source_ids", "shift_labels"}
_MADE |= {"noised_input_ids", "attention_mask", "num_trained_tokens", "num_examples", "dp_size", "last_in_step"}


class Rollouts:
    """One step's examples, with each one's length and trained tokens, and the values that each has one of."""

    def __init__(self, examples: Sequence[Mapping[str, Any]], max_tokens: int) -> None:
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

        keys = [key for key in examples[0] if key not in ("input_ids", "attention_mask", *_MASKS)]
        self._lists = [key for key in keys if _is_list(examples[0][key])]
        self._masks = [key for key in _MASKS if key in examples[0]]
        self.trained = np.array([self._count_trained(index) for index in range(len(examples))], np.int64)
        self.values = {key: self._values(key) for key in keys if key not in self._lists}

    def _count_trained(self, index: int) -> int:
        """It also checks the lengths of the example's lists. Nothing predicts the first token, so that never counts."""
        example, length = self._examples[index], int(self.lengths[index])
        for key in (*self._masks, *example.keys() & {"attention_mask"}):
            if not _is_list(example[key]) or len(example[key]) != length:
                _refuse(index, f"has {length:,} input_ids, and its {key} is no list of that length")
        if "attention_mask" in example and not _array(example["attention_mask"]).all():
            _refuse(index, "has padding, by its attention_mask. Remove that first")
        masked, first = length, True
        if len(self._masks) == 1 and isinstance(own := example[self._masks[0]], list):  # far faster than converting it
            untrained = IGNORE if self._masks == ["labels"] else 0
            masked, first = length - own.count(untrained), own[0] != untrained
        elif self._masks:
            mask = self._mask(index)
            masked, first = int(np.count_nonzero(mask)), bool(mask[0])
        for key in self._lists:
            size = len(example[key]) if _is_list(example[key]) else None
            if size != length and (size != masked or not self._masks):
                has = "no list" if size is None else f"{size:,} entries"
                or_trained = f", or each of the {masked:,} that are trained on" if self._masks else ""
                _refuse(index, f"has {has} in {key}, which needs one for each of its {length:,} tokens{or_trained}")
        return masked - first

    def _mask(self, index: int) -> npt.NDArray[np.bool_]:
        example = self._examples[index]
        masks = [_array(example[key]) != (IGNORE if key == "labels" else 0) for key in self._masks]
        return masks[0] if len(masks) == 1 else np.logical_and(*masks) if masks else np.ones(self.lengths[index], bool)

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
        indices, offsets = chosen.tolist(), offsets_of(self.lengths[chosen]).tolist()
        ids, trained = np.empty(offsets[-1], np.int64), np.empty(offsets[-1], bool)
        for index, start, stop in zip(indices, offsets, offsets[1:], strict=False):
            example, own = self._examples[index], _array(self._examples[index]["input_ids"])
            if own.dtype.kind not in "iu" or own.ndim != 1 or own.min() < 0:
                _refuse(index, "has input_ids that are not a flat list of token ids")
            ids[start:stop], trained[start:stop] = own, (mask := self._mask(index))
            if "labels" in example and (_array(example["labels"]) != own)[mask].any():
                _refuse(index, "has labels that differ from its input_ids. They must not be shifted")
            if "loss_mask" in example and (_array(example["loss_mask"]) != 1)[mask].any():
                _refuse(index, "has a loss_mask with other values than 0 and 1. Give weights under another key")
        per_token = dict(self._per_token(key, indices, offsets, trained) for key in self._lists)
        return ids, np.where(trained, ids, IGNORE), per_token

    def _per_token(
        self, key: str, indices: list[int], offsets: list[int], trained: np.ndarray
    ) -> tuple[PerToken, np.ndarray]:
        # All ranks take the shape from the same example, since a rank may have none of its own.
        model = _array(next((example[key] for example in self._examples if len(example[key])), [0.0]))
        arrays = [_array(self._examples[index][key]) for index in indices]
        for index, own in zip([0, *indices], [model, *arrays], strict=True):
            if own.dtype.kind not in "biuf" or own.ndim > 2 or (len(own) and own.shape[1:] != model.shape[1:]):
                _refuse(index, f"has a {key} that is not a list of numbers, or of vectors of one size")
        whole = all(own.dtype.kind != "f" for own in [model, *arrays] if len(own))
        values = np.zeros((offsets[-1], *model.shape[1:]), np.int64 if whole else np.float32)
        for own, start, stop in zip(arrays, offsets, offsets[1:], strict=False):
            if len(own):
                values[start:stop][slice(None) if len(own) == stop - start else trained[start:stop]] = own
        return PerToken(key, "int64" if whole else "float32", *model.shape[1:]), values.reshape(-1)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError:  # vectors of unequal size
        return np.asarray(value, object)


def _refuse(index: int, words: str) -> NoReturn:
    raise InputError(f"pack: example {index} {words}.")
