"""What Trainer, TRL, Lightning and Accelerate would get wrong, and Rows and collate under them."""

import pickle
from itertools import islice

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import raypack
from raypack.errors import ConfigError, DatasetError
from tests.integrations.recipes import ARGUMENTS, examples_by_row, mean_loss, words
from tests.integrations.test_model_inputs import SOURCES, TARGETS, collated_loss
from tests.samples import id_lists, ids_job, run, stored_rows, write_jsonl
from tests.transform.models import tiny

pytestmark = [pytest.mark.usefixtures("workplace"), pytest.mark.filterwarnings("ignore")]
NOISE = {"dropout": 0.5, "dropout_token": 49}


def trainer(data, model=None, settings=None, **options):
    args = transformers.TrainingArguments("runs", **ARGUMENTS | {"save_strategy": "no"} | (settings or {}))
    return transformers.Trainer(model or tiny("llama"), args, train_dataset=data, **options)


def with_raypack():
    return {"data_collator": raypack.collate, "callbacks": [raypack.TrainerCallback()]}


def loaded(folder):
    import datasets

    return datasets.load_dataset("parquet", data_dir=folder, split="train", cache_dir="cache")


def expected_loss(model):
    return mean_loss("out/chat")(model, examples_by_row("out/chat"))


def test_rows_are_the_stored_ones(tmp_path):
    run(ids_job(tmp_path, id_lists(60), layout={"mode": "pad"}, bucket={"max_tokens": 2048}, output={"path": "b"}))
    for folder in ("out/chat", "b"):
        rows, stored = pickle.loads(pickle.dumps(raypack.Rows(folder))), stored_rows(folder)
        assert list(map(dict, rows)) == stored and dict(rows[-1]) == stored[-1]
        assert list(map(dict, rows.__getitems__([5, 0, 5]))) == [stored[5], stored[0], stored[5]]
        with pytest.raises(IndexError):
            rows[len(stored)]
    assert raypack.collate([rows[0], rows[59]])["input_ids"].shape[1] == max(len(rows[n]["input_ids"]) for n in (0, 59))


def test_a_mixtures_rows_are_its_loaders(tmp_path):
    for name, count in {"a": 30, "b": 200}.items():
        run(ids_job(tmp_path, id_lists(count, seed=count), output={"path": name}))
    mixture = raypack.Mixture(sources={"a": "a", "b": "b"}, weights={"a": 1, "b": 1})
    rows = raypack.Rows(mixture, model=None, transform=NOISE)
    loader = raypack.Loader(mixture, global_batch_size=1, transform=NOISE)
    for epoch in range(2):
        rows.set_epoch(epoch)
        expected = torch.cat([batch["noised_input_ids"] for batch in loader])
        assert torch.equal(raypack.collate(list(rows))["input_ids"], expected)


def test_a_bucketed_mixture_goes_on_in_each_epoch(tmp_path):
    settings = {"layout": {"mode": "pad"}, "bucket": {"max_tokens": 256}, "output": {"path": "b"}}
    run(ids_job(tmp_path, id_lists(60), **settings))
    mixture, seen = raypack.Mixture(sources={"b": "b"}, tokens=300), []
    rows, loader = raypack.Rows(mixture), raypack.Loader(mixture)
    for epoch in range(4):
        rows.set_epoch(epoch)
        seen += [row["example_ids"][0] for row in rows]
    epochs = [[ids[0] for batch in loader for ids in batch["example_ids"].tolist() if ids[0] >= 0] for _ in range(12)]
    assert len(set(map(len, epochs[:4]))) > 1
    assert seen == [number for epoch in epochs for number in epoch][: 4 * len(rows)]


@pytest.mark.parametrize("drawn", ["dropout", "mixture"])
def test_rows_that_draw_need_an_epoch(drawn):
    data, transform = ("out/chat", NOISE) if drawn == "dropout" else (raypack.Mixture(sources={"a": "out/chat"}), None)
    rows = raypack.Rows(data, model=None, transform=transform)
    with pytest.raises(ConfigError, match="set_epoch"):
        next(iter(DataLoader(rows, 2, collate_fn=raypack.collate)))
    with pytest.raises(ConfigError, match="TrainerCallback"):
        trainer(torch.utils.data.Subset(rows, range(4)), data_collator=raypack.collate).train()
    assert len(raypack.collate([raypack.Rows(data, model=None, transform=transform, evaluate=True)[0]])["labels"]) == 1


def test_encoder_decoder_rows_have_the_loss_of_the_seq2seq_collator(tmp_path):
    pairs = [{"source": source, "target": target} for source, target in zip(SOURCES, TARGETS, strict=True)]
    fields = {"source": {"kind": "tokens", "role": "encoder"}, "target": {"kind": "tokens", "role": "decoder"}}
    source = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    run({"input": source, "fields": fields, "layout": {"mode": "pad", "length": 8}, "output": {"path": "pairs"}})
    model = tiny("t5")
    expected = collated_loss(model, TARGETS)
    for rows in (raypack.Rows("pairs"), loaded("pairs")):
        torch.testing.assert_close(model(**next(iter(DataLoader(rows, 3, collate_fn=raypack.collate)))).loss, expected)
    training = trainer(raypack.Rows("pairs"), model, {"max_steps": 1}, data_collator=raypack.collate)
    assert training.train().training_loss > 0 and collated_loss(model.eval(), TARGETS) != expected


