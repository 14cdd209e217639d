"""Decides how many steps the Loader prepares at a time, and counts what they hold."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raypack.core.ragged import Int64Array
from raypack.core.units import ROWS, TOKENS
from raypack.load.feed import Cursor
from raypack.load.sources import Sources
from raypack.order.dealing import Dealing
from raypack.order.growth import GrowingOrder
from raypack.order.shuffle import Shuffle
from raypack.order.steps import EqualSteps
from raypack.store.source import Source

# A block has enough of a rank's tokens to hide Python's cost, and few enough units on all ranks to measure quickly.
BLOCK_TOKENS, BLOCK_UNITS = 2**23, 2**15
VALUES_BLOCK_TOKENS = 2**19  # value fields may be many times the size of their rows' tokens
MEASURED_AT_ONCE = 2**17


def block_steps(
    steps: Sequence[EqualSteps], first: int, dealing: Dealing, sources: Sources
) -> Iterator[tuple[int, int]]:
    """Yields the slots in a step and the number of units for each block from a step on. The first blocks are small."""
    unit_tokens = max(source.total("tokens_written") / len(source) for source in sources.all)
    own_units = (VALUES_BLOCK_TOKENS if sources.shape.values else BLOCK_TOKENS) / max(unit_tokens, 1)
    count = 1
    for part in steps:
        most = max(1, int(min(own_units / -(-part.size // dealing.ranks), BLOCK_UNITS / part.size)))
        position = part.start + max(first - part.step, 0) * part.size
        while position < part.stop:
            units = min(min(count, most) * part.size, part.stop - position)
            yield part.size, units
            position, count = position + units, min(4 * count, most)


def counted(cursor: Cursor, places: list[Any], slots: int, inputs: Int64Array, measures: Int64Array) -> list[Cursor]:
    """The cursor after each of a block's steps, given their places, and each unit's input source and measures."""
    assert cursor.seen is not None
    added = np.zeros((len(places), *cursor.seen.shape), np.int64)
    np.add.at(added, (np.arange(len(inputs)) // slots, inputs), measures[:, [ROWS, TOKENS]])
    return [
        Cursor(cursor.epoch, cursor.step + number, cursor.run_step + number, place, seen)
        for number, (place, seen) in enumerate(zip(places, cursor.seen + added.cumsum(axis=0), strict=True), 1)
    ]


def tally(source: Source, order: GrowingOrder, start: int, stop: int) -> Int64Array:
    """`[input sources, 2]`: the rows and tokens between two of a source's cursors."""
    parts = (_tally_shuffle(source, *part[:3]) for part in order.parts(start, stop))
    return sum(parts, np.zeros((len(source.accounts), 2), np.int64))


def _tally_shuffle(source: Source, shuffle: Shuffle, start: int, stop: int) -> Int64Array:
    """Whole passes and windows need no index."""
    passes = max(0, stop // len(source) + -start // len(source)) if shuffle.size == len(source) else 0
    total = passes * source.input_totals()
    first = -(-start // len(source)) * len(source) if passes else stop
    for stretch in (*shuffle.stretches(start, first), *shuffle.stretches(first + passes * len(source), stop)):
        if stretch.stop - stretch.start == stretch.size:
            np.add.at(total, source.inputs_of(source.unit_offsets[stretch.shards]), source.shard_totals(stretch.shards))
            continue
        for part in range(stretch.start, stretch.stop, MEASURED_AT_ONCE):
            total += tally_units(
                source, shuffle.units_of(stretch._replace(start=part, stop=min(part + MEASURED_AT_ONCE, stretch.stop)))
            )
    return total


def tally_units(source: Source, units: Int64Array) -> Int64Array:
    total = np.zeros((len(source.accounts), 2), np.int64)
    np.add.at(total, source.inputs_of(units), source.measure(units, [ROWS, TOKENS])[:, [ROWS, TOKENS]])
    return total
