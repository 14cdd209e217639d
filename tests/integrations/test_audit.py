"""raypack.audit, on real trainers with tiny random models."""

import copy
import random

import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import raypack
from raypack.errors import ConfigError
from tests.transform.models import VOCABULARY, tiny

pytestmark = pytest.mark.usefixtures("workplace")

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ARGUMENTS = {"output_dir": "run", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 1}
ARGUMENTS |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def model_of(name, **settings):
    torch.manual_seed(0)
    if name == "qwen2_5_vl":
        text = SIZES | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 4, 4], "rope_theta": 1e4}}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
        return transformers.Qwen2_5_VLForConditionalGeneration(config)
    if name == "gemma4":
        text = SIZES | {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 8}
        config = transformers.Gemma4Config(text_config=text | {"vocab_size_per_layer_input": VOCABULARY})
        return transformers.Gemma4ForConditionalGeneration(config)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **SIZES, **settings))


def tokenizer(**settings):
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **settings)


def examples(prompt=2):
    rng = random.Random(0)
    lists = [[*rng.choices(range(3, VOCABULARY), k=size), 2] for size in (3, 21, 4, 9, 14, 5, 3, 17, 6, 11, 4, 8)]
    return [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids in lists]


def sft(model, peft_config=None, **settings):
    args = trl.SFTConfig(**ARGUMENTS | {"max_length": 24} | settings)
    data = datasets.Dataset.from_list(examples())
    return trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer(), peft_config=peft_config)


def plain(model, data=None, collator=None, kind=transformers.Trainer, **settings):
    collator = collator or transformers.DataCollatorForSeq2Seq(tokenizer())
    return kind(model, transformers.TrainingArguments(**ARGUMENTS | settings), collator, data or examples())


def with_loss(loss_of):
    """A Trainer class whose loss is a function of each token's loss, the trained tokens and num_items_in_batch."""

    class CustomTrainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets = inputs.pop("labels")[:, 1:]
            logits = model(**inputs).logits[:, :-1].transpose(1, 2)
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            return loss_of(losses, targets != -100, num_items_in_batch)

    return CustomTrainer


def findings(trainer):
    report = raypack.audit(trainer)
    assert not report.unchecked, report
    assert report.ok == (not report.problems)
    return list(report.problems)


PRECISIONS = pytest.mark.parametrize("precision", ["float32", "autocast", "bf16 weights"])


def sft_in(precision, name, **settings):
    model = model_of(name).to(torch.bfloat16 if precision == "bf16 weights" else torch.float32)
    return sft(model, bf16=precision == "autocast", **settings)


@PRECISIONS
@pytest.mark.parametrize("packing", [False, True])
def test_stock_sft_trainer_passes_on_llama(precision, packing):
    report = raypack.audit(sft_in(precision, "llama", packing=packing))
    assert report.ok and str(report).startswith("The audit found no problem."), report
    assert (report.gradient_error < 1e-5) == (precision == "float32")


@PRECISIONS
def test_packing_leaks_on_qwen2_5_vl(precision):
    assert findings(sft_in(precision, "qwen2_5_vl", packing=True, gradient_accumulation_steps=1)) == ["leak"]


def test_qwen2_5_vl_passes_without_packing():
    assert findings(sft(model_of("qwen2_5_vl"), gradient_accumulation_steps=1)) == []


@PRECISIONS
def test_accumulation_is_weighted_wrongly_on_gemma4(precision):
    assert findings(sft_in(precision, "gemma4")) == ["weighting"]


def test_the_remedy_for_gemma4_works():
    trainer = sft(model_of("gemma4"))
    exec(raypack.audit(trainer).problems["weighting"].split("`")[1], {"trainer": trainer})
    assert findings(trainer) == []


def test_a_leak_does_not_hide_a_wrong_weighting():
    trainer = sft(model_of("qwen2_5_vl"), padding_free=True, max_length=None)
    assert findings(trainer) == ["leak", "weighting"]


