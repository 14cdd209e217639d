import numpy as np
import pytest
import torch

from raypack.compat.claf import FeatLabelPadCollator, PadCollator, get_token_type, make_batch, padding_tokens


@pytest.mark.parametrize(
    ("tokens", "options", "expected"),
    [
        ([[], [1]], {}, [[0], [1]]),
        ([[], []], {}, [[], []]),
        ([[[], [1]], []], {}, [[[0], [1]], [[0], [0]]]),
        ([[1], [2]], {"max_len": 2, "pad_value": 9}, [[1, 9], [2, 9]]),
        ([[[1]]], {"max_len": 2}, [[[1], [0]]]),
        ([[{}, {}], [{}]], {"pad_value": 9}, [[9, 9], [9, 9]]),
        ([torch.tensor([1, 2]), torch.tensor([3])], {}, [[1, 2], [3, 0]]),
    ],
)
def test_padding(tokens, options, expected):
    padded = padding_tokens(tokens, **options)
    assert (padded.tolist(), padded.dtype) == (expected, torch.int64)


def test_a_flat_list_is_untouched_and_a_word_too_long_for_elmo_is_refused():
    flat = [1, 2]
    assert padding_tokens(flat) is flat
    with pytest.raises(RuntimeError, match="51 does not fit in 50"):
        padding_tokens([[[1] * 51]], token_name="elmo")


def test_types_come_from_all_the_leaves_and_the_dicts_change_in_place():
    features = {"mixed": [1, 2.5], "flags": [True, False], "numpy": [np.int32(1)], "ready": torch.tensor([[1, 2]])}
    assert PadCollator()(features, {}).features is features
    assert {name: (column.tolist(), column.dtype) for name, column in features.items()} == {
        "mixed": ([1.0, 2.5], torch.float32),
        "flags": ([1, 0], torch.int64),
        "numpy": ([1], torch.int64),
        "ready": ([[1, 2]], torch.int64),
    }
    assert [get_token_type(tokens) for tokens in ([1, 2.5], [[], [np.int64(1)]], ["a"])] == [float, int, str]


def test_skipped_keys_pass_through_at_either_level_and_other_strings_are_named():
    assert PadCollator()({"q": {"text": ["a"]}}, {"text": ["b"]}) == make_batch({"q": {"text": ["a"]}}, {"text": ["b"]})
    with pytest.raises(ValueError, match=r"column q\.title.*skip_keys"):
        PadCollator()({"q": {"title": ["a"]}}, {})


@pytest.mark.parametrize("collator", [PadCollator, FeatLabelPadCollator])
def test_ragged_labels_are_refused_unless_padded(collator):
    with pytest.raises(ValueError, match="column tags"):
        collator()({}, {"tags": [[1, 2], [3]]})


def test_a_batch_has_length_two_and_no_items():
    assert len(make_batch({}, {})) == 2
    with pytest.raises(TypeError):
        make_batch({}, {})[0]
