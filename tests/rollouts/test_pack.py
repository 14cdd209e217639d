"""raypack.pack and raypack.unpack."""

import numpy as np
import pytest
import torch

import raypack
from raypack.errors import InputError
from raypack.order.micro_batches import plan_micro_batches


def rollouts(count, longest, seed=0):
    rng = np.random.default_rng(seed)
    made = []
    for length in rng.integers(2, longest + 1, count).tolist():
        ids, prompt = rng.integers(0, 40, length), int(rng.integers(1, length))
        mask = [0] * prompt + [1] * (length - prompt)
        made.append({"input_ids": ids.tolist(), "loss_mask": mask, "old": (ids[prompt:] / 2).tolist(), "reward": 0.5})
    return made


@pytest.mark.parametrize(("count", "size"), [(50, 1), (50, 3), (2, 4)])
def test_every_example_comes_back_once_from_equally_many_micro_batches(count, size):
    examples = rollouts(count, 30)
    ranks = [raypack.pack(examples, max_tokens=32, dp_rank=rank, dp_size=size) for rank in range(size)]
    assert len(set(map(len, ranks))) == 1
    found = {}
    for batches in ranks:
        assert [bool(batch["last_in_step"]) for batch in batches] == [False] * (len(batches) - 1) + [True]
        for batch in batches:
            assert batch["input_ids"].numel() <= 32 and (batch["num_examples"], batch["dp_size"]) == (count, size)
            assert batch["num_trained_tokens"] == sum(sum(example["loss_mask"]) for example in examples)
            cells = torch.stack([batch[key].double() for key in ("input_ids", "labels", "old", "position_ids")], -1)
            parts = raypack.unpack(cells, batch)
            assert not parts.keys() & found.keys()
            found |= parts
    assert sorted(found) == list(range(count))
    for number, example in enumerate(examples):
        cells = enumerate(zip(example["input_ids"], example["loss_mask"], strict=True))
        assert found[number].tolist() == [[id_, id_ if on else -100, id_ / 2 * on, at] for at, (id_, on) in cells]


@pytest.mark.parametrize("max_tokens", [4096, 8192, 65536])
@pytest.mark.parametrize("seed", range(2))
def test_the_plan_is_near_its_lower_bound_and_even(max_tokens, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 4097, 2048) if seed else np.clip(rng.lognormal(7, 0.8, 2048), 1, 4096).astype(np.int64)
    plan = plan_micro_batches(lengths, max_tokens, 8)
    bound = max(-(-lengths.sum() // max_tokens), (2 * lengths > max_tokens).sum())
    costs = [(lengths[np.concatenate(own)] ** 2).sum() for own in plan]
    assert max(map(len, plan)) <= -(-bound // 8) + 1 and max(costs) <= 1.05 * np.mean(costs)
    assert max(lengths[batch].sum() for own in plan for batch in own) <= max_tokens


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"input_ids": [1] * 33, "loss_mask": [1] * 33}, "has 33 tokens"),
        ({"loss_mask": [1]}, "loss_mask is no list of that length"),
        ({"old": [0.0] * 31}, "has 31 entries in old"),
        ({"extra": 1}, "differ in the key 'extra'"),
    ],
)
@pytest.mark.parametrize("rank", range(2))
def test_a_bad_example_is_named_on_every_rank(change, words, rank):
    examples = rollouts(9, 30)
    examples[7] |= change
    with pytest.raises(InputError, match=f"example 7 .*{words}"):
        raypack.pack(examples, max_tokens=32, dp_rank=rank, dp_size=2)
