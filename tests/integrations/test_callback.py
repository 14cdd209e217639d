"""TrainerCallback through wrappers, and what Rows and collate give the rest of Trainer."""

import pickle
from functools import partial

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from torch.distributed.utils import _to_kwargs
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import raypack
from raypack.errors import ConfigError
from tests.integrations.recipes import ARGUMENTS, words
from tests.integrations.test_frameworks import NOISE, trainer, with_raypack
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
    return trainer(data, model, settings, **with_raypack() | options)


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
def test_packed_rows_stop_without_the_callback(wrapper):
    with pytest.raises(ConfigError, match="TrainerCallback"):
        trainer(WRAPPERS[wrapper](raypack.Rows("out/chat")), data_collator=raypack.collate).train()


@pytest.mark.parametrize(("wrapper", "workers"), [("random_split", 1), ("nested", 0), ("own", 0)])
def test_wrapped_rows_get_the_models_form_and_each_epochs_dropout_also_on_resume(wrapper, workers):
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
    expected = [
        raypack.collate([own[n] for n in range(4)], model=None)["input_ids"].tolist() for own in map(data, range(3))
    ]
    assert [[inputs["input_ids"].tolist() for inputs in seen] for seen in runs] == [expected, expected[2:]]
    assert expected[0] != expected[1] and all("seq_idx" in inputs for inputs in runs[0])


