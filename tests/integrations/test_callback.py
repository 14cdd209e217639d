"""TrainerCallback through wrappers, and what Rows and collate give the rest of Trainer."""

import pickle
from functools import partial

import pytest
import torch
import transformers
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import raypack
from benchmarks import architectures
from raypack.errors import ConfigError
from raypack.integrations.transformers import collate
from raypack.integrations.transformers.trainer_link import Warnings
from tests.integrations.recipes import ARGUMENTS, words
from tests.integrations.test_frameworks import NOISE, expected_loss, trainer
from tests.integrations.test_model_inputs import SOURCES, TARGETS
from tests.samples import ROOT, code_blocks, id_lists, ids_job, run, stored_rows, write_jsonl
from tests.transform.models import tiny, with_convolution

pytestmark = [pytest.mark.usefixtures("workplace"), pytest.mark.filterwarnings("ignore")]
IN_ORDER = {"per_device_train_batch_size": 64, "train_sampling_strategy": "sequential"}


class Own(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.parts = {"rows": rows, "me": self}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.parts["rows"][index]


WRAPPERS = {
    "random_split": lambda rows: random_split(rows, [4, len(rows) - 4], torch.Generator().manual_seed(0))[0],
    "nested": lambda rows: ConcatDataset([Subset(rows, [0, 1]), rows.select([2, 3])]),
    "own": Own,
}


def with_callback(data, model=None, settings=None, **options):
    options = {"data_collator": raypack.collate, "callbacks": [raypack.TrainerCallback()]} | options
    return trainer(data, model, settings, **options)


def recorded(model):
    seen = []
    model.register_forward_pre_hook(
        lambda own, _, named: seen.append(named) if own.training else None, with_kwargs=True
    )
    return seen


def said(caplog, words):
    return sum(words in message for message in caplog.messages)


def written(folder, name, records, fields, **settings):
    source = write_jsonl(folder / f"{name}.jsonl", records)
    run(
        {"input": source, "fields": fields, "layout": {"mode": "pad", "length": 40}, "output": {"path": name}}
        | settings
    )
    return name


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_callback_refuses_a_model_that_would_leak(wrapper):
    with pytest.raises(ConfigError, match=r"layout\.mode: pad"):
        with_callback(WRAPPERS[wrapper](raypack.Rows("out/chat")), architectures.tiny("bloom")).train()


@pytest.mark.parametrize(("wrapper", "workers"), [("random_split", 1), ("nested", 0), ("own", 0)])
def test_wrapped_rows_get_the_models_form_and_each_epochs_dropout_also_on_resume(wrapper, workers, caplog):
    def data(epoch=0):
        rows = raypack.Rows("out/chat", transform=NOISE)
        rows.set_epoch(epoch)
        return WRAPPERS[wrapper](pickle.loads(pickle.dumps(rows)))

    settings = IN_ORDER | {"num_train_epochs": 3, "save_strategy": "steps", "dataloader_num_workers": workers}
    settings["dataloader_persistent_workers"] = bool(workers)
    runs = []
    for checkpoint in (None, "runs/checkpoint-2"):
        runs.append(recorded(model := with_convolution(tiny("llama"))))
        with_callback(data(), model, settings).train(checkpoint)
    assert not said(caplog, "no model has been checked")
    expected = [raypack.collate([own[n] for n in range(4)])["input_ids"].tolist() for own in map(data, range(3))]
    assert [[inputs["input_ids"].tolist() for inputs in seen] for seen in runs] == [expected, expected[2:]]
    assert expected[0] != expected[1] and all("seq_idx" in inputs for inputs in runs[0])


def test_a_wrapped_mixture_moves_on_even_when_an_epoch_is_cut_short(tmp_path, caplog):
    class CutShort(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            control.should_epoch_stop = True

    examples = [[4 + number, 3] for number in range(40)]
    run(ids_job(tmp_path, examples, layout={"mode": "pad", "length": 2}, output={"path": "many"}))
    for wrap, callbacks in ((lambda rows: Subset(rows, range(10)), []), (lambda rows: rows, [CutShort()])):
        rows, model = raypack.Rows(raypack.Mixture(sources={"a": "many"}, tokens=20)), tiny("llama")
        seen, settings = recorded(model), IN_ORDER | {"num_train_epochs": 4, "per_device_train_batch_size": 5}
        with_callback(wrap(rows), model, settings, callbacks=[raypack.TrainerCallback(), *callbacks]).train()
        assert len({first for inputs in seen for first in inputs["input_ids"][:, 0].tolist()}) == 5 * len(seen) >= 20
    assert said(caplog, "holds nothing out") == 1


def test_a_wrapped_evaluation_set_is_checked_before_any_result():
    def evaluate(model):
        rows = raypack.Rows("out/chat", evaluate=True)
        return with_callback(None, model, {"per_device_eval_batch_size": 16}).evaluate(ConcatDataset([rows]))

    assert evaluate(tiny("llama"))["eval_loss"] == pytest.approx(expected_loss(tiny("llama")).item(), abs=1e-4)
    with pytest.raises(ConfigError, match=r"layout\.mode: pad"):
        evaluate(architectures.tiny("bloom"))
    with pytest.raises(ConfigError, match=r"rows\.select"):
        evaluate(with_convolution(tiny("llama")))


def test_packed_rows_with_no_model_checked_get_one_warning(caplog, monkeypatch):
    monkeypatch.setattr(collate, "_OTHER_ROWS", Warnings())
    list(DataLoader(raypack.Rows("out/chat", model=tiny("llama")), 2, collate_fn=raypack.collate))
    assert not caplog.messages
    trainer(Own(raypack.Rows("out/chat")), None, {"num_train_epochs": 2}, data_collator=raypack.collate).train()
    assert said(caplog, "TrainerCallback") == 1
    list(DataLoader(stored_rows("out/chat"), 2, collate_fn=raypack.collate))
    assert said(caplog, "TrainerCallback") == 2
    with_callback(list(raypack.Rows("out/chat", model=tiny("llama"))), None, {"max_steps": 1}).train()
    assert said(caplog, "finds no raypack.Rows") == 1


def test_select_gives_rows_that_sft_trainer_takes():
    import trl

    rows, stored = raypack.Rows("out/chat"), stored_rows("out/chat")
    chosen = rows.select(torch.tensor([5, -1, 0, 5]))
    assert list(map(dict, chosen)) == [stored[n] for n in (5, -1, 0, 5)] and len(rows) == len(stored)
    assert list(map(dict, chosen.select(range(1, 3)))) == [stored[-1], stored[0]] and not len(rows.select([]))
    with pytest.raises(IndexError, match="no row 4"):
        chosen.select([4])
    with pytest.raises(ConfigError, match="not a mask"):
        rows.select([True, False])
    args, model = trl.SFTConfig("runs", **ARGUMENTS), architectures.tiny("bloom")
    with pytest.raises(ConfigError, match=r"layout\.mode: pad"):
        trl.SFTTrainer(model, args, raypack.collate, chosen, processing_class=words()).train()


class TestPredict:
    @pytest.fixture
    def records(self):
        return [{"ids": ids, "label": "abc"[len(ids) % 3]} for ids in id_lists(12, vocabulary=50)]

    def write(self, folder, records, name="texts", **settings):
        fields = {"ids": {"kind": "tokens", "role": "encoder"}, "label": {"kind": "value", "classes": ["a", "b", "c"]}}
        return written(folder, name, records, fields, **settings)

    def predict(self, rows, **settings):
        config = tiny("bert").config
        config.update({"num_labels": 3} | settings)
        return with_callback(None, transformers.BertForSequenceClassification(config)).predict(rows).label_ids.tolist()

    @pytest.mark.parametrize("settings", [{}, {"bucket": {"max_tokens": 80}}], ids=str)
    def test_input_order_lines_up_with_the_file(self, tmp_path, records, settings, caplog):
        path, expected = self.write(tmp_path, records, **settings), ["abc".index(own["label"]) for own in records]
        assert self.predict(raypack.Rows(path, evaluate=True, order="input")) == expected
        assert not said(caplog, "order")
        assert self.predict(raypack.Rows(path, evaluate=True)) != expected
        assert said(caplog, 'order="input"') == 1

    def test_input_order_goes_source_by_source_and_says_where_it_cannot_line_up(self, tmp_path, records, caplog):
        first = self.write(tmp_path, [*records[:6], {"ids": [], "label": "a"}], "first")
        mixture = raypack.Mixture(sources={"z": first, "a": self.write(tmp_path, records[6:])})
        rows = raypack.Rows(mixture, evaluate=True, order="input")
        assert [row["input_ids"] for row in rows] == [own["ids"] for own in records] and said(caplog, "1 dropped")
        for data, order, message in [
            (mixture, "input", "evaluate"),
            ("out/chat", "input", "pad"),
            (first, "", "stored"),
        ]:
            with pytest.raises(ConfigError, match=message):
                raypack.Rows(data, order=order)

    @pytest.mark.parametrize(("names", "warnings"), [("ABC", 0), ("cba", 1), (["LABEL_0", "LABEL_1", "LABEL_2"], 0)])
    def test_classes_are_compared_with_the_models(self, tmp_path, records, names, warnings, caplog):
        self.predict(raypack.Rows(self.write(tmp_path, records), order="input"), id2label=dict(enumerate(names)))
        assert said(caplog, "id2label") == warnings


@pytest.mark.parametrize("name", ["t5", "bart", "mbart"])
def test_seq2seq_trainer_smooths_and_generates_as_with_the_stock_collator(tmp_path, name):
    def results(data, collator_of):
        model = tiny("t5" if name == "t5" else "bart")
        if name == "mbart":
            settings = {key: value for key, value in model.config.to_dict().items() if key != "model_type"}
            model = transformers.MBartForConditionalGeneration(transformers.MBartConfig(**settings))
        for module in model.modules():  # the two collators pad to other widths, which would draw other dropout
            module.train = partial(lambda own, _=True: own, module.eval())
        caches = []
        model.register_forward_pre_hook(lambda _, __, named: caches.append(named.get("use_cache")), with_kwargs=True)
        settings = {"label_smoothing_factor": 0.1, "max_steps": 1, "save_strategy": "no", "predict_with_generate": True}
        args = transformers.Seq2SeqTrainingArguments("runs", **ARGUMENTS | settings, generation_max_length=4)
        own = transformers.Seq2SeqTrainer(model, args, collator_of(model), data, processing_class=words())
        loss, predicted = own.train().training_loss, own.predict(data)
        return (loss, predicted.metrics["test_loss"]), predicted.predictions.tolist(), caches

    pairs = list(zip(SOURCES, TARGETS, strict=True))
    fields = {"a": {"kind": "tokens", "role": "encoder"}, "b": {"kind": "tokens", "role": "decoder"}}
    rows = raypack.Rows(written(tmp_path, "pairs", [{"a": a, "b": b} for a, b in pairs], fields), order="input")
    stock = [{"input_ids": a, "attention_mask": [1] * len(a), "labels": b} for a, b in pairs]
    losses, *rest = results(stock, partial(transformers.DataCollatorForSeq2Seq, words()))
    assert results(rows, lambda _: raypack.collate) == (pytest.approx(losses, abs=1e-4), *rest) and True in rest[1]


def recipe(containing):
    (code,) = (code for _, code in code_blocks(ROOT / "docs/trainers.md") if containing in code)
    names = {"torch": torch, "transformers": transformers, "raypack": raypack}
    exec(code, names)
    return names


def test_a_trainer_with_its_own_loss_gets_the_value_fields(tmp_path, caplog):
    records = [{"ids": ids, "weight": n / 4, "id": f"r{n}"} for n, ids in enumerate(id_lists(6, vocabulary=50))]
    fields = {"ids": {"kind": "tokens"}, "weight": {"kind": "value"}, "id": {"kind": "value"}}
    rows, model = raypack.Rows(written(tmp_path, "weighted", records, fields, layout={"length": 64})), tiny("llama")
    examples = [(torch.tensor([own["ids"]]), own["weight"]) for own in records]
    total = sum(weight * (ids.numel() - 1) * model(ids, labels=ids).loss.item() for ids, weight in examples)
    names, args = recipe("whole_batch"), transformers.TrainingArguments("runs", **ARGUMENTS, max_steps=1)
    loss = names["Weighted"](model, args, names["collator"], rows).train().training_loss
    assert loss == pytest.approx(total / sum(ids.numel() - 1 for ids, _ in examples), rel=1e-5)
    assert not said(caplog, "whole_batch")
    list(DataLoader(rows, 1, collate_fn=raypack.collate))
    assert said(caplog, "leaves out weight, id") == 1


@pytest.mark.parametrize(("kind", "size"), [("Trainer", 1), ("Trainer", 4), ("SFTTrainer", 4)])
def test_the_recipe_for_the_mean_over_tokens_does_not_depend_on_the_batch_size(kind, size):
    import trl

    make, arguments = (trl.SFTTrainer, trl.SFTConfig) if kind == "SFTTrainer" else (transformers.Trainer, None)
    args = (arguments or transformers.TrainingArguments)("runs", **ARGUMENTS, per_device_eval_batch_size=size)
    rows, metrics = raypack.Rows("out/chat", evaluate=True), recipe("token_loss")["metrics"]
    found = make(tiny("llama"), args, raypack.collate, rows, rows, processing_class=words(), **metrics).evaluate()
    assert found["eval_token_loss"] == pytest.approx(expected_loss(tiny("llama")).item(), abs=1e-5)