def test_wrapped_packing_leaks():
    assert findings(sft(model_of("llama"), packing=True, packing_strategy="wrapped")) == ["leak"]


def test_the_reported_figures_are_those_of_the_real_step():
    trainer = plain(model_of("gemma4"), max_grad_norm=0, learning_rate=1.0, optim="sgd")
    report, before, model = raypack.audit(trainer), copy.deepcopy(trainer.model), trainer.model
    seen = []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.extend(inputs["labels"]), with_kwargs=True)
    assert report.loss == pytest.approx(trainer.train().training_loss, rel=1e-5)
    trained = [labels[labels != -100].tolist() for labels in seen]
    step = [example for example in examples() if example["labels"][2:] in trained]
    alone = [before(**{key: torch.tensor([ids]) for key, ids in example.items()}).loss for example in step]
    loss = sum(mean * len(example["labels"][2:]) for mean, example in zip(alone, step, strict=True))
    (loss := loss / sum(map(len, trained))).backward()
    pairs = [
        (old, new) for old, new in zip(before.parameters(), model.parameters(), strict=True) if old.grad is not None
    ]
    error = torch.cat([(old - new - old.grad).flatten() for old, new in pairs]).norm()
    expected = torch.cat([old.grad.flatten() for old, _ in pairs]).norm()
    assert report.expected_loss == pytest.approx(loss.item(), rel=1e-5)
    assert report.gradient_error == pytest.approx((error / expected).item(), rel=0.15)


@pytest.mark.parametrize(
    "make",
    [
        lambda: plain(model_of("llama")),
        lambda: plain(model_of("llama"), collator=transformers.DataCollatorWithFlattening()),
        lambda: plain(model_of("llama"), label_smoothing_factor=0.1, gradient_accumulation_steps=1),
        lambda: plain(model_of("llama", attention_dropout=0.5), gradient_checkpointing=True),
        lambda: plain(model_of("opt", ffn_dim=32, word_embed_proj_dim=48, dropout=0.5, layerdrop=0.5)),
        lambda: plain(tiny("gpt2")),
        lambda: plain(model_of("llama"), kind=with_loss(lambda losses, _, items: losses.sum() / items)),
        lambda: sft(model_of("llama"), peft.LoraConfig(lora_dropout=0.5), packing=True),
        lambda: sft(model_of("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), packing=True),
    ],
    ids=["padded", "flattened", "smoothing", "checkpointing", "layerdrop", "dropout", "own loss", "lora", "router"],
)
def test_a_right_trainer_passes(make):
    assert findings(make()) == []


def test_a_leak_is_found_under_lora():
    lora = peft.LoraConfig(target_modules=["q_proj"])
    assert findings(sft(model_of("qwen2_5_vl"), lora, packing=True, gradient_accumulation_steps=1)) == ["leak"]


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda losses, trained, items: losses.sum() / trained.sum(),
        lambda losses, trained, items: losses.sum() / items / 3,
        lambda losses, trained, items: (losses.sum(1) / trained.sum(1)).mean() * trained.sum() / items,
    ],
    ids=["a mean for each micro-batch", "divided twice", "a mean for each example"],
)
def test_a_subclass_weights_wrongly(loss_of):
    assert findings(plain(model_of("llama"), kind=with_loss(loss_of))) == ["weighting"]


def test_labels_on_padding_are_found():
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), label_pad_token_id=0)
    assert findings(plain(model_of("llama"), collator=collator)) == ["padding"]


def test_a_label_on_the_first_token_of_a_packed_example_is_a_leak():
    collator = transformers.DataCollatorWithFlattening(separator_id=1)
    assert findings(plain(model_of("llama"), collator=collator)) == ["leak"]


def test_left_padding_moves_absolute_positions():
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(padding_side="left"))
    assert findings(plain(tiny("gpt2"), collator=collator)) == ["mismatch"]


