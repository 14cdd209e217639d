"""The job on a running cluster: against the speed limit, with another tokenizer, on one CPU, and on more input.

python benchmarks/scaling.py SMALL_CORPUS LARGE_CORPUS
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from processes import peer, tokenizer_folder, warm

import raypack
from raypack.runners.ray.connect import start_private


def job_seconds(corpus: Path, tokenizer: Path, out: Path, runs: int) -> float:
    config = raypack.Config(input={"paths": corpus}, tokenizer={"name": tokenizer}, output={"path": out})
    seconds = []
    for _ in range(runs):
        warm(corpus)
        started = time.perf_counter()
        raypack.run(config)
        seconds.append(time.perf_counter() - started)
        stages = (out / "_timings.json").read_text().strip()
        shutil.rmtree(out)
    print(f"  {corpus.name}, {tokenizer.name}: {', '.join(f'{run:.1f}' for run in seconds)} s; {stages}", flush=True)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=Path)
    parser.add_argument("large", type=Path)
    parser.add_argument("--runs", type=int, default=3, help="the median counts")
    arguments = parser.parse_args()
    small, large, runs = arguments.small.resolve(), arguments.large.resolve(), arguments.runs
    first, second, *_ = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        out, gpt2 = scratch / "out", tokenizer_folder("openai-community/gpt2", scratch)
        smollm2 = tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct", scratch)
        os.sched_setaffinity(0, {first, second})
        warm(large)
        bare = []
        for _ in range(runs):
            bare.append(peer("with_gigatoken.py", large, gpt2, out).seconds)
            shutil.rmtree(out)
        limit = statistics.median(bare)
        with start_private(num_cpus=2):
            job_seconds(small, gpt2, out, 1)  # starts the workers
            little, two = job_seconds(small, gpt2, out, runs), job_seconds(large, gpt2, out, runs)
            other = job_seconds(large, smollm2, out, runs)
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {first})
        with start_private(num_cpus=1):
            job_seconds(small, gpt2, out, 1)
            one = job_seconds(large, gpt2, out, runs)
    growth = sum(path.stat().st_size for path in large.iterdir()) / sum(path.stat().st_size for path in small.iterdir())
    print(f"The limit takes {limit:.1f} s and the job {two:.1f} s: {two / limit:.2f}x the limit")
    print(f"SmolLM2 takes {other:.1f} s: {two / other:.2f} of GPT-2's speed")
    print(f"1 CPU takes {one:.1f} s: 2 CPUs are {one / two:.2f}x as fast")
    print(f"The small corpus takes {little:.1f} s: {growth:.1f}x the input takes {two / little:.1f}x as long")


if __name__ == "__main__":
    main()
