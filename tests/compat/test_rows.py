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
