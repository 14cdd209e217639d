"""Packed and padded rows in a tiny random model of each of transformers' causal architectures.

python benchmarks/architectures.py [--autocast] [MODEL_TYPE ...]

Each is exact, refused or wrong. The check runs other examples than raypack's own trial, each alone and unpadded.
With --autocast the trial runs under bf16 autocast. The check stays in float32, where rounding hides no wrong choice.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import raypack

TOLERANCE = 1e-4  # of the largest logit, and of the loss
MOST_WEIGHTS = 60e6
VOCABULARY = 120
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim attention_hidden_size lru_width embedding_size",
    128: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size intermediate_size_mlp dff "
    "mamba_d_ssm",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank kv_lora_rank "
    "moe_shared_expert_intermediate_size",
    16: "head_dim v_head_dim mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state "
    "ssm_state_size state_size mamba_chunk_size chunk_size hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_key_value_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok eos_token_id",
    1: "n_group topk_group n_groups bos_token_id first_k_dense_replace",
    0: "pad_token_id num_kv_shared_layers",
}
# What the sizes above cannot reach. Hybrids get a layer of each of their kinds.
OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
}


def tiny(model_type: str, autocast: bool = False) -> Any:
    kind: Any = transformers.CONFIG_MAPPING[model_type]
    defaults = kind().to_dict()
    if "text_config" in defaults:
        raise ValueError("its language model has a type of its own")
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in defaults}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    decoder = {"is_decoder": True} if "is_decoder" in defaults else {}
    config = kind(**sizes | decoder | OWN.get(model_type, {}))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    return model


def batches(folder: Path) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(1)
    lengths = [23, 5, 17, 2, 30, 9, 14, 3, 11]
    records = [{"ids": torch.randint(4, VOCABULARY, (size,), generator=generator).tolist()} for size in lengths]
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    found = {}
    for name, layout in {"packed": {}, "padded": {"mode": "pad"}, "left": {"mode": "pad", "pad_side": "left"}}.items():
        settings = {"fields": {"ids": {"kind": "tokens"}}, "layout": {"length": 48} | layout, "runner": "local"}
        rows = raypack.run(raypack.Config(input=folder / "in.jsonl", output={"path": folder / name}, **settings))
        found[name] = next(iter(raypack.Loader(folder / name, global_batch_size=rows["counts"]["rows"], device="cpu")))
    return found


def verdict(model: Any, batch: Any, autocast: bool = False) -> str:
    try:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            inputs = raypack.model_inputs(batch, model=model)
    except raypack.RaypackError:
        return "refused"
    # raypack has judged the model as it was made. Training moves the weights, which opens any path that was shut.
    with moved_weights(model):
        real = batch["segment_ids"] > 0
        examples = batch["input_ids"][real].split([size for size in batch["seq_lengths"].flatten().tolist() if size])
        alone = [model(input_ids=ids[None], use_cache=False).logits[0] for ids in examples]
        output, expected = model(**inputs), torch.cat(alone)
        loss = cross_entropy(torch.cat([each[:-1] for each in alone]), torch.cat([ids[1:] for ids in examples]))
        error = (output.logits.flatten(0, 1)[real.flatten()] - expected).abs().max() / expected.abs().max()
        losses = [output.loss, raypack.step_loss(model, batch)]
    if not error <= TOLERANCE:
        return "WRONG logits"
    if not all(abs(each - loss) <= TOLERANCE * loss for each in losses):
        return "WRONG loss"
    return "exact" + " with seq_idx" * ("seq_idx" in inputs) + " in one row" * (len(output.logits) < len(real))


@contextlib.contextmanager
def moved_weights(model: Any) -> Any:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    before = [weight.clone() for weight in weights]
    for weight in weights:
        weight.add_(0.05 * torch.randn_like(weight))
    yield
    for weight, old in zip(weights, before, strict=True):
        weight.copy_(old)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--autocast", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        data = batches(Path(folder))
    results = defaultdict(list)
    for model_type in options.model_types:
        try:
            model = tiny(model_type, options.autocast)
        except Exception:  # its config does not shrink by these sizes, or it does not run under autocast
            results["not built"].append(model_type)
            continue
        for name, batch in data.items():
            results[f"{name}: {verdict(model, batch, options.autocast)}"].append(model_type)
    for result, names in sorted(results.items()):
        print(f"{result} ({len(names)}): {' '.join(names)}\n")
    sys.exit(any("WRONG" in result for result in results))


if __name__ == "__main__":
    main()
