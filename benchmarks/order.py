"""How good the order is: the shuffle, a mixture's shares, `balance`, and the raw stream's interleaving.

python benchmarks/order.py CORPUS

CORPUS is a folder of ten or more JSON Lines files of about equal size, with a `text` key.
"""

import gzip
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from processes import tokenizer_folder

import raypack

TOPICS, TOPIC_ROWS, WIDTH = 100, 2000, 256
SHARES = np.array([0.6, 0.3, 0.1])


def written(folder: Path, **settings: Any) -> Path:
    raypack.run(raypack.Config(output={"path": folder}, runner="local", **settings))
    return folder


def scatter(topics: np.ndarray, rows: int) -> float:
    """The standard deviation of a topic's count in windows of so many rows."""
    windows = topics[: len(topics) // rows * rows].reshape(-1, rows)
    return float(np.std([np.bincount(window, minlength=TOPICS) for window in windows]))


def shuffle(scratch: Path) -> None:
    topics = np.arange(TOPICS).repeat(TOPIC_ROWS)
    pq.write_table(pa.table({"ids": list(topics[:, None].repeat(WIDTH, axis=1))}), scratch / "topics.parquet")
    fields, layout = {"ids": {"kind": "tokens"}}, {"length": WIDTH}
    folder = written(scratch / "topics", input={"paths": scratch / "topics.parquet"}, fields=fields, layout=layout)
    perfect = np.random.default_rng(0).permutation(topics)
    for size in (8, 64):
        own = np.concatenate(
            [batch["input_ids"][:, 0].tolist() for batch in raypack.Loader(folder, global_batch_size=size)]
        )
        ratios = [scatter(own, size * steps) / scatter(perfect, size * steps) for steps in (1, 10, 100)]
        print(
            f"Batch {size}: scatter over 1, 10 and 100 steps is",
            *(f"{ratio:.3f}x" for ratio in ratios),
            "a perfect shuffle's",
        )


def mixture(scratch: Path, files: list[Path], tokenizer: Path) -> None:
    sources = {
        f"s{number}": written(scratch / f"s{number}", input={"paths": files[number]}, tokenizer=tokenizer)
        for number in range(3)
    }
    loader = raypack.Loader(
        raypack.Mixture(sources=sources, weights=dict(zip(sources, SHARES, strict=True)), tokens=2e7),
        global_batch_size=8,
    )
    steps = [np.bincount(batch["source_ids"].clamp(min=0), batch["seq_lengths"].sum(1), 3) for batch in loader]
    windows = np.lib.stride_tricks.sliding_window_view(np.array(steps), 100, axis=0).sum(axis=2)
    worst = np.abs(windows / windows.sum(axis=1, keepdims=True) - SHARES).max()
    print(f"Mixture 60/30/10: over any 100 steps of 8 rows, token shares are within {100 * worst:.2f} points")


def balance(scratch: Path, corpus: Path, tokenizer: Path) -> None:
    folder = written(scratch / "long", input={"paths": corpus}, tokenizer=tokenizer, layout={"length": 8192})
    for balanced in (False, True):
        options: dict[str, Any] = {"global_batch_size": 32, "dp_size": 8, "balance": balanced, "drop_last": True}
        loaders = (raypack.Loader(folder, dp_rank=rank, **options) for rank in range(8))
        costs = np.array([[int((batch["seq_lengths"] ** 2).sum()) for batch in loader] for loader in loaders])
        ratio = (costs.max(axis=0) / costs.mean(axis=0)).mean()
        print(f"8 ranks of 4 rows of 8,192, balance={balanced}: the busiest has {ratio:.3f}x the mean attention cost")


def raw_stream(scratch: Path, files: list[Path], tokenizer: Path) -> None:
    sources = []
    for number, own in enumerate((files[:6], files[6:9], files[9:10])):
        sources.append({"name": f"s{number}", "paths": scratch / f"s{number}.jsonl.gz"})
        (scratch / f"s{number}.jsonl.gz").write_bytes(gzip.compress(b"".join(map(Path.read_bytes, own)), 6))
    for chunk_mb in ("auto", 1):
        config = raypack.Config(input=sources, tokenizer=tokenizer, layout={"length": 512}, chunk_mb=chunk_mb)
        ids = np.array(
            [batch["source_ids"].tolist() for batch in raypack.Loader(config, global_batch_size=250, drop_last=True)]
        )
        whole = np.bincount(ids.ravel()) / ids.size
        worst = max(
            np.abs(np.bincount(part.ravel(), minlength=3) / part.size - whole).max() for part in np.array_split(ids, 10)
        )
        lacking = np.mean([len(set(step)) < 3 for step in ids.tolist()])
        print(f"Raw stream, chunk_mb: {chunk_mb}, shares {np.round(100 * whole, 1)}:", end=" ")
        print(f"each tenth is within {100 * worst:.1f} points, and {lacking:.1%} of {len(ids)} steps lack a source")


def main(corpus: Path) -> None:
    files = sorted(corpus.glob("*.jsonl"))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        tokenizer = tokenizer_folder("openai-community/gpt2", scratch)
        shuffle(scratch)
        mixture(scratch, files, tokenizer)
        balance(scratch, corpus, tokenizer)
        raw_stream(scratch, files, tokenizer)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else sys.exit(__doc__)