def test_a_micro_batch_with_nothing_trained_is_found():
    data = [*examples()[:2], {"input_ids": [5, 6, 7], "labels": [-100] * 3}]
    report = raypack.audit(plain(model_of("llama"), data, per_device_train_batch_size=1))
    assert list(report.problems) == ["nothing_trained"] and "1 of the step's 3" in str(report)


def test_the_example_shows_its_trained_tokens():
    data = [{"input_ids": [5, 6, 7, 8, 2], "labels": [-100, -100, 7, 8, -100]}]
    assert raypack.audit(plain(model_of("llama"), data)).example == "w5 w6⟦w7 w8⟧</s>"


def dpo():
    pairs = datasets.Dataset.from_list([{"prompt": "w3 w4 ", "chosen": "w5", "rejected": "w6"}] * 6)
    args = trl.DPOConfig(**ARGUMENTS)
    return trl.DPOTrainer(model_of("llama"), model_of("llama"), args, train_dataset=pairs, processing_class=tokenizer())


def noisy():
    model = model_of("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + torch.randn_like(logits))
    return plain(model)


def with_images(rows):
    return {**transformers.DataCollatorForSeq2Seq(tokenizer())(rows), "pixel_values": torch.zeros(7, 3)}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (dpo, "preference training"),
        (lambda: plain(tiny("t5")), "causal language models"),
        (lambda: plain(tiny("bert")), "causal language models"),
        (lambda: sft(model_of("llama"), loss_type="dft"), "not the next token's cross-entropy"),
        (lambda: plain(tiny("llama"), kind=with_loss(lambda losses, _, n: losses.square().sum() / n)), "not the next"),
        (lambda: plain(tiny("llama"), kind=with_loss(lambda *_: 1 / 0)), "ZeroDivisionError"),
        (lambda: plain(tiny("llama"), collator=with_images), "pixel_values"),
        (noisy, "different losses"),
    ],
)
def test_what_cannot_be_checked_is_not_called_fine(make, words):
    report = raypack.audit(make())
    assert not report.ok and not report.problems and words in report.unchecked["weighting"], report
    assert str(report).startswith("The audit is incomplete.")


def test_something_other_than_a_trainer_is_refused():
    with pytest.raises(ConfigError, match="Trainer; got LlamaForCausalLM"):
        raypack.audit(tiny("llama"))


def test_training_after_an_audit_is_the_same_as_without():
    def train(audited):
        trainer = sft(model_of("llama", attention_dropout=0.3), bf16=True, max_steps=2, logging_steps=1)
        assert not audited or raypack.audit(trainer).ok
        trainer.train()
        return trainer.state.log_history[:2], [weight.tolist() for weight in trainer.model.parameters()]

    assert train(audited=True) == train(audited=False)


@pytest.mark.parametrize("fails", [False, True])
def test_an_audit_leaves_everything_as_it_was(fails):
    def drawing(rows):
        random.random(), np.random.rand(), torch.rand(1)
        return transformers.DataCollatorForSeq2Seq(tokenizer())(rows)

    trainer = plain(tiny("gpt2"), collator=drawing, gradient_checkpointing=True)
    trainer.train()
    model = trainer.model.eval()
    model(input_ids=torch.tensor([[5, 6]]), labels=torch.tensor([[5, 6]])).loss.backward()
    if fails:
        trainer.compute_loss_func = lambda *_, **__: 1 / 0

    def everything():
        tensors = [*model.parameters(), *(weight.grad for weight in model.parameters()), torch.get_rng_state()]
        tensors += [value for state in trainer.optimizer.state.values() for value in state.values()]
        modules = [(module.training, sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]
        draws = random.getstate(), np.random.get_state()[1:3][0].tolist(), np.random.get_state()[2]
        return [tensor.tolist() for tensor in tensors], modules, draws, model.config.to_dict(), dict(vars(trainer))

    before = everything()
    assert raypack.audit(trainer).ok != fails
    assert everything() == before