def test_rows_from_load_dataset_need_their_boundaries():
    rows, model = loaded("out/chat"), tiny("llama")
    torch.testing.assert_close(model(**raypack.collate(list(rows), model=model)).loss, expected_loss(model))
    with pytest.raises(ConfigError, match="model=model"):
        raypack.collate(list(rows))
    with pytest.raises(DatasetError, match="remove_unused_columns=False"):
        trainer(rows, data_collator=raypack.collate).train()
    with pytest.raises(DatasetError, match="max_length"):
        raypack.collate([rows[0] | {name: rows[0][name][:9] for name in ("input_ids", "labels")}])


def test_stored_tensors_collate_as_compact_rows_do(tmp_path):
    for form in ("compact", "tensors"):
        run(
            ids_job(
                tmp_path, id_lists(20), layout={"length": 40, "pad_side": "left"}, output={"path": form, "form": form}
            )
        )
    torch.testing.assert_close(*(raypack.collate(list(loaded(form)), model=None) for form in ("tensors", "compact")))


@pytest.mark.parametrize("route", ["default", "processing_class", "language modeling", "flattening", "seq2seq"])
def test_stock_collators_are_refused(route):
    options = {
        "default": {},
        "processing_class": {"processing_class": words()},
        "language modeling": {"data_collator": transformers.DataCollatorForLanguageModeling(words(), mlm=False)},
        "flattening": {"data_collator": transformers.DataCollatorWithFlattening()},
        "seq2seq": {"data_collator": transformers.DataCollatorForSeq2Seq(words())},
    }
    with pytest.raises(ConfigError, match=r"data_collator=raypack\.collate"):
        trainer(raypack.Rows("out/chat"), **options[route]).train()


def test_a_trainer_refuses_a_loader():
    with pytest.raises(ConfigError, match=r"raypack\.Rows"):
        trainer(raypack.Loader("out/chat", global_batch_size=2)).train()


def test_trl_neither_cuts_nor_packs_the_rows(caplog):
    import trl

    def sft(collator, **settings):
        args = trl.SFTConfig("runs", **ARGUMENTS | settings)
        rows = raypack.Rows("out/chat")
        return trl.SFTTrainer(
            tiny("llama"), args, collator, rows, rows, processing_class=words(), callbacks=[raypack.TrainerCallback()]
        )

    loss = sft(raypack.collate, max_length=8, per_device_eval_batch_size=4).evaluate()["eval_loss"]
    assert loss == pytest.approx(expected_loss(tiny("llama")).item(), abs=1e-4)
    assert "max_length is not applied" in caplog.text
    with pytest.raises(ConfigError, match="packing=False"):
        sft(None, packing=True)
    with pytest.raises(ConfigError, match=r"raypack\.collate"):
        sft(None).train()


def fit(training_step, loader, validation=None, checkpoint=None, **settings):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return training_step(self.model, batch)

        def validation_step(self, batch):
            validated.append(self.trainer.sanity_checking)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, validated = Module(), []
    module.model = tiny("llama")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    lightning.Trainer(**quiet | {"max_epochs": 2} | settings).fit(module, loader, validation, ckpt_path=checkpoint)
    return validated


def test_lightning_validates_on_all_rows_after_its_sanity_check():
    loader, validation = (raypack.Loader("out/chat", global_batch_size=4, evaluate=given) for given in (False, True))
    assert fit(raypack.step_loss, loader, validation) == [True] * 2 + [False] * 6


@pytest.mark.parametrize(("steps", "message"), [(2, "accumulation=2"), (1, "micro_batches_per_step")])
def test_lightning_cannot_divide_twice_or_step_too_early(steps, message):
    def loader():
        return raypack.Loader("out/chat", global_batch_size=4, micro_batch_size=2)

    with pytest.raises(ConfigError, match=message):
        fit(raypack.step_loss, loader(), accumulate_grad_batches=steps)
    with pytest.raises(ConfigError, match=message):
        fit(
            lambda model, batch: model(**raypack.model_inputs(batch, model=None)).loss,
            loader(),
            accumulate_grad_batches=steps,
        )


@pytest.mark.long
def test_lightnings_prefetch_loses_no_step_of_raw_text(cluster, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    config = raypack.Config(**ids_job(tmp_path, id_lists(20, vocabulary=50)))

    def trained(checkpoint=None):
        def step(model, batch):
            seen.append(batch["example_ids"].tolist())
            return raypack.step_loss(model, batch)

        seen, saving = [], ModelCheckpoint("runs", "{step}", every_n_train_steps=1, save_top_k=-1)
        fit(step, raypack.Loader(config, global_batch_size=4), checkpoint=checkpoint, callbacks=[saving])
        return seen

    whole = trained()
    for step in (1, len(whole) // 2 - 1, len(whole) // 2):
        assert trained(f"runs/step={step}.ckpt") == whole[step:]


def test_accelerate_cannot_divide_twice():
    import accelerate

    model = accelerate.Accelerator(gradient_accumulation_steps=2).prepare_model(tiny("llama"))
    for batch in islice(raypack.Loader("out/chat", global_batch_size=4, micro_batch_size=2), 2):
        for given in (model, tiny("llama"), None):
            with pytest.raises(ConfigError, match="accumulation=2"):
                raypack.model_inputs(dict(batch), model=given)
        with pytest.raises(ConfigError, match="has 2 micro-batches"):
            raypack.step_loss(model, batch, accumulation=4)
        own = model(**raypack.model_inputs(batch, model=model, accumulation=2)).loss
        torch.testing.assert_close(own, 2 * raypack.step_loss(model, batch, accumulation=1))
