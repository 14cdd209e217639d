"""A table of each kind that the transform takes, for comparing one device with another."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from raypack.core.field import Shape
from raypack.transform.batch import BatchCuts
from tests.transform.rows import CLS, END, compact_table, drawn_table, masked_field, one_field, random_rows, spans_field

NOISY = {"length": 512, "shift": True, "dropout": 0.3, "dropout_id": 99, "special_ids": (1, 2, 40)}
SETTINGS = [{}, {"side": "left", "unit": "step"}, {"role": "decoder", "start_marker": (1,)}]


def packed(**settings):
    shape = replace(one_field(**NOISY, **settings), values=("weight",))
    rows = random_rows(300, 512)
    return shape, compact_table(shape, rows, weight=[[0.5] * len(row) for row in rows])


def bucketed(**settings):
    shape = replace(one_field("pad", **NOISY, **settings), bucketed=True, pad_to="longest")
    rows = [row[:1] for row in random_rows(300, 512)]
    return shape, compact_table(shape, rows, batch_id=pa.array([row // 7 for row in range(300)]))


def masked(side="right", **_):
    shape = Shape((masked_field(0.3, 512),), pad_side=side)
    return shape, drawn_table(shape, [[[CLS, *ids, END] for ids in row[:5]] for row in random_rows(300, 400)])


def spans(side="right", **_):
    shape = Shape((spans_field(0.3, 2, 512),), mode="pad", pad_side=side, pad_to="longest")
    return shape, drawn_table(shape, [[[*row[0], END]] for row in random_rows(300, 400)])


def several(transform, table):
    """Three batches from one call: with filler, without, and of filler alone."""
    cut = BatchCuts(edges=np.array([0, 7, 14, 14]), sizes=np.array([9, 7, 2]), steps=np.array([4, 5, 6]))
    return [batch for batches in transform.batches(table[:14], cut, epoch=2) for batch in batches]
