"""The trial under the set-ups that people train with: it leaves no trace, and passes good models."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import raypack
from benchmarks import architectures
from raypack.errors import ConfigError
from raypack.integrations.transformers.trial import encoder_form_of
from tests.integrations.test_frameworks import expected_loss, trainer, with_raypack
from tests.samples import id_lists, run, write_jsonl
from tests.transform.models import tiny

pytestmark = [pytest.mark.usefixtures("workplace"), pytest.mark.filterwarnings("ignore")]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def flash_stand_in(module, query, key, value, attention_mask, cu_seq_lens_q=None, **options):
    """As the real kernel, it takes only half precision, and finds a row's examples from cu_seq_lens alone."""
    if query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    rows, _, width, _ = query.shape
    mask = torch.ones(width, width, dtype=torch.bool).tril()
    if cu_seq_lens_q is not None:
        segments = torch.bucketize(torch.arange(rows * width), cu_seq_lens_q, right=True).view(rows, 1, width)
        mask = mask & (segments[..., None] == segments[..., None, :])
    return scaled_dot_product_attention(query, key, value, mask).transpose(1, 2), None


def with_flash(name="flash_stand_in"):
    transformers.AttentionInterface.register(name, flash_stand_in)
    model = tiny("llama")
    model.config._attn_implementation = name
    return model


def whole(folder="out/chat"):
    return next(iter(raypack.Loader(folder, global_batch_size=16)))


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    return architectures.batches(tmp_path_factory.mktemp("rows"))


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


def test_lora_under_autocast_takes_its_first_step_as_without_the_trial():
    tried, untouched = lora(tiny("llama")), lora(tiny("llama"))
    versions = [weight._version for weight in tried.parameters()]
    results = []
    for model, given in ((tried, tried), (untouched, None)):
        with torch.autocast("cpu"):
            (loss := model(**raypack.model_inputs(whole(), model=given)).loss).backward()
        results.append((loss, [weight.grad for weight in model.parameters() if weight.requires_grad]))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert versions == [weight._version for weight in tried.parameters()]


def test_weights_stay_0_even_while_the_trial_runs_and_when_it_is_interrupted():
    model, seen = lora(tiny("llama")), []
    weights = dict(model.named_parameters())
    zeros = [weight for name, weight in weights.items() if "lora_B" in name]

    def interrupt(*_):
        seen.append(any(weight.any() for weight in zeros))
        raise KeyboardInterrupt

    model.get_output_embeddings().register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        raypack.model_inputs(whole(), model=model)
    assert seen == [False] and all(weight is weights[name] for name, weight in model.named_parameters())
    assert not model._forward_hooks and not model._forward_pre_hooks


@pytest.mark.parametrize("route", ["callback", "model argument"])
def test_float32_weights_with_flash_attention_train_under_bf16(route):
    model, rows = with_flash(), raypack.Rows("out/chat", model=with_flash() if route == "model argument" else None)
    data = torch.utils.data.Subset(rows, range(len(rows)))
    settings = {"bf16": True, "max_steps": 1, "per_device_train_batch_size": 16}
    callbacks = [raypack.TrainerCallback()] if route == "callback" else []
    loss = trainer(data, model, settings, data_collator=raypack.collate, callbacks=callbacks).train().training_loss
    assert loss == pytest.approx(expected_loss(tiny("llama")).item(), rel=0.01)


def test_data_parallel_gets_no_cu_seq_lens_and_padded_rows_where_they_are_needed(caplog):
    inputs = raypack.model_inputs(whole(), model=torch.nn.DataParallel(tiny("llama")))
    assert "cu_seq_lens_q" not in inputs
    torch.testing.assert_close(tiny("llama")(**inputs).loss, expected_loss(tiny("llama")))
    for name in ("flash_stand_in", "a_kernel_of_another_name"):
        model = with_flash(name).bfloat16()
        assert "cu_seq_lens_q" in raypack.model_inputs(whole(), model=model)
        assert "attention_mask" in raypack.model_inputs(whole(), model=torch.nn.DataParallel(model))
    assert "torchrun" in caplog.text
    loader = torch.utils.data.DataLoader(raypack.Rows("out/chat"), collate_fn=raypack.collate)
    raypack.TrainerCallback().on_train_begin(
        SimpleNamespace(n_gpu=2), None, None, model=with_flash(), train_dataloader=loader
    )
    assert "attention_mask" in next(iter(loader))


@pytest.mark.parametrize(("kind", "first"), [("xlm-roberta", 2), ("bert", 0)])
def test_in_half_precision_the_first_position_with_the_least_drift_is_taken(kind, first):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **SIZES)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    model.base_model.embeddings.position_embeddings.weight.data *= 0.03  # so that either is within the tolerance
    assert encoder_form_of(model.bfloat16()).first_position == first


@pytest.mark.parametrize(("kind", "rows"), [("blenderbot-small", "left"), ("prophetnet", "padded")])
def test_a_small_error_does_not_pass_as_half_precisions_rounding(batches, kind, rows):
    assert architectures.verdict(architectures.tiny(kind), batches[rows], autocast=True) == "refused"


