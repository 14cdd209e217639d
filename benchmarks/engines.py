"""Tokenizers that gigatoken cannot run: `engine: auto` against `engine: tokenizers`, as whole processes.

python benchmarks/engines.py CORPUS
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from processes import raypack_run, tokenizer_folder, warm

NAMES = ("google-t5/t5-small", "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base")


def main(corpus: Path) -> None:
    warm(corpus)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for name in NAMES:
            folder, out, seconds, rows = str(tokenizer_folder(name, scratch)), scratch / "out", [], []
            for engine in ("tokenizers", "auto"):
                settings = {"input": str(corpus), "tokenizer": {"name": folder, "engine": engine}}
                seconds.append(raypack_run(settings, out).seconds)
                manifest = json.loads((out / "_manifest.json").read_text())
                rows.append([shard["rows_checksum"] for shard in manifest["shards"]])
                shutil.rmtree(out)
            same = "the same rows" if rows[0] == rows[1] else "OTHER ROWS"
            print(
                f"{name}: {seconds[0]:.1f} s, and {seconds[1]:.1f} s by word ({seconds[0] / seconds[1]:.1f}x)", end=""
            )
            print(f"; {same}; warnings: {manifest['counts'].get('warnings')}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else sys.exit(__doc__)
