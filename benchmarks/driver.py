"""How many chunks a second the driver sustains, with a stage that only waits in place of the work.

    python benchmarks/driver.py --nodes 1 --cpus 16
    python benchmarks/driver.py --nodes 4 --cpus 4

The CPUs are logical, and the nodes are on loopback. Each chunk gives a real receipt, which the driver adds to the
account. The limit is the chunks over the driver's own CPU time, since a small machine cannot run enough workers.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.cluster_utils import Cluster

import raypack
from raypack.core.account import Counts
from raypack.job.prepare import prepare
from raypack.job.stages import Stage, Task, stages_of
from raypack.runners.local import in_process
from raypack.runners.ray.connect import private_environment
from raypack.runners.ray.envelope import unwrap
from raypack.runners.ray.resources import task_options
from raypack.runners.ray.runner import RayRunner, from_tasks
from raypack.runners.ray.session import quiet_ray
from raypack.write.staging import Receipt, encode_chunk


def wait(chunk: Any, receipt: Receipt) -> list[Receipt]:
    time.sleep(0.02)
    return [dataclasses.replace(receipt, key=chunk.origin.key)]


def driver_milliseconds(name: str, receipts: Iterable[Receipt]) -> float:
    cpu, wall, account, count = time.process_time(), time.perf_counter(), Counts(), 0
    for receipt in receipts:
        account.add(receipt.counts)
        count += 1
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(f"{name}: {count:,} chunks in {wall:.1f} s; {1000 * cpu / count:.2f} ms of the driver's CPU each", flush=True)
    return 1000 * cpu / count


def measure(scratch: Path, chunks: int) -> None:
    (scratch / "in.jsonl").write_text("".join(json.dumps({"ids": [7] * size}) + "\n" for size in range(1, 2000, 5)))
    job, plan = prepare(raypack.Config(input=str(scratch / "in.jsonl"), fields={"ids": {"kind": "tokens"}}))
    (rows,) = in_process([Task(plan.work[0])], real := stages_of(job, tensors=False))
    stages = [real[0], Stage("wait", partial(wait, receipt=encode_chunk(rows, job.shape)[0]))]
    tasks = [Task(plan.work[0]._replace(index=index)) for index in range(chunks)]

    def one_task_each() -> Iterable[Receipt]:
        ds = from_tasks(tasks[: chunks // 40], stages, task_options(beside_trainers=False))
        for batch in ds.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from unwrap(batch)

    with quiet_ray():
        driver_milliseconds("Starting the workers", RayRunner().results(tasks[:200], stages))
        single = driver_milliseconds("A task for each chunk", one_task_each())
        own = driver_milliseconds("Runs of chunks", RayRunner().results(tasks, stages))
    print(f"That is {own / single:.3f} of the CPU time, and a limit of {1000 / own:,.0f} chunks a second.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--cpus", type=int, default=16, help="on each node")
    parser.add_argument("--chunks", type=int, default=16_000)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.scratch is None:  # Ray reads the settings that keep it on loopback as it is imported
        with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
            Path(scratch, "ray").mkdir()
            settings = os.environ | private_environment(Path(scratch)) | {"RAY_TMPDIR": scratch}
            sys.exit(subprocess.call([sys.executable, *sys.argv, "--scratch", scratch], env=settings))
    cluster = Cluster()
    try:
        for number in range(arguments.nodes):
            own: dict[str, Any] = {"temp_dir": f"{arguments.scratch}/{number}", "object_store_memory": 200 * 2**20}
            cluster.add_node(num_cpus=arguments.cpus, node_ip_address="127.0.0.1", include_dashboard=False, **own)
        ray.init(address=cluster.address, log_to_driver=False)
        measure(arguments.scratch, arguments.chunks)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
