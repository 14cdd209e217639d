import pytest
import torch
from torch.distributions import Bernoulli
from torch.nn.utils.rnn import pack_sequence

from raypack.compat.paccmann import packed_sequential_data_preparation, sequential_data_preparation


@pytest.mark.parametrize("keep", [0.1, 0.7])
def test_time_steps_are_drawn_as_torchs_bernoulli_draws_them(keep):
    torch.manual_seed(3)
    kept, state = Bernoulli(keep).sample((300,)).bool(), torch.get_rng_state()
    torch.manual_seed(3)
    _, decoder, _ = sequential_data_preparation(torch.full((300, 2), 7), keep, device="cpu")
    assert torch.equal(decoder == 7, kept[:, None].expand(300, 2))
    assert torch.equal(torch.get_rng_state(), state)


def test_packed_samples_equal_a_preparation_of_each_in_turn():
    samples = [torch.arange(5, 5 + length) for length in (90, 41, 41, 17, 1)]
    torch.manual_seed(3)
    decoders = [ids.where(Bernoulli(0.6).sample(ids.shape).bool(), 1) for ids in samples]
    targets = [torch.tensor([*ids[1:], 0]) for ids in samples]
    torch.manual_seed(3)
    packed = packed_sequential_data_preparation(samples, 0.6, device="cpu")
    torch.testing.assert_close(packed, [pack_sequence(part) for part in (samples, decoders, targets)])


def test_a_generator_leaves_the_global_one_alone():
    state, ids = torch.get_rng_state(), torch.full((99, 1), 7)
    first, second = (sequential_data_preparation(ids, 0.5, generator=torch.Generator().manual_seed(1)) for _ in "ab")
    assert torch.equal(first[1], second[1])
    assert torch.equal(torch.get_rng_state(), state)


def test_protected_ids_are_spared_and_the_input_is_untouched():
    ids = torch.tensor([[2, 2], [5, 3], [3, 0]])
    encoder, decoder, _ = sequential_data_preparation(ids, 0, protected_ids={0, 2, 3})
    assert decoder.tolist() == [[2, 2], [1, 3], [3, 0]]
    assert encoder.tolist() == ids.tolist() == [[2, 2], [5, 3], [3, 0]]
