"""A field with `pair`: two texts in one sequence, joined as the tokenizer joins them."""

from dataclasses import replace

import numpy as np

from raypack.config.schema import FieldConfig
from raypack.core.chunk import Records
from raypack.core.field import Field, Pair
from raypack.core.ragged import Int64Array, Ragged
from raypack.tokenize.engines.reference import Reference
from raypack.tokenize.fields.encode import encode_texts
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.markers import joined, repeated
from raypack.tokenize.tokenizer import Tokenizer


def pair_of(field: Field, tokenizer: Tokenizer) -> Pair:
    """A tokenizer without a rule of its own ends the first text as it ends the second."""
    codec, start, end = tokenizer.codec(), len(field.start_marker), len(field.end_marker)
    if not isinstance(codec, Reference):
        return Pair(field.end_marker, (0,) * (start + 1 + end) + (1,) * (1 + end))
    middle, before, after = codec.pair()
    first = len(before) - len(middle) - 1
    # The field's markers need not be the tokenizer's.
    head = before[:first] if first == start else [before[first]] * start
    tail = after[1:] if len(after) == 1 + end else after[:1] * end
    return Pair(middle, (*head, *before[first:], after[0], *tail))


def second_of(config: FieldConfig) -> FieldConfig:
    return config.model_copy(update={"column": config.pair, "template": None})


def encode_pairs(
    records: Records, field: Field, config: FieldConfig, tokenizer: Tokenizer, findings: Findings
) -> tuple[Ragged, Int64Array]:
    """The ids, and where each second text starts. A record that lacks either text has none."""
    assert field.pair
    bare = replace(field, start_marker=(), end_marker=())
    texts = [encode_texts(records, bare, side, tokenizer, findings)[0] for side in (config, second_of(config))]
    whole = (texts[0].lengths > 0) & (texts[1].lengths > 0)
    first, second = (text.without(np.c_[0 * whole, text.lengths * ~whole]) for text in texts)
    start, middle, end = (repeated(ids, whole) for ids in (field.start_marker, field.pair.middle, field.end_marker))
    return joined(start, first, middle, second, end), start.lengths + first.lengths + middle.lengths
