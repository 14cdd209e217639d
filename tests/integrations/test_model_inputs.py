import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from torch.nn.functional import cross_entropy, logsigmoid

import raypack
from raypack.core.field import Field, Shape
from raypack.errors import ConfigError
from raypack.transform.batch import INFO
from raypack.transform.tensors import Transform
from tests.transform.models import VOCABULARY, tiny
from tests.transform.rows import compact_table, joined, one_field, random_rows

model_inputs = partial(raypack.model_inputs, model=None)
SOURCES = [[5, 6, 7, 8, 2], [9, 2], [10, 11, 2]]
TARGETS = [[12, 2], [13, 14, 15, 2], [16, 17, 2]]
TAGS = [[0, 1, 2, 3, 4], [1, 0], [4, 4, 0]]


def batch_of(shape, *fields, rows=None, **columns):
    return Transform(shape, 0).batch(compact_table(shape, *fields, **columns), rows=rows)


def pair(role="decoder", side="right", **target):
    fields = (Field("source", 8, "source_", role="encoder"), Field("target", 8, "target_", role=role, **target))
    return Shape(fields, mode="pad", pad_to="longest", pad_side=side)


def alone(examples):
    return [[example] for example in examples]


def from_ray(batch):
    return {name: cells.int() for name, cells in batch.items() if name != INFO}


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("mode", "side"), [("pack", "right"), ("pack", "left"), ("pad", "right"), ("pad", "left")])
def test_logits_and_loss_equal_those_of_each_example_alone(name, attention, mode, side):
    model, rows = tiny(name, attention), random_rows(3, 24, longest=9)
    assert all(len(row) > 1 for row in rows)
    rows = rows if mode == "pack" else [row[:1] for row in rows]
    batch = batch_of(one_field(mode, 24, side, shift=side == "left"), rows, rows=4)
    output = model(**model_inputs(batch))
    examples = [torch.tensor([segment]) for row in rows for segment in row]
    logits = [model(input_ids=ids).logits[0] for ids in examples]
    torch.testing.assert_close(output.logits[batch["segment_ids"] > 0], torch.cat(logits), atol=1e-4, rtol=0)
    loss = cross_entropy(torch.cat([each[:-1] for each in logits]), torch.cat([ids[0, 1:] for ids in examples]))
    assert output.loss.item() == pytest.approx(loss.item(), abs=1e-4)


def test_flash_attention_gets_every_runs_bounds_over_the_flat_batch():
    inputs = model_inputs(batch_of(one_field(length=6), [[[5, 6, 7], [8]], [[9], [3] * 5]]))
    assert inputs["cu_seq_lens_q"].tolist() == inputs["cu_seq_lens_k"].tolist() == [0, 3, 4, 6, 7, 12]
    assert inputs["cu_seq_lens_q"].dtype == torch.int32
    assert (inputs["max_length_q"], inputs["max_length_k"], inputs["use_cache"]) == (5, 5, False)
    assert "attention_mask" not in inputs


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_bounds_reach_the_attention_function(name):
    seen = []

    def attention(module, query, key, value, mask, **kwargs):
        seen.append((kwargs["cu_seq_lens_q"].tolist(), kwargs["max_length_k"]))
        return value.transpose(1, 2), None

    transformers.AttentionInterface.register("recorded", attention)
    tiny(name, "recorded")(**model_inputs(batch_of(one_field(length=4), [[[5, 6, 7], [8]]])))
    assert seen == [([0, 3, 4], 3)] * 2


def test_rays_int32_batches_give_the_same_arguments():
    batch = batch_of(one_field(shift=True, dropout=0.5, dropout_id=3), random_rows(3, 9))
    expected = model_inputs(batch)
    assert torch.equal(expected["input_ids"], batch["noised_input_ids"])
    torch.testing.assert_close(model_inputs(from_ray(batch)), expected)
    torch.testing.assert_close(model_inputs({name: cells[None] for name, cells in from_ray(batch).items()}), expected)


def test_a_decoder_field_alone_has_no_target_across_segments():
    inputs = model_inputs(batch_of(one_field(length=5, role="decoder"), [[[5, 6], [7, 8]]]), "text")
    assert inputs["labels"].tolist() == [[-100, 6, -100, 8, -100]]


