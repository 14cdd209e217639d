"""The Loader's tokens a second, beside other loaders that make the same tensors.

python benchmarks/loader.py CORPUS [--peers NAME...] [--peers-python PYTHON] [--before COMMIT]

CORPUS is a folder of JSON Lines files with a `text` key. The peers need `pip install --group peers`, best in an
environment of their own, since litdata's torchvision can break transformers. `--before` adds an earlier raypack.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from peers.loaders import LOADERS
from processes import PEERS, checkout, measure, tokenizer_folder, warm


def rates(python: str, name: str, dataset: Path, environment: dict[str, str]) -> dict[str, float]:
    warm(dataset)
    with tempfile.TemporaryDirectory() as scratch:
        done = measure(python, PEERS / "loaders.py", name, dataset, scratch, environment=environment)
    return json.loads(done.output.rpartition("rates: ")[2].splitlines()[0]) | {"MB": done.driver_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=lambda path: Path(path).resolve())
    parser.add_argument("--peers", nargs="*", choices=list(LOADERS)[1:], default=list(LOADERS)[1:])
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--before", metavar="COMMIT")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        scratch = Path(temporary)
        tokenizer = str(tokenizer_folder("openai-community/gpt2", scratch))
        (scratch / "job.yaml").write_text(json.dumps({"input": str(arguments.corpus), "tokenizer": tokenizer}))
        releases: dict[str, dict[str, str]] = {"raypack": {}} | (
            {arguments.before: checkout(arguments.before, scratch)} if arguments.before else {}
        )
        runs = []
        for title, environment in releases.items():
            dataset = scratch / f"dataset-{title}"
            measure(
                sys.executable, "-m", "raypack", "run", "job.yaml", f"output.path={dataset}", environment=environment
            )
            print(f"{title}'s files: {sum(shard.stat().st_size for shard in dataset.glob('part-*')) / 1e6:.0f} MB")
            runs.append((title, sys.executable, "raypack", dataset, environment))
        runs += [(name, arguments.peers_python, name, runs[0][3], {}) for name in arguments.peers]
        results = {}
        for title, *run in runs:
            own = results[title] = rates(*run)  # type: ignore[arg-type]
            cells = [
                f"{size} rows: {own[size] / 1e6:5.1f} M/s, {own[f'{size} cpu'] / 1e6:5.1f} M a CPU second, "
                f"the Loader is {results['raypack'][size] / own[size]:.2f}x"
                for size in ("8", "64")
            ]
            print(f"{title:<22}", *cells, f"peak {own['MB']:.0f} MB", sep="   ", flush=True)


if __name__ == "__main__":
    main()
