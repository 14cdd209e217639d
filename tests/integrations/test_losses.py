"""step_loss with weights, log_probabilities for each token, and a step's number of examples."""

import random

import pytest
import torch
import transformers

import raypack
from benchmarks import architectures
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


def alone(model, record, temperature=1):
    """Each token's log-probability, and 0 where it is not trained on."""
    ids = torch.tensor(record["ids"])
    own = (model(input_ids=ids[None]).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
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


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_entry_i_of_the_log_probabilities_is_of_token_i(data, temperature):
    model, found = tiny("llama"), {}
    for batch in raypack.Loader(data, global_batch_size=3):
        cells = raypack.log_probabilities(model, batch, per_token=True, temperature=temperature)
        assert not cells[batch["labels"] == -100].any()
        found |= raypack.unpack(cells, batch)
    torch.testing.assert_close(
        [found[key] for key in sorted(found)], [alone(model, own, temperature) for own in RECORDS]
    )


@pytest.mark.parametrize("data", [{"mode": "pack", "segment_multiple": 4}], indirect=True)
def test_unpacked_rows_give_weighted_losses_and_log_probabilities_in_the_batchs_shape(data):
    model, (batch,) = architectures.tiny("bloom"), raypack.Loader(data, global_batch_size=16)
    found = raypack.unpack(raypack.log_probabilities(model, batch, per_token=True), batch)
    torch.testing.assert_close([found[key] for key in sorted(found)], [alone(model, own) for own in RECORDS])
    total = -sum((alone(model, record) * torch.tensor(record["gain"])).sum() for record in RECORDS)
    torch.testing.assert_close(raypack.step_loss(model, batch, weights="gain"), total / batch["num_trained_tokens"])


@pytest.mark.parametrize("temperature", [0, -1, float("nan"), "0.7"])
def test_a_temperature_must_be_a_number_above_0(temperature):
    with pytest.raises(ConfigError, match="temperature"):
        raypack.log_probabilities(None, {}, temperature=temperature)


@pytest.mark.parametrize("labels", [[[0, -100], [1, -1]], [1, -1, -100]], ids=["several labels", "one class"])
def test_targets_of_minus_1_and_minus_100_add_nothing(tmp_path, labels):
    fields = {"ids": {"kind": "tokens", "role": "encoder"}, "label": {"kind": "value"}}
    source = write_jsonl(tmp_path / "in.jsonl", [{"ids": [5, 6], "label": label} for label in labels])
    several, config = isinstance(labels[0], list), tiny("bert").config
    fields["label"] |= {"dtype": "float32"} if several else {}
    run(
        {
            "input": source,
            "fields": fields,
            "layout": {"mode": "pad", "length": 4},
            "output": {"path": tmp_path / "out"},
        }
    )
    config.num_labels, config.problem_type = 2, "multi_label_classification" if several else None
    model = transformers.BertForSequenceClassification(config).eval()
    logits = model(torch.tensor([[5, 6]])).logits[0]
    total = -(logits[0].sigmoid() * (-logits[0]).sigmoid()).log() if several else -logits.log_softmax(0)[1]
    (batch,) = raypack.Loader(tmp_path / "out", global_batch_size=3)
    torch.testing.assert_close(raypack.step_loss(model, batch), total / batch["label"].new_tensor(labels).numel())
    collated = raypack.collate(list(raypack.Rows(tmp_path / "out")))
    torch.testing.assert_close(model(**collated).loss, total / (3 if several else 2))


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
