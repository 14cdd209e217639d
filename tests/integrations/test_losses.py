"""step_loss with weights, log_probabilities for each token, and a step's number of examples."""

import random

import pytest
import torch

import raypack
from raypack.errors import ConfigError
from tests.load.steps import ranks, steps_of
from tests.samples import ROOT, run, write_jsonl
from tests.transform.models import tiny

RNG = random.Random(0)
RECORDS = [
    {
        "ids": [RNG.randrange(4, 40) for _ in range(length)],
        "mask": [0, *(RNG.randrange(2) for _ in range(length - 2)), 1],
        "gain": [RNG.uniform(-1, 2) for _ in range(length)],
        "weight": RNG.random(),
    }
    for length in RNG.choices(range(2, 14), k=13)
]


@pytest.fixture(params=[{"mode": "pack"}, {"mode": "pad", "pad_side": "left"}], ids=["pack", "pad"])
def data(request, tmp_path):
    fields = {"ids": {"kind": "tokens", "loss_mask": "mask"}, "weight": {"kind": "value"}}
    fields["gain"] = {"kind": "value", "per_token": "ids"}
    settings = {"input": write_jsonl(tmp_path / "in.jsonl", RECORDS), "layout": {"length": 24} | request.param}
    run(settings | {"fields": fields, "output": {"path": str(tmp_path / "out")}})
    return tmp_path / "out"


def alone(model, record):
    """Each token's log-probability, and 0 where it is not trained on."""
    ids = torch.tensor(record["ids"])
    own = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return torch.cat([torch.zeros(1), own]) * torch.tensor(record["mask"])


@pytest.mark.parametrize("average", ["token", "example"])
@pytest.mark.parametrize("weights", [None, "gain", "weight"])
def test_a_weighted_loss_over_ranks_and_micro_batches_is_that_of_each_example_alone(data, weights, average):
    model = tiny("llama")
    steps = [steps_of(loader)[0] for loader in ranks(data, 2, global_batch_size=16, micro_batch_size=3)]
    got = sum(raypack.step_loss(model, batch, weights=weights, average=average) for own in steps for batch in own) / 2
    sums = torch.stack([-(alone(model, own) * torch.tensor(own.get(weights, 1.0))).sum() for own in RECORDS])
    counts = torch.tensor([sum(record["mask"]) for record in RECORDS])
    torch.testing.assert_close(got, sums.sum() / counts.sum() if average == "token" else (sums / counts).mean())


def test_entry_i_of_the_log_probabilities_is_of_token_i(data):
    model, found = tiny("llama"), {}
    for batch in raypack.Loader(data, global_batch_size=3):
        cells = raypack.log_probabilities(model, batch, per_token=True)
        assert not cells[batch["labels"] == -100].any()
        found |= raypack.unpack(cells, batch)
    torch.testing.assert_close([found[key] for key in sorted(found)], [alone(model, own) for own in RECORDS])


def test_weights_that_fit_nothing_are_refused(data):
    model, batch = tiny("llama"), next(iter(raypack.Loader(data, global_batch_size=3)))
    for weights, words in [("gains", "has no tensor 'gains'"), (torch.ones(3, 23), r"shape \[3, 23\]")]:
        with pytest.raises(ConfigError, match=words):
            raypack.step_loss(model, batch, weights=weights)


@pytest.mark.parametrize("folder", ["version_1/written/chats", "version_2/chats", "version_2/texts", "version_3/chats"])
def test_num_examples_counts_a_steps_trained_segments_in_every_format(folder):
    loaders = ranks(ROOT / "tests/store" / folder, 2, global_batch_size=3)
    for step in zip(*loaders, strict=True):
        rows = [row for batch in step for row in batch["segment_ids"] * (batch["labels"] != -100)]
        assert {int(batch["num_examples"]) for batch in step} == {sum(len(row[row > 0].unique()) for row in rows)}
