"""Makes examples fit a row, by each field's `too_long` policy, and counts what that costs."""

from dataclasses import replace

import numpy as np

from raypack.config.fields import split_obstacle, too_long_key
from raypack.config.schema import Config
from raypack.core.account import length_bins
from raypack.core.chunk import Examples
from raypack.core.field import Field, Shape
from raypack.core.ragged import BoolArray, Int64Array, Ragged, offsets_of, positions
from raypack.core.trained import count_after
from raypack.errors import InputError
from raypack.layout.segments import Segments
from raypack.layout.shape import length_limit


def fit(examples: Examples, shape: Shape, config: Config) -> Segments:
    lengths = {field: examples.tokens[field.name].lengths for field in shape.fields}
    limits = {field: length_limit(field, shape, config) for field in shape.fields}
    over = {field: lengths[field] > limits[field] for field in shape.fields}

    def under(policy: str) -> list[Field]:
        return [field for field in shape.fields if field.too_long == policy and over[field].any()]

    def any_over(policy: str) -> BoolArray:
        return np.any([np.zeros(len(examples), dtype=bool), *(over[field] for field in under(policy))], axis=0)

    least = {field: (own := config.fields.get(field.name)) and own.min_length for field in shape.fields}
    too_short = np.any([lengths[field] < (least[field] or 0) for field in shape.fields], axis=0)
    too_long = any_over("drop") & ~too_short
    for field in under("fail"):
        if len(failing := np.flatnonzero(over[field] & ~too_long & ~too_short)):
            raise InputError(_too_long_message(examples, failing, field, shape, config))
    for field in under("truncate"):
        examples = _truncate(examples, field, limits[field])
    untrained = ~too_long & ~too_short & _nothing_to_train(examples, shape)
    kept = ~(too_long | too_short | untrained)

    counts = examples.origin.counts
    for reason, dropped in {"too_short": too_short, "too_long": too_long, "nothing_to_train": untrained}.items():
        sizes = (" + ".join(f"{own[index]:,}" for own in lengths.values()) for index in np.flatnonzero(dropped))
        examples.origin.drop(reason, examples.ids[dropped], (f"{size} tokens" for size in sizes))
    counts.records_written += int(kept.sum())
    counts.records_truncated += int((any_over("truncate") & kept).sum())
    for field, before in lengths.items():
        tokens = counts.of(field.name)
        tokens.lengths += length_bins(before)
        tokens.tokens_dropped += int(before[~kept].sum())
        tokens.tokens_truncated += int((before - examples.tokens[field.name].lengths)[kept].sum())

    if not kept.all():
        examples = examples.take(np.flatnonzero(kept))
    segments = Segments(examples, np.zeros(len(examples), dtype=np.int64))
    if under("split") and not config.layout.concatenates:
        (field,) = shape.fields
        pieces = np.maximum(-(-lengths[field] // limits[field]), 1)
        return segments.cut(np.repeat(np.arange(len(pieces)), pieces), positions(pieces) * limits[field])
    return segments


def _truncate(examples: Examples, field: Field, limit: int) -> Examples:
    """Markers stay. An answer that has lost its end did not end there, so its end marker is not trained on."""
    left = field.truncation_side == "left"
    tail = limit - len(field.start_marker + field.language_marker) if left else len(field.end_marker)
    tokens = examples.tokens[field.name]
    trained = dict(examples.trained)
    if field.name in trained:
        mask = trained[field.name] = head_and_tail(trained[field.name], limit, tail)
        if not left:
            mask.values[mask.offsets[1:][tokens.lengths > limit, None] - 1 - np.arange(tail)] = False
    return replace(examples, tokens=examples.tokens | {field.name: head_and_tail(tokens, limit, tail)}, trained=trained)


def head_and_tail(sequences: Ragged, limit: int, tail: int) -> Ragged:
    """Sequences cut to `limit` by removing what comes just before their last `tail` values.

    >>> head_and_tail(Ragged.from_lists([[5, 6, 7, 8, 2], [9, 2]]), 3, 1).tolist()
    [[5, 6, 2], [9, 2]]
    """
    starts, ends = sequences.offsets[:-1], sequences.offsets[1:]
    over = sequences.lengths > limit
    bounds = np.stack([starts, np.where(over, starts + limit - tail, ends), np.where(over, ends - tail, ends)], axis=1)
    thirds = Ragged(sequences.values, np.append(bounds, len(sequences.values)))
    kept = thirds.take(np.flatnonzero(np.arange(len(thirds)) % 3 != 1))
    return Ragged(kept.values, offsets_of(np.minimum(sequences.lengths, limit)))


def _nothing_to_train(examples: Examples, shape: Shape) -> BoolArray:
    nothing = np.zeros(len(examples), dtype=bool)
    for field in shape.fields:
        if field.masked and field.role != "encoder":
            mask = examples.trained[field.name]
            nothing |= count_after(mask, np.full(len(mask), field.untrained_head())) <= 0
    return nothing


def _too_long_message(examples: Examples, failing: Int64Array, field: Field, shape: Shape, config: Config) -> str:
    lengths = examples.tokens[field.name].lengths[failing]
    (place,) = examples.origin.locate([int(examples.ids[failing[0]])])
    settings = config.fields.get(field.name)
    limit = length_limit(field, shape, config)
    length_key = f"fields.{field.name}.length" if settings and settings.length else "layout.length"
    if limit < field.length:
        length_key = "bucket.max_tokens"
    policy_key = too_long_key(config, field.name)
    options = "truncate or drop" if split_obstacle(config, field.name) else "split, truncate or drop"
    others = f" This chunk has {len(failing)} such records, of up to {lengths.max()}." if len(failing) > 1 else ""
    return (
        f"{place}: field {field.name} is too long: {lengths[0]} tokens, and {length_key} allows {limit}.{others}\n"
        f"Raise {length_key}, or set {policy_key} to {options}."
    )
