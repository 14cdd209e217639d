"""Cuts examples down to a length. Markers stay."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from raypack.core.chunk import Examples
from raypack.core.field import Field
from raypack.core.ragged import Ragged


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
    """As `tokenizers` does: where both texts are cut, an odd token goes to the longer, or else to the second."""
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
