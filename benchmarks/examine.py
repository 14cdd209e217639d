"""`raypack find` beside writing its dataset, and `raypack diff` at two sizes. All are whole processes.

python benchmarks/examine.py SMALL LARGE

The 10,000 texts are 20 words each. One in a hundred is from the corpus, and the others have its words in a new order.
"""

import json
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from processes import Measured, measure, raypack_run, tokenizer_folder, warm

RUNS, TEXTS, WORDS = 3, 10_000, 20


def command(*arguments: object) -> Measured:
    return measure(sys.executable, "-P", "-m", "raypack", *arguments)


def write_texts(corpus: Path, path: Path) -> None:
    chance, lines = random.Random(0), min(corpus.glob("*.jsonl")).read_bytes().splitlines()
    documents = [words for line in lines if len(words := json.loads(line)["text"].split()) > WORDS]
    texts = []
    for number in range(TEXTS):
        words = chance.choice(documents)
        words = words[(start := chance.randrange(len(words) - WORDS)) : start + WORDS]
        texts.append(" ".join(chance.sample(words, WORDS) if number % 100 else words))
    path.write_text("\n".join(texts))


def main(small: Path, large: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        first, second, texts = scratch / "first", scratch / "second", scratch / "texts.txt"
        tokenizer = str(tokenizer_folder("openai-community/gpt2", scratch))
        write_texts(small, texts)
        warm(large)
        runs = []
        for _ in range(RUNS):
            shutil.rmtree(first, ignore_errors=True)
            written = raypack_run({"input": str(large), "tokenizer": tokenizer}, first)
            runs.append(
                [
                    written,
                    command("find", first, "--text", "No document has this sentence."),
                    command("find", first, "--texts", texts),
                ]
            )
        writing, one, many = (statistics.median(run.seconds for run in column) for column in zip(*runs, strict=True))
        print(
            f"Writing: {writing:.1f} s. One text: {one:.1f} s. "
            f"{TEXTS:,} texts: {many:.1f} s, {many / writing:.2f}x and {many / one:.2f}x"
        )
        print(f"{runs[-1][2].output.splitlines()[-1]} The largest process: {max(runs[-1][2][1:3]):.0f} MB")
        for corpus in (small, large):
            for folder, length in {first: 2048, second: 1024}.items():
                shutil.rmtree(folder, ignore_errors=True)
                raypack_run({"input": str(corpus), "tokenizer": tokenizer, "layout": {"length": length}}, folder)
            done = command("diff", first, second, "--json")
            result = json.loads(done.output.splitlines()[-1])
            print(
                f"diff: {result['tokens'][0]:,} tokens, {result['same']:,} the same, {done.seconds:.1f} s, "
                f"driver {done.driver_mb:.0f} MB, worker {done.worker_mb:.0f} MB"
            )


if __name__ == "__main__":
    main(*(Path(path).resolve() for path in sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)
