"""Fields of `kind: tokens`, whose records hold ids already."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raypack.config.schema import FieldConfig
from raypack.core.chunk import RecordColumn, Records
from raypack.core.field import IGNORE, Field
from raypack.core.ragged import BoolArray, Ragged, offsets_of
from raypack.tokenize.fields.findings import Problems
from raypack.tokenize.fields.markers import add_markers, lacking_markers, surround
from raypack.tokenize.fields.text import as_list, excerpt
from raypack.tokenize.tokenizer import Tokenizer

_SEPARATORS = str.maketrans("[],", "   ")
_TOO_BIG = 2**31


def encode_ids(
    records: Records, field: Field, config: FieldConfig, tokenizer: Tokenizer | None, problems: Problems
) -> tuple[Ragged, Ragged | None]:
    """Calls `read_masked_ids`, checks the ids against the tokenizer, and adds the field's markers."""
    ids, trained = read_masked_ids(records, field.name, config, problems)
    if field.masked and trained is None:  # beside a dataset that has a mask
        trained = Ragged(np.ones(len(ids.values), bool), ids.offsets)
    if tokenizer and field.role != "tags" and ids.values.max(initial=0) >= tokenizer.vocab_size:
        for index in np.flatnonzero((largest := ids.maxima()) >= tokenizer.vocab_size).tolist():
            problems.setdefault(
                index,
                f"field {field.name} holds the id {largest[index]}, and {tokenizer.name} has ids up to "
                f"{tokenizer.vocab_size - 1}. Name the tokenizer that made the ids, or none",
            )
    return add_markers(ids, trained, field.start_marker, field.end_marker)


def read_masked_ids(
    records: Records, name: str, config: FieldConfig, problems: Problems
) -> tuple[Ragged, Ragged | None]:
    """The ids without the padding that an attention mask shows, and their loss mask if a column gives one."""
    ids = read_ids(records.columns[config.column or name], name, config.role == "tags", problems)

    def refuse(cells: np.ndarray, reason: str) -> None:
        for index in np.flatnonzero(Ragged(cells, ids.offsets).sums()).tolist():
            problems.setdefault(index, f"field {name}: {reason}")

    def flags(key: str) -> np.ndarray:
        cells = _beside(records, name, config, key, ids, problems)
        refuse((cells != 0) & (cells != 1), f"{config.column_of(key)} holds another value than 0 and 1")
        return cells == 1

    real = flags("attention_mask") if config.column_of("attention_mask") else None
    masks = []
    if column := config.column_of("labels"):
        labels = _beside(records, name, config, "labels", ids, problems)
        masks.append(labels != IGNORE)
        refuse(masks[0] & (labels != ids.values), f"{column} differ from the ids. They must not be shifted")
    if config.column_of("loss_mask"):
        masks.append(flags("loss_mask"))
    if masks[1:] and config.is_automatic("labels"):
        # A record may have just one of the two.
        has_both = np.logical_and(*(Ragged(~mask, ids.offsets).sums() > 0 for mask in masks)).repeat(ids.lengths)
        refuse(
            (masks[0] != masks[1]) & has_both & (True if real is None else real),
            f"the columns {column!r} and {config.loss_mask!r} mask different tokens. To use one of them, set "
            f"fields.{name}.labels: null or fields.{name}.loss_mask: null",
        )
    trained = np.logical_and.reduce(masks) if masks else None
    if real is not None:
        ids = Ragged(ids.values[real], offsets_of(Ragged(real, ids.offsets).sums()))
        trained = None if trained is None else trained[real]
    return ids, None if trained is None else Ragged(trained, ids.offsets)


def _beside(records: Records, name: str, config: FieldConfig, key: str, ids: Ragged, problems: Problems) -> np.ndarray:
    """The numbers in a key's column, one for each id. A record may lack a column that `auto` found."""
    column = str(config.column_of(key))
    numbers = read_numbers((records.watched | records.columns)[column], f"{name}'s column {column}", problems)
    wrong = (numbers.lengths != ids.lengths) & ((numbers.lengths > 0) | (not config.is_automatic(key)))
    for index in np.flatnonzero(wrong).tolist():
        problems.setdefault(
            index, f"field {name} has {ids.lengths[index]} ids, and {numbers.lengths[index]} in {column}"
        )
    return as_long_as(ids, numbers, missing=ids.values if key == "labels" else 1)


