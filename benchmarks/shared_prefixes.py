"""What shared prefixes, and logits for only the trained tokens, save in a forward and backward pass on the CPU.

python benchmarks/shared_prefixes.py

The model is a Llama with random weights, in float32 under sdpa. Each time is the median of seven passes after a first.
"""

import resource
import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np
import transformers
from timing import medians_in_turns

import raypack

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
VOCABULARY, LARGE_VOCABULARY = 4096, 152_000
RANDOM = np.random.default_rng(0)
medians = partial(medians_in_turns, runs=7, warm_ups=1)


def llama(vocabulary: int) -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(SIZES | {"vocab_size": vocabulary}))


def tokens(count: int) -> np.ndarray:
    return RANDOM.integers(VOCABULARY, size=count)


def group(prompt: np.ndarray, completions: int, length: int) -> list[dict[str, Any]]:
    mask = np.arange(len(prompt) + length) >= len(prompt)
    return [{"input_ids": np.r_[prompt, tokens(length)], "loss_mask": mask} for _ in range(completions)]


def trace(turns: int) -> list[dict[str, Any]]:
    """An example for each turn, with 128 tokens of reasoning that later turns do not see."""
    history, examples = tokens(256), []
    for _ in range(turns):
        history = np.r_[history, tokens(64)]
        examples += group(history, 1, 192)
        history = np.r_[history, examples[-1]["input_ids"][-64:]]
    return examples


def train(model: Any, batches: list[Any]) -> None:
    for batch in batches:
        raypack.log_probabilities(model, batch).sum().backward()


def one_rollout(logits: str) -> None:
    """Prints the time and the memory that the pass adds. A process of its own runs it, for the sake of its peak."""
    model, (batch,) = llama(LARGE_VOCABULARY), raypack.pack(group(tokens(1024), 1, 128))
    train(model, raypack.pack(group(tokens(4), 1, 4)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if logits == "all":
        (taken,) = medians([lambda: model(**raypack.model_inputs(batch, model=model)).loss.backward()])
    else:
        (taken,) = medians([lambda: raypack.step_loss(model, batch).backward()])
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
    print(f"One rollout, with logits for {logits} tokens: {taken:.2f} s, and {grown:.2f} GiB more at the peak")


def main() -> None:
    model = llama(VOCABULARY)
    cases = {
        "8 rollouts of 128 on 1,024": group(tokens(1024), 8, 128),
        "4 preference pairs of 256 on 512": [example for _ in range(4) for example in group(tokens(512), 2, 256)],
        "A trace of six turns": trace(6),
    }
    for title, examples in cases.items():
        apart, shared = (raypack.pack(examples, 2048, share_prefixes=share) for share in (False, True))
        computed = (
            sum(batch["input_ids"].numel() for batch in apart),
            sum(batch["tree_ends"].numel() for batch in shared),
        )
        times = medians(partial(train, model, batches) for batches in (apart, shared))
        print(
            f"{title}: {computed[0]:,} and {computed[1]:,} tokens, "
            f"{times[0]:.2f} and {times[1]:.2f} s, {times[0] / times[1]:.1f}x"
        )
    rollouts = [example for _ in range(256) for example in group(tokens(1024), 8, 128)]
    times = medians(partial(raypack.pack, rollouts, 8192, 0, 8, share_prefixes=share) for share in (False, True))
    print(
        f"Packing 2,048 rollouts for one rank of 8: "
        f"{1e3 * times[0]:.0f} and {1e3 * times[1]:.0f} ms, {times[1] / times[0]:.1f}x",
        flush=True,
    )
    for logits in ("all", "trained"):
        subprocess.run([sys.executable, __file__, logits], check=True)


if __name__ == "__main__":
    one_rollout(sys.argv[1]) if sys.argv[1:] else main()
