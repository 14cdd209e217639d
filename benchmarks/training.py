"""What packing is for: trained tokens a second, for SmolLM2-135M on GSM8K's chats, packed, padded and bucketed.

python benchmarks/training.py DATA [--chats N]

DATA is a folder with gsm8k.train.jsonl.gz. Each layout trains one epoch on the same chats, on a GPU if there is one.
"""

import argparse
import gzip
import json
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

import raypack

MODEL, LENGTH, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 4
LAYOUTS: dict[str, dict[str, Any]] = {
    "packed": {"layout": {"length": LENGTH}},
    "bucketed": {"layout": {"mode": "pad", "length": LENGTH}, "bucket": {"max_tokens": ROWS * LENGTH}},
    "padded to the batch's longest": {"layout": {"mode": "pad", "length": LENGTH, "pad_to": "longest"}},
}


def read_chats(data: Path, count: int) -> list[dict[str, Any]]:
    with gzip.open(data / "gsm8k.train.jsonl.gz") as file:
        pairs = [(record["question"], record["answer"]) for record in map(json.loads, islice(file, count))]
    return [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]


def train(folder: str, bucketed: bool) -> tuple[int, float, float]:
    """The trained tokens, the share of padding and the seconds of one epoch, after a step that is not timed."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, device_map=device)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)
    size: dict[str, Any] = {} if bucketed else {"global_batch_size": ROWS}

    def step(batch: Any) -> float:
        (loss := raypack.step_loss(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # waits for the device

    step(next(iter(raypack.Loader(folder, device=device, **size))))
    trained, cells, padding, started = 0, 0, 0, time.perf_counter()
    for batch in raypack.Loader(folder, device=device, **size):
        step(batch)
        trained += int(batch["num_trained_tokens"])
        cells, padding = cells + batch["segment_ids"].numel(), padding + int((batch["segment_ids"] == 0).sum())
    return trained, padding / cells, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--chats", type=int, default=96)
    arguments = parser.parse_args()
    chats, packed = read_chats(arguments.data, arguments.chats), 0.0
    for name, settings in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            common = {"tokenizer": MODEL, "fields": {"messages": {"kind": "chat", "too_long": "drop"}}}
            raypack.run(raypack.Config(**common, **settings, output={"path": f"{scratch}/out"}), records=chats)
            trained, padding, seconds = train(f"{scratch}/out", "bucket" in settings)
        packed = packed or seconds
        print(f"{name}: {trained:,} trained tokens, {trained / seconds:.0f} a second, {padding:.1%} padding", end="; ")
        print(f"{seconds / packed:.2f}x packed's time", flush=True)


if __name__ == "__main__":
    main()
