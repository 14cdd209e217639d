"""What a long run's features cost: packing from token files, excluding examples, and a float for each token.

python benchmarks/long_run.py CORPUS
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from processes import measure, raypack_run, tokenizer_folder, warm

import raypack

RUNS, EXCLUDED, WITH_FLOATS = 3, 100_000, 50_000


def best_rates(loaders: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Millions of cells a second over an epoch. The Loaders take turns, so that noise hits all alike."""
    rates = dict.fromkeys(loaders, 0.0)
    for name in list(loaders) * RUNS:
        started = time.perf_counter()
        loader = raypack.Loader(**loaders[name], global_batch_size=64)
        built = time.perf_counter()
        cells = sum(batch["input_ids"].numel() for batch in loader)
        rates[name] = max(rates[name], cells / (time.perf_counter() - built) / 1e6)
        print(f"  {name}: built in {built - started:.2f} s", flush=True)
    return rates


def main(corpus: Path, scratch: Path) -> None:
    tokenizer, text, tokens = str(tokenizer_folder("openai-community/gpt2", scratch)), scratch / "text", scratch / "ids"
    jobs: dict[Path, dict[str, Any]] = {
        text: {"input": str(corpus), "tokenizer": tokenizer},
        tokens: {"input": {"paths": str(scratch / "pair.idx"), "format": "megatron"}},
    }
    seconds: dict[Path, list[float]] = {text: [], tokens: []}
    warm(corpus)
    for out in [text, tokens] * RUNS:
        shutil.rmtree(out, ignore_errors=True)
        seconds[out].append(raypack_run(jobs[out], out).seconds)
        if not (scratch / "pair.idx").exists():
            measure(sys.executable, "-m", "raypack", "export", text, scratch / "pair")
    count = json.loads((tokens / "_manifest.json").read_text())["counts"]["tokens_written"]
    slow, fast = map(min, seconds.values())
    print(f"{count:,} tokens: {slow:.1f} s from text, and {fast:.1f} s from a .bin ({fast / slow:.2f}x)", flush=True)

    # The corpus has too few documents, so its ids are cut into examples of 512 and packed again.
    stream = {"paths": str(scratch / "pair.bin"), "format": "ids", "dtype": "uint16"}
    raypack_run({"input": stream, "layout": {"length": 512}}, scratch / "short")
    raypack_run({"input": {"dataset": str(scratch / "short")}}, many := scratch / "many")
    ids = np.unique(pq.read_table(many, columns=["example_ids"])[0].combine_chunks().flatten())
    chosen = np.random.default_rng(0).choice(ids, min(EXCLUDED, len(ids)), replace=False)
    whole, less = best_rates({"whole": {"source": many}, "excluding": {"source": many, "exclude": chosen}}).values()
    print(f"{whole:.1f} M/s, and {less:.1f} without {len(chosen):,} of {len(ids):,} examples ({less / whole:.2f}x)")

    lists = pq.read_table(next(text.glob("part-*")), columns=["input_ids"])[0].combine_chunks()
    lists = lists.take(np.arange(WITH_FLOATS) % len(lists))
    table = pa.table({"input_ids": lists, "weights": lists.cast(pa.list_(pa.float32()))})
    fields = {"input_ids": {"kind": "tokens"}, "weights": {"kind": "value", "per_token": "input_ids"}}
    for name, count in {"plain": 1, "floats": 2}.items():
        config = raypack.Config(
            fields=dict(list(fields.items())[:count]), output={"path": scratch / name}, runner="local"
        )
        raypack.run(config, records=table)
    plain, floats = best_rates({name: {"source": scratch / name} for name in ("plain", "floats")}).values()
    print(f"{plain:.1f} M/s, and {floats:.1f} with a float for each token ({floats / plain:.2f}x)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary)) if len(sys.argv) == 2 else sys.exit(__doc__)