def step_of(name):
    if name in ("llama", "gpt2"):
        shape, fields = one_field(length=12), [random_rows(3, 12, longest=5)]
    else:
        shape, fields = pair("tags" if name == "bert" else "decoder"), [alone(SOURCES)]
        fields.append(alone(TAGS if name == "bert" else TARGETS))
    return Transform(shape, 0), compact_table(shape, *fields)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bart", "bert"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_ranks_and_micro_batches_average_to_the_steps_mean_and_filler_gives_zero(name, attention):
    model, (transform, table) = tiny(name, attention), step_of(name)
    whole = model_inputs(transform.batch(table))
    labels = torch.tensor(whole["labels"].tolist())
    plain = {key: value for key, value in whole.items() if key != "num_items_in_batch"}
    expected = model(**plain | {"labels": labels}).loss

    losses = []
    for rows in (table[:1], table[1:], table[:0], table[:0]):  # two ranks of two micro-batches
        batch = transform.batch(rows, rows=2)
        batch.update(num_trained_tokens=(labels != -100).sum(), dp_size=torch.tensor(2))
        losses.append(model(**model_inputs(batch)).loss)
    assert losses[-1].item() == 0
    torch.testing.assert_close(sum(losses) / 2, expected)
    weights = list(model.parameters())
    gradients = torch.autograd.grad(sum(losses) / 2, weights)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, weights), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_filler_with_its_own_empty_mask_gives_finite_logits(attention):
    batch = batch_of(pair(), [], [], rows=1)
    ids, mask = batch["source_input_ids"], batch["source_attention_mask"]
    assert tiny("t5", attention)(input_ids=ids, attention_mask=mask, decoder_input_ids=ids).logits.isfinite().all()
    assert model_inputs(batch)["attention_mask"].all()


def test_a_loss_of_ones_own_sees_ordinary_labels():
    batch = batch_of(pair(), alone(SOURCES), alone(TARGETS))
    batch["num_trained_tokens"] = torch.tensor(100)
    inputs = copy.deepcopy(model_inputs(batch))
    output = tiny("t5")(**inputs)
    total = cross_entropy(output.logits.flatten(0, 1), inputs["labels"].flatten(), reduction="sum")
    assert type(total) is type(output.loss) is type(output.logits) is torch.Tensor
    torch.testing.assert_close(total / 100, output.loss)


def test_a_compiled_model_keeps_the_steps_weighting():
    batch = batch_of(pair("tags"), alone(SOURCES), alone(TAGS))
    loss = torch.compile(lambda x, y: torch.nn.CrossEntropyLoss()(x, y.to(x.device).view(-1)), backend="aot_eager")
    for count in (20, 40):
        batch["num_trained_tokens"] = torch.tensor(count)
        each = torch.tensor(5.0).log()
        torch.testing.assert_close(loss(torch.zeros(15, 5), model_inputs(batch)["labels"]), 10 * each / count)


def collated_loss(model, targets):
    words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCABULARY)}, unk_token="3"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    examples = [{"input_ids": source, "labels": target} for source, target in zip(SOURCES, targets, strict=True)]
    return model(**transformers.DataCollatorForSeq2Seq(tokenizer, model)(examples)).loss


@pytest.mark.parametrize("bos", [(), (1,)])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("handle", [lambda batch: batch, from_ray], ids=["loader", "ray"])
def test_t5_has_the_same_loss_as_with_the_seq2seq_collator(bos, side, handle):
    model = tiny("t5")
    batch = batch_of(pair(side=side, start_marker=bos), alone(SOURCES), alone([[*bos, *ids] for ids in TARGETS]))
    torch.testing.assert_close(model(**model_inputs(handle(batch))).loss, collated_loss(model, TARGETS))


@pytest.mark.parametrize(
    ("bos", "start", "fed", "labels"),
    [
        ((), None, [0, 3, 3], [5, 6, 2]),
        ((), 9, [9, 3, 3], [5, 6, 2]),
        ((1,), None, [1, 3, 3, 2], [5, 6, 2, -100]),
        ((1,), 1, [1, 3, 3, 2], [5, 6, 2, -100]),
        ((1,), 2, [2, 1, 3, 3], [-100, 5, 6, 2]),
    ],
)
def test_a_decoder_is_fed_noise_and_trained_on_clean_targets(bos, start, fed, labels):
    shape = pair(start_marker=bos, end_marker=(2,), dropout=1.0, dropout_id=3)
    inputs = model_inputs(batch_of(shape, [[[7, 2]]], [[[*bos, 5, 6, 2]]]), decoder_start_id=start)
    assert (inputs["decoder_input_ids"].tolist(), inputs["labels"].tolist()) == ([fed], [labels])


def test_a_decoder_is_fed_its_prompt():
    batch = batch_of(pair(masked=True), [[[7, 2]]], [[[5, 6, 2]]], target_labels=joined([[[-100, 6, 2]]]))
    assert model_inputs(batch)["decoder_input_ids"].tolist() == [[0, 5, 6]]


