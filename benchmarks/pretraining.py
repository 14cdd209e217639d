"""`raypack run` beside its peers: whole processes, on the same cores, tokenizer and files.

python benchmarks/pretraining.py CORPUS [--peers datatrove trl] [--tokenizers-1 FOLDER]

CORPUS is a folder of JSON Lines files with a `text` key. The bare gigatoken script always runs; the other peers
need `pip install --group peers`. All read the tokenizer from disk.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from processes import Measured, cores, peer, raypack_run, tokenizer_folder, warm

LENGTH = 2048
GPT2, LARGE_VOCABULARY = "openai-community/gpt2", "HuggingFaceTB/SmolLM3-3B"
# A prompt makes the job store a loss mask. Such an example cannot be split, so a row has room for the longest.
WITH_MASK = {
    "fields": {"text": {"prompt": {"template": "Document: "}}},
    "layout": {"length": 2**22, "algorithm": "best_fit"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peers", nargs="*", choices=["datatrove", "trl"], default=["datatrove", "trl"])
    parser.add_argument("--runs", type=int, default=3, help="of each; the median counts")
    parser.add_argument("--tokenizers-1", metavar="FOLDER", help="with `tokenizers` 1.x, for the peers to use")
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folders, out = {name: tokenizer_folder(name, scratch) for name in (GPT2, LARGE_VOCABULARY)}, scratch / "out"
        plain: dict[str, Any] = {"input": {"paths": str(corpus)}, "layout": {"length": LENGTH}}
        plain["tokenizer"] = str(folders[GPT2])
        jobs: dict[str, tuple[dict[str, Any], list[str]]] = {  # --overwrite finds the dataset of the job before
            "GPT-2": (plain, []),
            "GPT-2, --overwrite": (plain, ["--overwrite"]),
            "GPT-2, a loss mask": (plain | WITH_MASK, []),
            "SmolLM3": (plain | {"tokenizer": str(folders[LARGE_VOCABULARY])}, []),
        }
        warm(corpus)
        runs: dict[str, list[Measured]] = defaultdict(list)
        manifests = {}
        for _ in range(arguments.runs):
            for title, (settings, flags) in jobs.items():
                if not flags:
                    shutil.rmtree(out, ignore_errors=True)
                runs[title].append(raypack_run(settings, out, flags=flags))
                manifests[title] = json.loads((out / "_manifest.json").read_text())
            for folder in folders.values():
                shutil.rmtree(out)
                runs[str(folder)].append(peer("with_gigatoken.py", corpus, folder, out))
        medians = {title: statistics.median(run.seconds for run in own) for title, own in runs.items()}

        print(f"{cores()} cores")
        for title, (settings, _) in jobs.items():
            counts, bare = manifests[title]["counts"], medians[str(settings["tokenizer"])]
            tokens, stored = counts["tokens_written"], sum(shard["bytes"] for shard in manifests[title]["shards"])
            full = tokens / (tokens + counts["tokens_padding"])
            print(
                f"{title}: {medians[title]:.2f} s, {medians[title] / bare:.2f}x the bare script's {bare:.2f} s",
                f"runs: {', '.join(f'{run.seconds:.2f}' for run in runs[title])}",
                f"{tokens:,} tokens in {counts['rows']:,} rows, {full:.3%} full",
                f"{stored / tokens:.2f} bytes a token; engine: {manifests[title]['engine']}",
                f"largest process: {max(max(run.driver_mb, run.worker_mb) for run in runs[title]):.0f} MB",
                sep="\n    ",
                flush=True,
            )
        version, variables = (
            ("1.x", {"TOKENIZERS_1": arguments.tokenizers_1}) if arguments.tokenizers_1 else ("0.2x", {})
        )
        for name in arguments.peers:
            if name == "datatrove":
                command = ["with_datatrove.py", corpus, folders[GPT2], out, cores()]
            else:
                command = ["with_trl.py", "text", corpus, folders[GPT2], out, cores(), LENGTH]
            seconds = []
            for _ in range(arguments.runs):
                shutil.rmtree(out)
                warm(corpus)
                seconds.append((theirs := peer(*command, environment=variables)).seconds)
            rows = [line for line in theirs.output.splitlines() if line.startswith("rows:")]
            median = statistics.median(seconds)
            print(f"{name}, tokenizers {version}: {median:.1f} s, {median / medians['GPT-2']:.1f}x raypack's", *rows)


if __name__ == "__main__":
    main()
