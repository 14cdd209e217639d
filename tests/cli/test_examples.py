"""The configs in configs/, and the fine-tuning data that they make. smiles_vae.yaml is run with its training script."""

import json

import pytest
import torch
import transformers

import raypack
from tests.samples import ROOT, stored_rows

CONFIGS = sorted(path.stem for path in ROOT.glob("configs/*.yaml") if path.stem not in ("smiles_vae", "mixture"))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        for name in CONFIGS:
            raypack.run(raypack.load_config(f"configs/{name}.yaml", [f"output.path={folder / name}", "runner=local"]))
    return folder


@pytest.fixture(scope="module")
def model(written):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=49152, initializer_range=0.5, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(written / "model")
    return written / "model"


@pytest.mark.parametrize("name", CONFIGS)
def test_it_keeps_every_record_verifies_and_loads(written, cli, name):
    assert cli("verify", written / name)[0] == 0
    assert cli("inspect", written / name, "--row", 0, "--html", written / "page.html")[0] == 0
    manifest = json.loads((written / name / "_manifest.json").read_text())
    counts = manifest["counts"]
    assert counts["records_written"] == counts["records_read"] > 0
    loader = raypack.Loader(written / name, **({} if manifest["config"]["bucket"] else {"global_batch_size": 4}))
    trained = [
        (sum(int((batch[key] != -100).sum()) for key in batch if key.endswith("labels")), batch["num_trained_tokens"])
        for batch in loader
    ]
    assert all(own == told for own, told in trained) and sum(own for own, _ in trained) == counts["tokens_trained"]


def test_preview_marks_the_assistants_turns(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert r"<|im_start|>assistant\n⟦Exhausted.<|im_end|>⟧" in cli("preview", "configs/chat.yaml")[1]


def test_verify_with_a_model_passes_and_fails_on_a_broken_mask(written, model, cli, monkeypatch):
    status, out, _ = cli("verify", written / "chat", "--model", model)
    assert status == 0 and "example by example" in out

    from raypack.integrations.transformers import proof

    def leaking(batch, field, model):
        return raypack.model_inputs(batch, field, model=None) | {"attention_mask": torch.ones_like(batch["input_ids"])}

    monkeypatch.setattr(proof, "model_inputs", leaking)
    status, _, message = cli("verify", written / "chat", "--model", model)
    assert status == 1 and "The losses differ" in message


def test_trl_takes_a_step_on_the_shards_as_they_are(written, model, tmp_path):
    import datasets
    import trl

    data = datasets.load_dataset("parquet", data_dir=str(written / "chat"), split="train", cache_dir=str(tmp_path))
    options = {"max_steps": 1, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "report_to": "none"}
    settings = trl.SFTConfig(str(tmp_path / "sft"), padding_free=True, max_length=None, save_strategy="no", **options)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(written / "chat/_tokenizer")
    trainer = trl.SFTTrainer(str(model), settings, train_dataset=data, processing_class=tokenizer)

    row, batch = stored_rows(written / "chat")[0], trainer.data_collator([trainer.train_dataset[0]])
    assert batch["labels"].tolist() == [row["labels"]] and 0 < row["labels"].count(-100) < len(row["labels"])
    assert (batch["position_ids"] == 0).sum() == len(row["seq_lengths"]) > 1
    assert 0 < trainer.train().training_loss < 100


def test_megatron_cannot_hold_a_loss_mask(written, cli, tmp_path):
    status, _, message = cli("export", written / "chat", tmp_path / "chat", "--format", "megatron")
    assert status == 1 and "loss mask" in message and not list(tmp_path.iterdir())
