"""The examples that `raypack.pack` is given. Every rank checks them all, so that all raise the same error."""

import contextlib
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from torch import Tensor

from raypack.core.columns import MASK_NAMES
from raypack.core.field import IGNORE, PerToken
from raypack.core.ragged import Int64Array, as_arrow, offsets_of
from raypack.errors import ConfigError, InputError
from raypack.transform.columns import TREE_CELLS, TREE_ENDS, TREE_NODES

_MADE = {"segment_ids", "position_ids", "seq_lengths", "example_ids", "example_offsets", "source_ids", "shift_labels"}
_MADE |= {"noised_input_ids", "attention_mask", "num_trained_tokens", "num_examples", "dp_size", "last_in_step"}
_MADE |= {TREE_NODES, TREE_CELLS, TREE_ENDS}

Coverage = Literal["token", "trained", "completion", "example"]  # what a list has an entry for


class Rollouts:
    """One step's examples, with each one's length and trained tokens, and the values that each has one of."""

    def __init__(
        self, examples: Sequence[Mapping[str, Any]], max_tokens: int, declared: Mapping[str, Coverage | None]
    ) -> None:
        """`declared` has the keys that are values, even if they look like masks or are named like them."""
        if wrong := [coverage for coverage in declared.values() if coverage not in (None, *get_args(Coverage))]:
            raise ConfigError(f"pack: values takes {', '.join(get_args(Coverage))} for a key; got {wrong[0]!r}.")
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
        self.ids = [self._checked_ids(index) for index in range(len(examples))]
        self._trained = [self._checked_mask(index) for index in range(len(examples))]
        # Nothing predicts the first token, so that never counts.
        self.trained = np.array([np.count_nonzero(mask[1:]) for mask in self._trained], np.int64)
        self.values = {key: self._values(key) for key in keys if not _is_list(examples[0][key])}
        self.entry_shapes: dict[str, tuple[int, ...]] = {}  # of the keys whose entries have several dimensions
        self._lists: dict[PerToken, list[np.ndarray]] = {}
        for key in (key for key in keys if key not in self.values):
            self._add_list(key, [_array(example[key]) for example in examples], declared.get(key))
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
        example, ids = self._examples[index], self.ids[index]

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

    def _add_list(self, key: str, arrays: list[np.ndarray], coverage: Coverage | None) -> None:
        """All the examples together decide a key's type and meaning, so that those are the same on every rank."""
        fits = [self._fits(array, trained, coverage) for array, trained in zip(arrays, self._trained, strict=True)]
        is_vector = coverage == "example" or (coverage is None and not any(fits) and self._looks_like_vectors(arrays))
        if not is_vector and not all(fits):
            self._refuse_length(key, arrays, fits.index(False), coverage)
        entries = [array[None] for array in arrays] if is_vector else arrays
        entry_shape = next((array.shape[1:] for array in entries if len(array)), ())
        for index, array in enumerate(entries):
            if array.dtype.kind not in "biuf" or (len(array) and array.shape[1:] != entry_shape) or 0 in entry_shape:
                _refuse(index, f"has a {key} that is not a list of numbers, or of vectors of one size")
        kinds = {array.dtype.kind for array in arrays if len(array)}
        dtype: Literal["int64", "float32"] = "int64" if kinds and "f" not in kinds else "float32"
        size = math.prod(entry_shape) if entry_shape else None
        self.entry_shapes |= {key: entry_shape} if len(entry_shape) > 1 else {}
        if is_vector:
            self.values[key] = pa.FixedSizeListArray.from_arrays(as_arrow(np.array(arrays, dtype).ravel()), size)
        else:
            self._lists[PerToken(key, dtype, size)] = [array.reshape(-1, size) if size else array for array in arrays]

    @staticmethod
    def _fits(array: np.ndarray, trained: npt.NDArray[np.bool_], coverage: Coverage | None) -> bool:
        """Whether a list's length is one that the coverage allows. Where two meanings fit, they are the same tokens."""
        size, tokens = len(array) if array.ndim else -1, len(trained)
        if size == tokens:
            return coverage != "trained" or bool(trained.all())
        count = np.count_nonzero(trained)
        completion = tokens - int(trained.argmax()) if count else 0  # from the first trained token on
        if coverage == "completion" or (coverage is None and not count):
            return completion <= size <= tokens
        return (coverage is None and size == completion) or (coverage != "token" and size == count)

    def _looks_like_vectors(self, arrays: list[np.ndarray]) -> bool:
        """Whether the lists have one size, which is not just one off the number of each example's tokens."""
        if len(arrays) < 2 or len({array.shape for array in arrays}) > 1 or not arrays[0].size:
            return False
        size = len(arrays[0])
        return not any((abs(counts - size) <= 1).all() for counts in (self.lengths, self.trained))

    def _refuse_length(self, key: str, arrays: list[np.ndarray], index: int, coverage: Coverage | None) -> NoReturn:
        trained = self._trained[index]
        has = f"{len(arrays[index]):,} entries" if arrays[index].ndim else "no list"
        counts = f"one for each of its {len(trained):,} tokens"
        counts += f", or each of the {np.count_nonzero(trained):,} that are trained on" if self._masks else ""
        if coverage:
            _refuse(index, f"has {has} in {key}, which values says are for {coverage!r}. A list has {counts}")
        _refuse(
            index,
            f"has {has} in {key}, which needs {counts}. If the list is for the last tokens, pass "
            f"values={{{key!r}: 'completion'}}. For one vector of the example's, pass values={{{key!r}: 'example'}}",
        )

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
            ids[start:stop], trained[start:stop] = self.ids[index], self._trained[index]
            for column, values in per_token.items():
                if len(array := self._lists[column][index]):
                    is_trained_only = len(array) == np.count_nonzero(self._trained[index])
                    values[start:stop][self._trained[index] if is_trained_only else slice(-len(array), None)] = array
        return ids, np.where(trained, ids, IGNORE), {column: values.ravel() for column, values in per_token.items()}


def _looks_like_a_mask(column: PerToken, arrays: list[np.ndarray]) -> bool:
    """Whether the examples' lists, taken together, are integers or booleans with both 0 and 1 and nothing else."""
    if column.dtype != "int64" or column.size:
        return False
    return min(array.min(initial=1) for array in arrays) == 0 and max(array.max(initial=0) for array in arrays) == 1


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
