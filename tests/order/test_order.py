from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypack.order import shuffle
from raypack.order.dealing import Dealing
from raypack.order.epoch import counts_before, integer_weights, sources_at
from raypack.order.shuffle import Shuffle, permuted


@pytest.mark.parametrize("count", [1, 2, 4096, 4097, 8192, 8193, 50_000])
def test_every_number_comes_once_and_any_position_alone(count):
    whole = permuted(3, count, np.arange(count))
    assert sorted(whole.tolist()) == list(range(count))
    assert permuted(3, count, np.array([count - 1])) == whole[-1]


def scatter(topics, size):
    """Pearson's chi-square of the topics in windows of that size, for each degree of freedom."""
    windows = topics[: len(topics) // size * size].reshape(-1, size)
    counts = np.array([np.bincount(window, minlength=100) for window in windows])
    return ((counts - size / 100) ** 2 / (size / 100)).sum() / (99 * len(windows))


@pytest.mark.parametrize("shards", [30, 3000])
@pytest.mark.parametrize("window", [8, 80, 800, 64, 640, 6400])
def test_clustered_topics_scatter_as_in_a_perfect_shuffle(shards, window):
    units = Shuffle(np.full(shards, 300_000 // shards), key=1).units(0, 300_000)
    perfect = np.random.default_rng(0).permutation(300_000)
    assert scatter(units // 3000, window) / scatter(perfect // 3000, window) == pytest.approx(1, abs=0.1)


def test_each_pass_has_every_unit_in_a_new_order_even_in_windows(monkeypatch):
    monkeypatch.setattr(shuffle, "WINDOW_SHARDS", 4)
    sizes = np.random.default_rng(0).integers(1, 30, 23)
    order, count = Shuffle(sizes, key=2), int(sizes.sum())
    first, second = order.units(0, 2 * count).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(count)) and (first == second).mean() < 0.1
    assert order.units(count - 5, count + 9).tolist() == [*first[-5:], *second[:9]]


def test_windows_hold_a_thousand_shards_from_all_over_the_dataset():
    windows = shuffle.windows_of(150_000, key=0)
    assert sorted(np.concatenate(windows)) == list(range(150_000))
    assert {len(window) for window in windows} <= {1027, 1028}
    assert {int((window >= 135_000).sum()) for window in windows} <= {102, 103, 104}


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(0, 2**37), min_size=1, max_size=6).filter(any), st.integers(0, 2**45))
def test_positions_and_counts_agree_and_stay_near_the_weights(weights, start):
    before, after = counts_before(weights, start), counts_before(weights, start + 500)
    taken = Counter(sources_at(weights, start, start + 500).tolist())
    for source, weight in enumerate(weights):
        assert taken[source] == after[source] - before[source]
        assert abs(before[source] - Fraction(start * weight, sum(weights))) < len(weights)
        assert weight or not after[source]


def test_no_weight_rounds_to_nothing():
    assert integer_weights([Fraction(1, 3), Fraction(1, 10**30)])[1] == 1


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.integers(0, 99), min_size=1, max_size=40), st.integers(1, 12), st.integers(1, 5))
def test_balance_moves_units_only_within_their_step(costs, slots, ranks):
    order = Dealing(ranks=ranks, balance=True).order(slots, np.array(costs))
    assert sorted(order) == list(range(len(costs))) and (order // slots == np.arange(len(costs)) // slots).all()
