"""The columns that usually stand beside token ids: labels, masks, and the lengths of examples that are packed together.

A field's keys for them are `auto` by default. The first records decide which are read, since the rows' columns depend
on it. Any other column that has the shape of a mask is a finding.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from raypack.config.columns import TOKENIZER_COLUMNS, usual_token_columns
from raypack.config.schema import TOKEN_KEYS, Config, FieldConfig
from raypack.core.chunk import OTHERS, RecordColumn, Records
from raypack.core.field import IGNORE
from raypack.core.ragged import BoolArray, Ragged, offsets_of
from raypack.read.fan_out import fan_out
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.ids import as_long_as, read_ids, read_masked_ids, read_numbers
from raypack.tokenize.fields.text import as_list
from raypack.tokenize.fields.values import parse_cell


def with_usual_columns(config: Config, sample: Callable[[], list[Records]]) -> Config:
    """The config in which each `auto` that the first records bear out names its column."""
    fields = dict(config.fields)
    for name in config.fields:
        candidates = usual_token_columns(config, name)
        found: dict[str, str] = {}
        if candidates:
            for records in sample():
                ids = read_ids(records.columns[fields[name].column or name], name, True, {})
                for column, key in candidates.items():
                    if _is_what_it_says(key, ids, _column(records, column)):
                        found.setdefault(key, column)
        fields[name] = fields[name].with_found(found) if found else fields[name]
    return config.model_copy(update={"fields": fields})


def _column(records: Records, name: str) -> RecordColumn:
    return (records.watched | records.columns).get(name, [None] * len(records.ids))


def _is_what_it_says(key: str, ids: Ragged, column: RecordColumn) -> bool:
    """Whether the column changes some record, and in the way that its key does."""
    numbers = read_numbers(column, "", {})
    if key == "seq_lengths":
        return bool(((numbers.lengths > 1) & (numbers.sums() <= ids.lengths)).any())
    cells = as_long_as(ids, numbers, missing=ids.values if key == "labels" else 1)
    if key == "labels":
        return bool((cells == IGNORE).any()) and not ((cells != IGNORE) & (cells != ids.values)).any()
    return bool((cells == 0).any()) and not ((cells != 0) & (cells != 1)).any()


def note_unread_masks(
    records: Records, name: str, config: FieldConfig, usual: dict[str, str], findings: Findings
) -> None:
    """Finds the records with a column that says something of their ids which the columns that are read do not.

    `usual` has the key for each usual column that the job has not turned off.
    """
    ids = read_ids(records.columns[config.column or name], name, True, {})
    read = {config.column_of(key) for key in TOKEN_KEYS}
    columns = {column: _column(records, column) for column in usual if column not in read}
    columns |= _other_lists(records.watched.get(OTHERS, ()))
    flags: list[BoolArray] = []
    for column, values in columns.items():
        numbers, key = read_numbers(values, "", {}), usual.get(column, "")
        if not len(numbers.values):
            continue
        flags = flags or _masks_in_use(records, name, config, ids)
        use = f"To use it, set fields.{name}.{key or 'loss_mask'}: {column}. To leave it out, set that key to null."
        if key == "seq_lengths":
            affected = (numbers.lengths > 1) & (numbers.sums() <= ids.lengths)
            words = f"the column {column!r} divides it into several examples, and is not read. {use}"
        else:
            affected = _contradicts(key, ids, numbers, *flags)
            other = config.column_of("labels") or config.column_of("loss_mask")
            words = f"the column {column!r} masks tokens, and is not read. {use}"
            if other and key != "attention_mask":
                words = f"the columns {other!r} and {column!r} mask different tokens. Name the one to use in its key."
            elif not key:
                words = f"the column {column!r} looks like a mask, and is not read. If it is the loss mask, set "
                words += f"fields.{name}.loss_mask: {column}. To carry it along, make it a value field with per_token."
        for index in np.flatnonzero(affected).tolist():
            findings.add(name, index, "unread_mask", words)


def _other_lists(others: Sequence[dict[str, Any] | None]) -> dict[str, list[Any]]:
    """The unread columns that hold a list of whole numbers in some record, nested ones too."""
    lists: dict[str, list[Any]] = {}
    for index, record in enumerate(others):
        for column, value in _lists_in(record or {}, ""):
            lists.setdefault(column, [None] * len(others))[index] = value
    return lists


def _lists_in(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    for key, value in record.items():
        value = parse_cell(value) if isinstance(value, str) and value.startswith("[") else value
        if isinstance(value, dict):
            yield from _lists_in(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and isinstance(value[0], int) and not key.endswith(TOKENIZER_COLUMNS):
            yield f"{prefix}{key}", value


def _masks_in_use(records: Records, name: str, config: FieldConfig, ids: Ragged) -> list[BoolArray]:
    """Marks the records' ids that are no padding, and those that are trained on."""
    real = np.ones(len(ids.values), bool)
    if column := config.column_of("attention_mask"):
        real = as_long_as(ids, read_numbers(_column(records, column), "", {}), missing=1) == 1
    trained, mask = real.copy(), read_masked_ids(records, name, config, {})[1]
    if mask is not None:
        trained[real] = mask.values
    return [real, trained]


