"""What `where` and `dedup` add to a job, and what packing a dataset again saves. Whole processes, in turns.

python benchmarks/selection.py SMALL_CORPUS LARGE_CORPUS DATA [--parts cost memory repack]

DATA is a folder with gsm8k.train.jsonl.gz.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import xxhash
from chats import write_chats
from processes import cores, peer, raypack_run, tokenizer_folder, warm

from raypack.store.examples import StoredExamples
from raypack.store.manifest import StoredDataset


def medians(jobs: dict[str, dict[str, Any]], out: Path, runs: int = 3) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(runs):
        for name, settings in jobs.items():
            seconds[name].append(raypack_run(settings, out).seconds)
            shutil.rmtree(out)
    return {name: statistics.median(own) for name, own in seconds.items()}


def cost(large: Path, scratch: Path) -> None:
    """The corpus gets a score, and the condition keeps every record, so that all jobs tokenize the same."""
    scored = scratch / "scored"
    scored.mkdir()
    for path in large.glob("*.jsonl"):
        lines = path.read_bytes().splitlines()
        (scored / path.name).write_bytes(b"".join(b'{"score": 3, ' + line[1:] + b"\n" for line in lines))
    plain = {"input": {"paths": str(scored)}, "tokenizer": str(tokenizer_folder("openai-community/gpt2", scratch))}
    chosen = {"input": {"paths": str(scored), "where": [["score", ">=", 3]]}}
    times = medians({"plain": plain, "where": plain | chosen, "dedup": plain | {"dedup": True}}, scratch / "out")
    for name, seconds in times.items():
        print(f"{name:<6} {seconds:5.1f} s  {seconds / times['plain'] - 1:+.0%}", flush=True)
    print(
        f"datatrove's exact dedup alone: {peer('datatrove_dedup.py', scored, scratch / 'peer', cores()).seconds:.1f} s"
    )
    shutil.rmtree(scored)


def memory(scratch: Path) -> None:
    tokenizer = str(tokenizer_folder("openai-community/gpt2", scratch))
    for count in (1_000_000, 10_000_000):
        with (scratch / "short.jsonl").open("w") as file:
            file.writelines(f'{{"text": "record {number % (count * 9 // 10)}"}}\n' for number in range(count))
        settings = {"input": str(scratch / "short.jsonl"), "tokenizer": tokenizer, "dedup": True, "runner": "ray"}
        run = raypack_run(settings, scratch / "out")
        dropped = StoredDataset(scratch / "out").counts.records_dropped["duplicate"]
        print(
            f"{count:,} records, {dropped:,} duplicates: driver {run.driver_mb:.0f} MB, {run.seconds:.0f} s", flush=True
        )
        shutil.rmtree(scratch / "out")


def documents(folder: Path) -> tuple[str, int]:
    dataset, hasher, lengths = StoredDataset(folder), xxhash.xxh3_128(), xxhash.xxh3_128()
    for shard in dataset.shards:
        ids = StoredExamples(dataset.compact_rows(shard), dataset.shape).cells(dataset.shape.fields[0])
        hasher.update(ids.values.data)
        lengths.update(ids.lengths.data)
    return hasher.hexdigest() + lengths.hexdigest(), dataset.counts.rows


def repack(small: Path, large: Path, data: Path, scratch: Path) -> None:
    write_chats(data, scratch / "chats")
    jobs: dict[str, tuple[Path, str, dict[str, Any]]] = {
        "The large corpus": (large, "openai-community/gpt2", {}),
        "200,000 chats": (
            scratch / "chats",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            {"fields": {"messages": {"kind": "chat"}}},
        ),
        "The small corpus with T5": (small, "google-t5/t5-small", {}),
    }
    first, again, direct = folders = [scratch / name for name in ("first", "again", "direct")]
    for name, (corpus, tokenizer, own) in jobs.items():
        settings = {"input": str(corpus), "tokenizer": str(tokenizer_folder(tokenizer, scratch))} | own
        longer = {"layout": {"length": 8192}}
        warm(corpus)
        before, after = raypack_run(settings, first), raypack_run({"input": {"dataset": str(first)}} | longer, again)
        raypack_run(settings | longer, direct)
        (ours, rows), (theirs, least) = documents(again), documents(direct)
        print(
            f"{name}: {before.seconds:.1f} s, then {after.seconds:.1f} s ({before.seconds / after.seconds:.1f}x);",
            end=" ",
        )
        print(f"same documents: {json.dumps(ours == theirs)}; {rows:,} rows against {least:,}", flush=True)
        for folder in folders:
            shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("small", "large", "data"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--parts", nargs="*", default=["cost", "memory", "repack"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if "cost" in arguments.parts:
            cost(arguments.large, scratch)
        if "memory" in arguments.parts:
            memory(scratch)
        if "repack" in arguments.parts:
            repack(arguments.small, arguments.large, arguments.data, scratch)


if __name__ == "__main__":
    main()
