"""raypack.pack and raypack.unpack."""

import numpy as np
import pytest
import torch

import raypack
from raypack.errors import ConfigError, InputError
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
        ({"input_ids": [1, -2], "loss_mask": [0, 1], "old": [0.5]}, "not a flat list of token ids"),
        ({"input_ids": [1, 2.5], "loss_mask": [0, 1], "old": [0.5]}, "not a flat list of token ids"),
        ({"input_ids": [1, 2], "loss_mask": [0, 2], "old": [0.5]}, "other values than 0 and 1"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1], "old": [0.5, None]}, "not a list of numbers"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1], "old": [[0.5, 1.0]]}, "vectors of one size"),
        ({"extra": 1}, "differ in the key 'extra'"),
    ],
)
@pytest.mark.parametrize("rank", range(2))
def test_a_bad_example_is_named_on_every_rank(change, words, rank):
    examples = rollouts(9, 30)
    examples[7] |= change
    with pytest.raises(InputError, match=f"example 7 .*{words}"):
        raypack.pack(examples, max_tokens=32, dp_rank=rank, dp_size=2)


def test_all_ranks_give_a_list_the_same_type():
    examples = [{"input_ids": [5, 6], "advantages": [2, 2]}, {"input_ids": [7, 8], "advantages": [2, 0.5]}]
    ranks = [raypack.pack(examples, dp_rank=rank, dp_size=3)[0]["advantages"] for rank in range(3)]
    assert [values.dtype for values in ranks] == [torch.float32] * 3


@pytest.mark.parametrize("key", ["loss_mask", "completion_mask", "assistant_masks", "response_mask", "action_mask"])
def test_a_mask_is_read_under_its_usual_names(key):
    (batch,) = raypack.pack([{"input_ids": [5, 6, 7, 8], key: [0, 0, 1, 1]}])
    assert batch["labels"].tolist() == [[-100, -100, 7, 8]] and batch["num_trained_tokens"] == 2


def test_a_token_is_trained_only_if_all_masks_keep_it():
    ids = [5, 6, 7, 8]
    (batch,) = raypack.pack(
        [{"input_ids": ids, "labels": ids, "response_mask": [0, 0, 1, 1], "loss_mask": [1, 1, 0, 1]}]
    )
    assert batch["labels"].tolist() == [[-100, -100, -100, 8]] and batch["response_mask"].tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize("mask", [[0, 1, 1], [False, True, True], torch.tensor([0, 1, 1]), np.array([0, 1, 1], bool)])
@pytest.mark.parametrize("rank", range(2))
def test_zeros_and_ones_under_another_name_stop_every_rank(mask, rank):
    examples = [{"input_ids": [5, 6], "generated": [1, 1]}, {"input_ids": [5, 6, 7], "generated": mask}]
    with pytest.raises(InputError, match=r"name it loss_mask.*values=\['generated'\]"):
        raypack.pack(examples, dp_rank=rank, dp_size=2)


@pytest.mark.parametrize("key", ["turn", "action_mask"])
def test_a_declared_value_is_no_mask(key):
    (batch,) = raypack.pack([{"input_ids": [5, 6, 7], key: [0, 0, 1]}], values=[key])
    assert batch["labels"].tolist() == [[-100, 6, 7]] and batch[key].tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    "lists",
    [{"turn": [0, 1, 2]}, {"turn": [1, 1, 1]}, {"turn": [0.0, 1.0, 1.0]}, {"turn": [0, 0, 1], "loss_mask": [1] * 3}],
)
def test_other_lists_need_no_declaration(lists):
    assert raypack.pack([{"input_ids": [5, 6, 7]} | lists])[0]["turn"].tolist() == [lists["turn"]]


def test_a_declared_value_must_exist():
    with pytest.raises(ConfigError, match="'trun'"):
        raypack.pack([{"input_ids": [5, 6], "turn": [0, 1]}], values=["trun"])


