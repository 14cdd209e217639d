"""Chats prepared by raypack and by TRL: whole processes, on the same cores, tokenizer and files.

python benchmarks/chats.py DATA [COMMIT]

DATA is a folder with gsm8k.train.jsonl.gz, whose questions and answers are repeated to 200,000 chats. With a commit,
the comparison is with that raypack.
"""

import gzip
import json
import shutil
import statistics
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from processes import against, cores, peer, raypack_run, tokenizer_folder

CHATS, LENGTH, RUNS = 200_000, 2048, 3


def write_chats(data: Path, corpus: Path) -> None:
    with gzip.open(data / "gsm8k.train.jsonl.gz") as file:
        turns = [
            [{"role": "user", "content": record["question"]}, {"role": "assistant", "content": record["answer"]}]
            for record in map(json.loads, file)
        ]
    corpus.mkdir()
    lines = (json.dumps({"messages": messages}) + "\n" for messages in islice(cycle(turns), CHATS))
    (corpus / "chats.jsonl").write_text("".join(lines))


def main(data: Path, commit: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        corpus, out = scratch / "chats", scratch / "out"
        write_chats(data, corpus)
        tokenizer = tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct", scratch)
        settings = {"input": {"paths": str(corpus)}, "tokenizer": str(tokenizer), "layout": {"length": LENGTH}}
        if commit:
            return print(against(commit, settings | {"fields": {"messages": {"kind": "chat"}}}, scratch, RUNS))
        runs = []
        for _ in range(RUNS):
            runs.append(raypack_run(settings | {"fields": {"messages": {"kind": "chat"}}}, out).seconds)
            rows = json.loads((out / "_manifest.json").read_text())["counts"]["rows"]
            shutil.rmtree(out)
        own = statistics.median(runs)
        print(f"raypack {own:6.1f} s  rows: {rows}  (runs: {', '.join(f'{run:.1f}' for run in runs)})", flush=True)
        for name, command in {
            "TRL's SFTTrainer": ["with_sft_trainer.py"],
            "A batched map and pack_dataset": ["with_trl.py", "chat"],
        }.items():
            theirs = peer(*command, *map(str, (corpus, tokenizer, out, cores(), LENGTH)))
            (rows,) = [line for line in theirs.output.splitlines() if line.startswith("rows:")]
            print(f"{name} {theirs.seconds:6.1f} s  {rows}  raypack is {theirs.seconds / own:.1f}x", flush=True)
            shutil.rmtree(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
