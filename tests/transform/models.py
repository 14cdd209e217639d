"""Tiny random models. Their weights are large, so that any leak between examples shows in the loss."""

import torch
import transformers

VOCABULARY = 50


def tiny(name, attention="sdpa"):
    torch.manual_seed(0)
    shared = {"vocab_size": VOCABULARY, "attn_implementation": attention, "bos_token_id": 1, "eos_token_id": 2}
    shared |= {"pad_token_id": 0}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "llama":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(initializer_range=0.3, **sizes, **shared))
    elif name == "gpt2":
        config = transformers.GPT2Config(
            n_embd=16, n_layer=2, n_head=2, n_positions=64, initializer_range=0.3, **shared
        )
        model = transformers.GPT2LMHeadModel(config)
    elif name == "bert":
        config = transformers.BertConfig(num_labels=5, initializer_range=0.3, **sizes, **shared)
        model = transformers.BertForTokenClassification(config)
    elif name == "t5":
        config = transformers.T5Config(
            d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0, **shared
        )
        model = transformers.T5ForConditionalGeneration(config)
    else:
        halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        both = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()}
        config = transformers.BartConfig(d_model=16, init_std=0.3, decoder_start_token_id=2, **both, **shared)
        model = transformers.BartForConditionalGeneration(config)
    return model.eval()


def with_convolution(model):
    """Mixes in the token before, but not across a change of `seq_idx`, as hybrids do with their kernels."""
    given = {}

    def convolve(module, arguments, cells):
        before = torch.nn.functional.pad(cells, (0, 0, 1, -1))
        if (index := given["seq_idx"]) is not None:
            before = before * (index == index.roll(1, 1))[..., None]
        return cells + before

    model.register_forward_pre_hook(lambda _, __, named: given.update(seq_idx=named.get("seq_idx")), with_kwargs=True)
    model.get_input_embeddings().register_forward_hook(convolve)
    return model
