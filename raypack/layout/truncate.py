"""Cuts examples down to a length. Markers stay."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from raypack.core.chunk import Examples
from raypack.core.field import Field
from raypack.core.ragged import BoolArray, Int64Array, Ragged


def truncate_together(examples: Examples, limits: dict[Field, int]) -> Examples:
    """Truncates one field, or several that have the same prompt and must keep the same part of it.

    From the left, all lose as much of the prompt as the longest needs. One token of it always stays, to predict the
    answer from. An answer that is still too long loses its end.
    """
    cut = {field: limit for field, limit in limits.items() if field.too_long == "truncate"}
    cut = {field: limit for field, limit in cut.items() if (examples.tokens[field.name].lengths > limit).any()}
    excess = [
        examples.tokens[tokens.name].lengths - limit
        for tokens, limit in cut.items()
        if tokens.truncation_side == "left"
    ]
    if len(limits) > 1 and excess:
        heads = {field: len(field.start_marker + field.language_marker) for field in limits}
        spare = [_first_trained(examples.trained[field.name]) - head - 1 for field, head in heads.items()]
        lost = np.maximum(np.minimum(np.max(excess, axis=0), np.min(spare, axis=0)), 0)
        for field, head in heads.items():
            gaps = np.c_[0 * lost, lost] + head * (lost > 0)[:, None]
            examples = examples.recut(partial(Ragged.without, gaps=gaps), field.name)
        cut = {replace(field, truncation_side="right"): limit for field, limit in cut.items()}
    for field, limit in cut.items():
        examples = truncate(examples, field, limit)
    return examples


def _first_trained(mask: Ragged) -> Int64Array:
    """The length of each example's prompt."""
    places = np.append(np.flatnonzero(mask.values), len(mask.values))
    return np.minimum(places[np.searchsorted(places, mask.offsets[:-1])], mask.offsets[1:]) - mask.offsets[:-1]


def became_equal(whole: Examples, cut: Examples, fields: tuple[Field, ...]) -> BoolArray:
    """The examples whose answers, such as a chosen and a rejected one, differed only in what was cut off."""
    names = [field.name for field in fields if field.role in ("causal", "decoder")]
    equal = np.zeros(len(cut), bool)

    def alike(examples: Examples, index: int) -> bool:
        return all(np.array_equal(examples.tokens[names[0]][index], examples.tokens[name][index]) for name in names[1:])

    if len(names) > 1:
        changed = np.any([whole.tokens[name].lengths != cut.tokens[name].lengths for name in names], axis=0)
        for index in np.flatnonzero(changed).tolist():
            equal[index] = alike(cut, index) and not alike(whole, index)
    return equal


def truncate(examples: Examples, field: Field, limit: int) -> Examples:
    """An answer that has lost its end did not end there, so its end marker is not trained on."""
    if field.pair:
        return _longest_first(examples, field, limit)
    left = field.truncation_side == "left"
    tail = limit - len(field.start_marker + field.language_marker) if left else len(field.end_marker)
    shorter = examples.recut(lambda sequences: head_and_tail(sequences, limit, tail), field.name)
    if not left and (mask := shorter.trained.get(field.name)) is not None:
        mask.values[mask.offsets[1:][examples.tokens[field.name].lengths > limit, None] - 1 - np.arange(tail)] = False
    return shorter


def head_and_tail(sequences: Ragged, limit: int, tail: int) -> Ragged:
    """Sequences cut to `limit` by removing what comes just before their last `tail` values.

    >>> head_and_tail(Ragged.from_lists([[5, 6, 7, 8, 2], [9, 2]]), 3, 1).tolist()
    [[5, 6, 2], [9, 2]]
    """
    lengths = sequences.lengths[:, None]
    return sequences.without((np.c_[np.minimum(lengths, limit), lengths] - tail) * (lengths > limit))


def _longest_first(examples: Examples, field: Field, limit: int) -> Examples:
    """Shortens pairs as `tokenizers` does: where both texts are cut, an odd token goes to the longer, or else to the
    second.
    """
    assert field.pair
    name, tokens, middle = field.column("pair_offsets"), examples.tokens[field.name], len(field.pair.middle)
    seconds = examples.values[name].to_numpy()
    starts = np.c_[np.full(len(tokens), len(field.start_marker)), seconds]
    stops = np.c_[seconds - middle, tokens.lengths - len(field.end_marker)]
    sizes, room = stops - starts, limit - field.markers - middle
    shorter = np.minimum(sizes.min(axis=1, keepdims=True), room // 2)
    is_shorter = np.c_[sizes[:, 0] <= sizes[:, 1], sizes[:, 0] > sizes[:, 1]]
    lost = sizes - np.minimum(sizes, np.where(is_shorter, shorter, room - shorter))
    gaps = np.stack([starts, starts + lost] if field.truncation_side == "left" else [stops - lost, stops], axis=2)
    return replace(
        examples.recut(lambda sequences: sequences.without(gaps.reshape(-1, 4)), field.name),
        values=examples.values | {name: pa.array(seconds - lost[:, 0], pa.int32())},
    )
