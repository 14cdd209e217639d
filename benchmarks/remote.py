"""The Loader on an S3 server on loopback that takes 30 ms for each request.

python benchmarks/remote.py DATASET

DATASET is a folder that `raypack run` wrote from one packed text field. Each case runs in a process of its own.
"""

import json
import os
import resource
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

SHARDS, LATENCY = 150_000, 0.03
CASES: dict[str, tuple[str, int, dict[str, Any]]] = {  # the bucket, the steps to take, and the Loader's arguments
    f"One rank of 512, batch 4,096, {SHARDS:,} shards": ("huge", 300, {"dp_size": 512, "global_batch_size": 4096}),
    "One rank of 8, batch 64": ("real", 1000, {"dp_size": 8, "global_batch_size": 64}),
    "The same under evaluate": ("real", 10**9, {"dp_size": 8, "global_batch_size": 64, "evaluate": True}),
}


def run_case(name: str, port: str) -> None:
    def requests() -> Counter[str]:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/requests") as answer:
            return Counter(json.load(answer))

    def peak() -> str:
        return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB"

    before, started = requests(), time.perf_counter()
    import raypack

    bucket, steps, options = CASES[name]
    uri = f"s3://key:secret@{bucket}/data?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    loader = raypack.Loader(uri, dp_rank=1, device="cpu", **options)
    batches = iter(loader)
    next(batches)
    print(f"{name}\n  first batch after {time.perf_counter() - started:.1f} s, imports included; {peak()}")
    started = time.perf_counter()
    tokens = sum(int(batch["seq_lengths"].sum()) for batch in islice(batches, steps))
    print(f"  then {tokens / (time.perf_counter() - started):,.0f} tokens a second; {peak()}")
    made = requests() - before
    print(f"  {made['GET']:,} GET and {made['HEAD']:,} HEAD requests, {made['bytes'] / 1e6:.0f} MB", flush=True)
    if bucket == "huge":
        started = time.perf_counter()
        loader.seek(len(loader) * 9 // 10)
        next(iter(loader))
        print(f"  a seek to 90% and its batch take {time.perf_counter() - started:.1f} s; {peak()}", flush=True)


def main(dataset: Path) -> None:
    print(f"The dataset's shards hold {sum(path.stat().st_size for path in dataset.glob('part-*')) / 1e6:.0f} MB")
    line = [sys.executable, str(Path(__file__).with_name("slow_s3.py")), str(dataset), str(SHARDS), str(LATENCY)]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        port = server.stdout.readline().strip()
        for name in CASES:
            environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
            subprocess.run([sys.executable, __file__, name, port], env=environment, check=True)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else run_case(*sys.argv[1:])
