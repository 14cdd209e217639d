import torch

from raypack.compat.bandit_nmt import Dataset


def dataset():
    rows = [torch.full((length,), 4 + number) for number, length in enumerate([1, 3, 2, 2, 5])]
    return Dataset({"src": rows, "tgt": rows, "pos": range(5)}, 3, cuda=False)


def test_iteration_ends_and_negative_indices_count_from_the_end():
    batches = list(dataset())
    assert [lengths for (_, lengths), _, _ in batches] == [(3, 2, 1), (5, 2)]
    assert all(src.is_contiguous() and tgt.is_contiguous() for (src, _), tgt, _ in batches)
    torch.testing.assert_close(dataset()[-1], batches[1])


def test_indices_and_restore_pos_undo_the_sort_and_the_shuffle():
    data, firsts = dataset(), []
    data.shuffle()
    for _, tgt, indices in data:
        firsts += [first for _, first in sorted(zip(indices, tgt[0].tolist(), strict=True))]
    assert data.restore_pos(firsts) == [4, 5, 6, 7, 8]
