"""Plans, from lengths alone, which row and batch each segment goes to."""

from dataclasses import dataclass

import numpy as np

from raypack.config.schema import BucketConfig, Config
from raypack.core import randomness
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, offsets_of, positions
from raypack.core.widths import padded
from raypack.layout.segments import Segments
from raypack.packing.bounds import rows_lower_bound
from raypack.packing.plan import pack

BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


@dataclass
class Arrangement:
    """The row of each segment, and the batch of each row."""

    segments: Segments
    rows: Int64Array  # each segment's, numbered in stored order
    batches: Int64Array | None  # each row's, rising from 0, when bucketed
    lower_bound: int


def arrange(segments: Segments, buckets: Int64Array, shape: Shape, config: Config) -> Arrangement:
    if shape.mode == "pad":
        rows = np.arange(len(segments))
        bound = rows_lower_bound(segments.lengths(shape), _capacities(shape), config.layout.max_segments)
    elif config.layout.concatenates:
        segments, buckets, rows, bound = _concat_buckets(segments, buckets, shape, config)
    else:
        rows, bound = _pack_buckets(segments, buckets, shape, config)

    # Numbering rows by their first segment keeps input order under `pad` and opening order under first fit.
    _, firsts, rows = np.unique(rows, return_index=True, return_inverse=True)
    rows = _ranks(np.argsort(firsts))[rows]
    order = _order("rows", len(firsts), segments, config)
    if config.bucket is None:
        return Arrangement(segments, _ranks(order)[rows], None, bound)

    filled = np.zeros((len(order), len(shape.sequences)), dtype=np.int64)
    np.add.at(filled, rows, segments.lengths(shape))
    batches = _batch_buckets(filled, buckets[np.sort(firsts)], order, shape, config.bucket)
    batches = _order("batches", batches.max(initial=-1) + 1, segments, config)[batches]
    if config.bucket.longest_first:
        leading = next((index for index, field in enumerate(shape.fields) if field.role == "encoder"), 0)
        order = order[np.argsort(-filled[order, leading], kind="stable")]
    order = order[np.argsort(batches[order], kind="stable")]
    return Arrangement(segments, _ranks(order)[rows], batches[order], bound)


def _capacities(shape: Shape, bucket: int = -1) -> Int64Array:
    lengths = np.array([field.length for field in shape.sequences], dtype=np.int64)
    return np.minimum(lengths, shape.bucket_widths[bucket]) if shape.bucket_widths else lengths


def _pack_buckets(segments: Segments, buckets: Int64Array, shape: Shape, config: Config) -> tuple[Int64Array, int]:
    lengths = segments.lengths(shape)
    rows = np.zeros(len(segments), dtype=np.int64)
    bound = 0
    for bucket in np.unique(buckets).tolist():
        members = buckets == bucket
        plan = pack(
            lengths[members],
            _capacities(shape, bucket),
            config.layout.algorithm,
            config.layout.max_segments,
            randomness.key("pack", config.seed, *segments.pieces.origin.key),
            thrifty=shape.fields[0].too_long == "split",
        )
        rows[members] = plan.rows + bucket * len(segments)
        bound += plan.lower_bound
    return rows, bound


