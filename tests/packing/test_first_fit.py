import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypack.errors import RaypackError
from raypack.packing import first_fit


def slow_first_fit(lengths, capacities, window, max_segments):
    rows, plan = [], []
    for example in lengths:
        for row in range(max(len(rows) - window, 0) if window else 0, len(rows)):
            if (np.sum([*rows[row], example], axis=0) <= capacities).all() and len(rows[row]) != max_segments:
                break
        else:
            row = len(rows)
            rows.append([])
        rows[row].append(example)
        plan.append(row)
    return plan


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.data(), st.lists(st.integers(0, 12), min_size=1, max_size=3), *[st.none() | st.integers(1, 6)] * 2)
def test_equals_a_row_by_row_scan(data, capacities, window, max_segments):
    lengths = data.draw(st.lists(st.tuples(*(st.integers(0, capacity) for capacity in capacities)), max_size=50))
    expected = slow_first_fit(lengths, capacities, window, max_segments)
    assert first_fit(lengths, capacities, window, max_segments).tolist() == expected


def test_full_rows_count_towards_the_window():
    assert first_fit([[1], [4], [4], [1]], [4], window=2).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [5]], [4]), "example 1"),
        (([[-1]], [4]), "example 0"),
        (([1], [4]), "shape"),
        (([[1]], [4], 0), "window"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(RaypackError, match=message):
        first_fit(*arguments)


def test_works_where_compiled_code_cannot_be_cached():
    # With only this locator, numba finds no cache for a module on disk, as in a read-only install.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    script = (
        "from raypack.core.compiled import compiled; from raypack.packing.first_fit import _place, first_fit;"
        "print(first_fit([[3], [3], [1]], [4]).tolist(), compiled(_place).stats.cache_path)"
    )
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "[0, 1, 0] None\n", result.stderr
