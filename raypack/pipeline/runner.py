"""Which runner a job gets."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from raypack import files
from raypack.cluster.environment import cluster_address, mention_started_cluster, usable_cpus
from raypack.config import Config
from raypack.job.prepare import InputPlan, Job
from raypack.job.stages import Stage, Task
from raypack.pipeline.fork_runner import ForkRunner, can_fork
from raypack.pipeline.local_runner import LocalRunner

log = logging.getLogger(__name__)

RAY_START_SECONDS = 10.0
FORK_SECONDS = 0.5  # a shorter job gains nothing from more processes
LONG_SECONDS = 300.0  # a longer one is worth Ray's start for its retries
# Bytes of input that one core takes through all the stages in a second. Only the order of magnitude matters.
FAST_RATE, MEDIUM_RATE, SLOW_RATE = 50e6, 8e6, 2e6


class Runner(Protocol):
    def require_visible(self, checks: Mapping[str, Callable[[], object]]) -> None:
        """Fail unless each check passes wherever a stage may run. The keys name what the checks look for."""

    def results(self, tasks: Sequence[Any], stages: list[Stage]) -> Iterator[Any]:
        """What the last stage gives, in any order, for each input of the first."""


@contextlib.contextmanager
def open_runner(config: Config, plan: InputPlan, tasks: list[Task], bytes_a_second: float) -> Iterator[Runner]:
    """The runner for these tasks. A private Ray ends with the block."""
    seconds = _estimated_bytes(tasks) / bytes_a_second
    processes = usable_cpus() if seconds > FORK_SECONDS and _may_fork(config, plan) else 1
    on_ray, reason = _choose(config, seconds, processes)
    log.info("Runner: %s (%s)", "ray" if on_ray else "local", reason)
    if not on_ray:
        if config.runner == "auto":
            mention_started_cluster()
        yield ForkRunner(processes) if processes > 1 else LocalRunner()
        return
    from raypack.pipeline.ray_runner import RayRunner
    from raypack.pipeline.session import quiet_ray

    with quiet_ray():
        runner = RayRunner()
        runner.require_visible(input_checks(plan))
        yield runner


def _may_fork(config: Config, plan: InputPlan) -> bool:
    """The threads of torch and of a store's client do not survive a fork, and a user's `map` may use either."""
    paths = [config.output.path or ".", *(file.location for file in plan.inputs.files)]
    return (
        config.runner == "auto"
        and config.output.form == "compact"
        and not any(source.map for source in config.sources.values())
        and all(files.is_local(str(path)) for path in paths)
        and can_fork()
    )


def _choose(config: Config, seconds: float, processes: int = 1) -> tuple[bool, str]:
    """Whether to use Ray for a job that would take one core so long, and could fork so many processes; and why."""
    if config.runner != "auto":
        return config.runner == "ray", "as the config says"
    if cluster_address() or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return True, "a cluster is at hand"
    transform = config.transform
    if config.output.form == "tensors" and (transform.device == "cuda" or transform.actors != "auto"):
        return True, "a private Ray, for the transform's actors"
    if processes > 1 and seconds / processes < LONG_SECONDS:
        return False, f"in up to {processes} processes, since the job is too short to repay Ray's start"
    # Even on one core, a long job gains Ray's retries.
    if seconds - seconds / max(usable_cpus(), 2) > RAY_START_SECONDS:
        return True, "a private Ray, since the job is long"
    return False, "in this process, since the job is too short to repay Ray's start"


def speed_of(job: Job) -> float:
    """Roughly the bytes of input that one core takes through the job's stages in a second."""

    def rate(kind: str, tokenizer: str | None) -> float:
        engine = job.tokenizing.tokenizers[tokenizer].engine if tokenizer and kind != "tokens" else None
        if engine in ("tokenizers", "sentencepiece"):
            return SLOW_RATE
        return FAST_RATE if (engine, kind) == ("gigatoken", "text") else MEDIUM_RATE

    if job.shards.keys() == job.config.sources.keys():
        return FAST_RATE
    return min(rate(field.kind, field.tokenizer) for field in job.shape.fields)


def _estimated_bytes(tasks: list[Task]) -> float:
    def unpacked(task: Task) -> float:
        listed = task.work.files
        ratio = sum(file.estimated_bytes for file in listed) / max(sum(file.size for file in listed), 1)
        most = math.inf if task.chunks.start is not None else len(task.chunks.listed) * task.work.reading.chunk_bytes
        return min(task.work.stored_bytes * ratio, most)

    return sum(map(unpacked, tasks))


def input_checks(plan: InputPlan) -> dict[str, Callable[[], object]]:
    """For each source, a read of one file that another node may lack."""
    locations = {file.source: file.location for file in plan.inputs.files}
    return {f"the input {files.redact(path)}": partial(files.read_bytes, path, 0, 0) for path in locations.values()}
