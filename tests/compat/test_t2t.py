import numpy as np
import pytest
import torch

from raypack.compat.t2t import InvalidArgument, pack_dataset, pack_sequences2, pack_sequences_k


def slow_first_fit(features, capacities, window):
    """For each feature: values, segmentation and position."""
    rows = []
    for example in zip(*features, strict=True):
        heads = [list(ids[:capacity]) for ids, capacity in zip(example, capacities, strict=True)]
        heads = [head[: np.count_nonzero(head)] for head in heads]
        for row in rows[-window:]:
            if all(sum(len(held[k]) for held in [*row, heads]) <= capacities[k] for k in range(len(heads))):
                row.append(heads)
                break
        else:
            rows.append([heads])
    packed = []
    for k, capacity in enumerate(capacities):
        cells = np.zeros((len(rows), capacity, 3), dtype=int)
        for number, row in enumerate(rows):
            filled = [(token, rank + 1, at) for rank, heads in enumerate(row) for at, token in enumerate(heads[k])]
            cells[number, : len(filled)] = np.reshape(filled, (-1, 3))
        packed += cells.transpose(2, 0, 1).tolist()
    return packed


def random_features(seed, count=80):
    random = np.random.default_rng(seed)
    return [random.integers(-1, 9, (count, 9)) * (np.arange(9) < random.integers(0, 10, (count, 1))) for _ in "ab"]


@pytest.mark.parametrize("seed", range(10))
def test_both_ops_equal_a_slow_first_fit(seed):
    features, capacities = random_features(seed), [5 + seed, 8]
    expected = slow_first_fit(features, capacities, 1000)
    assert [part.tolist() for part in pack_sequences2(*features, *capacities)] == expected
    by_feature = zip(*pack_sequences_k(features, capacities), strict=True)
    assert [part.tolist() for parts in by_feature for part in parts] == expected
    assert [part.tolist() for part in pack_sequences2(*features, 8)] == slow_first_fit(features, [8, 8], 10)


def test_a_row_beyond_the_window_is_not_tried():
    (packed,), _, _ = pack_sequences_k([np.array([[7, 0]] + [[1, 1]] * 1000 + [[9, 0]])], [2])
    assert packed[[0, -1]].tolist() == [[7, 0], [9, 0]]


def test_no_examples_give_no_rows():
    assert [part.shape for part in pack_sequences2([], [], 3, 2)] == [(0, 3)] * 3 + [(0, 2)] * 3
    assert pack_sequences_k([np.zeros((0, 2, 5), np.float32)], [4])[0][0].shape == (0, 4, 5)
    assert not list(pack_dataset([], 4))


def test_bfloat16_tensors_keep_their_type():
    (packed,), (segmentation,), _ = pack_sequences_k([torch.tensor([[1.5, 0], [2.5, 3]], dtype=torch.bfloat16)], [4])
    assert (packed.tolist(), packed.dtype, segmentation.dtype) == ([[1.5, 2.5, 3, 0]], torch.bfloat16, torch.int32)


@pytest.mark.parametrize(
    ("inputs", "lengths"), [([np.ones((1, 1), int)], [2, 2]), ([np.ones(1, int)], [2]), ([np.ones((1, 1))], [2])]
)
def test_other_counts_ranks_and_types_are_invalid(inputs, lengths):
    with pytest.raises(InvalidArgument):
        pack_sequences_k(inputs, lengths)


@pytest.mark.parametrize(
    ("keys", "custom", "first_row"),
    [("a", True, [1, 1, 1, 3]), ("a", False, [1, 1, 1, 0]), ("abc", True, [1, 1, 1, 0])],
)
def test_only_the_custom_op_goes_back_to_older_rows(keys, custom, first_row):
    rows = pack_dataset([dict.fromkeys(keys, ids) for ids in ([1, 1, 1], [2, 2], [3])], 4, use_custom_ops=custom)
    assert [next(iter(rows))["a"].tolist() for _ in range(2)] == [first_row] * 2


def test_an_id_beyond_int32_never_wraps():
    with pytest.raises(ValueError, match="dtype='int64'"):
        list(pack_dataset([{"a": [2**31]}], 2))
    assert next(iter(pack_dataset([{"a": [2**31]}], 2, dtype="int64")))["a"].tolist() == [2**31, 0]


@pytest.mark.parametrize("example", [{"b": [1]}, {"a": 1}, {"a": [[1]]}, {"a": "text"}, {"a": [0.5]}])
def test_a_key_that_is_missing_or_not_a_sequence_of_ids_is_refused(example):
    with pytest.raises(ValueError, match=r"\ba\b"):
        list(pack_dataset([example], 4, keys=["a"]))
