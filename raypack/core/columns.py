"""The one declaration of a row's columns. Gathering, storing, loading and padding all loop over it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import pyarrow as pa

from raypack.core.field import IGNORE, Column, Field, Shape

INT64 = pa.int64()
# The usual names of a list that is 1 on the tokens to train on, and 0 on the others.
MASK_NAMES = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask", "response_mask", "action_mask")

StoredForm = Literal["compact", "tensors"]


def columns_of(shape: Shape, form: StoredForm, among: Collection[str] | None = None) -> tuple[Column, ...]:
    """The columns in their stored order, or those of them that are `among` a table's.

    Rows have all of them but `example_offsets`, which they have only where examples can be split.

    >>> [column.name for column in columns_of(Shape((Field("text", 8),), values=("score",)), "compact")]
    ['input_ids', 'seq_lengths', 'example_offsets', 'example_ids', 'score']
    """
    columns = [column.of(field) for field in shape.fields for column in _compact_columns(field)]
    columns.append(Column("example_ids", "segment", INT64, fill=-1))
    if shape.bucketed:
        columns.append(Column("batch_id", "row", INT64, fill=-1))
    classes = dict(shape.classes)
    for name in shape.values:
        columns.append(Column(name, "segment" if shape.mode == "pack" else "row", None, IGNORE * (name in classes)))
    if form == "tensors":
        columns = _as_tensors(shape, columns)
    return tuple(column for column in columns if among is None or column.name in among)


def _compact_columns(field: Field) -> list[Column]:
    columns = [Column("input_ids", "token", fill=field.pad_id)]
    if field.masked:
        columns.append(Column("labels", "token", fill=IGNORE))
    columns += [Column("seq_lengths", "segment"), Column("example_offsets", "segment", INT64)]
    columns += field.objective.columns(field)
    if field.pair:
        columns.append(Column("pair_offsets", "segment"))
    for per_token in field.per_token:
        columns.append(
            Column(per_token.name, "token", pa.type_for_alias(per_token.dtype), size=per_token.size, prefixed=False)
        )
    return columns


def token_tensors(shape: Shape, sequence: Field) -> tuple[Column, ...]:
    """What the transform gives for each cell of one of the shape's sequences."""
    stored = {column.name: column for column in _compact_columns(sequence) if column.per == "token"}
    usual = [stored.pop("input_ids"), _derived("segment_ids"), _derived("position_ids")]
    labels = stored.pop("labels", _derived("labels", IGNORE))
    if sequence.labelled:
        usual.append(labels)
    if not shape.isolates:
        usual.append(_derived("attention_mask"))
    if sequence.labelled and sequence.shift:
        usual.append(_derived("shift_labels", IGNORE))
    if sequence.dropout > 0 or sequence.evaluated:  # stored tensors keep their draw
        usual.append(Column("noised_input_ids", "token", fill=sequence.pad_id))
    columns = sequence.objective.tensors(sequence, [*usual, *stored.values()])
    if sequence.pair:
        columns.append(_derived("token_type_ids"))
    return tuple(column.of(sequence) for column in columns)


def _derived(name: str, fill: int = 0) -> Column:
    return Column(name, "token", fill=fill, derived=True)


def _as_tensors(shape: Shape, compact: list[Column]) -> list[Column]:
    added = [column.of(field) for field in shape.fields for column in field.objective.originals(field)]
    added += [column for sequence in shape.sequences for column in token_tensors(shape, sequence)]
    redrawn = {column.original_of for column in added}
    columns = {column.name: column for column in [*compact, *added]}
    return [replace(column, derived=True) if name in redrawn else column for name, column in columns.items()]