def test_a_model_that_rounds_as_coarsely_as_gpt2_passes(batches):
    model = architectures.tiny("llama")
    # A change in a logit's last bit moves it by a fifth of the logits' spread.
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 0.04 * (1e4 * logits.float()).sin())
    assert "cu_seq_lens_q" in raypack.model_inputs(batches["packed"], model=model.bfloat16())


def test_a_model_that_rescales_itself_for_evaluation_keeps_its_weights(batches):
    model = transformers.RwkvForCausalLM(
        transformers.RwkvConfig(vocab_size=120, rescale_every=1, hidden_size=8, num_hidden_layers=2)
    )
    before = copy.deepcopy(model.state_dict())
    raypack.model_inputs(batches["padded"], model=model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_offloaded_and_float8_weights_are_tried():
    import accelerate

    offloaded = accelerate.cpu_offload(tiny("llama"), execution_device="cpu")
    assert offloaded.get_input_embeddings().weight.is_meta
    torch.testing.assert_close(raypack.step_loss(offloaded, whole()), expected_loss(tiny("llama")))

    stored, rounded = tiny("llama"), tiny("llama")
    for own, plain in zip(stored.modules(), rounded.modules(), strict=True):
        if isinstance(own, torch.nn.Linear):
            own.weight = torch.nn.Parameter(own.weight.to(torch.float8_e4m3fn), requires_grad=False)
            own.forward = lambda cells, own=own: torch.nn.functional.linear(cells, own.weight.float())
            plain.weight.data = own.weight.float()
    torch.testing.assert_close(raypack.step_loss(stored, whole()), expected_loss(rounded))
    with pytest.raises(ConfigError, match="meta device"):
        raypack.Rows("out/chat", model=tiny("llama").to("meta"))


def test_the_trial_compiles_nothing():
    model, graphs = tiny("llama").train(), []
    model.model.layers[0].mlp.compile(backend=lambda graph, inputs: graphs.append(inputs) or graph)
    torch.compiler.reset()
    inputs = raypack.model_inputs(whole(), model=model)
    assert graphs == []
    model(**inputs)
    assert len(graphs) == 1 and all(isinstance(given, torch.Tensor) for given in graphs[0])  # no symbolic size


def test_prompt_tuning_is_exact_on_padded_and_packed_rows(batches):
    model = peft.get_peft_model(
        architectures.tiny("llama"), peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    )
    batch = batches["padded"].copy()
    batch["shift_labels"] = batch["labels"].roll(-1, 1)
    examples = [ids[mask > 0] for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    sums = [cross_entropy(model(ids[None]).logits[0, 3:-1], ids[1:], reduction="sum") for ids in examples]
    expected = sum(sums) / sum(len(ids) - 1 for ids in examples)
    torch.testing.assert_close(model(**raypack.model_inputs(batch, model=model)).loss, expected)
    torch.testing.assert_close(raypack.log_probabilities(model, batch), -torch.stack(sums))
    torch.testing.assert_close(raypack.step_loss(model, batches["packed"], average="token"), expected)
    torch.testing.assert_close(raypack.log_probabilities(model, batches["packed"]).sum(), -sum(sums))


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_llama_classifier_trains_on_padded_causal_rows(tmp_path, side):
    records = [{"ids": ids, "kind": "xyz"[len(ids) % 3]} for ids in id_lists(5, vocabulary=50)]
    fields = {"ids": {"kind": "tokens", "pad_value": 0}, "kind": {"kind": "value", "classes": ["x", "y", "z"]}}
    layout = {"mode": "pad", "length": 40, "pad_side": side}
    source = write_jsonl(tmp_path / "in.jsonl", records)
    run({"input": source, "fields": fields, "layout": layout, "output": {"path": "classes"}})
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=50, num_labels=3, pad_token_id=0, initializer_range=0.3, **SIZES)
    model = transformers.LlamaForSequenceClassification(config)
    logits = torch.cat([model(torch.tensor([record["ids"]])).logits for record in records])
    expected = cross_entropy(logits, torch.tensor(["xyz".index(record["kind"]) for record in records]))

    parts = list(raypack.Loader("classes", global_batch_size=8, micro_batch_size=2))  # the last is all filler
    torch.testing.assert_close(sum(raypack.step_loss(model, batch) for batch in parts), expected)
    torch.testing.assert_close(sum(model(**raypack.model_inputs(own, model=model)).loss for own in parts), expected)
    training = trainer(raypack.Rows("classes"), copy.deepcopy(model), {"max_steps": 1}, **with_raypack())
    assert training.train().training_loss == pytest.approx(expected.item(), abs=1e-5)

    with pytest.raises(ConfigError, match="role: tags"):
        raypack.model_inputs(parts[0], model=transformers.LlamaForTokenClassification(config))
    with pytest.raises(ConfigError, match="one result for a row"):
        raypack.model_inputs(whole(), model=model)
    for wrong in [None, 1] if side == "right" else [None]:
        model.config.pad_token_id = wrong
        with pytest.raises(ConfigError, match="pad_token_id to the rows' pad id, 0"):
            raypack.step_loss(model, parts[0])
