"""The driver's time and memory to plan a corpus that no test machine could hold.

    python benchmarks/planning.py --files 1000000 --terabytes 10

The files are made-up records, so the time to list them, and to open those larger than a chunk, is not included.
"""

import argparse
import pickle
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from raypack.config.schema import Config
from raypack.core import randomness
from raypack.read import InputFile, Inputs, chunk_bytes, plan_work
from raypack.read.inputs import InputSource, kind_of


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{name:<14}{time.process_time() - start:6.1f} CPU s   peak memory {peak / 1e6:,.0f} MB")


def synthetic_inputs(count: int, total_bytes: float, extension: str) -> Inputs:
    """Sizes spread evenly in the logarithm, over a factor of 10,000."""
    weights = 10 ** (4 * (randomness.hashed(randomness.key("sizes"), np.arange(count)) / 2**64))
    sizes = (weights * total_bytes / weights.sum()).astype(np.int64).tolist()
    format, compression = kind_of(f"part.{extension}")
    files = [
        InputFile("input", f"/corpus/{n // 1000:04}/part-{n:07}.{extension}", size, 0, format or "lines", compression)
        for n, size in enumerate(sizes)
    ]
    return Inputs(files, [InputSource("input")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--terabytes", type=float, default=10, help="as stored")
    parser.add_argument("--extension", choices=["jsonl", "jsonl.zst"], default="jsonl")
    arguments = parser.parse_args()
    config = Config(input={"paths": "/corpus"}, tokenizer="openai-community/gpt2")
    opened = []

    def look(file: InputFile, source: InputSource) -> bool:
        opened.append(file)
        return True

    with step("file records"):
        inputs = synthetic_inputs(arguments.files, arguments.terabytes * 1e12, arguments.extension)
    with step("fingerprint"):
        fingerprint = inputs.fingerprint
    with step("plan"):
        size = chunk_bytes(config, inputs)
        work = plan_work(config, inputs, size, look)
    with step("manifest list"):
        listing = sum(map(len, inputs.json_parts()))
    with step("pickle work"):  # all but the first runs are pickled once the workers have started
        sent = [len(pickle.dumps(item, protocol=5)) for item in work]
    print(f"{len(inputs.files):,} files ({fingerprint[:8]}), of which planning would open {len(opened):,}")
    print(f"{len(work):,} work items at {size >> 20} MiB a chunk: {sum(sent) / 1e6:,.0f} MB, at most {max(sent):,} B")
    print(f"The list of inputs is {listing / 1e6:,.0f} MB of JSON")


if __name__ == "__main__":
    main()
