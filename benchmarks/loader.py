"""The Loader's tokens a second, beside the first release's and other loaders that make the same tensors.

python benchmarks/loader.py CORPUS [--peers NAME...]

CORPUS is a folder of JSON Lines files with a `text` key. Run it in a clone, whose history has the first release. The
peers need `pip install --group peers`.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
from peers.loaders import LOADERS
from processes import PEERS, measure, tokenizer_folder, warm

FIRST_RELEASE = "4656403"


def rates(name: str, dataset: Path, environment: dict[str, str]) -> dict[str, float]:
    warm(dataset)
    with tempfile.TemporaryDirectory() as scratch:
        done = measure(sys.executable, PEERS / "loaders.py", name, dataset, scratch, environment=environment)
    return json.loads(done.output.rpartition("rates: ")[2].splitlines()[0]) | {"MB": done.driver_mb}


def whole_read_seconds(dataset: Path) -> float:
    started = time.perf_counter()
    for shard in dataset.glob("part-*"):
        pq.read_table(shard)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peers", nargs="*", choices=list(LOADERS)[1:], default=list(LOADERS)[1:])
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "raypack"], check=True, capture_output=True).stdout
    # Python and Ray's workers look in the working directory first, so it must hold neither release.
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        scratch = Path(temporary)
        (scratch / "released").mkdir()
        subprocess.run(["tar", "-x", "-C", scratch / "released"], input=archive, check=True)
        released, old, new = {"PYTHONPATH": f"{scratch}/released"}, scratch / "format-1", scratch / "format-2"
        tokenizer = str(tokenizer_folder("openai-community/gpt2", scratch))
        (scratch / "job.yaml").write_text(json.dumps({"input": {"paths": str(corpus)}, "tokenizer": tokenizer}))
        for out, environment in ((old, released), (new, {})):
            line = sys.executable, "-m", "raypack", "run", scratch / "job.yaml", f"output.path={out}"
            measure(*line, environment=environment)

        before, after = (sum(shard.stat().st_size for shard in out.glob("part-*")) for out in (old, new))
        print(f"Files: {after / 1e6:.0f} MB, {after / before:.3f}x the first release's")
        reads = [[whole_read_seconds(out) for out in (old, new)] for _ in range(5)]
        first, second = (statistics.median(seconds) for seconds in zip(*reads, strict=True))
        print(f"pyarrow reads them whole in {second:.2f} s: {second / first:.2f}x as long", flush=True)

        reference = rates("raypack", old, released)
        runs = [("The Loader", "raypack", new), ("The Loader, format 1", "raypack", old)]
        runs += [(name, name, new) for name in arguments.peers]
        for title, name, dataset in [("The first release", "", old), *runs]:
            own = rates(name, dataset, {}) if name else reference
            cells = [
                f"{size} rows: {own[size] / 1e6:5.1f} M/s, {own[size] / reference[size]:.2f}x" for size in ("8", "64")
            ]
            print(f"{title:<22}", *cells, f"peak {own['MB']:.0f} MB", sep="   ", flush=True)


if __name__ == "__main__":
    main()
