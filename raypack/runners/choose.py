"""Chooses and starts a job's runner."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from raypack import files
from raypack.config import Config
from raypack.errors import ConfigError
from raypack.job.prepare import InputPlan
from raypack.job.stages import Stage, Task
from raypack.runners.environment import cluster_address, mention_started_cluster, usable_cpus
from raypack.runners.local import LocalRunner
from raypack.runners.metrics import dataset_label
from raypack.runners.processes import ProcessRunner
from raypack.runners.workers import can_fork, pickled

log = logging.getLogger(__name__)

# In bytes of input that remain to be read, unpacked. docs/clusters.md states the same.
SMALL_JOB_BYTES = 10**7  # a smaller one is about one chunk, and gains nothing from more processes
LONG_JOB_BYTES = 10**10  # a larger one is worth Ray's start for its retries


class Runner(Protocol):
    """The interface of what runs a job's stages."""

    def require_visible(self, checks: Mapping[str, Callable[[], object]]) -> None:
        """Fail unless each check passes wherever a stage may run. The keys name what the checks look for."""

    def results(self, tasks: Sequence[Any], stages: list[Stage]) -> Generator[Any, None, None]:
        """What the last stage gives, in any order, for each input of the first. Closing it ends the work."""


def open_runner(config: Config, plan: InputPlan, tasks: list[Task]) -> contextlib.AbstractContextManager[Runner]:
    """The runner for these tasks of a job."""
    locations = [str(config.output.path or "."), *(file.location for file in plan.inputs.files)]
    return start_runner(config, _estimated_bytes(tasks), locations, input_checks(plan))


@contextlib.contextmanager
def start_runner(
    config: Config, input_bytes: float, locations: Sequence[str], checks: Mapping[str, Callable[[], object]]
) -> Iterator[Runner]:
    """The runner's processes, or a private Ray, end with the block. `checks` are as in `Runner.require_visible`."""
    name, reason = choose_runner(config, input_bytes, locations)
    log.info("Runner: %s (%s)", name, reason)
    if name != "ray" and config.runner == "auto":
        mention_started_cluster()
    if name == "local":
        yield LocalRunner()
    elif name == "processes":
        with contextlib.closing(ProcessRunner(usable_cpus(), _may_fork(config, locations))) as processes:
            yield processes
    else:
        from raypack.runners.ray.runner import RayRunner
        from raypack.runners.ray.session import quiet_ray

        with quiet_ray():
            runner = RayRunner(dataset_label(config.output.path))
            runner.require_visible(checks)
            yield runner


def choose_runner(config: Config, input_bytes: float, locations: Sequence[str] = ()) -> tuple[str, str]:
    """The name of the runner for a job that has so much to read and uses these paths, and why it gets that one."""
    if config.runner == "processes" and (obstacle := _obstacle_to_processes(config, locations)):
        raise ConfigError(f"runner: processes cannot run this job, since {obstacle}. Set runner: local.")
    if config.runner != "auto":
        return config.runner, "as the config says"
    if cluster_address() or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return "ray", "a cluster is at hand"
    if config.output.form == "tensors" and (config.transform.device == "cuda" or config.transform.actors != "auto"):
        return "ray", "a private Ray, for the transform's actors"
    if input_bytes > LONG_JOB_BYTES:
        return "ray", f"a private Ray, since there are over {LONG_JOB_BYTES / 1e9:g} GB to read"
    if input_bytes < SMALL_JOB_BYTES:
        return "local", f"there are under {SMALL_JOB_BYTES / 1e6:g} MB to read"
    if obstacle := "there is one CPU" if usable_cpus() == 1 else _obstacle_to_processes(config, locations):
        return "local", obstacle
    return "processes", f"up to {usable_cpus()}, one for each CPU"


def _obstacle_to_processes(config: Config, locations: Sequence[str]) -> str | None:
    if any(location.startswith("memory://") for location in locations):
        return "no other process can see a memory:// path"
    for name, source in config.sources.items():
        try:
            if callable(source.map):
                pickled(source.map)
        except Exception as error:  # a user's object may raise anything
            return f"{name}.map cannot be sent to another process: {error}"
    return None


def _may_fork(config: Config, locations: Sequence[str]) -> bool:
    """A store's client has threads, which do not survive a fork. A user's `map` may have them too, or open files."""
    return (
        not any(source.map for source in config.sources.values()) and all(map(files.is_local, locations)) and can_fork()
    )


def _estimated_bytes(tasks: list[Task]) -> float:
    def unpacked(task: Task) -> float:
        listed = task.work.files
        ratio = sum(file.estimated_bytes for file in listed) / max(sum(file.size for file in listed), 1)
        most = math.inf if task.chunks.start is not None else len(task.chunks.listed) * task.work.reading.chunk_bytes
        return min(task.work.stored_bytes * ratio, most)

    return sum(map(unpacked, tasks))


def input_checks(plan: InputPlan) -> dict[str, Callable[[], object]]:
    """Makes a check for each source, which reads one file that another node may lack."""
    locations = {file.source: file.location for file in plan.inputs.files}
    return {f"the input {files.shown(path)}": partial(files.read_bytes, path, 0, 0) for path in locations.values()}
