"""`raypack run` beside its peers: whole processes, on the same cores, tokenizer and files.

python benchmarks/pretraining.py CORPUS [--peers datatrove trl]

CORPUS is a folder of JSON Lines files with a `text` key. The bare gigatoken script always runs; the other peers
need `pip install --group peers`.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path

from processes import cores, peer, raypack_run, tokenizer_folder, warm

LENGTH = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peers", nargs="*", choices=["datatrove", "trl"], default=["datatrove", "trl"])
    parser.add_argument("--runs", type=int, default=3, help="of raypack and the bare script; the median counts")
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        tokenizer, out = tokenizer_folder("openai-community/gpt2", scratch), scratch / "out"
        settings = {"input": {"paths": str(corpus)}, "tokenizer": str(tokenizer), "layout": {"length": LENGTH}}
        warm(corpus)
        runs, bare = [], []
        for _ in range(arguments.runs):
            runs.append(raypack_run(settings, out))
            counts = json.loads((out / "_manifest.json").read_text())["counts"]
            shutil.rmtree(out)
            bare.append(peer("with_gigatoken.py", corpus, tokenizer, out).seconds)
            shutil.rmtree(out)
        own = statistics.median(run.seconds for run in runs)
        print(f"{cores()} cores; {counts['tokens_written']:,} tokens in {counts['rows']:,} rows", end=", ")
        print(f"{counts['tokens_written'] / counts['rows'] / LENGTH:.3%} full")
        print(f"raypack    {own:7.1f} s  (runs: {', '.join(f'{run.seconds:.1f}' for run in runs)})")
        driver, worker = max(run.driver_mb for run in runs), max(run.worker_mb for run in runs)
        print(f"           peak memory: driver {driver:.0f} MB, largest other process {worker:.0f} MB", flush=True)
        limit = statistics.median(bare)
        print(f"gigatoken  {limit:7.1f} s  raypack takes {own / limit:.2f}x as long", flush=True)
        for name in arguments.peers:
            warm(corpus)
            if name == "datatrove":
                theirs = peer("with_datatrove.py", corpus, tokenizer, out, cores())
            else:
                theirs = peer("with_trl.py", "text", corpus, tokenizer, out, cores(), LENGTH)
            rows = [line for line in theirs.output.splitlines() if line.startswith("rows:")]
            print(f"{name:<10} {theirs.seconds:7.1f} s  raypack is {theirs.seconds / own:.1f}x", *rows, flush=True)
            shutil.rmtree(out)


if __name__ == "__main__":
    main()
