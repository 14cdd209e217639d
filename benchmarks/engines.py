"""The fast engines: whole jobs for T5, BERT and XLM-R, or a comparison with `tokenizers` on every character.

python benchmarks/engines.py CORPUS [COMMIT]    against `engine: tokenizers`, or against an earlier raypack
python benchmarks/engines.py --characters
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from processes import against, raypack_run, tokenizer_folder, warm

from raypack.config import TokenizerConfig
from raypack.tokenize import load_tokenizer
from raypack.tokenize.engines.checked import differing
from raypack.tokenize.tokenizer import FAST_ENGINES

NAMES = ("google-t5/t5-small", "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base")


def compare_characters() -> None:
    every = [code for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    for name in (*NAMES, "openai-community/gpt2"):
        tokenizer = load_tokenizer(TokenizerConfig(name=name))
        reference = tokenizer.codec()
        bare = FAST_ENGINES[tokenizer.engine](tokenizer.files["tokenizer.json"], "text", reference)
        parts = [every[start : start + 2**14] for start in range(0, len(every), 2**14)]
        found = [code for part in parts for code in differing(bare, reference, part).tolist()]
        left = differing(tokenizer, reference, found)
        print(f"{name}: {tokenizer.engine} alone differs on {len(found):,} characters, and raypack on {len(left)}")


def compare_jobs(corpus: Path, commit: str | None = None) -> None:
    warm(corpus)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for name in NAMES:
            folder, out, seconds, rows = str(tokenizer_folder(name, scratch)), scratch / "out", [], []
            if commit:
                print(f"{name}: {against(commit, {'input': str(corpus), 'tokenizer': folder}, scratch)}", flush=True)
                continue
            for engine in ("auto", "tokenizers"):
                settings = {"input": str(corpus), "tokenizer": {"name": folder, "engine": engine}}
                seconds.append(raypack_run(settings, out).seconds)
                rows.append(
                    [own["rows_checksum"] for own in json.loads((out / "_manifest.json").read_text())["shards"]]
                )
                shutil.rmtree(out)
            same = "the same rows" if rows[0] == rows[1] else "OTHER ROWS"
            print(f"{name}: {seconds[0]:.1f} s, and {seconds[1]:.1f} s with tokenizers; {same}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--characters"]:
        compare_characters()
    elif len(sys.argv) in (2, 3):
        compare_jobs(Path(sys.argv[1]).resolve(), *sys.argv[2:])
    else:
        sys.exit(__doc__)
