"""Whole commands on 1,000 sentences: `raypack run` on each runner, beside `raypack preview`.

python benchmarks/small_jobs.py TEXT_FILE

TEXT_FILE has a sentence a line, and may be compressed with gzip.
"""

import gzip
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from processes import measure, tokenizer_folder

RUNS = 5


def main(path: Path) -> None:
    lines = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).splitlines(True)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        (scratch / "in.txt").write_bytes(b"".join(lines[:1000]))
        tokenizer, config = str(tokenizer_folder("openai-community/gpt2", scratch)), scratch / "job.yaml"
        settings = {
            "input": {"paths": f"{scratch}/in.txt"},
            "tokenizer": tokenizer,
            "output": {"path": f"{scratch}/out"},
        }
        config.write_text(json.dumps(settings))
        commands = {"preview": ["preview", config], "run": ["run", config], "run on Ray": ["run", config, "runner=ray"]}
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(RUNS):
            for name, arguments in commands.items():
                shutil.rmtree(scratch / "out", ignore_errors=True)
                seconds[name].append(measure(sys.executable, "-m", "raypack", *arguments).seconds)
        for name, runs in seconds.items():
            print(f"{name:<12}{statistics.median(runs):5.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
