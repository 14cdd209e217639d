"""What a `map` costs in a first run and in a rerun, in CPU seconds of whole processes, in turns.

python benchmarks/replay.py CORPUS [--before CHECKOUT] [--runner local]

CORPUS is a folder of JSON Lines with a `text`. CHECKOUT is another version of raypack, whose first run is timed too.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from processes import measure, tokenizer_folder, warm

HERE = Path(__file__).resolve().parents[1]
MAP = 'def clean(record):\n    return {"text": record["text"].replace("\\t", "    ").strip()}\n'
# The least that a user could do for the same answer: parse each line, and call the map.
BARE = """
import json, pathlib, sys
from cleaning import clean
for path in pathlib.Path(sys.argv[1]).glob("*.jsonl"):
    for line in path.open("rb"):
        clean(json.loads(line))
"""


def timed(checkout: Path, *arguments: object) -> tuple[float, float]:
    """CPU and wall seconds of Python with these arguments, its child processes included."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run = measure(sys.executable, *arguments, environment={"PYTHONPATH": str(checkout), "RAY_ADDRESS": "local"})
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, run.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=lambda path: Path(path).resolve())
    parser.add_argument("--before", type=lambda path: Path(path).resolve())
    parser.add_argument("--runner", default="local")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("cleaning.py").write_text(MAP)
        tokenizer = str(tokenizer_folder("openai-community/gpt2", Path(scratch)))
        source = {"paths": str(arguments.corpus), "map": "cleaning:clean"}
        settings = {"input": source, "tokenizer": tokenizer, "runner": arguments.runner, "output": {"path": "out"}}
        Path("job.yaml").write_text(json.dumps(settings))
        job = "-m", "raypack", "run", "job.yaml"
        versioned = *job, "input.map_version=1", "output.path=versioned"
        warm(arguments.corpus)
        timed(HERE, *versioned)
        for _ in range(arguments.runs):
            if arguments.before:
                times["first run, before"].append(timed(arguments.before, *job))
                shutil.rmtree("out")
            times["first run"].append(timed(HERE, *job))
            times["rerun"].append(timed(HERE, *job))
            times["rerun with map_version"].append(timed(HERE, *versioned))
            times["json.loads and the map"].append(timed(HERE, "-c", BARE, arguments.corpus))
            shutil.rmtree("out")
    medians = {name: [statistics.median(own) for own in zip(*runs, strict=True)] for name, runs in times.items()}
    for name, (cpu, wall) in medians.items():
        print(f"{name:<24} {cpu:6.2f} CPU s {wall:6.2f} s")
    cpu_of = {name: own[0] for name, own in medians.items()}
    replay = cpu_of["rerun"] - cpu_of["rerun with map_version"]
    print(f"The replay takes {replay:.2f} CPU s, {replay / cpu_of['json.loads and the map']:.2f}x the bare loop's.")
    if arguments.before:
        print(f"A first run takes {cpu_of['first run'] / cpu_of['first run, before']:.2f}x what it took before.")


if __name__ == "__main__":
    main()