def test_a_wrapped_mixture_moves_on_even_when_an_epoch_is_cut_short(tmp_path):
    class CutShort(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            control.should_epoch_stop = True

    examples = [[4 + number, 3] for number in range(40)]
    run(ids_job(tmp_path, examples, layout={"mode": "pad", "length": 2}, output={"path": "many"}))
    for wrap, callbacks in ((lambda rows: ConcatDataset([rows]), []), (lambda rows: rows, [CutShort()])):
        rows, model = raypack.Rows(raypack.Mixture(sources={"a": "many"}, tokens=20)), tiny("llama")
        seen, settings = recorded(model), IN_ORDER | {"num_train_epochs": 4, "per_device_train_batch_size": 5}
        with_callback(wrap(rows), model, settings, callbacks=[raypack.TrainerCallback(), *callbacks]).train()
        assert len({first for inputs in seen for first in inputs["input_ids"][:, 0].tolist()}) == 5 * len(seen) >= 20


def test_a_mixture_cannot_be_split_by_index():
    rows = raypack.Rows(raypack.Mixture(sources={"a": "out/chat"}))
    with pytest.raises(ConfigError, match=r"output\.validation"):
        rows.select([0])
    with pytest.raises(ConfigError, match=r"output\.validation"):
        with_callback(Subset(rows, [0, 1])).train()


def test_a_mixtures_stages_come_in_order_or_the_shuffle_is_refused(tmp_path):
    for name, token in {"early": 5, "late": 6}.items():
        run(ids_job(tmp_path, [[token, 3]] * 10, layout={"mode": "pad", "length": 2}, output={"path": name}))
    stages = [{"from_tokens": 20, "weights": {"early": 0, "late": 1}}]
    sources = {"early": "early", "late": "late"}
    rows = raypack.Rows(raypack.Mixture(sources=sources, weights={"early": 1, "late": 0}, stages=stages, tokens=40))
    seen = recorded(model := tiny("llama"))
    with_callback(rows, model, IN_ORDER | {"num_train_epochs": 2}).train()
    assert [inputs["input_ids"][:, 0].tolist() for inputs in seen] == [[5] * 10 + [6] * 10] * 2
    with pytest.raises(ConfigError, match="sequential"):
        with_callback(rows).train()
    with pytest.raises(ConfigError, match="shuffle=False"):
        list(DataLoader(rows, shuffle=True, generator=torch.Generator().manual_seed(0), collate_fn=raypack.collate))


def test_an_evaluation_of_the_training_rows_leaves_their_epoch():
    def trained_on(settings):
        rows, seen = raypack.Rows("out/chat", transform=NOISE), recorded(model := tiny("llama"))
        settings |= {"num_train_epochs": 2, "per_device_train_batch_size": 3}
        with_callback(rows, model, IN_ORDER | settings, eval_dataset=rows).train()
        return [inputs["input_ids"].tolist() for inputs in seen]

    assert trained_on({"eval_strategy": "steps", "eval_steps": 5}) == trained_on({})


def test_a_training_set_without_rows_gets_a_warning(caplog):
    with_callback(list(raypack.Rows("out/chat", model=tiny("llama"))), None, {"max_steps": 1}).train()
    assert said(caplog, "finds no raypack.Rows") == 1


def test_a_tokenizer_with_another_vocabulary_stops():
    other = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"w1": 0, "w0": 1})))
    with pytest.raises(ConfigError, match=r"id 0 is 'w0' in .*, and 'w1' in the trainer's"):
        with_callback(raypack.Rows("out/chat"), processing_class=other).train()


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
    args, callbacks = trl.SFTConfig("runs", **ARGUMENTS, max_steps=1), [raypack.TrainerCallback()]
    sft = trl.SFTTrainer(tiny("llama"), args, raypack.collate, chosen, processing_class=words(), callbacks=callbacks)
    assert sft.train().training_loss > 0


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
        assert self.predict(raypack.Rows(path, evaluate=True)) == expected
        assert not said(caplog, "order")
        assert self.predict(raypack.Rows(path, evaluate=True, order="stored")) != expected
        assert said(caplog, "stored order") == 1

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

    @pytest.mark.parametrize("names", ["ABC", ["LABEL_0", "LABEL_1", "LABEL_2"]])
    def test_classes_that_agree_with_the_models_pass(self, tmp_path, records, names):
        rows = raypack.Rows(self.write(tmp_path, records), evaluate=True)
        assert len(self.predict(rows, id2label=dict(enumerate(names)))) == len(records)

    @pytest.mark.parametrize("names", ["cba", ["LABEL_0", "LABEL_1"]])
    def test_classes_that_disagree_with_the_models_stop(self, tmp_path, records, names):
        path, config = self.write(tmp_path, records), tiny("bert").config
        config.id2label = dict(enumerate(names))
        model, batch = (
            transformers.BertForSequenceClassification(config),
            next(iter(raypack.Loader(path, global_batch_size=2))),
        )
        for call in (
            lambda: with_callback(raypack.Rows(path), model).train(),
            lambda: raypack.model_inputs(batch, model=model),
            lambda: raypack.step_loss(model, batch),
            lambda: raypack.step_loss(model, batch, target="label"),
        ):
            with pytest.raises(ConfigError, match="id2label"):
                call()

    def test_a_batch_that_ddp_has_rebuilt_keeps_its_classes_as_labels(self, tmp_path, records):
        batch = next(iter(raypack.Loader(self.write(tmp_path, records), global_batch_size=4, micro_batch_size=2)))
        ((rebuilt,),), _ = _to_kwargs((batch,), {}, torch.device("cpu"), False)
        moved = {name: column.to("cpu", copy=True) for name, column in pickle.loads(pickle.dumps(batch)).items()}
        for copy in (rebuilt, moved):
            inputs = raypack.model_inputs(copy)
            assert inputs["labels"].tolist() == batch["label"].tolist() and inputs["num_items_in_batch"] == 4
        assert (rebuilt.shape, rebuilt.micro_batches, rebuilt.rows_in_step) == (batch.shape, 2, 4)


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
        callbacks = [raypack.TrainerCallback()] if isinstance(data, raypack.Rows) else []
        own = transformers.Seq2SeqTrainer(
            model, args, collator_of(model), data, processing_class=words(), callbacks=callbacks
        )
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
    loss = (
        names["Weighted"](model, args, names["collator"], rows, callbacks=[raypack.TrainerCallback()])
        .train()
        .training_loss
    )
    assert loss == pytest.approx(total / sum(ids.numel() - 1 for ids, _ in examples), rel=1e-5)
    assert not said(caplog, "whole_batch")
    list(DataLoader(rows, 1, collate_fn=raypack.collate))
    assert said(caplog, "leaves out weight, id") == 1
