import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypack.core import randomness
from raypack.errors import RaypackError
from raypack.packing import plan_packing
from raypack.packing.bounds import rows_lower_bound
from raypack.packing.plan import ALGORITHMS, pack

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@st.composite
def problems(draw, most_fields=3, most_examples=40):
    capacities = draw(st.lists(st.integers(1, 30), min_size=1, max_size=most_fields))
    example = st.tuples(*(st.integers(0, capacity) | st.integers(0, capacity // 2) for capacity in capacities))
    lengths = draw(st.lists(example, min_size=1, max_size=most_examples))
    return np.array(lengths), np.array(capacities), draw(st.none() | st.integers(1, 5))


def uniform(name, count, low, high):
    return (randomness.hashed(randomness.key(name), np.arange(count)) % (high - low + 1)).astype(np.int64) + low


def triplets(rows, capacity):
    """Lengths that fill `rows` rows exactly, three to a row: the classic trap for greedy packers."""
    first = uniform("first", rows, capacity * 38 // 100, capacity * 49 // 100)
    second = capacity // 4 + uniform("second", rows, 0, 2**30) % ((capacity - first) // 2 - capacity // 4)
    return np.concatenate([first, second, capacity - first - second])


def rows_used(lengths, capacity, **options):
    """The number of rows, once the plan is known to be valid."""
    rows = plan_packing(lengths, capacity, **options)
    assert rows.dtype == np.int64 and rows.shape == (len(lengths),)
    segments = np.bincount(rows)
    assert 1 <= segments.min() <= segments.max() <= (options.get("max_segments") or len(rows))
    filled = np.stack([np.bincount(rows, column) for column in np.reshape(lengths, (len(rows), -1)).T], axis=1)
    assert (filled <= capacity).all()
    return len(segments)


def optimum(lengths, capacities, max_segments):
    def search(index, rows):
        if index == len(lengths):
            return len(rows)
        results = [search(index + 1, [*rows, (lengths[index], 1)])]
        for place, (filled, segments) in enumerate(rows):
            if (filled + lengths[index] <= capacities).all() and segments != max_segments:
                grown = (filled + lengths[index], segments + 1)
                results.append(search(index + 1, [*rows[:place], grown, *rows[place + 1 :]]))
        return min(results)

    return search(0, [])


@quick
@given(problems())
def test_every_packer_is_valid_and_auto_never_loses_to_best_fit(problem):
    lengths, capacities, max_segments = problem
    used = {name: rows_used(lengths, capacities, algorithm=name, max_segments=max_segments) for name in ALGORITHMS}
    assert used["auto"] <= used["best_fit"]


@quick
@given(problems(most_fields=2, most_examples=7))
def test_lower_bound_never_exceeds_the_optimum(problem):
    lengths, capacities, max_segments = problem
    assert 1 <= pack(lengths, capacities, "auto", max_segments, key=0).lower_bound <= optimum(*problem)


@quick
@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_best_fit_fills_rows_as_the_textbook_does(lengths):
    filled = []
    for length in sorted(lengths, reverse=True):
        fullest = max((tokens for tokens in filled if tokens + length <= 20), default=0)
        if fullest:
            filled.remove(fullest)
        filled.append(fullest + length)
    assert sorted(np.bincount(plan_packing(lengths, 20, algorithm="best_fit"), lengths)) == sorted(filled)


@pytest.mark.parametrize(("capacity", "unit"), [(1000, 1), (1000, 128), (131072, 1)])
def test_auto_is_within_a_thousandth_of_a_known_optimum(capacity, unit):
    lengths = triplets(3000, capacity) * unit
    assert rows_used(lengths, capacity * unit, algorithm="best_fit") > 3400
    assert rows_used(lengths, capacity * unit) <= 3003


def test_auto_places_empty_examples_without_losing_the_optimum():
    lengths = np.append(triplets(500, 200), np.zeros(400, dtype=np.int64))
    assert rows_used(lengths, 200, max_segments=4) <= 501


def test_auto_spreads_short_examples_under_max_segments():
    lengths = np.repeat([90, 50, 5], [100, 100, 400])
    assert rows_used(lengths, 100, max_segments=3, algorithm="best_fit") == 217
    assert rows_used(lengths, 100, max_segments=3) == 200


def test_the_programme_tightens_the_bound():
    lengths = np.repeat([70, 41, 30, 17], 600)[:, None]
    plan = pack(lengths, np.array([131]), "auto", None, key=0)
    assert plan.lower_bound == plan.rows.max() + 1 > rows_lower_bound(lengths, np.array([131]), None)


def test_auto_packs_sentence_pairs_tighter_than_first_and_best_fit():
    source = uniform("a", 6000, 3, 12) + uniform("b", 6000, 3, 16)
    lengths = np.stack([source, source + uniform("c", 6000, -2, 10)], axis=1)
    bound = -(-lengths[:, 1].sum() // 128)
    assert rows_used(lengths, 128) <= bound + 2
    assert min(rows_used(lengths, 128, algorithm=name) for name in ("best_fit", "first_fit")) > bound + 5


def test_many_rows_of_several_fields_are_planned_in_blocks():
    lengths = np.tile([[6, 4], [4, 6]], (9000, 1))
    assert rows_used(lengths, 10) <= 9000 * 1.01


@pytest.mark.parametrize("lengths", [[7, 3] * 50, [[7, 1], [3, 1]] * 50])
def test_the_seed_decides_among_equal_lengths(lengths):
    first, again, other = (plan_packing(lengths, 10, seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other
    assert sum(first[index] == first[index + 1] for index in range(0, 100, 2)) < 10


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_empty_input_and_empty_examples(algorithm):
    for lengths, capacity in (([], 8), ([], [8, 8]), (np.zeros((0, 2), dtype=int), 8)):
        assert plan_packing(lengths, capacity, algorithm=algorithm).tolist() == []
    assert plan_packing([0, 8, 0], 8, algorithm=algorithm).tolist() == [0, 0, 0]


def test_narrow_integers_and_huge_capacities():
    assert rows_used(np.array([200, 200, 100], dtype=np.uint8), 300) == 2
    assert rows_used([800_000_001] * 2 + [599_999_998] * 4, 2_100_000_000) == 2


@pytest.mark.parametrize(
    ("lengths", "capacity", "options", "message"),
    [
        ([3, 9], 8, {}, "example 1 has length 9, over the capacity of 8"),
        ([[3, 5]], [8, 4], {}, "example 0, field 1, has length 5"),
        ([3, -1], 8, {}, "negative"),
        ([1.5], 8, {}, "lengths must hold integers"),
        ([[1, 2], [1]], 8, {}, "rectangular"),
        ([[[1]]], 8, {}, "shape"),
        (3, 8, {}, "shape"),
        ([1], 0, {}, "capacity must be from 1"),
        ([1], "8", {}, "capacity must hold integers"),
        ([1, 2], [8, 8], {}, "capacity has 2 values"),
        ([1], 8, {"algorithm": "concat"}, "auto, best_fit, first_fit"),
        ([1], 8, {"max_segments": 0}, "max_segments"),
        ([1], 8, {"seed": 0.5}, "seed"),
    ],
)
def test_bad_input_is_named(lengths, capacity, options, message):
    with pytest.raises(RaypackError, match=message):
        plan_packing(lengths, capacity, **options)


def test_an_easy_plan_loads_no_solver_or_compiler():
    script = (
        "import sys, raypack; raypack.plan_packing([4, 4, 3, 3, 3, 3], 10);"
        "print([name for name in ('highspy', 'numba', 'ray', 'torch', 'pandas') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