def _concat_buckets(
    segments: Segments, buckets: Int64Array, shape: Shape, config: Config
) -> tuple[Segments, Int64Array, Int64Array, int]:
    lengths, max_segments = segments.lengths(shape)[:, 0], config.layout.max_segments
    parts = [np.zeros((3, 0), dtype=np.int64)]
    opened = bound = 0
    for bucket in np.unique(buckets).tolist():
        members = np.flatnonzero(buckets == bucket)
        capacity = int(_capacities(shape, bucket)[0])
        examples, starts, rows = concat(lengths[members], capacity, max_segments)
        parts.append(np.stack([members[examples], starts, rows + opened]))
        opened += int(rows[-1]) + 1
        bound += max(-(-int(lengths[members].sum()) // capacity), -(-len(rows) // (max_segments or len(rows))))
    pieces = np.concatenate(parts, axis=1)
    parents, starts, rows = pieces[:, np.argsort(pieces[0], kind="stable")]
    return segments.cut(parents, starts), buckets[parents], rows, bound


def _batch_buckets(
    filled: Int64Array, buckets: Int64Array, order: Int64Array, shape: Shape, settings: BucketConfig
) -> Int64Array:
    """Each row's batch. `order` decides among rows of equal width."""
    batches = np.zeros(len(filled), dtype=np.int64)
    lengths = _capacities(shape)
    formed = 0
    for bucket in np.unique(buckets).tolist():
        members = order[buckets[order] == bucket]
        widths = filled[members]
        if shape.pad_to == "length":
            widths[:] = _capacities(shape, bucket) if shape.mode == "pack" else lengths
        size = settings.batch_size[bucket] if isinstance(settings.batch_size, list) else settings.batch_size
        by_width, starts = form_batches(padded(widths, shape.pad_multiple, lengths), settings.max_tokens, size)
        batches[members[by_width]] = formed + np.searchsorted(starts, np.arange(len(members)), side="right") - 1
        formed += len(starts)
    return batches


def _order(purpose: str, count: int, segments: Segments, config: Config) -> Int64Array:
    if not config.shuffle:
        return np.arange(count)
    return randomness.permutation(randomness.key(purpose, config.seed, *segments.pieces.origin.key), count)


def _ranks(order: Int64Array) -> Int64Array:
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks


def form_batches(widths: Int64Array, max_tokens: int | None, batch_size: int | None) -> tuple[Int64Array, Int64Array]:
    """An order for rows of `[rows, fields]` widths, and where in it each batch starts.

    Sorting by one field and then the next leaves the second ragged. Sorting by bands of the first trades a
    little padding there for much less in the second. The best band depends on the data, so each is tried.

    >>> [part.tolist() for part in form_batches(np.array([[5], [2], [4], [2], [2]]), 10, None)]
    [[1, 3, 4, 2, 0], [0, 3]]
    """
    spread = np.ptp(widths, axis=0)
    varied = widths[:, np.argsort(spread, kind="stable")]
    bands = [band for band in BANDS if band <= spread.max()] if np.count_nonzero(spread) > 1 else [1]
    plans = []
    for band in bands:
        order = _winding_order(varied, band)
        starts = np.arange(0, len(order), batch_size) if max_tokens is None else _fill(widths[order], max_tokens)
        cells = np.maximum.reduceat(widths[order], starts).sum(axis=1) @ np.diff(starts, append=len(order))
        plans.append((int(cells), order, starts))
    return min(plans, key=lambda plan: plan[0])[1:]


def _winding_order(widths: Int64Array, band: int) -> Int64Array:
    """Sorted by each field's band and then by the last field, turning back at each band so that neighbours match."""
    keys = []
    turns = np.zeros(len(widths), dtype=np.int64)
    for column in (*((widths[:, :-1] - 1) // band).T, widths[:, -1]):
        keys.append(np.where(turns % 2, -column, column))
        turns += np.unique(column, return_inverse=True)[1]
    return np.lexsort(keys[::-1])


def _fill(widths: Int64Array, max_tokens: int) -> Int64Array:
    # The budget holds in each field, so only a row's widest field matters.
    widest = widths.max(axis=1)
    starts, start = [], 0
    while start < len(widest):
        starts.append(start)
        reach = np.maximum.accumulate(widest[start : start + max_tokens // widest[start]])
        start += int(np.count_nonzero(reach * np.arange(1, len(reach) + 1) <= max_tokens))
    return np.array(starts, dtype=np.int64)


def concat(lengths: Int64Array, capacity: int, max_segments: int | None) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Cuts the stream of examples into rows, and gives each piece's example, its start in that example, and its row.

    >>> [part.tolist() for part in concat(np.array([3, 6, 1]), 4, None)]
    [[0, 1, 1, 1, 2], [0, 0, 1, 5, 0], [0, 0, 1, 2, 2]]
    """
    starts = offsets_of(lengths)[:-1] if max_segments is None else _capped_starts(lengths, capacity, max_segments)
    first = starts // capacity
    pieces = np.maximum((starts + lengths - 1) // capacity - first + 1, 1)
    examples = np.repeat(np.arange(len(lengths)), pieces)
    rows = first[examples] + positions(pieces)
    return examples, np.maximum(rows * capacity - starts[examples], 0), rows


def _capped_starts(lengths: Int64Array, capacity: int, max_segments: int) -> Int64Array:
    """Each example's first cell, counted through all rows, when a row also ends at its last allowed segment."""
    starts = []
    cell = segments = 0
    for length in lengths.tolist():
        if segments == max_segments:
            cell, segments = (cell // capacity + 1) * capacity, 0
        starts.append(cell)
        ends_row = cell % capacity + length >= capacity
        cell += length
        segments = int(cell % capacity > 0) if ends_row else segments + 1
    return np.array(starts, dtype=np.int64)
