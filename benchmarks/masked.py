"""Masked-LM batches from the Loader, against transformers' collator on the same examples.

python benchmarks/masked.py CORPUS

The collator gets lists that are in memory already, with their special tokens marked. The Loader reads its files.
"""

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
import transformers

import raypack

BERT = "google-bert/bert-base-uncased"
LENGTH, BATCH, RUNS = 512, 64, 3


def seconds_a_batch(batches: Iterable[Any]) -> float:
    started = time.perf_counter()
    shares = [(batch["labels"][0] != -100).float().mean() for batch in batches]
    seconds = time.perf_counter() - started
    if not 0.1 < torch.stack(shares).mean() < 0.16:
        sys.exit("The batches are not masked.")
    return seconds / len(shares)


def main(corpus: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    collator, specials = transformers.DataCollatorForLanguageModeling(tokenizer), set(tokenizer.all_special_ids)
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "input": {"paths": [str(path) for path in sorted(Path(corpus).glob("*.jsonl"))[:4]]},
            "tokenizer": BERT,
            "fields": {"text": {"objective": "masked"}},
            "layout": {"mode": "pad", "length": LENGTH},
            "output": {"path": f"{folder}/rows"},
        }
        raypack.run(raypack.Config(**settings, runner="local"))
        rows = pq.read_table(f"{folder}/rows")["input_ids"].to_pylist()
        examples = [{"input_ids": ids, "special_tokens_mask": [int(own in specials) for own in ids]} for ids in rows]
        random.Random(0).shuffle(examples)
        loader = raypack.Loader(f"{folder}/rows", global_batch_size=BATCH)
        starts = range(0, len(examples), BATCH)
        times = [
            (seconds_a_batch(loader), seconds_a_batch(collator(examples[at : at + BATCH]) for at in starts))
            for _ in range(RUNS)
        ]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"{len(rows):,} rows of {LENGTH}, {BATCH} a batch")
    print(f"The Loader {ours * 1e3:.2f} ms a batch, the collator {theirs * 1e3:.2f} ms: {theirs / ours:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
