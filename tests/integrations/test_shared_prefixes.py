"""Shared prefixes, and logits for only the trained tokens, against each example alone."""

import pytest
import torch
import transformers

import raypack
from raypack.errors import ConfigError

SIZES = {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
PROMPT = list(range(5, 35))
COMPLETIONS = [[40, 41, 42, 43], [40, 41, 44], [40, 41, 44], [45], [40, 41, 42, 43, 7, 8, 9, 50], []]
EXAMPLES = [
    {"input_ids": PROMPT + ids, "loss_mask": [0] * len(PROMPT) + [token != 8 for token in ids], "gain": number - 1.5}
    for number, ids in enumerate(COMPLETIONS)
] + [{"input_ids": [3, 4, 5], "loss_mask": [1, 1, 1], "gain": 2.0}]


def tiny(kind="llama", attention="sdpa", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def alone(model, temperature=1.0):
    for example in EXAMPLES:
        ids, mask = torch.tensor(example["input_ids"]), torch.tensor(example["loss_mask"])
        scores = (model(input_ids=ids[None]).logits[0, :-1] / temperature).log_softmax(-1)
        yield torch.nn.functional.pad(scores.gather(1, ids[1:, None])[:, 0] * mask[1:], (1, 0))


def gradient(model, loss):
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])]
    )


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()


MODELS = {
    "sdpa": tiny,
    "eager": lambda: tiny(attention="eager"),
    "one window": lambda: tiny("mistral", sliding_window=25),
    "windows by layer": lambda: tiny("gemma2", "eager", sliding_window=25),
    "lora": lambda: with_lora(tiny()),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options", [{"share_prefixes": True}, {"share_prefixes": True, "segment_multiple": 4}, {}], ids=str
)
def test_values_and_gradients_on_two_ranks_are_those_of_each_example_alone(name, options):
    model = MODELS[name]()
    batches = [batch for rank in range(2) for batch in raypack.pack(EXAMPLES, 40, rank, 2, **options)]
    found = {}
    for batch in batches:
        found |= raypack.unpack(raypack.log_probabilities(model, batch, per_token=True, temperature=0.7), batch)
    for number, expected in enumerate(alone(model, 0.7)):
        torch.testing.assert_close(found[number], expected, atol=1e-4, rtol=0)
    for weights in (None, "gain"):
        sums = [
            scores.sum() * (example[weights] if weights else 1)
            for scores, example in zip(alone(model), EXAMPLES, strict=True)
        ]
        expected = -sum(sums) / batches[0]["num_trained_tokens"]
        loss = sum(raypack.step_loss(model, batch, weights=weights) for batch in batches) / 2
        torch.testing.assert_close(loss, expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(gradient(model, loss), gradient(model, expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("share", "computed", "scored"), [(True, 43, 9), (False, 202, 20)])
def test_shared_tokens_are_computed_once_and_only_trained_ones_are_scored(share, computed, scored):
    model, widths = tiny(), []
    (batch,) = raypack.pack(EXAMPLES, share_prefixes=share)
    logits = raypack.unpack(raypack.token_logits(model, batch), batch)[4]
    torch.testing.assert_close(logits, model(torch.tensor([EXAMPLES[4]["input_ids"]])).logits[0], atol=1e-4, rtol=0)
    raypack.step_loss(model, batch)
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[1]))
    raypack.step_loss(model, batch)
    raypack.log_probabilities(model, batch)
    assert widths == [computed, scored] * 2


def test_a_rank_with_only_filler_has_a_gradient_of_zero():
    model = tiny()
    for share in (False, True):
        (batch,) = raypack.pack(EXAMPLES[:1], dp_rank=1, dp_size=2, share_prefixes=share)
        assert not gradient(
            model, raypack.step_loss(model, batch) + raypack.log_probabilities(model, batch).sum()
        ).any()


@pytest.mark.long
@torch.no_grad()
def test_flex_attention_takes_the_tree():
    (batch,) = raypack.pack(EXAMPLES, share_prefixes=True)
    found = raypack.unpack(raypack.log_probabilities(tiny(attention="flex_attention"), batch, per_token=True), batch)
    for number, expected in enumerate(alone(tiny())):
        torch.testing.assert_close(found[number], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiny("lfm2", layer_types=["conv", "full_attention"]), "cannot share prefixes"),
        (lambda: tiny("bloom", "eager"), "cannot share prefixes"),
        (lambda: tiny("gpt_neo", "eager", attention_types=[[["global", "local"], 1]]), "window_size of 256"),
    ],
)
def test_a_model_that_cannot_take_the_tree_stops(make, words):
    with pytest.raises(ConfigError, match=f"{words}.*without share_prefixes"):
        raypack.log_probabilities(make(), raypack.pack(EXAMPLES, share_prefixes=True)[0])
