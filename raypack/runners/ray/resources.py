"""The resources that the stages ask Ray for, chosen so that they cannot wait for ever."""

import gc
import logging
import math
import sys
import time
from dataclasses import dataclass
from typing import Any

import ray

from raypack.config import TransformConfig
from raypack.errors import ClusterError

log = logging.getLogger(__name__)

GPU_SHARE = 0.25  # the transform needs little of a GPU, but each actor has a CUDA context of its own
CPUS_PER_ACTOR = 4  # the stages before it take several times as long as the transform
MOST_GROWING_ACTORS = 64
CPUS_ASKED_FOR = 16  # of an autoscaler, by work that reserves none
RELEASE_SECONDS = 3.0  # an earlier job's actors give their GPUs back a moment after it ends
RECOUNT_SECONDS = 1.0


@dataclass(frozen=True)
class Actors:
    """The size of the pool of transform actors, and their share of a GPU."""

    count: int
    gpus: float  # each; 0 runs the transform on the CPU
    most: int | None = None  # to which the pool may grow as nodes join


class CpuCount:
    """The cluster's CPUs as nodes come and go, cheap enough to ask for at every scheduling decision."""

    def __init__(self) -> None:
        self._cpus, self._counted = -1, -math.inf

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CpuCount, ()  # another node has another clock

    def __call__(self) -> int:
        if time.monotonic() - self._counted > RECOUNT_SECONDS:
            before, self._cpus, self._counted = self._cpus, total_cpus(), time.monotonic()
            if before and not self._cpus:
                ask_for_workers()
        return self._cpus


def total_cpus() -> int:
    return math.ceil(ray.cluster_resources().get("CPU", 0))


def ask_for_workers() -> None:
    """An autoscaler sees no demand in work that reserves no CPU, so tasks that do nothing stand in for it."""
    log.warning("Waiting for a worker node: the cluster has no CPUs.")
    task = ray.remote(num_cpus=1, scheduling_strategy="DEFAULT")(lambda: None)
    for _ in range(CPUS_ASKED_FOR):
        task.remote()


def task_options(beside_trainers: bool) -> dict[str, Any]:
    """Options for `map_batches`. Trainers may hold every CPU, so the tasks that feed them reserve none."""
    return {"num_cpus": 0} | on_working_nodes() if beside_trainers else {"num_cpus": 1}


def on_working_nodes() -> dict[str, Any]:
    """Keeps what reserves no CPU off the nodes that offer none, as a cluster's head often does."""
    idle = [node["NodeID"] for node in ray.nodes() if node["Alive"] and not node["Resources"].get("CPU")]
    return {"label_selector": {"ray.io/node-id": f"!in({','.join(idle)})"}} if idle else {}


def plan_actors(transform: TransformConfig, chunks: int | None) -> Actors:
    """The transform's pool. Its actors reserve no CPU: with one each, two of them starve the tasks on a laptop."""
    given = None if transform.actors == "auto" else transform.actors
    cpus, useful = total_cpus(), chunks or sys.maxsize
    count = given or max(1, min(cpus // CPUS_PER_ACTOR, useful))
    most = None if given or cpus else min(MOST_GROWING_ACTORS, useful)
    if transform.device == "cpu":
        return Actors(count, 0, most)
    share = None if transform.gpus_per_actor == "auto" else transform.gpus_per_actor
    if transform.device == "cuda" and transform.wait_for_gpus:
        return Actors(count, share or GPU_SHARE, most)

    total = ray.cluster_resources().get("GPU", 0)
    deadline = time.monotonic() + (RELEASE_SECONDS if total else 0)
    while True:
        free = ray.available_resources().get("GPU", 0)
        each = share or min(GPU_SHARE, math.floor(100 * free / (given or 1)) / 100)
        # A share cannot span two GPUs.
        room = int(free) * int(1 / each + 1e-6) + int(free % 1 / each + 1e-6) if each else 0
        if room >= (given or 1):
            return Actors(given or min(count, room, math.ceil(free / GPU_SHARE)), each)
        if time.monotonic() >= deadline:
            break
        gc.collect()  # Ray Data leaves its actors to the garbage collector
        time.sleep(0.2)
    if transform.device == "auto":
        return Actors(count, 0, most)
    raise no_gpu(f"{given or 1} x {share or GPU_SHARE:g} GPU" if total else "a GPU")


def gpus_beside_trainers() -> float:
    """The GPUs outside placement groups, which is where Ray Train holds its workers'."""
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    held = sum(bundle.get("GPU", 0) for group in groups for bundle in group["bundles"].values())
    return ray.cluster_resources().get("GPU", 0) - held


def wait_for_a_cpu() -> None:
    """Others' work may end, or an autoscaler may add a node. Until then, no actor of this job should hold a GPU."""
    deadline = time.monotonic() + RELEASE_SECONDS
    while ray.available_resources().get("CPU", 0) < 1:
        if time.monotonic() >= deadline:
            log.warning("Waiting for a CPU: none of the cluster's %d is free.", total_cpus())
            ray.get(ray.remote(num_cpus=1)(lambda: None).remote())  # an autoscaler sees this as demand
            return
        time.sleep(0.1)


def no_gpu(need: str) -> ClusterError:
    total, free = ray.cluster_resources().get("GPU", 0), ray.available_resources().get("GPU", 0)
    has = f"{free:g} of the cluster's {total:g} are free" if total else "the cluster has no GPU"
    return ClusterError(
        f"transform.device is cuda, which needs {need}, but {has}. Set transform.device to auto or cpu, lower "
        "transform.actors or transform.gpus_per_actor, or set transform.wait_for_gpus: true to wait for an autoscaler."
    )
