"""Packed rows, padded rows and shared prefixes in a tiny random model of each of transformers' causal architectures.

python benchmarks/architectures.py [--autocast] [MODEL_TYPE ...]

Each is exact, refused or wrong. The check runs other examples than raypack's own trial, each alone and unpadded.
The settings that a short trial cannot reach, such as a sliding window, are shrunk so that the long rows pass them.
A type that ends in :wrapper is the class for images and text that its checkpoints load as, run on text alone.
With --autocast the trial runs under bf16 autocast. The check stays in float32, where rounding hides no wrong choice.
"""

import argparse
import contextlib
import json
import logging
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
# Lengths from which a model may behave otherwise. They are set above the trial's rows, and below the long ones.
REACH = 64
REACHES = (
    "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size floor_scale "
    "index_topk keep_window_size"
)
# What the sizes above cannot reach. Hybrids get a layer of each of their kinds.
OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": REACH}},
    "minimax_m3_vl_text": {"index_block_size": 16, "index_topk_blocks": REACH // 16},
}
WRAPPERS = (
    "gemma3 gemma4 glm4v llama4 llava lfm2_vl mistral3 qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe"
)
# The towers for images and audio never run.
TOWER = {"depth": 1, "num_hidden_layers": 1, "num_heads": 4, "out_hidden_size": 64, "deepstack_visual_indexes": []}
ROTARY_SECTIONS = {"qwen3_5": [1, 1, 0], "qwen3_5_moe": [1, 1, 0], "glm4v": [2, 3, 3]}


def shrunk(defaults: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in defaults}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    return sizes | {
        name: REACH for name in REACHES.split() if isinstance(defaults.get(name), int) and defaults[name] > REACH
    }


def language_config(model_type: str) -> Any:
    kind: Any = transformers.CONFIG_MAPPING[model_type]
    defaults = kind().to_dict()
    if "text_config" in defaults:
        raise ValueError("its language model has a type of its own")
    decoder = {"is_decoder": True} if "is_decoder" in defaults else {}
    return kind(**shrunk(defaults) | decoder | OWN.get(model_type, {}))


def wrapper_config(model_type: str) -> Any:
    kind: Any = transformers.CONFIG_MAPPING[model_type]
    whole = kind()
    parts = {"text_config": language_config(whole.text_config.model_type)}
    if model_type.startswith(("qwen", "glm")):
        parts["text_config"].rope_parameters["mrope_section"] = ROTARY_SECTIONS.get(model_type, [2, 3, 3])
    for name in whole.sub_configs.keys() - parts.keys():
        if tower := getattr(whole, name):
            defaults = tower.to_dict()
            parts[name] = type(tower)(**shrunk(defaults) | {key: TOWER[key] for key in TOWER.keys() & defaults.keys()})
    return kind(**parts)


def tiny(model_type: str, autocast: bool = False) -> Any:
    model_type, _, wrapper = model_type.partition(":")
    config = wrapper_config(model_type) if wrapper else language_config(model_type)
    loader: Any = transformers.AutoModelForImageTextToText if wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if loader.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32).eval()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    return model


def batches(folder: Path) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(1)
    lengths = [23, 5, 17, 2, 30, 9, 14, 3, 11]
    short = [{"ids": torch.randint(4, VOCABULARY, (size,), generator=generator).tolist()} for size in lengths]
    # No id comes twice in these. Its scores would tie in sparse attention, and top-k breaks ties by the row's width.
    long = [{"ids": (4 + torch.randperm(VOCABULARY - 4, generator=generator))[:size].tolist()} for size in (77, 70)]
    found = {}
    jobs: dict[str, tuple[list, dict]] = {
        "packed": (short, {}),
        "packed, long": (long, {"length": 150}),
        "padded": (short, {"mode": "pad"}),
        "left": (short, {"mode": "pad", "pad_side": "left"}),
    }
    for name, (records, layout) in jobs.items():
        (folder / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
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
        unpacked = "attention_mask" in inputs and "attention_mask" not in batch
        cells = inputs["attention_mask"] > 0 if unpacked else real
        error = (output.logits.flatten(0, 1)[cells.flatten()] - expected).abs().max() / expected.abs().max()
        losses = [output.loss, raypack.step_loss(model, batch)]
        # Without its info, the batch may have a mask for all that is known, so only some logits are computed.
        plain = {name: column for name, column in batch.items() if name != "raypack:info"}
        losses += [
            raypack.step_loss(model, plain),
            -raypack.log_probabilities(model, plain).sum() / batch["num_trained_tokens"],
        ]
    if not error <= TOLERANCE:
        return "WRONG logits"
    if not all(abs(each - loss) <= TOLERANCE * loss for each in losses):
        return "WRONG loss"
    if unpacked:
        return "exact as padded rows"
    return "exact" + " with seq_idx" * ("seq_idx" in inputs) + " in one row" * (len(output.logits) < len(real))


def tree_verdict(model: Any, tokens: int, autocast: bool) -> str:
    """Three examples of that length that share a fifth of it, and one that shares nothing."""
    ids = 4 + torch.randperm(VOCABULARY - 4, generator=torch.Generator().manual_seed(2))
    examples = [torch.cat([ids[: tokens // 5], ids[tokens // 5 :].roll(turn)])[:tokens] for turn in (0, 7, 19)]
    examples.append(ids.flip(0)[: tokens // 5])
    (batch,) = raypack.pack([{"input_ids": example} for example in examples], 3 * tokens, share_prefixes=True)
    try:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            raypack.log_probabilities(model, batch)
    except raypack.RaypackError:
        return "refused"
    with moved_weights(model):
        found = raypack.unpack(raypack.log_probabilities(model, batch, per_token=True), batch)
        for number, example in enumerate(examples):
            alone = -cross_entropy(
                model(input_ids=example[None], use_cache=False).logits[0, :-1], example[1:], reduction="none"
            )
            if not (found[number][1:] - alone).abs().max() <= TOLERANCE * alone.abs().max():
                return "WRONG"
    return "exact"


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
    wrappers = [f"{name}:wrapper" for name in WRAPPERS.split()]
    parser.add_argument("model_types", nargs="*", default=[*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *wrappers])
    parser.add_argument("--autocast", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    logging.getLogger("raypack").setLevel(logging.ERROR)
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
            group = f"wrappers, {name}" if ":" in model_type else name
            results[f"{group}: {verdict(model, batch, options.autocast)}"].append(model_type)
        for name, tokens in {"shared prefixes": 20, "shared prefixes, long": 80}.items():
            group = f"wrappers, {name}" if ":" in model_type else name
            results[f"{group}: {tree_verdict(model, tokens, options.autocast)}"].append(model_type)
    for result, names in sorted(results.items()):
        print(f"{result} ({len(names)}): {' '.join(names)}\n")
    sys.exit(any("WRONG" in result for result in results))


if __name__ == "__main__":
    main()
