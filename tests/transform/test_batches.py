from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch

from raypack.core.ragged import Ragged, offsets_of
from raypack.transform import draws, tensors
from raypack.transform.batch import BatchCuts
from raypack.transform.runs import Runs
from raypack.transform.tensors import Transform
from tests.transform.rows import compact_table, one_field, random_rows

NOISY = {"length": 64, "shift": True, "dropout": 0.3, "dropout_id": 99}
ROWS = [3, 0, 5, 1, 4, 4, 2]
SIZES = [4, 2, 5, 3, 4, 4, 2]
LAYOUTS = [
    {},
    {"pad_to": "longest", "pad_multiple": 4},
    {"bucketed": True, "pad_to": "longest"},
    {"bucketed": True, "bucket_widths": (16, 48, 64)},
]


@pytest.mark.parametrize("cells", [1, 500, 10**6])
@pytest.mark.parametrize("settings", [{}, {"side": "left", "unit": "step"}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_batches_made_together_are_as_if_made_alone(layout, settings, cells, monkeypatch):
    shape = replace(one_field(**NOISY, **settings), values=("weight",), **layout)
    rows = [row for seed, count in enumerate(ROWS) for row in random_rows(count, 10 + 9 * seed, seed, longest=9)]
    columns = {"batch_id": pa.array(np.arange(len(ROWS)).repeat(ROWS))} if shape.bucketed else {}
    table = compact_table(shape, rows, weight=[[0.5] * len(row) for row in rows], **columns)
    transform, cut = Transform(shape, 1), BatchCuts(offsets_of(ROWS), np.array(SIZES), np.arange(len(ROWS)))
    places = enumerate(zip(pairwise(cut.edges), SIZES, strict=True))
    alone = [transform.batch(table[start:stop], 2, size, step) for step, ((start, stop), size) in places]

    monkeypatch.setattr(tensors, "CPU_BATCH_CELLS", cells)
    monkeypatch.setattr(draws, "CACHE_CELLS", 100)
    together = [batch for batches in transform.batches(table, cut, 2) for batch in batches]
    torch.testing.assert_close(together, alone, atol=0, rtol=0)
    assert all(column.is_contiguous() for batch in together for column in batch.values())


def test_lengths_that_would_lead_outside_the_arrays_are_refused():
    with pytest.raises(ValueError, match="negative length"):
        Runs(Ragged.from_lists([[9, -7]]), widths=4)
    with pytest.raises(ValueError, match="2 values for segments of 3"):
        Runs(Ragged.from_lists([[3]]), widths=4).spread(np.array([1, 2]), fill=0)


def values_of(values, **layout):
    """Of batches of two rows, and then one of filler."""
    shape = replace(one_field("pad"), values=("value",), **layout)
    table = compact_table(shape, [[[5]]] * 4, value=values)
    (batches,) = Transform(shape, 0).batches(table, BatchCuts(np.array([0, 2, 4, 4]), np.full(3, 2), np.zeros(3, int)))
    return [batch["value"] for batch in batches]


def test_a_values_kind_does_not_change_between_neighbouring_batches():
    assert values_of([1, 2, None, 4]) == [[1, 2], [None, 4], [None, None]]
    assert values_of([[1], [2], [3], [4, 5]]) == [[[1], [2]], [[3], [4, 5]], [None, None]]
    assert [value.shape for value in values_of([[[1, 2]]] * 4)] == [(2, 1, 2)] * 3


def test_batches_of_their_own_width_have_their_own_size_of_vector():
    assert [value.shape for value in values_of([[1], [2], [3, 4], [5, 6]], pad_to="longest")[:2]] == [(2, 1), (2, 2)]


def test_a_batch_is_saved_without_its_neighbours():
    table = compact_table(one_field(), [[[5]]] * 4)
    (batches,) = Transform(one_field(), 0).batches(table, BatchCuts(np.arange(5), np.ones(4, int), np.zeros(4, int)))
    assert all(cells.untyped_storage().nbytes() == cells.nbytes for cells in list(batches)[1].values())
