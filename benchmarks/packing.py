"""Rows and padding on public data sets, beside the lower bound and the simpler methods.

    python benchmarks/packing.py DATA

DATA is a folder with these files:

- length_histograms.json, from the packed BERT code in github.com/graphcore/tutorials. It has `wikipedia_512` and
  `squad_384`, each with `max_length` and `counts`, where `counts[i]` sequences have the length `i + 1`.
- gsm8k.train.jsonl.gz, the training set of github.com/openai/grade-school-math.
- multi30k.train.en.gz and multi30k.train.de.gz, the training pairs of github.com/multi30k/dataset.
"""

import argparse
import gzip
import json
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from raypack.config import Config
from raypack.core.chunk import Examples, Origin
from raypack.core.field import Field
from raypack.core.ragged import Int64Array, Ragged
from raypack.layout import bucket, lay_out, resolve_shape
from raypack.packing import plan_packing
from raypack.packing.plan import pack


def lines(path: Path) -> list[str]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [line.rstrip("\n") for line in file]


def encode(name: str, texts: list[str]) -> Ragged:
    return Ragged.from_lists([encoding.ids for encoding in Tokenizer.from_pretrained(name).encode_batch(texts)])


def report(name: str, lengths: Int64Array, capacity: int) -> None:
    lengths = lengths.reshape(len(lengths), -1)
    # Untimed, this also loads whatever solver or compiled code the plan needs.
    bound = pack(lengths, np.full(lengths.shape[1], capacity), "auto", None, key=0).lower_bound
    start = time.process_time()
    rows = plan_packing(lengths, capacity).max() + 1
    seconds = time.process_time() - start
    best, first = (plan_packing(lengths, capacity, algorithm=other).max() + 1 for other in ("best_fit", "first_fit"))
    print(f"| {name} | {rows:,} | {bound:,} | {best:,} | {first:,} | {seconds:.2f} |", flush=True)


def bucketed_padding(tokens: dict[str, Ragged], length: int, max_tokens: int) -> float:
    config = Config(
        fields={name: {"kind": "tokens"} for name in tokens}, layout={"mode": "pad"}, bucket={"max_tokens": max_tokens}
    )
    shape = resolve_shape(config, tuple(Field(name, length, prefix=f"{name}_") for name in tokens), ())
    examples = Examples(Origin(), np.arange(len(next(iter(tokens.values())))), tokens)
    counts = lay_out(bucket(examples, shape, config), shape, config).origin.counts.to_json()
    return counts["tokens_padding"] / (counts["tokens_padding"] + counts["tokens_written"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data

    print("| Case | Rows | Lower bound | Best fit | First fit | CPU seconds |\n|---|---|---|---|---|---|")
    histograms = json.loads((data / "length_histograms.json").read_text())
    for name, key in (("Wikipedia, 512", "wikipedia_512"), ("SQuAD, 384", "squad_384")):
        counts = histograms[key]["counts"]
        lengths = np.repeat(np.arange(1, len(counts) + 1), counts)
        # First fit follows the input order, which a histogram does not have.
        report(name, np.random.default_rng(0).permutation(lengths), histograms[key]["max_length"])

    records = map(json.loads, lines(data / "gsm8k.train.jsonl.gz"))
    texts = [f"{record['question']}\n{record['answer']}<|endoftext|>" for record in records]
    report("GSM8K, 512", encode("openai-community/gpt2", texts).lengths, 512)

    pairs = {side: encode("google-t5/t5-small", lines(data / f"multi30k.train.{side}.gz")) for side in ("en", "de")}
    report("Multi30k, 128 + 128", np.stack([side.lengths for side in pairs.values()], axis=1), 128)
    print(f"\nMulti30k, bucketed and padded, max_tokens 4096: {bucketed_padding(pairs, 128, 4096):.2%} padding")


if __name__ == "__main__":
    main()