def test_lists_may_cover_the_completion_the_example_or_layers_of_each_token():
    examples = [
        {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 0, 1], "old": [0.5, 0.25, 2.0], "scores": [1.0] * 7},
        {"input_ids": [6, 7, 8], "loss_mask": [0, 1, 1], "old": [1.0, 3.0], "scores": [2.0] * 7},
    ]
    for example in examples:
        example["experts"] = np.array(example["input_ids"])[:, None, None] + np.arange(6).reshape(3, 2)
    (batch,) = raypack.pack(examples, max_tokens=13, segment_multiple=4)
    assert batch["segment_ids"].tolist() == [[1] * 5 + [0] * 3 + [2] * 3 + [0]]
    assert batch["old"].tolist() == [[0, 0, 0.5, 0.25, 2, 0, 0, 0, 0, 1, 3, 0]]
    assert batch["scores"].tolist() == [[[1.0] * 7, [2.0] * 7]]
    assert raypack.unpack(batch["experts"], batch)[1].tolist() == examples[1]["experts"].tolist()

    examples = [example | {"scores": [1.0, 2.0], "old": [4.0, *example["old"]]} for example in examples]
    with pytest.raises(InputError, match="'old': 'completion'"):
        raypack.pack(examples)
    (batch,) = raypack.pack(examples, values={"old": "completion", "scores": "example"})
    assert batch["old"].tolist() == [[0, 4, 0.5, 0.25, 2, 4, 1, 3]] and batch["scores"].shape == (1, 2, 2)


@pytest.mark.parametrize("seed", range(25))
def test_shared_prefixes_fit_and_each_examples_path_through_the_tree_spells_it(seed):
    rng = np.random.default_rng(seed)
    ranks, multiple, stems = int(rng.integers(1, 5)), int(rng.choice([1, 4])), [[]]
    for _ in range(rng.integers(1, 40)):
        stem = stems[rng.integers(len(stems))]
        stems.append(
            (
                stem[: rng.integers(len(stem) + 1) if rng.random() < 0.3 else None]
                + rng.integers(0, 3, rng.integers(not stem, 9)).tolist()
                or [1]
            )[:24]
        )
    examples = [{"input_ids": ids} for ids in stems[1:]]
    plan = [
        raypack.pack(examples, 26, rank, ranks, share_prefixes=True, segment_multiple=multiple) for rank in range(ranks)
    ]
    assert len(set(map(len, plan))) == 1
    found = []
    for batch in (batch for batches in plan for batch in batches):
        ends, tokens = batch["tree_ends"][0].tolist(), batch["input_ids"][0, batch["tree_cells"][0]].tolist()
        paths = raypack.unpack(batch["tree_nodes"], batch)
        prefixes = {
            tuple(examples[number]["input_ids"][: size + 1])
            for number, path in paths.items()
            for size in range(len(path))
        }
        assert len(ends) == -(-max(len(prefixes), 1) // multiple) * multiple <= 26
        for number, path in paths.items():
            for size, node in enumerate(path.tolist(), 1):
                assert [tokens[key] for key in range(node + 1) if node < ends[key]] == examples[number]["input_ids"][
                    :size
                ]
        found += paths
    assert sorted(found) == list(range(len(examples)))


def test_groups_are_found_in_any_order_and_ranks_compute_about_the_same():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 1000, rng.integers(50, 200)) for _ in range(20)]
    examples = [
        {"input_ids": np.r_[1, prompts[n % 20], rng.integers(0, 1000, rng.integers(5, 40))]} for n in range(160)
    ]
    nodes = [
        sum(batch["tree_ends"].numel() for batch in raypack.pack(examples, 1024, rank, 3, share_prefixes=True))
        for rank in range(3)
    ]
    least = sum(len(example["input_ids"]) for example in examples) - 7 * sum(map(len, prompts))
    assert sum(nodes) < 1.1 * least and max(nodes) < 1.05 * np.mean(nodes)
