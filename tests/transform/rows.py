"""Compact tables from nested lists, and a slow, obvious layout to check the transform against."""

import numpy as np
import pyarrow as pa

from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import Ragged
from raypack.objectives import Masked, Spans

INTS = pa.list_(pa.int32())


def one_field(mode="pack", length=9, side="right", unit="token", **field):
    return Shape((Field("text", length, **field),), mode=mode, pad_side=side, dropout_unit=unit)


def joined(rows):
    return pa.array([[token for segment in row for token in segment] for row in rows], INTS)


def compact_table(shape, *fields, ids=None, **columns):
    """Each of `fields` is a list of rows, and a row is a list of segments."""
    table = {}
    for field, rows in zip(shape.fields, fields, strict=True):
        table[field.column("input_ids")] = joined(rows)
        table[field.column("seq_lengths")] = pa.array([[len(segment) for segment in row] for row in rows], INTS)
    numbers = iter(range(10**9))
    ids = ids or [[next(numbers) for _ in row] for row in fields[0]]
    return pa.table(table | {"example_ids": pa.array(ids, pa.list_(pa.int64()))} | columns)


def random_rows(count, length, seed=0, vocabulary=50, longest=None):
    """Packed rows of random segments, most with some padding."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        row, room = [], length
        while (size := int(random.integers(1, (longest or length) + 1))) <= room:
            row.append(random.integers(0, vocabulary, size).tolist())
            room -= size
        rows.append(row)
    return rows


def slow_row(field, segments, width, side="right"):
    runs = []
    for number, ids in enumerate(segments, start=1):
        untrained = 1 if field.role == "causal" else len(field.start_marker)
        labels = [IGNORE if place < untrained else token for place, token in enumerate(ids)]
        runs.append((ids, number, labels))
    padding = width - sum(map(len, segments))
    runs.insert(len(runs) if side == "right" else 0, ([field.pad_id] * padding, 0, [IGNORE] * padding))
    row = {name: [] for name in ("input_ids", "segment_ids", "position_ids", "labels", "shift_labels")}
    for ids, number, labels in runs:
        row["input_ids"] += ids
        row["segment_ids"] += [number] * len(ids)
        row["position_ids"] += range(len(ids))
        row["labels"] += labels
        row["shift_labels"] += [*labels, IGNORE][1:]
    return row


CLS, END, MASK, SENTINELS = 1, 2, 5, tuple(range(400, 200, -1))


def masked_field(rate, length):
    objective = Masked(rate, (MASK,), vocab_size=100)
    markers = {"start_marker": (CLS,), "end_marker": (END,), "special_ids": (0, CLS, END, MASK, 99)}
    return Field("text", length, role="encoder", objective=objective, **markers)


def spans_field(rate, mean, length, **settings):
    objective = Spans(rate, SENTINELS, mean)
    return Field("text", length, role="encoder", end_marker=(END,), objective=objective, **settings)


def drawn_table(shape, rows, **columns):
    """Compact rows of a field with an objective."""
    counts = [shape.fields[0].objective.count_labels(shape.fields[0], Ragged.from_lists(row)).tolist() for row in rows]
    return compact_table(shape, rows, label_counts=pa.array(counts, pa.list_(pa.int32())), **columns)
