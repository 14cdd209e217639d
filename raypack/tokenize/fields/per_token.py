"""Value fields with `per_token`: a list in each record, which is put beside the tokens of a sequence field."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.chunk import Examples, RecordColumn
from raypack.core.field import Field, PerToken
from raypack.core.ragged import BoolArray, Ragged, as_numpy, numpy_dtype, offsets_of, positions
from raypack.errors import ConfigError
from raypack.tokenize.fields.findings import Problems
from raypack.tokenize.fields.ids import GivenTokens
from raypack.tokenize.fields.text import as_list
from raypack.tokenize.fields.values import infer_type, is_list, parse_cell, read_values


def infer_per_token(name: str, dtype: str, samples: Sequence[tuple[RecordColumn, bool]]) -> PerToken:
    """The type of the entries and the size of their vectors, from samples as `infer_type` takes them."""
    kind = infer_type(name, "auto", samples)
    entry, size = kind.value_type if is_list(kind) else None, None
    if entry is not None and is_list(entry):
        lists = (parse_cell(value) for column, _ in samples for value in as_list(column[:1000]))
        size = next((len(entries[0]) for entries in lists if isinstance(entries, list) and entries and entries[0]), 0)
        entry = entry.value_type
    if entry is not None and (pa.types.is_boolean(entry) or pa.types.is_integer(entry) or pa.types.is_floating(entry)):
        wide = entry.bit_width > 32 or entry == pa.uint32()
        stored_type = ("float" if pa.types.is_floating(entry) else "int") + ("64" if wide else "32")
        chosen: Any = stored_type if dtype == "auto" else dtype.replace("bool", "int32")
        if size != 0:
            return PerToken(name, chosen, size)
    raise ConfigError(
        f"fields.{name}.per_token needs lists of numbers, or of vectors of numbers, and the first records hold {kind}."
    )


def aligned_values(
    column: RecordColumn,
    spec: PerToken,
    field: Field,
    examples: Examples,
    given: GivenTokens | None,
    problems: Problems,
) -> Ragged:
    """An entry for each token, and 0 where the record's list has none. A vector is held as one opaque entry."""
    ids, entries = examples.tokens[field.name], _entries(column, spec, problems)
    if given and (padded := entries.lengths == given.unpadded.lengths).any():
        kept = np.ones(len(entries.values), bool)
        kept[padded.repeat(entries.lengths)] = given.unpadded.values[padded.repeat(given.unpadded.lengths)]
        entries = Ragged(entries.values[kept], offsets_of(Ragged(kept, entries.offsets).sums()))
    if not given and np.array_equal(entries.offsets, ids.offsets):
        return entries

    everything = np.ones(len(ids.values), bool)
    masked = examples.trained[field.name].values if field.masked else everything
    trained = masked & (positions(ids.lengths) >= field.untrained_head())
    # Which tokens a list may be for. Its length decides, and the first that fits is taken.
    readings = [given.from_record, everything, masked & given.from_record] if given else [everything]
    taken: BoolArray = np.zeros(len(ids.values), bool)
    unread = np.ones(len(ids), bool)
    for reading in [*readings, masked, trained]:
        fits = unread & (Ragged(reading, ids.offsets).sums() == entries.lengths)
        taken |= reading & fits.repeat(ids.lengths)
        unread &= ~fits
    counts = Ragged(trained, ids.offsets).sums()
    for index in np.flatnonzero(unread & (ids.lengths > 0)).tolist():
        problems.setdefault(
            index,
            f"field {spec.name} has {entries.lengths[index]:,} entries, and field {field.name} has "
            f"{ids.lengths[index]:,} tokens, of which {counts[index]:,} are trained on. Give an entry for each token, "
            "or for each trained token",
        )
    values = np.zeros(len(ids.values), entries.values.dtype)
    values[taken] = entries.values[~unread.repeat(entries.lengths)]
    return Ragged(values, ids.offsets)


def _entries(column: RecordColumn, spec: PerToken, problems: Problems) -> Ragged:
    element = pa.type_for_alias(spec.dtype)
    entry = element if spec.size is None else pa.list_(element, spec.size)
    lists = _converted(column, element, pa.list_(entry))
    if lists is None:  # the slow way names the records at fault
        lists = read_values(as_list(column), spec.name, pa.list_(entry), False, problems)
    lengths = lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    flat = lists.flatten()
    if flat.null_count or (spec.size and flat.flatten().null_count):
        plain = lists.to_pylist()
        for index, entries in enumerate(plain):
            if entries and (None in entries or (spec.size and any(None in vector for vector in entries))):
                problems.setdefault(index, f"field {spec.name} has a null among its numbers")
                plain[index] = []
        return _entries(plain, spec, problems)
    numbers = np.ascontiguousarray(as_numpy(flat.flatten() if spec.size else flat), numpy_dtype(element))
    return Ragged(numbers.view(f"V{numbers.itemsize * spec.size}") if spec.size else numbers, offsets_of(lengths))


def _converted(column: RecordColumn, element: pa.DataType, kind: pa.DataType) -> pa.Array | None:
    """The whole column at once. None if that would fail, or lose more than a float's precision."""
    try:
        lists = pa.array(column) if isinstance(column, list) else column
        numbers = result = lists.cast(kind)
        while is_list(numbers.type):
            numbers = numbers.flatten()
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return None
    return None if element == pa.float32() and np.isinf(numbers.to_numpy(zero_copy_only=False)).any() else result