class GivenTokens(NamedTuple):
    """How a record's own list of ids lies in its example."""

    unpadded: Ragged  # for each id in the record, whether the example has it
    from_record: BoolArray  # for each token of the examples, whether it is from the record and no added marker


def given_tokens(records: Records, field: Field, config: FieldConfig) -> GivenTokens | None:
    """None where the examples are the records' ids as they are."""
    if not config.column_of("attention_mask") and not field.markers:
        return None
    ids = read_ids(records.columns[config.column or field.name], "", field.role == "tags", {})
    real = np.ones(len(ids.values), bool)
    if config.column_of("attention_mask"):
        real = _beside(records, field.name, config, "attention_mask", ids, {}) == 1
    kept = Ragged(ids.values[real], offsets_of(Ragged(real, ids.offsets).sums()))
    from_record = surround(
        Ragged(np.ones(len(kept.values), bool), kept.offsets),
        np.zeros(len(field.start_marker), bool),
        np.zeros(len(field.end_marker), bool),
        *lacking_markers(kept, field.start_marker, field.end_marker),
    )
    return GivenTokens(Ragged(real, ids.offsets), from_record.values)


def as_long_as(ids: Ragged, other: Ragged, missing: int | np.ndarray) -> np.ndarray:
    """The other's values, with `missing` for a record in which the two differ in length."""
    if np.array_equal(other.offsets, ids.offsets):
        return other.values
    cells, same = np.full(len(ids.values), missing, np.int32), other.lengths == ids.lengths
    cells[same.repeat(ids.lengths)] = other.values[same.repeat(other.lengths)]
    return cells


def read_numbers(column: RecordColumn, name: str, problems: Problems) -> Ragged:
    """A column of labels, lengths or flags. Masks are also saved as booleans, or as floats."""
    if not _is_integer_lists(column):
        column = [
            [int(cell) if cell in (0, 1) else cell for cell in value]
            if isinstance(value, list) and value and type(value[0]) is not int
            else value
            for value in as_list(column)
        ]
    return read_ids(column, name, True, problems)


def read_ids(column: RecordColumn, name: str, tags: bool, problems: Problems) -> Ragged:
    """The ids as int32, with none for a null or a bad record."""
    if _is_integer_lists(column):
        ids = Ragged.from_arrow(column)
    else:
        lists = []
        for index, value in enumerate(as_list(column)):
            if (parsed := _parse(value)) is None:
                problems.setdefault(index, f"field {name} needs a list of token ids, but got {excerpt(value)}")
            lists.append(parsed or [])
        ids = Ragged.from_lists(lists, np.int64)
    if ids.values.min(initial=0) >= 0 and int(ids.values.max(initial=0)) < _TOO_BIG:
        return Ragged(ids.values.astype(np.int32, copy=False), ids.offsets)
    wrong = (ids.values < 0) | (ids.values >= _TOO_BIG)
    places = np.flatnonzero(wrong & (ids.values != IGNORE) if tags else wrong)
    owners, first = np.unique(np.searchsorted(ids.offsets, places, side="right") - 1, return_index=True)
    for index, value in zip(owners.tolist(), ids.values[places[first]].tolist(), strict=True):
        hint = f"; only role: tags may hold {IGNORE}" if value == IGNORE else ""
        problems.setdefault(index, f"field {name} holds {value}, which is not a token id{hint}")
    return Ragged(ids.values.astype(np.int32, copy=False), ids.offsets)


def _is_integer_lists(column: RecordColumn) -> bool:
    if not isinstance(column, pa.ListArray | pa.LargeListArray) or not pa.types.is_integer(column.type.value_type):
        return False
    return column.null_count == 0 and column.flatten().null_count == 0


def _parse(value: Any) -> list[int] | None:
    """
    >>> _parse("5 6"), _parse("[5, -100]"), _parse([5, 6.5]), _parse(None)
    ([5, 6], [5, -100], None, [])
    """
    if value is None:
        return []
    if isinstance(value, str):
        try:
            value = list(map(int, value.translate(_SEPARATORS).split())) if value.count("[") < 2 else None
        except ValueError:
            return None
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return None
    return value if not value or -(2**63) <= min(value) <= max(value) < 2**63 else None