def test_tags_stay_beside_their_tokens():
    batch = batch_of(pair("tags", start_marker=(1,)), [[[1, 7, 8]]], [[[1, 0, 4]]])
    for inputs in (
        model_inputs(batch.copy()),
        model_inputs(batch, "target"),
        model_inputs(from_ray(batch), role="tags"),
    ):
        assert (inputs["input_ids"].tolist(), inputs["labels"].tolist()) == ([[1, 7, 8]], [[-100, 0, 4]])
    with pytest.raises(ConfigError, match='role="tags"'):
        model_inputs(from_ray(batch))
    assert model_inputs(from_ray(batch_of(pair("tags"), alone(SOURCES), alone(TAGS))))["labels"][0].tolist() == TAGS[0]


def test_tags_of_another_length_are_refused():
    with pytest.raises(ConfigError, match="one tag for each token"):
        model_inputs(batch_of(pair("tags"), [[[7, 8]]], [[[1]]]))


def test_packed_rows_are_refused_for_an_encoder():
    with pytest.raises(ConfigError, match=r"layout\.mode: pad"):
        model_inputs(batch_of(replace(pair(), mode="pack"), [SOURCES[1:]], [TARGETS[1:]]))


PREFERENCES = Shape(tuple(Field(name, 16, f"{name}_", masked=True) for name in ("chosen", "rejected")))
PROMPTS = [[5, 6], [7, 8, 9], [10]]
ANSWERS = {"chosen": [[11, 2], [12, 13, 2], [14, 2]], "rejected": [[15, 16, 17, 2], [2], [18, 19, 2]]}


def preference_batch():
    fields, labels = [], {}
    for name, answers in ANSWERS.items():
        ids = [prompt + answer for prompt, answer in zip(PROMPTS, answers, strict=True)]
        masked = [[-100] * len(prompt) + answer for prompt, answer in zip(PROMPTS, answers, strict=True)]
        fields.append([ids[:2], ids[2:]])
        labels[f"{name}_labels"] = joined([masked[:2], masked[2:]])
    return batch_of(PREFERENCES, *fields, **labels)


def test_dpo_loss_is_the_same_packed_and_unpacked():
    policy, reference, batch = tiny("llama"), tiny("gpt2"), preference_batch()

    def packed(model, field):
        inputs = model_inputs(batch, field)
        labels = inputs.pop("labels")[:, 1:]
        losses = cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), labels, reduction="none")
        sums = losses.new_zeros(len(losses), batch["example_ids"].shape[1] + 1)
        sums.scatter_add_(1, batch[f"{field}_segment_ids"][:, 1:], -losses)
        return sums[:, 1:][batch["example_ids"] >= 0]

    def unpacked(model, field):
        sums = []
        for prompt, answer in zip(PROMPTS, ANSWERS[field], strict=True):
            logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            sums.append(-cross_entropy(logits, torch.tensor(answer), reduction="sum"))
        return torch.stack(sums)

    def dpo(log_probabilities):
        chosen, rejected = (log_probabilities(policy, name) - log_probabilities(reference, name) for name in ANSWERS)
        return -logsigmoid(0.1 * (chosen - rejected))

    torch.testing.assert_close(dpo(packed), dpo(unpacked), atol=1e-4, rtol=0)


def test_a_named_field_is_weighted_by_its_own_tokens():
    batch = preference_batch() | {"num_trained_tokens": 15, "chosen_num_trained_tokens": 7, "dp_size": 2}
    assert model_inputs(batch, "chosen")["num_items_in_batch"] == 3.5


@pytest.mark.parametrize(("field", "message"), [(None, "name one"), ("choosen", "It has chosen, rejected")])
def test_an_unclear_or_unknown_field_is_refused(field, message):
    with pytest.raises(ConfigError, match=message):
        model_inputs(preference_batch(), field)


def test_packed_rows_need_a_model_or_an_explicit_none():
    with pytest.raises(ConfigError, match="model=model"):
        raypack.model_inputs(batch_of(one_field(), [[[5, 6], [7]]]))
    assert raypack.model_inputs(batch_of(one_field("pad"), [[[5, 6]]]))["input_ids"][0, :2].tolist() == [5, 6]


def test_compact_rows_are_refused():
    with pytest.raises(ConfigError, match="tensors form"):
        model_inputs({"input_ids": torch.tensor([[5]]), "seq_lengths": torch.tensor([[1]])})
