"""Tiny encoders and T5 on objectives, tags and classes."""

from itertools import islice

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import raypack
from raypack.errors import ConfigError, DatasetError
from tests.samples import documents, run, stored_rows, text_job, write_jsonl
from tests.tokenize.support import BERT, T5
from tests.transform.test_objectives import by_segment

SIZES = {
    "vocab_size": 30522,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
OWN = {
    "bert": {},
    "roberta": {"pad_token_id": 1},
    "electra": {"embedding_size": 16},
    "distilbert": {"hidden_dim": 32},
    "modernbert": {"local_attention": 8, "pad_token_id": 0},
}


def tiny(kind, head="MaskedLM", attention=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | OWN.get(kind, {}) | settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation=attention)
    return model.eval()


def sharpened(model):
    """A new model's attention is too flat for a leak to show in its loss."""
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model


def tiny_t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


def written(folder, objective, tokenizer, **layout):
    texts = [text.replace("<|endoftext|>", "x") for text in documents(48, longest=24)]
    run(text_job(folder, tokenizer, texts, fields={"text": {"objective": objective}}, layout=layout))
    return folder / "out"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return written(tmp_path_factory.mktemp("packed"), "masked", BERT, length=64)


def loss_alone(model, inputs, labels):
    logits = [model(input_ids=torch.tensor([ids])).logits[0] for ids in inputs]
    return cross_entropy(torch.cat(logits), torch.tensor([label for own in labels for label in own]))


@pytest.mark.parametrize(
    ("kind", "attention"),
    [*((kind, None) for kind in OWN), ("bert", "eager"), ("modernbert", "eager"), ("deberta-v2", None)],
)
def test_the_loss_on_packed_rows_is_that_of_each_example_alone(packed, kind, attention):
    model, batch = sharpened(tiny(kind, attention=attention)), next(iter(raypack.Loader(packed, global_batch_size=3)))
    expected = loss_alone(model, by_segment(batch, "input_ids"), by_segment(batch, "labels"))
    assert batch["segment_ids"].max() > 1 and batch["seq_lengths"].max() > 8
    torch.testing.assert_close(model(**raypack.model_inputs(batch, model=model)).loss, expected)
    torch.testing.assert_close(raypack.step_loss(model, batch), expected)


def test_packed_rows_are_refused_without_a_model_and_where_they_would_leak(packed, tmp_path):
    batch = next(iter(raypack.Loader(packed, global_batch_size=2)))
    with pytest.raises(ConfigError, match="Give the model"):
        raypack.model_inputs(batch)
    with pytest.raises(ConfigError, match="see each other"):
        raypack.model_inputs(batch, model=tiny("convbert", embedding_size=16))
    with pytest.raises(ConfigError, match="one result for a row"):
        raypack.model_inputs(batch, model=tiny("bert", "SequenceClassification"))
    with pytest.raises(DatasetError, match=r"raypack\.Rows"):
        raypack.collate(stored_rows(packed)[:2])
    with pytest.raises(ConfigError, match=r"layout\.mode: pad"):
        rows = raypack.Loader(written(tmp_path, "spans", T5, length=64), global_batch_size=2)
        raypack.model_inputs(next(iter(rows)), model=tiny_t5())


@pytest.mark.parametrize("objective", ["masked", "spans"])
def test_a_tiny_model_learns_through_the_loader(packed, tmp_path, objective, cli):
    model = tiny("bert") if objective == "masked" else tiny_t5()
    data = packed if objective == "masked" else written(tmp_path, "spans", T5, length=32, mode="pad")
    loader, optimizer = raypack.Loader(data, global_batch_size=4), torch.optim.Adam(model.parameters(), 5e-2)
    losses = []
    while len(losses) < 20:
        for batch in islice(loader, 20 - len(losses)):
            optimizer.zero_grad()
            (loss := model(**raypack.model_inputs(batch, model=model)).loss).backward()
            optimizer.step()
            losses.append(loss.item())
    assert sum(losses[-5:]) < 0.6 * sum(losses[:5])
    model.save_pretrained(tmp_path / "model")
    status, out, err = cli("verify", data, "--model", tmp_path / "model", "--rows", 2)
    assert status == 0 and "OK: the loss is" in out, err


def test_trainer_gets_packed_rows_in_the_models_form(packed, tmp_path):
    model, rows = sharpened(tiny("modernbert")), raypack.Rows(packed, evaluate=True)
    arguments = transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=4, report_to=[], use_cpu=True)
    found = transformers.Trainer(model, arguments, raypack.collate, callbacks=[raypack.TrainerCallback()]).evaluate(
        rows
    )
    (batch,) = raypack.Loader(packed, global_batch_size=len(rows), evaluate=True)
    expected = loss_alone(model, by_segment(batch, "input_ids"), by_segment(batch, "labels"))
    assert found["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_packed_tags_give_the_loss_of_each_sentence_alone(tmp_path, kind):
    records = [
        {"words": text.split(), "tags": [len(word) % 3 for word in text.split()]} for text in documents(9, longest=6)
    ]
    fields = {"words": {"kind": "words"}, "tags": {"kind": "words", "role": "tags"}}
    run(text_job(tmp_path, BERT, [], fields=fields, input=write_jsonl(tmp_path / "tags.jsonl", records)))
    model = sharpened(tiny(kind, "TokenClassification", num_labels=3))
    (batch,) = raypack.Loader(tmp_path / "out", global_batch_size=4)
    inputs, labels = (by_segment(batch, name, "words_segment_ids") for name in ("words_input_ids", "tags_labels"))
    torch.testing.assert_close(
        model(**raypack.model_inputs(batch, model=model)).loss, loss_alone(model, inputs, labels)
    )


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_a_steps_batches_add_up_to_a_classifiers_mean_loss(tmp_path, kind):
    records = [{"a": text, "b": "or not", "class": "xyz"[len(text) % 3]} for text in documents(5, longest=6)]
    fields = {"a": {"pair": "b"}, "class": {"kind": "value", "classes": ["z", "y", "x"]}}
    run(
        text_job(
            tmp_path,
            BERT,
            [],
            fields=fields,
            input=write_jsonl(tmp_path / "pairs.jsonl", records),
            layout={"mode": "pad", "length": 64},
        )
    )
    model = sharpened(tiny(kind, "SequenceClassification", num_labels=3))
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    texts = tokenizer(
        [own["a"] for own in records],
        ["or not"] * 5,
        padding=True,
        return_tensors="pt",
        return_token_type_ids=kind == "bert",
    )
    expected = model(**texts, labels=torch.tensor(["zyx".index(own["class"]) for own in records])).loss
    batches = list(raypack.Loader(tmp_path / "out", global_batch_size=8, micro_batch_size=2))
    torch.testing.assert_close(sum(model(**raypack.model_inputs(own, model=model)).loss for own in batches), expected)
    torch.testing.assert_close(sum(raypack.step_loss(model, own) for own in batches), expected)
    torch.testing.assert_close(model(**raypack.collate(list(raypack.Rows(tmp_path / "out")))).loss, expected)
