"""Makes examples fit a row, by each field's `too_long` policy, and counts what that costs."""

import numpy as np

from raypack.config.fields import split_obstacle, too_long_key
from raypack.config.schema import Config
from raypack.core.account import length_bins
from raypack.core.chunk import Examples
from raypack.core.field import Field, Shape
from raypack.core.ragged import BoolArray, Int64Array
from raypack.errors import InputError
from raypack.layout.segments import Segments
from raypack.layout.shape import length_limit
from raypack.layout.split import split
from raypack.layout.truncate import truncate


def fit(examples: Examples, shape: Shape, config: Config) -> Segments:
    lengths = {field: examples.tokens[field.name].lengths for field in shape.fields}
    limits = {field: length_limit(field, config) for field in shape.fields}
    over = {field: lengths[field] > limits[field] for field in shape.fields}

    def under(policy: str) -> list[Field]:
        return [field for field in shape.fields if field.too_long == policy and over[field].any()]

    def any_over(policy: str) -> BoolArray:
        return np.any([np.zeros(len(examples), dtype=bool), *(over[field] for field in under(policy))], axis=0)

    least = {field: (own := config.fields.get(field.name)) and own.min_length for field in shape.fields}
    too_short = np.any([lengths[field] < (least[field] or 0) for field in shape.fields], axis=0)
    most = {field: (own := config.fields.get(field.name)) and own.max_length for field in shape.fields}
    beyond = np.any([lengths[field] > (most[field] or np.inf) for field in shape.fields], axis=0)
    too_long = (any_over("drop") | beyond) & ~too_short
    for field in under("fail"):
        if len(failing := np.flatnonzero(over[field] & ~too_long & ~too_short)):
            raise InputError(_too_long_message(examples, failing, field, config))
    for field in under("truncate"):
        examples = truncate(examples, field, limits[field])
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
    field = shape.fields[0]
    if field.too_long == "split" and (under("split") or examples.cuts is not None) and not config.layout.concatenates:
        return split(examples, field, limits[field])
    return Segments(examples, np.zeros(len(examples), dtype=np.int64))


def _nothing_to_train(examples: Examples, shape: Shape) -> BoolArray:
    nothing = np.zeros(len(examples), dtype=bool)
    for field in shape.fields:
        if field.masked and field.role != "encoder":
            mask = examples.trained[field.name]
            nothing |= mask.count_after(np.full(len(mask), field.untrained_head())) <= 0
        nothing |= field.objective.usable_tokens(field, examples.tokens[field.name]) <= 0
    return nothing


def _too_long_message(examples: Examples, failing: Int64Array, field: Field, config: Config) -> str:
    lengths = examples.tokens[field.name].lengths[failing]
    (place,) = examples.origin.locate([int(examples.ids[failing[0]])])
    settings = config.fields.get(field.name)
    limit = length_limit(field, config)
    length_key = f"fields.{field.name}.length" if settings and settings.length else "layout.length"
    if limit < field.longest(field.length):
        length_key = "bucket.max_tokens"
    policy_key = too_long_key(config, field.name)
    options = "truncate or drop" if split_obstacle(config, field.name) else "split, truncate or drop"
    others = f" This chunk has {len(failing)} such records, of up to {lengths.max()}." if len(failing) > 1 else ""
    return (
        f"{place}: field {field.name} is too long: {lengths[0]} tokens, and {length_key} allows {limit}.{others}\n"
        f"Raise {length_key}, or set {policy_key} to {options}."
    )
