"""Plans, from lengths alone, which row and batch each segment goes to."""

from dataclasses import dataclass

import numpy as np

from raypack.config.schema import BucketConfig, Config
from raypack.core import randomness
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array
from raypack.core.widths import padded
from raypack.layout.batches import form_batches
from raypack.layout.segments import Segments
from raypack.packing.bounds import rows_lower_bound
from raypack.packing.concat import concat
from raypack.packing.plan import pack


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