def _contradicts(key: str, ids: Ragged, numbers: Ragged, real: BoolArray, trained: BoolArray) -> BoolArray:
    """Marks the records whose numbers are a mask that differs from those in use."""

    def any_in_record(cells: BoolArray) -> BoolArray:
        return Ragged(cells, ids.offsets).sums() > 0

    cells = as_long_as(ids, numbers, missing=-1)
    on = cells != IGNORE if key == "labels" else cells == 1
    is_mask = any_in_record(~on) & (numbers.lengths == ids.lengths)
    if key != "labels":
        is_mask &= ~any_in_record(~on & (cells != 0)) & (any_in_record(on) | bool(key))
    as_padding, as_loss = any_in_record(on != real), any_in_record((on != trained) & real)
    return is_mask & (as_padding if key == "attention_mask" else as_loss if key else as_padding & as_loss)


def unpack_examples(records: Records, name: str, configs: dict[str, FieldConfig], findings: Findings) -> Records:
    """A record for each example of those that `seq_lengths` divides. What has an entry for each id is cut with them."""
    config = configs[name]
    column = str(config.column_of("seq_lengths"))
    ids = read_ids(records.columns[config.column or name], name, True, findings.problems)
    lengths = read_numbers(_column(records, column), f"{name}'s column {column}", findings.problems)
    padding = np.zeros(len(ids), np.int64)
    if mask := config.column_of("attention_mask"):
        padding = Ragged(as_long_as(ids, read_numbers(_column(records, mask), "", {}), 1) == 0, ids.offsets).sums()
    edges = []
    for index, size in enumerate(ids.lengths.tolist()):
        sizes = lengths[index][lengths[index] != 0]
        if len(sizes) and (sizes.min() < 0 or sizes.sum() not in (size, size - padding[index])):
            findings.problems.setdefault(index, f"field {name} has {size} ids, and {column} adds up to {sizes.sum()}")
        # Padding that the lengths leave out may be on either side.
        leading = (
            0 if sizes.sum() == size or not mask else int(np.argmax(_as_items(_column(records, mask)[index]) or [1]))
        )
        edges.append([0, size] if index in findings.problems else [0, *(offsets_of(sizes)[1:-1] + leading), size])
    counts = np.array([len(cuts) - 1 for cuts in edges], np.int64)
    several = (counts > 1) | records.origin.can_fan_out
    parents, example_ids = fan_out(records.origin, records.ids, counts, several, findings.problems)
    findings.report(records)
    good = ~np.isin(parents, list(findings.problems))
    result = records.take(parents[good])
    result.ids = example_ids[good]
    spans = [span for index in np.unique(parents[good]).tolist() for span in pairwise(edges[index])]
    per_token = {field.column or other for other, field in configs.items() if field.per_token}
    beside = {config.column or name, *per_token, *(config.column_of(key) for key in TOKEN_KEYS)} - {column}
    sizes_before = ids.lengths[parents[good]].tolist()
    for group in (result.columns, result.watched):
        for key in group.keys() & beside:
            wholes = zip(map(_as_items, as_list(group[key])), sizes_before, spans, strict=True)
            group[key] = [
                items[slice(*span)] if items and len(items) == size else items for items, size, span in wholes
            ]
    return result


def _as_items(value: Any) -> Any:
    """A list in any of the forms that a file gives it."""
    if isinstance(value, str):
        return (
            parse_cell(value)
            if value.lstrip().startswith("[")
            else list(map(parse_cell, value.replace(",", " ").split()))
        )
    return value.as_py() if hasattr(value, "as_py") else value
