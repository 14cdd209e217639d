from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raypack.compat.rows import joined
from raypack.compat.texar import padded_batch

NUMBERS = st.integers(-(2**31), 2**31 - 1) | st.sampled_from([0, 2**31, -(2**40), True, 1.5])


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.lists(NUMBERS, max_size=4), max_size=4))
def test_any_numbers_come_through_unchanged(rows):
    assert joined(rows).tolist() == rows


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, lambda row: list(np.array(row))])
def test_rows_of_any_kind_pad_alike(kind):
    ids, lengths = padded_batch([kind([4, 70_000]), kind([]), kind([0])], pad_length=3, pad_value=-1)
    assert (ids.tolist(), ids.dtype, lengths) == ([[4, 70_000, -1], [-1, -1, -1], [0, -1, -1]], np.int64, [2, 0, 1])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_empty_rows_pad_to_no_columns(kind):
    assert padded_batch([kind([]), kind([])])[0].shape == (2, 0)
    assert padded_batch([])[0].shape == (0, 0)


@pytest.mark.parametrize(
    "second", [np.array([3, 4]), np.array([3, 4], np.int32), np.array([3.0, 4.0]), np.array([3, 0, 4])[::2], [3, 4]]
)
def test_arrays_of_unlike_type_or_stride_keep_their_values(second):
    assert joined([np.array([1, 2]), second]).tolist() == [[1, 2], [3, 4]]


def test_an_array_of_another_rank_is_refused():
    with pytest.raises(ValueError):
        padded_batch([np.array([1, 2]), np.array([[3, 4]])])


KINDS = [list, tuple, np.array, *(partial(np.array, dtype=kind) for kind in ("i8", "u8", ">i8", "i2", "f4", "O"))]


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.lists(st.integers(0, 999), max_size=3), max_size=3), st.lists(st.sampled_from(KINDS), min_size=1))
def test_rows_of_mixed_kinds_keep_their_values(rows, kinds):
    assert joined([kinds[number % len(kinds)](row) for number, row in enumerate(rows)]).tolist() == rows


@pytest.mark.parametrize("number", [2**63 - 1, -(2**63), -1, 2**70])
def test_the_widest_integers_come_through(number):
    assert joined([[1], [number]]).tolist() == [[1], [number]]
